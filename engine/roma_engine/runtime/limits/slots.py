"""Bounds on calls in flight, shared by all runs in a process."""

import heapq
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import anyio

from roma_engine.models.health import Health
from roma_engine.models.throttle import Throttle

LONG_QUEUE = 200  # Nodes.
SHORTEST_QUEUE = 20  # Calls. However many nodes each serves, some must be ready for the next free slots.


class _Waiter(NamedTuple):
    """Sorts by the longest remaining chain, and then by arrival."""

    negative_rank: int
    arrival: int
    granted: anyio.Event


class Slots:
    """A free slot goes to the run that holds the fewest, and there to the longest remaining chain."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._held: Counter[str] = Counter()
        self._queues: dict[str, list[_Waiter]] = {}
        self._caps: dict[str, int] = {}
        self._cancelled: set[anyio.Event] = set()
        self._arrivals = count()
        self._paced: dict[Throttle, Slots] = defaultdict(lambda: Slots(1))
        """For each provider that holds calls back, the queue in which they wait without a slot."""
        self._paused: WeakKeyDictionary[Health, Slots] = WeakKeyDictionary()
        """The same for each model that is not up."""

    async def take(self, run_id: str, rank: int, cap: int) -> Callable[[], None]:
        """Wait for a slot, of which the run may hold `cap`. Returns what frees it; a second call does nothing."""
        granted = anyio.Event()
        is_held = True

        def free() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._free += 1
                self._held -= Counter([run_id])  # This also drops a run that holds none.
                self._grant()

        heapq.heappush(self._queues.setdefault(run_id, []), _Waiter(-rank, next(self._arrivals), granted))
        self._caps[run_id] = cap
        try:
            # Calls that became ready in the same instant all join the queue before the first is chosen.
            await anyio.lowlevel.checkpoint()
            self._grant()
            await granted.wait()
        except BaseException:
            if granted.is_set():
                free()
            else:
                self._cancelled.add(granted)
                self._grant()
            raise
        return free

    async def take_paced(self, run_id: str, rank: int, cap: int, throttle: Throttle | None) -> Callable[[], None]:
        """As `take`. While a provider holds calls back, its next ones wait in a fair queue, and hold no slot."""
        free = await self.take(run_id, rank, cap)
        if throttle is None or not throttle.is_holding:
            return free
        free()
        leave_queue = await self._paced[throttle].take(run_id, rank, 1)
        try:
            await throttle.wait_until_clear()
            return await self.take(run_id, rank, cap)
        finally:
            leave_queue()

    async def queue_for(self, health: Health, run_id: str, rank: int) -> Callable[[], None]:
        """Wait to be the one call of this run that watches for the model's return. Returns what leaves the queue."""
        if health not in self._paused:
            self._paused[health] = Slots(sys.maxsize)
        return await self._paused[health].take(run_id, rank, 1)

    async def wait_for_short_queue(self, run_id: str, nodes_a_call: int = 1) -> None:
        """Return once few of the run's calls are queued, so that a wide plan need not hold all its nodes in memory."""
        longest = max(LONG_QUEUE // nodes_a_call, SHORTEST_QUEUE)
        for slots in (self, *self._paced.values(), *self._paused.values()):
            while len(queue := slots._queues.get(run_id, [])) > longest:
                await queue[0].granted.wait()

    def _grant(self) -> None:
        while self._free:
            below_cap = [run_id for run_id in self._queues if self._held[run_id] < self._caps[run_id]]
            if not below_cap:
                return
            run_id = min(below_cap, key=lambda run_id: self._held[run_id])
            waiter = self._next_waiter(run_id)
            if waiter.granted in self._cancelled:
                self._cancelled.remove(waiter.granted)
            else:
                self._free -= 1
                self._held[run_id] += 1
            waiter.granted.set()

    def _next_waiter(self, run_id: str) -> _Waiter:
        queue = self._queues.pop(run_id)
        waiter = heapq.heappop(queue)
        if queue:
            self._queues[run_id] = queue  # At the back, so that runs which hold as many slots take turns.
        else:
            del self._caps[run_id]
        return waiter
