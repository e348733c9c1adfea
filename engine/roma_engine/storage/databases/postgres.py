"""A team's database: PostgreSQL, with the tables in a schema of their own."""

import logging
import math
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any, Self
from urllib.parse import urlsplit

import anyio
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from roma_engine.errors import StoreError
from roma_engine.storage.database import Dialect, Disconnected, Row, Space, Transaction
from roma_engine.storage.databases.schema import (
    APPLICATION_ID,
    MIGRATIONS,
    Migration,
    latest_format,
    refuse_newer,
    upgrade,
)
from roma_engine.text.strings import scrub

OUTAGE_SECONDS = 30  # How long a statement waits for a server that is restarting.
RETRY_SECONDS = 0.25
MOST_CONNECTIONS = 6  # For each process, beside the one that listens.
CHANNEL = "roma"
NOTICE_CHARACTERS = 1000  # PostgreSQL refuses a notification of 8,000 bytes or more.
# A URL may change these. They bound the wait for a server that has vanished without closing its connections.
_DEFAULTS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 10, "application_name": "roma-mcp"}
# The timeouts keep a process that is frozen in mid-transaction from holding its locks.
_SESSION = "SET search_path = roma; SET idle_in_transaction_session_timeout = '30s'; SET statement_timeout = '120s'"
# The SQLSTATE prefixes of errors that go away: lost connections, deadlocks, shutdowns and idle timeouts.
_TRANSIENT_STATES = ("08", "40", "57P", "25P03")
_EXAMPLE = "Write it as postgresql://user:password@host:5432/database, and percent-encode any of @/?#% in the password."
Connection = psycopg.AsyncConnection[Any]

# The pool would warn of every attempt to reconnect. Callers get the cause as a StoreError, with the password removed.
logging.getLogger("psycopg.pool").setLevel(logging.ERROR)


