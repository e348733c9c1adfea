"""The interface that SQLite and PostgreSQL both give the store."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from roma_engine.errors import StoreError

Row = Sequence[Any]


class Disconnected(StoreError):
    """The database server went away. A commit that was under way may or may not have taken effect."""


class Transaction(Protocol):
    async def execute(self, sql: str, parameters: Row = ()) -> Sequence[Row]: ...

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    async def announce(self, run_id: str) -> None:
        """Tell other processes, on commit, that this run's state has changed."""


class Database(Protocol):
    """Parameters are written `?`. Every fault of the database is raised as a StoreError."""

    now: str
    """SQL for the time in seconds, on the one clock that all processes share."""

    last_outage: float
    """When this process last failed to reach it, on the event loop's clock."""

    async def read(self, sql: str, parameters: Row = ()) -> Sequence[Row]: ...

    def transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """Commits or rolls back whole, even if the task is cancelled. Refused once the format is a newer release's."""

    async def listen(self, changed: Callable[[str | None], None]) -> None:
        """Report, until cancelled, the runs that other processes announce. None means that any may have changed."""
