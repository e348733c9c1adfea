"""The owner's side of a leaf: send it to the workers, and wait for what becomes of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio

from roma_engine.errors import Failure, Interruption
from roma_engine.loop.execute import perform
from roma_engine.models.protocol import Host
from roma_engine.runtime.journal import Wait
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.database import Disconnected
from roma_engine.values.tasks import Brief, Result
from roma_server.cluster.queues import LEAVES, Report, enqueue, reports_of

LOOK_SECONDS = 2  # In case a notification is lost.


@dataclass
class _Leaf:
    brief: Brief
    sent: bool = False
    report: Report | None = None
    awaited: list[str] = field(default_factory=list)
    """The steps that it waits for while its worker keeps a call alive."""
    changed: anyio.Event = field(default_factory=anyio.Event)


class Dispatch:
    """A leaf outlives its run's owner. The next owner finds it in flight, or has it replayed from its steps."""

    def __init__(self) -> None:
        self._leaves: dict[str, _Leaf] = {}

    async def delegate(self, at: Place, brief: Brief) -> Result:
        run, subtask = at.run, brief.task.subtask
        if subtask.arguments is None and isinstance(run.model(subtask.kind, "executor"), Host):
            return await perform(at, brief)  # A worker could only hand the request back.
        while not run.journal.halted:
            report = await self._send(at, brief)
            if report.result:
                return report.result
            if report.failure:
                raise Failure(*report.failure)
            if report.interruption:
                run.journal.halt(Interruption(*report.interruption))
                run.services.store.wake(reports_of(run.id))
            elif report.awaited:
                await _park(run, report.awaited, anyio.Event(), keeps_run=False)
        run.activity.park()
        await anyio.sleep_forever()
        raise AssertionError

    async def _send(self, at: Place, brief: Brief) -> Report:
        run = at.run
        leaf = self._leaves[at.id] = _Leaf(brief)
        run.services.store.wake(reports_of(run.id))
        try:
            while not (leaf.report or run.journal.halted):
                leaf.changed = anyio.Event()
                if not (leaf.awaited and await _park(run, leaf.awaited, leaf.changed, keeps_run=True)):
                    await leaf.changed.wait()
        finally:
            del self._leaves[at.id]
        return leaf.report or Report()

    async def attend(self, run: Run) -> None:
        """Exchange leaves for reports, many in one commit, until cancelled."""
        while True:
            signal = run.services.store.signal(reports_of(run.id))
            if run.journal.halted:
                for leaf in self._leaves.values():
                    leaf.changed.set()
            elif self._leaves:
                try:
                    await self._exchange(run)
                except Disconnected:  # Reports may have been lost. Sending a leaf again repeats no call.
                    for leaf in self._leaves.values():
                        leaf.sent = False
                    continue
            await signal.wait(LOOK_SECONDS)

    async def _exchange(self, run: Run) -> None:
        out = {key: leaf for key, leaf in self._leaves.items() if leaf.sent}
        new = {key: leaf for key, leaf in self._leaves.items() if not leaf.sent}
        async with run.services.store.database.transaction() as transaction:
            news = await transaction.execute(
                "WITH over AS (DELETE FROM leaves WHERE run_id = ? AND report IS NOT NULL"
                " AND EXISTS (SELECT 1 FROM runs WHERE runs.id = ? AND runs.token = ?) RETURNING id, report, awaited)"
                " SELECT * FROM over UNION ALL"
                " SELECT id, report, awaited FROM leaves WHERE run_id = ? AND report IS NULL AND awaited IS NOT NULL",
                (run.id, run.id, run.journal.run.token, run.id),
            )
            if new:
                added = await transaction.execute(
                    "INSERT INTO leaves (run_id, id, brief) SELECT ?, * FROM unnest(?::text[], ?::text[])"
                    " ON CONFLICT DO NOTHING RETURNING id",
                    (run.id, list(new), [leaf.brief.model_dump_json(exclude_defaults=True) for leaf in new.values()]),
                )
                # The longest chains go first, and a run's hundredth leaf goes after another run's first.
                keys = sorted((key for (key,) in added), key=lambda key: -new[key].brief.task.rank)
                await enqueue(transaction, LEAVES, [(n, (run.id, key)) for n, key in enumerate(keys, len(out) + 1)])
        for leaf in new.values():
            leaf.sent = True
        for key, report, awaited in news:
            # A report that is older than its leaf's sending was meant for an earlier owner.
            if known := out.get(key) or (None if report else new.get(key)):
                state = Report.model_validate_json(report) if report else None, json.loads(awaited or "[]")
                if state != (known.report, known.awaited):
                    known.report, known.awaited = state
                    known.changed.set()


async def _park(run: Run, step_ids: Sequence[str], woken: anyio.Event, *, keeps_run: bool) -> bool:
    """Count as waiting for these steps until one is answered, or `woken` is set. False if one already is."""
    journal = run.journal
    if any(map(journal.done, step_ids)):
        return False
    journal.waits.update(dict.fromkeys(step_ids, Wait(keeps_run, woken)))
    run.activity.park()
    try:
        await woken.wait()
    finally:
        run.activity.wake()
        for step_id in step_ids:
            if not journal.waits.pop(step_id, None):  # Its delivery has woken this branch too.
                run.activity.park()
    return True
