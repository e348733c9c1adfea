"""Every question that the rest of the program asks of the stored runs and steps."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from roma_engine.errors import NotFound
from roma_engine.storage.database import Database, Row
from roma_engine.storage.records import ITEMS, RUN_COLUMNS, STEP_COLUMNS, USAGE, Lease, RunRecord, Step, digests, unpack
from roma_engine.storage.tables.search import Search
from roma_engine.values.spec import ROOT, Spec
from roma_engine.values.steering import STEER, Steer
from roma_engine.values.tasks import Usage

NO_LIMIT = 2**62
MOST_PARAMETERS = 500  # In one `IN (...)`.

_SUM_USAGE = ", ".join(f"sum({name})" for name in USAGE)
_HAS_NO_RESULT = "node_id NOT IN (SELECT node_id FROM steps WHERE run_id = ? AND role = 'result')"
_WAITING_FOR = {
    "anyone": "TRUE",
    "person": "role = 'approval'",
    "host": "role <> 'approval'",
    "own_model": "role NOT IN ('approval', 'relay')",
}
WaitingFor = Literal["anyone", "person", "host", "own_model"]
"""`own_model` is `host`, without the requests that nested runs have passed up."""


@dataclass(frozen=True, slots=True)
class NodeTotals:
    """A node's steps, added up."""

    started: float | None
    ended: float | None
    outcome: str | None
    waiting: int
    usage: tuple[float, ...]
    """In the order of USAGE."""


@dataclass(frozen=True)
class CallerTotals:
    """One caller's runs, added up."""

    runs: dict[str, int]
    """How many are in each state: working, waiting, unattended, interrupted, or a final status."""
    usage: Usage
    finished_nodes: int
    seconds: float


