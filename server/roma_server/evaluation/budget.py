"""One budget for many runs. A run may spend only the share that is reserved for it, so the total holds."""

import anyio

TOLERANCE = 1e-9  # Dollars. Differences below this come from rounding.


class SharedBudget:
    def __init__(self, total: float) -> None:
        self.free = total
        self._holders = 0
        self._queue = anyio.Lock()
        self._released = anyio.Event()

    async def reserve(self, wanted: float) -> float:
        """Up to `wanted`. While under half of that is free, this waits for the runs at work to hand theirs back."""
        async with self._queue:
            while self._holders and self.free < wanted / 2:
                await self._released.wait()
            share = max(min(wanted, self.free), 0)
            self.free -= share
            self._holders += 1
            return share

    def resume(self) -> None:
        """Count in a run whose share was reserved by an earlier call of the command."""
        self._holders += 1

    def release(self, unspent: float) -> None:
        self.free += unspent
        self._holders -= 1
        self._released.set()
        self._released = anyio.Event()
