"""Knowing, exactly, when every branch of a run is waiting for someone."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio


class Activity:
    """Counts the branches that can advance. `on_change` hears when the count reaches zero, and when it leaves it."""

    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self._busy = 1
        self._on_change = on_change

    @property
    def idle(self) -> bool:
        return not self._busy

    @property
    def busy(self) -> int:
        return self._busy

    def park(self) -> None:
        self._busy -= 1
        if not self._busy:
            self._on_change(True)

    def wake(self) -> None:
        self._busy += 1
        if self._busy == 1:
            self._on_change(False)

    @asynccontextmanager
    async def branches(self) -> AsyncIterator[Callable[[Callable[[], Awaitable[None]]], None]]:
        """A task group whose parent does not count as busy while it waits for its children."""
        fork = Fork(self)

        def start(work: Callable[[], Awaitable[None]]) -> None:
            fork.enter()
            tasks.start_soon(branch, work)

        async def branch(work: Callable[[], Awaitable[None]]) -> None:
            await work()
            fork.leave()

        async with anyio.create_task_group() as tasks:
            fork.enter()
            yield start
            fork.leave()


class Fork:
    """Branches of one branch. The first inherits its place in the count, and the last hands it back."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._open = 0

    def enter(self) -> None:
        if self._open:
            self._activity.wake()
        self._open += 1

    def leave(self) -> None:
        self._open -= 1
        if self._open:
            self._activity.park()


class Gate:
    """An event for which branches wait without counting as busy."""

    def __init__(self) -> None:
        self._opened = anyio.Event()
        self._waiting: list[Activity] = []

    async def wait(self, activity: Activity) -> None:
        self._waiting.append(activity)
        activity.park()
        try:
            await self._opened.wait()
        finally:
            if not self._opened.is_set():
                self._waiting.remove(activity)
                activity.wake()

    def open(self) -> None:
        for activity in self._waiting:
            activity.wake()
        self._opened.set()