class Session:
    """One connection, as a Transaction."""

    def __init__(self, connection: Connection) -> None:
        self._cursor = psycopg.AsyncRawCursor(connection)

    async def execute(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        rows: Sequence[Row] = []
        with anyio.CancelScope(shield=True):  # Cancelling a statement would leave the connection unusable.
            await self._cursor.execute(_number_placeholders(sql), _storable_row(parameters) or None)
            while self._cursor.nextset():  # Of several statements, the last gives the rows.
                pass
            if self._cursor.rownumber is not None:
                rows = await self._cursor.fetchall()
        return rows

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None:
        if len(rows) == 1:  # Quicker than the pipeline that executemany uses.
            await self.execute(sql, rows[0])
        else:
            await self._cursor.executemany(_number_placeholders(sql), map(_storable_row, rows))

    async def announce(self, run_id: str) -> None:
        await self.execute("SELECT pg_notify(?, ?)", (CHANNEL, run_id[:NOTICE_CHARACTERS]))


class Postgres:
    """A pool of connections, opened as they are needed. A statement waits for a server that is restarting."""

    dialect: Dialect = "postgres"
    now = "date_part('epoch', clock_timestamp())"
    last_outage = -math.inf
    space = Space()

    def __init__(self, url: str, latest: int) -> None:
        given = _parse_url(url)
        self.place = f"{given.get('host', 'localhost')}:{given.get('port', 5432)}/{given.get('dbname', '')}"
        self._latest_format = latest
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8", "autocommit": True}
        self._connect_error: psycopg.Error | None = None
        self._connection_class = _connection_class(self._note_connect)
        # The pool's own retries back off for minutes, so they are off. Each request for a connection tries again.
        self._pool = AsyncConnectionPool(
            connection_class=self._connection_class,
            kwargs=self._options,
            min_size=0,
            max_size=MOST_CONNECTIONS,
            reconnect_timeout=0,
            open=False,
        )
        # Tasks queue here, in order and without a time limit, so a wait in the pool is always a wait for the server.
        self._slots = anyio.Semaphore(MOST_CONNECTIONS, fast_acquire=True)

    async def read(self, sql: str, parameters: Row = ()) -> Sequence[Row]:
        async with self._session(sql, parameters) as (_, rows):
            return rows

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Session]:
        # A newer release may have upgraded the database since this process opened it. Reading the format also locks
        # its table until the commit, which makes an upgrade wait for this transaction.
        async with self._transaction("BEGIN; SELECT version FROM format") as (session, rows):
            [(found,)] = rows
            refuse_newer(found, self._latest_format, self.place)
            yield session

    async def listen(self, changed: Callable[[str | None], None]) -> None:
        while True:
            with suppress(psycopg.Error):  # The next read or write reports the error.
                connection = await self._connection_class.connect(**self._options)
                try:
                    await connection.execute(f"LISTEN {CHANNEL}")
                    changed(None)  # Notifications were missed while there was no connection.
                    async for notice in connection.notifies():
                        changed(notice.payload)
                finally:
                    await connection.close()
            await anyio.sleep(RETRY_SECONDS)

    async def prepare(self, name: str, statements: Sequence[str]) -> None:
        """Create the tables of an optional feature, unless the table `name` exists."""
        async with self.schema_transaction() as session:
            refuse_newer(await self.read_format(session), self._latest_format, self.place)
            if not await _has_table(session, name):
                for statement in statements:
                    await session.execute(self.in_dialect(statement))

    # What schema.upgrade needs

    @asynccontextmanager
    async def schema_transaction(self) -> AsyncIterator[Session]:
        # A migration of a large table may be slow, and so may the wait for another process's.
        async with self._transaction("BEGIN; SET LOCAL statement_timeout = 0") as (session, _):
            await session.execute("SELECT pg_advisory_xact_lock(?)", (APPLICATION_ID,))
            # IF NOT EXISTS would need the right to create schemas even when this one exists.
            if not await session.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'roma'"):
                await session.execute("CREATE SCHEMA roma")
            yield session

    async def read_format(self, transaction: Transaction) -> int:
        if not await _has_table(transaction, "format"):
            return 0
        [(found,)] = await transaction.execute("SELECT version FROM format")
        return int(found)

    async def write_format(self, transaction: Transaction, number: int) -> None:
        if number == 1:
            await transaction.execute("CREATE TABLE format AS SELECT 1 AS version")
        else:
            await transaction.execute("UPDATE format SET version = ?", (number,))

    async def block_writers(self, transaction: Transaction) -> None:
        await transaction.execute("LOCK TABLE format IN ACCESS EXCLUSIVE MODE")

    async def back_up(self, number: int) -> None:
        """A server's backups are left to its administrator."""

    def in_dialect(self, statement: str) -> str:
        """Make text columns sort by code point, as they do in SQLite."""
        if not statement.lstrip().startswith(("CREATE TABLE", "ALTER TABLE")):
            return statement
        return re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', statement)

    # Connections

    @asynccontextmanager
    async def _transaction(self, begin: str) -> AsyncIterator[tuple[Session, Sequence[Row]]]:
        async with self._session(begin) as (session, rows):
            with anyio.CancelScope(shield=True), self._translate_errors():
                yield session, rows
                await session.execute("COMMIT")

    @asynccontextmanager
    async def _session(self, sql: str, parameters: Row = ()) -> AsyncIterator[tuple[Session, Sequence[Row]]]:
        """A connection on which a first statement has just succeeded, and that statement's rows.

        The statement is repeated during an outage, so it must be harmless to repeat.
        """
        deadline = anyio.current_time() + OUTAGE_SECONDS
        async with self._slots:
            while True:
                try:
                    with self._translate_errors():
                        connection, session, rows = await self._start_session(sql, parameters)
                    break
                except Disconnected:
                    if anyio.current_time() >= deadline:
                        raise
                    self.last_outage = anyio.current_time()
            try:
                yield session, rows
            finally:
                await self._release(connection)

    async def _start_session(self, sql: str, parameters: Row) -> tuple[Connection, Session, Sequence[Row]]:
        connection = await self._acquire()
        try:
            session = Session(connection)
            return connection, session, await session.execute(sql, parameters)
        except BaseException:
            await self._release(connection)
            raise

    async def _acquire(self) -> Connection:
        """A connection from the pool, or the error that keeps the pool from opening one."""
        while True:
            await anyio.lowlevel.checkpoint_if_cancelled()
            # anyio repeats a cancellation at every await, which would interrupt the pool's own clean-up.
            with anyio.CancelScope(shield=True), suppress(PoolTimeout):
                return await self._pool.getconn(timeout=RETRY_SECONDS)
            if self._connect_error:
                raise self._connect_error.with_traceback(None)

    async def _release(self, connection: Connection) -> None:
        """The pool rolls back an open transaction, and replaces a broken connection."""
        with anyio.CancelScope(shield=True):
            await self._pool.putconn(connection)

    def _note_connect(self, error: psycopg.Error | None) -> None:
        self._connect_error = error

    async def _check_server(self) -> None:
        """Connect once without the pool, so that a wrong address is reported at once and not waited for."""
        with self._translate_errors():
            async with await self._connection_class.connect(**self._options) as connection:
                [(encoding,)] = await Session(connection).execute("SHOW server_encoding")
        if encoding != "UTF8":
            raise StoreError(f"The database {self.place} is in {encoding}. Create one with the encoding UTF8.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            message = scrub(error.diag.message_primary or str(error), [self._options.get("password", "")])
            first_line = message.partition("\n")[0]
            problem = f"Cannot use the database {self.place}: {first_line}."
            if _is_transient(error):
                raise Disconnected(f"{problem} Check that the server is running and the URL is right.") from None
            raise StoreError(f"{problem} Check its space and the user's rights.") from None


def _connection_class(note_connect: Callable[[psycopg.Error | None], None]) -> type[Connection]:
    """Connections that set up their session, and report how each attempt to connect went. The pool only logs that."""

    class ReportingConnection(Connection):
        @classmethod
        async def connect(cls, *arguments: Any, **options: Any) -> Self:
            try:
                connection = await super().connect(*arguments, **options)
                connection.adapters.register_loader("numeric", _NumberLoader)
                with anyio.CancelScope(shield=True):
                    await connection.execute(_SESSION)
            except psycopg.Error as error:
                note_connect(error)
                raise
            note_connect(None)
            return connection

    return ReportingConnection


class _NumberLoader(Loader):
    """Sums come back as plain numbers, as they do from SQLite, and not as Decimals."""

    def load(self, data: Buffer) -> float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


def _is_transient(error: psycopg.Error) -> bool:
    if error.sqlstate:
        return error.sqlstate.startswith(_TRANSIENT_STATES)
    return isinstance(error, psycopg.OperationalError)  # A failure to connect has no SQLSTATE.


async def _has_table(transaction: Transaction, name: str) -> bool:
    sql = "SELECT 1 FROM pg_tables WHERE schemaname = 'roma' AND tablename = ?"
    return bool(await transaction.execute(sql, (name,)))


def _parse_url(url: str) -> dict[str, Any]:
    """The URL's options. A malformed one is refused here, because libpq's own errors would quote the password."""
    with suppress(ValueError, psycopg.Error):
        # After a bare @ or / in a password, libpq takes the rest of the password for the host or the port.
        is_password_encoded = url.count("@") == urlsplit(url).netloc.count("@") <= 1
        if url.startswith(("postgresql://", "postgres://")) and is_password_encoded:
            options = conninfo_to_dict(url)
            if re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
                return dict(options)
    raise StoreError(f"The database's URL is not a PostgreSQL one. {_EXAMPLE}")


@lru_cache(1000)
def _number_placeholders(sql: str) -> str:
    """Write each `?` outside a string literal as $1, $2 and so on."""
    numbers = count(1)

    def replace(match: re.Match[str]) -> str:
        return f"${next(numbers)}" if match[0] == "?" else match[0]

    return re.sub(r"'[^']*'|\?", replace, sql)


def _storable_row(parameters: Row) -> list[Any]:
    return [_storable(value) for value in parameters]


def _storable(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")  # PostgreSQL's text cannot hold NUL.
    if isinstance(value, bool):
        return int(value)  # Flags are stored as numbers, as in SQLite.
    return value


@asynccontextmanager
async def open_postgres(url: str, migrations: Sequence[Migration] = MIGRATIONS) -> AsyncIterator[Postgres]:
    """Open a database that exists. Its tables are created if it has none, and upgraded if they are older."""
    database = Postgres(url, latest_format(migrations))
    await database._check_server()
    try:
        await database._pool.open()
        await upgrade(database, migrations)
        yield database
    finally:
        with anyio.CancelScope(shield=True):
            await database._pool.close()
