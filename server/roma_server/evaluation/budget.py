"""One budget for many runs. A run may spend only the share that is reserved for it, so the total holds."""

import anyio

CRUMB = 1e-9  # Dollars. Differences below this come from rounding.


class Purse:
    def __init__(self, total: float) -> None:
        self.free = total
        self._working = 0
        self._queue = anyio.Lock()
        self._settled = anyio.Event()

    async def reserve(self, wanted: float) -> float:
        """Up to `wanted`. While under half of that is free, this waits for the runs at work to hand theirs back."""
        async with self._queue:
            while self._working and self.free < wanted / 2:
                await self._settled.wait()
            share = max(min(wanted, self.free), 0)
            self.free -= share
            self._working += 1
            return share

    def resume(self) -> None:
        """Count as at work a run whose share was taken out before."""
        self._working += 1

    def settle(self, unspent: float) -> None:
        self.free += unspent
        self._working -= 1
        self._settled.set()
        self._settled = anyio.Event()
