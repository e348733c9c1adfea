"""A team's database: PostgreSQL, with the tables in a schema of their own."""

import math
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import anyio
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict

from roma_engine.errors import StoreError
from roma_engine.storage.database import Disconnected, Row
from roma_engine.storage.records import SCHEMA, VERSION
from roma_engine.storage.sqlite import APPLICATION_ID, refuse_newer
from roma_engine.text.strings import scrub

OUTAGE_SECONDS = 30  # How long a statement waits for a server that is restarting.
RETRY_SECONDS = 0.25
MOST_CONNECTIONS = 6  # For each process, beside the one that listens.
CHANNEL = "roma"
# A URL may change these. They bound the wait for a server that has vanished without closing its connections.
_DEFAULTS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 10, "application_name": "roma-mcp"}
# A process that is frozen in mid-transaction must not keep its locks.
_SESSION = "SET search_path = roma; SET idle_in_transaction_session_timeout = '30s'; SET statement_timeout = '120s'"
_EXAMPLE = "Write it as postgresql://user:password@host:5432/database, and percent-encode any of @/?#% in the password."
Connection = psycopg.AsyncConnection[Any]


class Session:
    """One connection, as a Transaction."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._cursor = psycopg.AsyncRawCursor(connection)

    async def execute(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        rows: Sequence[Row] = []
        with anyio.CancelScope(shield=True):  # A statement that is cut short would cost the connection.
            await self._cursor.execute(_numbered(sql), _storable(parameters) or None)
            if self._cursor.rownumber is not None:
                rows = await self._cursor.fetchall()
        return rows

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None:
        if len(rows) == 1:  # Quicker than a pipeline.
            await self.execute(sql, rows[0])
        else:
            await self._cursor.executemany(_numbered(sql), map(_storable, rows))

    async def announce(self, run_id: str) -> None:
        await self.execute("SELECT pg_notify(?, ?)", (CHANNEL, run_id[:1000]))


class Postgres:
    """Connections are opened as they are needed, so that the first statement after a restart finds the server."""

    now = "date_part('epoch', clock_timestamp())"
    last_outage = -math.inf

    def __init__(self, url: str) -> None:
        given = _parse(url)
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}
        self.place = f"{given.get('host', 'localhost')}:{given.get('port', 5432)}/{given.get('dbname', '')}"
        self._idle: list[Session] = []
        self._room = anyio.Semaphore(MOST_CONNECTIONS, fast_acquire=True)
        self._patience = 0  # A wrong address is reported at once. Only a server that has answered is waited for.

    async def read(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        async with self._session(sql, parameters) as (_, rows):
            return rows

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Session]:
        async with self._session("BEGIN") as (session, _):
            with anyio.CancelScope(shield=True), self._explained():
                yield session
                await session.execute("COMMIT")

    async def listen(self, changed: Callable[[str | None], None]) -> None:
        while True:
            with suppress(psycopg.Error):  # Whoever next reads or writes reports a fault.
                connection = await self._connect()
                try:
                    await connection.execute(f"LISTEN {CHANNEL}")
                    changed(None)  # Nothing was heard while there was no connection.
                    async for notice in connection.notifies():
                        changed(notice.payload)
                finally:
                    await connection.close()
            await anyio.sleep(RETRY_SECONDS)

    async def prepare(self, name: str, statements: Sequence[str]) -> None:
        """Run the statements, unless the table `name` exists. Processes that start together take turns."""
        async with self.transaction() as session:
            await session.execute("SELECT pg_advisory_xact_lock(?)", (APPLICATION_ID,))
            sql = "SELECT 1 FROM pg_tables WHERE schemaname = 'roma' AND tablename = ?"
            if not await session.execute(sql, (name,)):
                if not await session.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'roma'"):
                    await session.execute("CREATE SCHEMA roma")
                for statement in statements:
                    await session.execute(statement.replace(" TEXT", ' TEXT COLLATE "C"'))  # Sort as SQLite does.

    @asynccontextmanager
    async def _session(self, sql: str, parameters: Row = ()) -> AsyncIterator[tuple[Session, Sequence[Row]]]:
        """A connection on which a first statement, which must be harmless to repeat, has just succeeded."""
        deadline = anyio.current_time() + self._patience
        await anyio.lowlevel.checkpoint_if_cancelled()
        async with self._room:
            while True:
                session = None
                try:
                    with self._explained():
                        session = self._idle.pop() if self._idle else Session(await self._connect())
                        rows = await session.execute(sql, parameters)
                    break
                except StoreError as error:
                    await self._put_back(session)
                    if not isinstance(error, Disconnected) or anyio.current_time() >= deadline:
                        raise
                self.last_outage = anyio.current_time()
                await anyio.sleep(0 if self._idle else RETRY_SECONDS)
            try:
                yield session, rows
            finally:
                await self._put_back(session)

    async def _put_back(self, session: Session | None) -> None:
        if session and session.connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self._idle.append(session)
        elif session:
            with suppress(psycopg.Error):
                await session.execute("ROLLBACK")
            await session.connection.close()

    async def _connect(self) -> Connection:
        connection = await psycopg.AsyncConnection.connect(autocommit=True, **self._options)
        connection.adapters.register_loader("numeric", _Number)
        with anyio.CancelScope(shield=True):
            await connection.execute(_SESSION)
        return connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            said = scrub(error.diag.message_primary or str(error), [self._options.get("password", "")])
            state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
            # Lost connections, deadlocks, shutdowns and idle timeouts all pass.
            passing = state.startswith(("08", "40", "57P", "25P03"))
            remedy = "that the server is running and the URL is right" if passing else "its space and the user's rights"
            raise (Disconnected if passing else StoreError)(
                f"Cannot use the database {self.place}: {said.partition(chr(10))[0]}. Check {remedy}."
            ) from None


class _Number(Loader):
    """Sums come back as plain numbers, as they do from SQLite."""

    def load(self, data: Buffer) -> float:
        return float(text) if b"." in (text := bytes(data)) else int(text)


def _parse(url: str) -> dict[str, Any]:
    """libpq's complaints quote the URL, and it takes what follows a bare @ or / in a password for the host."""
    with suppress(ValueError, psycopg.Error):
        parts = urlsplit(url)
        if url.startswith(("postgresql://", "postgres://")) and url.count("@") == parts.netloc.count("@") <= 1:
            given = conninfo_to_dict(url)
            if re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
                return dict(given)
    raise StoreError(f"The database's URL is not a PostgreSQL one. {_EXAMPLE}")


@lru_cache(1000)
def _numbered(sql: str) -> str:
    numbers = count(1)
    return re.sub(r"'[^']*'|\?", lambda match: f"${next(numbers)}" if match[0] == "?" else match[0], sql)


def _storable(parameters: Row) -> list[Any]:
    """PostgreSQL's text cannot hold NUL, and flags are stored as numbers."""
    return [
        value.replace("\0", "\ufffd") if isinstance(value, str) else int(value) if isinstance(value, bool) else value
        for value in parameters
    ]


@asynccontextmanager
async def open_postgres(url: str) -> AsyncIterator[Postgres]:
    """Open a database that exists, creating the tables if it has none."""
    database = Postgres(url)
    try:
        [(encoding,)] = await database.read("SHOW server_encoding")
        if encoding != "UTF8":
            raise StoreError(f"The database {database.place} is in {encoding}. Create one with the encoding UTF8.")
        await database.prepare("format", (*SCHEMA, f"CREATE TABLE format AS SELECT {VERSION} AS version"))
        [(version,)] = await database.read("SELECT version FROM format")
        refuse_newer(version, database.place)
        database._patience = OUTAGE_SECONDS
        yield database
    finally:
        for session in database._idle:
            await session.connection.close()
