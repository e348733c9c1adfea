"""Bounds on calls in flight, shared by all runs in a process."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import count

import anyio

from roma_engine.models.throttle import Throttle

LONG_LINE = 200


class Slots:
    """A free slot goes to the run that holds the fewest, and there to the longest remaining chain."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._held: Counter[str] = Counter()
        self._queues: dict[str, list[tuple[int, int, anyio.Event]]] = {}
        self._caps: dict[str, int] = {}
        self._gone: set[anyio.Event] = set()
        self._arrivals = count()
        self._lines: dict[Throttle, Slots] = defaultdict(lambda: Slots(1))

    async def take(self, run_id: str, rank: int, cap: int) -> Callable[[], None]:
        """Wait for a slot, of which the run may hold `cap`. Returns what frees it; a second call does nothing."""
        granted, held = anyio.Event(), True

        def free() -> None:
            nonlocal held
            if held:
                held = False
                self._free += 1
                self._held -= Counter([run_id])
                self._grant()

        heapq.heappush(self._queues.setdefault(run_id, []), (-rank, next(self._arrivals), granted))
        self._caps[run_id] = cap
        try:
            # Calls that became ready in the same instant all get in line before the first is chosen.
            await anyio.lowlevel.checkpoint()
            self._grant()
            await granted.wait()
        except BaseException:
            if granted.is_set():
                free()
            else:
                self._gone.add(granted)
                self._grant()
            raise
        return free

    async def take_paced(self, run_id: str, rank: int, cap: int, throttle: Throttle | None) -> Callable[[], None]:
        """As `take`. While a provider holds calls back, its next ones wait in a fair line, and hold no slot."""
        free = await self.take(run_id, rank, cap)
        if not (throttle and throttle.is_holding):
            return free
        free()
        leave = await self._lines[throttle].take(run_id, rank, 1)
        try:
            await throttle.wait_until_clear()
            return await self.take(run_id, rank, cap)
        finally:
            leave()

    async def wait_for_short_line(self, run_id: str) -> None:
        """Return once few of the run's calls are queued, so that a wide plan need not hold all its nodes in memory."""
        for slots in (self, *self._lines.values()):
            while len(queue := slots._queues.get(run_id, [])) > LONG_LINE:
                await queue[0][-1].wait()

    def _grant(self) -> None:
        while self._free and (ready := [run for run in self._queues if self._held[run] < self._caps[run]]):
            run_id = min(ready, key=self._held.__getitem__)
            queue = self._queues.pop(run_id)
            granted = heapq.heappop(queue)[-1]
            if queue:
                self._queues[run_id] = queue  # To the back, so that runs which hold as many take turns.
            else:
                del self._caps[run_id]
            if granted in self._gone:
                self._gone.remove(granted)
            else:
                self._free -= 1
                self._held[run_id] += 1
            granted.set()
