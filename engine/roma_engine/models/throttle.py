"""One pace for each provider, shared by all runs."""

import math
from collections import deque

import anyio

RECOVERY_SECONDS = 2.0  # After a refusal, the pace is back at the rate that was refused within this time.
SLOWEST = 1.0  # Calls a second.
MINUTE = 60.0


class Throttle:
    """Sends calls as they come until one is refused, then spaces them just under the rate that was accepted.

    The pace recovers along a cubic curve, as TCP's does: it lingers near the known ceiling, then leaves it quickly.
    """

    def __init__(self, rpm: int | None = None, tpm: int | None = None) -> None:
        self._rpm, self._tpm = rpm or math.inf, tpm or math.inf
        self._turn = anyio.Lock(fast_acquire=True)
        self._sent: deque[list[float]] = deque()  # When each call of the last minute went out, and its tokens.
        self._last = self._slowed = -math.inf
        self._ceiling = math.inf

    async def admit(self, tokens: int) -> list[float]:
        """Wait for this call's turn. Returns its ticket."""
        async with self._turn:
            while (delay := self._delay(tokens)) > 0:  # noqa: ASYNC110 - it waits for a time, not an event
                await anyio.sleep(delay)
            self._last = anyio.current_time()
            self._sent.append(ticket := [self._last, tokens])
        return ticket

    def settle(self, ticket: list[float], tokens: int) -> None:
        ticket[1] = tokens

    def refused(self, ticket: list[float], *, slow_down: bool) -> None:
        now = anyio.current_time()
        if ticket in self._sent:
            self._sent.remove(ticket)
        # A call that left before the last slowing says nothing about the new pace.
        if slow_down and ticket[0] > self._slowed:
            self._ceiling = max(sum(sent > now - 1 for sent, _ in self._sent), SLOWEST)
            self._slowed = now

    def _delay(self, tokens: int) -> float:
        now = anyio.current_time()
        while self._sent and self._sent[0][0] <= now - MINUTE:
            self._sent.popleft()
        over_tpm = self._tpm < math.inf and sum(used for _, used in self._sent) + tokens > self._tpm
        if self._sent and (len(self._sent) >= self._rpm or over_tpm):
            return min(self._sent[0][0] + MINUTE - now, 1.0)  # Calls in flight may yet settle for less.
        if now - self._slowed > MINUTE:
            return 0.0
        rate = self._ceiling * (1 + 0.1 * ((now - self._slowed) / RECOVERY_SECONDS - 1) ** 3)
        return self._last + 1 / rate - now