class Queries:
    """The reading half of a Store."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._run_columns = f"{', '.join(RUN_COLUMNS)}, lease_until > {database.now}"

    # Runs

    async def run(self, run_id: str) -> RunRecord:
        if runs := await self._runs("id = ?", (run_id,)):
            return runs[0]
        raise no_such_run(run_id)

    async def lease(self, run_id: str) -> Lease:
        sql = f"SELECT token, lease_until, lease_until <= {self.database.now} FROM runs WHERE id = ?"
        for token, until, has_lapsed in await self.database.read(sql, (run_id,)):
            return Lease(token, until, bool(has_lapsed))
        raise no_such_run(run_id)

    async def any_run_is_owned(self) -> bool:
        return bool(await self._runs(f"lease_until > {self.database.now}", limit=1))

    async def spec(self, run_id: str) -> Spec:
        if rows := await self.database.read("SELECT spec FROM specs WHERE run_id = ?", (run_id,)):
            return Spec.model_validate_json(rows[0][0])
        raise no_such_run(run_id)

    async def requested(self, caller: str, request_id: str | None) -> str | None:
        """The id of the run that the caller started with this request id, if any."""
        if not request_id:
            return None
        sql = "SELECT id FROM runs WHERE caller = ? AND request_id = ?"
        rows = await self.database.read(sql, (caller, request_id))
        return str(rows[0][0]) if rows else None

    async def recent_runs(
        self, *, caller: str | None = None, before: tuple[float, str] | None = None, query: str = "", limit: int = 100
    ) -> list[RunRecord]:
        """Newest first. `before` is the start and id of the last run on the previous page."""
        conditions = ["TRUE"]
        parameters: list[object] = []
        if caller is not None:
            conditions.append("caller = ?")
            parameters.append(caller)
        if before:
            conditions.append("(started, id) < (?, ?)")
            parameters.extend(before)
        if not query.strip():
            return await self._runs(" AND ".join(conditions), parameters, limit)
        search = Search(query, self.database.dialect)
        where = " AND ".join([*conditions, *search.conditions])
        sql = f"SELECT {self._run_columns} FROM {search.tables} WHERE {where} ORDER BY {search.order} LIMIT ?"
        return [RunRecord.of(row) for row in await self.database.read(sql, (*parameters, *search.parameters, limit))]

    async def runs_that_need_a_person(self, caller: str | None, limit: int) -> list[RunRecord]:
        """Those in which an approval waits, newest first. None means everyone's."""
        where = "id IN (SELECT run_id FROM steps WHERE state = 'waiting' AND role = 'approval')"
        if caller is None:
            return await self._runs(where, limit=limit)
        return await self._runs(f"{where} AND caller = ?", (caller,), limit)

    async def runs_ended_before(self, moment: float) -> list[RunRecord]:
        return await self._runs("ended < ?", (moment,))

    async def runs_with_work_left(self) -> list[RunRecord]:
        return await self._runs("status = 'running' AND idle = 0")

    async def count_runs(self) -> int:
        [(count,)] = await self.database.read("SELECT count(*) FROM runs")
        return int(count)

    async def run_list_version(self, caller: str | None) -> object:
        """A value that changes when one of the caller's runs starts, ends or is deleted. None means everyone's."""
        sql = "SELECT count(*), count(ended), max(started) FROM runs"
        if caller is None:
            return await self.database.read(sql)
        return await self.database.read(f"{sql} WHERE caller = ?", (caller,))

    async def totals_by_caller(self) -> dict[str, CallerTotals]:
        """No step is read, so this stays cheap."""
        state = (
            "CASE WHEN status <> 'running' THEN status WHEN idle <> 0 THEN 'waiting'"
            f" WHEN lease_until > {self.database.now} THEN 'working' ELSE 'unattended' END"
        )
        counts: dict[str, dict[str, int]] = defaultdict(dict)
        for caller, name, count in await self.database.read(
            f"SELECT caller, {state}, count(*) FROM runs GROUP BY 1, 2"
        ):
            counts[caller][name] = count
        sql = f"SELECT caller, sum(done), sum(seconds), {_SUM_USAGE} FROM runs GROUP BY caller ORDER BY caller"
        totals = {}
        for caller, finished_nodes, seconds, *amounts in await self.database.read(sql):
            usage = Usage(**dict(zip(USAGE, amounts, strict=True)))
            totals[caller] = CallerTotals(counts[caller], usage, finished_nodes, seconds)
        return totals

    async def sqlite_damage(self) -> str | None:
        """The first fault that SQLite's integrity check finds."""
        [(verdict,), *_] = await self.database.read("PRAGMA integrity_check(1)")
        return None if verdict == "ok" else str(verdict)

    # Steps. They come oldest first. Their inputs are large, and are read only on request.

    async def steps(self, run_id: str, *, inputs: bool = False) -> list[Step]:
        return await self._steps(run_id, "TRUE", inputs=inputs)

    async def step(self, run_id: str, node_id: str, path: str, *, inputs: bool = False) -> Step | None:
        steps = await self._steps(run_id, "node_id = ? AND path = ?", (node_id, path), inputs=inputs)
        return steps[0] if steps else None

    async def node_steps(self, run_id: str, node_id: str) -> list[Step]:
        return await self._steps(run_id, "node_id = ?", (node_id,))

    async def steers(self, run_id: str) -> list[Steer]:
        """In the order in which they were given."""
        sql = "SELECT output FROM steps WHERE run_id = ? AND node_id = ? AND role = ?"
        rows = await self.database.read(sql, (run_id, ROOT, STEER))
        return sorted((Steer.model_validate_json(row[0]) for row in rows), key=lambda steer: steer.number)

    async def node_tool_calls(self, run_id: str, node_id: str) -> list[Step]:
        return await self._steps(run_id, "node_id = ? AND role = 'tool'", (node_id,), inputs=True)

    async def finished_steps(self, run_id: str, *roles: str, inputs: bool = False) -> list[Step]:
        """The steps of these roles that ended without a failure."""
        where = f"state = 'done' AND outcome <> 'error' AND role IN ({_marks(roles)})"
        return await self._steps(run_id, where, roles, inputs=inputs)

    async def child_results(self, run_id: str, node_id: str) -> list[Step]:
        """The results of the nodes right below this one."""
        where = "role = 'result' AND state = 'done' AND node_id LIKE ? AND node_id NOT LIKE ?"
        return await self._steps(run_id, where, (f"{node_id}.%", f"{node_id}.%.%"))

    async def has_result(self, run_id: str, node_id: str) -> bool:
        sql = "SELECT 1 FROM steps WHERE run_id = ? AND node_id = ? AND path = 'result' AND state = 'done'"
        return bool(await self.database.read(sql, (run_id, node_id)))

    async def file_steps(self, run_id: str) -> list[Step]:
        """The finished steps that wrote or deleted a file."""
        return await self._steps(run_id, "files <> '' AND state = 'done'")

    async def output_file_steps(self, run_id: str) -> list[Step]:
        """As `file_steps`, without the one that wrote the inputs, which may be a great many."""
        return await self._steps(run_id, "files <> '' AND state = 'done' AND role <> 'files'")

    async def file_changes(self, run_id: str) -> list[Step]:
        """As `file_steps`, with only each one's position, end and files."""
        blanked = {"output": "''", "inputs": "''"}
        columns = ", ".join(blanked.get(name, name) for name in STEP_COLUMNS)
        sql = f"SELECT {columns} FROM steps WHERE run_id = ? AND files <> '' AND state = 'done'"
        return [Step.of(row) for row in await self.database.read(sql, (run_id,))]

    async def last_writer(self, run_id: str, name: str) -> tuple[str, str | None] | None:
        """The node that last wrote or deleted a file, and the digest that it left."""
        key = re.sub(r"[%_!]", r"!\g<0>", json.dumps(name))
        where = "files <> '' AND state = 'done' AND role <> 'files' AND files LIKE ? ESCAPE '!'"
        writers = [step for step in await self._steps(run_id, where, (f"%{key}%",)) if name in step.files]
        if not writers:
            return None
        last = max(writers, key=lambda step: step.ended or step.started)
        return last.node_id, last.files[name]

    async def count_items(self, run_id: str) -> int:
        """How many of the run's nodes count against max_items, and not max_nodes."""
        sql = "SELECT coalesce(sum(nodes), 0) FROM steps WHERE run_id = ? AND role = 'plan' AND outcome = ?"
        [(count,)] = await self.database.read(sql, (run_id, ITEMS))
        return int(count)

    async def has_file_version(self, run_id: str, digest: str) -> bool:
        return bool(await self._steps(run_id, "files <> '' AND files LIKE ?", (f"%{digest}%",), limit=1))

    async def waiting_steps(
        self, run_id: str, waiting_for: WaitingFor, *, inputs: bool = False, limit: int = NO_LIMIT
    ) -> list[Step]:
        where = f"state = 'waiting' AND {_WAITING_FOR[waiting_for]}"
        return await self._steps(run_id, where, inputs=inputs, limit=limit)

    async def count_waiting(self, run_id: str) -> tuple[int, int]:
        """How many steps wait for a person, and how many for the host."""
        sql = (
            "SELECT count(CASE WHEN role = 'approval' THEN 1 END), count(CASE WHEN role <> 'approval' THEN 1 END)"
            " FROM steps WHERE run_id = ? AND state = 'waiting'"
        )
        [(approvals, requests)] = await self.database.read(sql, (run_id,))
        return approvals, requests

    async def answered_steps(self, run_id: str, *, after: int = 0, node_id: str | None = None) -> list[Step]:
        """The steps whose outputs someone has supplied since the run's count of answers was `after`."""
        where = "answer > 0 AND answer > ?"  # The first condition lets SQLite use the partial index.
        if node_id is None:
            return await self._steps(run_id, where, (after,))
        return await self._steps(run_id, f"{where} AND node_id = ?", (after, node_id))

    async def latest_decision(self, run_id: str) -> Step | None:
        """The approval that was decided last."""
        decided = await self._steps(run_id, "answer > 0 AND role = 'approval'")
        return max(decided, key=lambda step: step.answer, default=None)

    async def has_decision(self, run_id: str, decision: str) -> bool:
        """Whether an approval has been given this very output."""
        return bool(await self._steps(run_id, "answer > 0 AND role = 'approval' AND output = ?", (decision,), limit=1))

    async def supplied_or_unfinished_steps(self, run_id: str, node_id: str | None) -> list[Step]:
        """The steps that no owner finished itself: of one node, or else of every node that has no result."""
        nodes, parameter = _node_or_unfinished(run_id, node_id)
        return await self._steps(run_id, f"(answer > 0 OR state <> 'done') AND {nodes}", (parameter,), inputs=True)

    async def node_starts(self, run_id: str, node_id: str | None) -> dict[str, float]:
        """When the first step began: of one node, or else of every node that has no result."""
        nodes, parameter = _node_or_unfinished(run_id, node_id)
        sql = f"SELECT node_id, min(started) FROM steps WHERE run_id = ? AND {nodes} GROUP BY node_id"
        return {row[0]: row[1] for row in await self.database.read(sql, (run_id, parameter))}

    async def node_totals(self, run_id: str, node_ids: Sequence[str]) -> dict[str, NodeTotals]:
        """For these nodes at least, where they have any step."""
        named = node_ids if len(node_ids) <= MOST_PARAMETERS else ()
        only_named = f"AND node_id IN ({_marks(named)})" if named else ""
        rows = await self.database.read(
            "SELECT node_id, min(CASE WHEN role IN ('result', 'override', 'files') THEN NULL ELSE started END),"
            " max(CASE WHEN role = 'result' THEN ended END), max(CASE WHEN role = 'result' THEN outcome END),"
            f" count(CASE WHEN state = 'waiting' THEN 1 END), {_SUM_USAGE}"
            f" FROM steps WHERE run_id = ? {only_named} GROUP BY node_id",
            (run_id, *named),
        )
        return {
            node_id: NodeTotals(started, ended, outcome, waiting, tuple(map(float, usage)))
            for node_id, started, ended, outcome, waiting, *usage in rows
        }

    async def call_times(self, run_id: str) -> list[tuple[float, float | None, str]]:
        """The start, end and state of each model or tool call."""
        sql = (
            "SELECT started, ended, state FROM steps"
            " WHERE run_id = ? AND (model <> '' OR role = 'tool') ORDER BY started"
        )
        return [(started, ended, state) for started, ended, state in await self.database.read(sql, (run_id,))]

    async def count_steps(self, run_id: str) -> int:
        [(count,)] = await self.database.read("SELECT count(*) FROM steps WHERE run_id = ?", (run_id,))
        return int(count)

    async def _runs(self, where: str, parameters: Row = (), limit: int = NO_LIMIT) -> list[RunRecord]:
        sql = f"SELECT {self._run_columns} FROM runs WHERE {where} ORDER BY started DESC, id DESC LIMIT ?"
        return [RunRecord.of(row) for row in await self.database.read(sql, (*parameters, limit))]

    async def _steps(
        self, run_id: str, where: str, parameters: Row = (), *, inputs: bool = False, limit: int = NO_LIMIT
    ) -> list[Step]:
        columns = ", ".join(name if inputs or name != "inputs" else "''" for name in STEP_COLUMNS)
        sql = f"SELECT {columns} FROM steps WHERE run_id = ? AND ({where}) ORDER BY started, node_id, path LIMIT ?"
        steps = [Step.of(row) for row in await self.database.read(sql, (run_id, *parameters, limit))]
        if inputs:
            texts = await self._texts(run_id, {digest for step in steps for digest in digests(step.inputs)})
            for step in steps:
                step.inputs = unpack(step.inputs, texts)
        return steps

    async def _texts(self, run_id: str, wanted: Collection[str]) -> dict[str, str]:
        """The pieces of prompts that steps share, by digest."""
        texts: dict[str, str] = {}
        keys = list(wanted)
        for start in range(0, len(keys), MOST_PARAMETERS):
            some = keys[start : start + MOST_PARAMETERS]
            sql = f"SELECT digest, body FROM texts WHERE run_id = ? AND digest IN ({_marks(some)})"
            for digest, body in await self.database.read(sql, (run_id, *some)):
                texts[digest] = body
        return texts


def no_such_run(run_id: str) -> NotFound:
    return NotFound(f"Run {run_id[:100]!r} was not found. get_trace without a run_id lists the runs.")


def _node_or_unfinished(run_id: str, node_id: str | None) -> tuple[str, str]:
    """A condition on steps, and its one parameter."""
    if node_id is None:
        return _HAS_NO_RESULT, run_id
    return "node_id = ?", node_id


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
