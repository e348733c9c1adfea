"""The calls that changed the world outside. A run shares this list with its reruns, which together are a family.

A row is stored before its call goes out, so two runs that want the same call at once cannot both miss the other's.
"""

import json
from dataclasses import dataclass

from roma_engine.storage.database import Database, Row, Transaction
from roma_engine.storage.records import digests, unpack
from roma_engine.storage.writer import StepWriter
from roma_engine.support.json_values import call_key
from roma_engine.text.strings import shorten

LONGEST_CALL = 300
_INSERT = "INSERT INTO writes VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_ONE_ROW = "run_id = ? AND made_in = ? AND node_id = ? AND path = ?"
_FORMAT_1_TOOLKITS = (
    "files", "documents", "data", "code", "calculator", "web", "results", "tools", "binance", "coingecko", "defillama",
    "arkham",
)  # fmt: skip


@dataclass(frozen=True)
class Write:
    made_in: str
    """The run that made it. A rerun has copies of earlier runs' rows, which outlive those runs."""
    node_id: str
    path: str
    call: str
    """The tool and its arguments, shortened."""
    output: str = ""
    """Empty while it is unknown whether the call took effect."""


def call_in_brief(name: str, arguments: object) -> str:
    return shorten(f"{name} {json.dumps(arguments, ensure_ascii=False)}", LONGEST_CALL)


class Writes:
    def __init__(self, database: Database, writer: StepWriter) -> None:
        self._database = database
        self._writer = writer

    async def announce(self, family: str, key: str, write: Write) -> None:
        row = (write.made_in, write.made_in, write.node_id, write.path, family, key, write.call, "")
        async with self._database.transaction() as transaction:
            await transaction.execute(_INSERT, row)

    async def withdraw(self, write: Write) -> None:
        async with self._database.transaction() as transaction:
            await transaction.execute(f"DELETE FROM writes WHERE {_ONE_ROW}", _position(write))

    def queue_outcome(self, write: Write, output: str | None) -> None:
        """In the commit that records the call's step. None means that the call had no effect."""
        if output is None:
            self._writer.queue_statement(f"DELETE FROM writes WHERE {_ONE_ROW}", _position(write))
        else:
            self._writer.queue_statement(f"UPDATE writes SET output = ? WHERE {_ONE_ROW}", (output, *_position(write)))

    async def inherit(self, run_id: str, earlier_id: str) -> None:
        sql = (
            "INSERT INTO writes SELECT ?, made_in, node_id, path, family, call_key, call, output FROM writes"
            " WHERE run_id = ? ON CONFLICT DO NOTHING"
        )
        async with self._database.transaction() as transaction:
            await transaction.execute(sql, (run_id, earlier_id))

    async def of_call(self, family: str, key: str) -> list[Write]:
        return await self._select("family = ? AND call_key = ?", (family, key))

    async def of_other_runs_or_node(self, family: str, key: str, run_id: str, node_id: str) -> list[Write]:
        """As `of_call`, without those of the run's other nodes, of which there may be thousands."""
        where = "family = ? AND call_key = ? AND (made_in <> ? OR node_id = ?)"
        return await self._select(where, (family, key, run_id, node_id))

    async def nearest(self, family: str, node_id: str, most: int) -> list[Write]:
        """The node's own, then those below it, then any."""
        found = await self._select("family = ? AND node_id = ?", (family, node_id), most)
        if len(found) < most:
            found += await self._select("family = ? AND node_id LIKE ?", (family, f"{node_id}.%"), most)
        if len(found) < most:
            found += await self._select("family = ?", (family,), most)
        return list(dict.fromkeys(found))[:most]

    async def _select(self, where: str, parameters: Row, limit: int = 1000) -> list[Write]:
        sql = (
            f"SELECT made_in, node_id, path, max(call), max(output) FROM writes WHERE {where}"
            " GROUP BY node_id, path, made_in ORDER BY node_id, path, made_in LIMIT ?"
        )
        return [Write(*row) for row in await self._database.read(sql, (*parameters, limit))]


def _position(write: Write) -> Row:
    return write.made_in, write.made_in, write.node_id, write.path


async def list_format_1_calls(transaction: Transaction) -> None:
    """Format 1 did not record which calls were writes. So every call that an MCP server answered is listed."""
    sql = "SELECT run_id, node_id, path FROM steps WHERE role = 'tool' AND state = 'done' AND outcome = ''"
    for position in await transaction.execute(sql):
        run_id, node_id, path = position
        sql = "SELECT inputs, output FROM steps WHERE run_id = ? AND node_id = ? AND path = ?"
        [(packed, output)] = await transaction.execute(sql, position)
        texts = {}
        for digest in digests(packed):
            sql = "SELECT body FROM texts WHERE run_id = ? AND digest = ?"
            [(texts[digest],)] = await transaction.execute(sql, (run_id, digest))
        call = json.loads(unpack(packed, texts))
        outcome = json.loads(output)
        if outcome.get("is_error") or call["tool"].partition("__")[0] in _FORMAT_1_TOOLKITS:
            continue
        key = call_key(call["tool"], call["arguments"])
        brief = call_in_brief(call["tool"], call["arguments"])
        said = json.dumps({"text": shorten(outcome["text"], LONGEST_CALL)})
        await transaction.execute(_INSERT, (run_id, run_id, node_id, path, run_id, key, brief, said))
