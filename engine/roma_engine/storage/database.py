"""The interface that SQLite and PostgreSQL both give the store."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

from roma_engine.errors import StoreError

Row = Sequence[Any]
Dialect = Literal["sqlite", "postgres"]


class Disconnected(StoreError):
    """The database server went away. A commit that was under way may or may not have taken effect."""


class Transaction(Protocol):
    async def execute(self, sql: str, parameters: Row = ()) -> Sequence[Row]: ...

    async def execute_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    async def announce(self, run_id: str) -> None:
        """Tell other processes, on commit, that this run's state has changed."""


class Space:
    """The room on a database's disk. A database server sees to its own, so here there is nothing to do."""

    shortage: str | None = None
    """What to tell the user, from the moment that a write finds no room until `reserve` is called again."""

    async def reserve(self) -> None:
        """Hold some room back, for when the disk fills up."""

    async def make_room_to_delete(self) -> None:
        """If the disk is full, give up what was held back for deleting."""

    async def delete_gradually(self, tables: Sequence[str], run_id: str) -> None:
        """Delete a run's rows where there is no room to do so in one transaction."""

    async def erase(self, run_ids: Sequence[str], *, is_in_use: bool) -> list[str]:
        """Free the room of these deleted runs, and leave none of their text. Returns what fell short."""
        return []


class Database(Protocol):
    """Parameters are written `?`. Every fault of the database is raised as a StoreError."""

    dialect: Dialect
    now: str
    """SQL for the time in seconds, on the one clock that all processes share."""

    last_outage: float
    """When this process last failed to reach it, on the event loop's clock."""

    @property
    def space(self) -> Space: ...

    async def read(self, sql: str, parameters: Row = ()) -> Sequence[Row]: ...

    def transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """Commits or rolls back whole, even if the task is cancelled. Refused once the format is a newer release's."""

    async def listen(self, changed: Callable[[str | None], None]) -> None:
        """Report, until cancelled, the runs that other processes announce. None means that any may have changed."""
