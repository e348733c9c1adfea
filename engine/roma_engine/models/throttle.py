"""One pace for each provider, shared by all runs."""

import math
from collections import deque
from dataclasses import dataclass

import anyio

MINUTE = 60.0
SLOWEST = 2  # Calls a second.
MARGIN = 0.98  # Of the rate that the provider accepted.
STEADY_SECONDS = 3.0  # How long the pace stays there before it probes for more.
JITTER_SECONDS = 0.03  # Between our clock's second and the provider's.
PROBE_SECONDS = 10.0  # After probing for this long, the pace is no limit at all.


@dataclass(eq=False)
class Ticket:
    sent: float
    tokens: int


class Throttle:
    """Sends calls as they come until one is refused, then spaces them just under the rate that was accepted.

    After a steady spell the pace rises, gently at first and then steeply, until it is refused again or is no limit.
    """

    def __init__(self, rpm: int | None = None, tpm: int | None = None) -> None:
        self._rpm, self._tpm = rpm or math.inf, tpm or math.inf
        self._turn = anyio.Lock(fast_acquire=True)
        self._sent: deque[Ticket] = deque()  # The calls of the last minute that were not refused.
        self._due = self._slowed = self._probe_from = -math.inf
        self._ceiling = SLOWEST

    async def admit(self, tokens: int) -> Ticket:
        """Wait for this call's turn. The caller corrects the ticket's tokens once it knows them."""
        async with self._turn:
            while (delay := self._delay(tokens)) > 0:  # noqa: ASYNC110 - it waits for a time, not an event
                await anyio.sleep(delay)
            now, gap = anyio.current_time(), self._gap()
            self._due = max(self._due, now - gap / 2) + gap  # Waking late does not slow the pace.
            self._sent.append(ticket := Ticket(now, tokens))
        return ticket

    @property
    def is_holding(self) -> bool:
        """Whether a call is waiting for its turn."""
        return self._turn.locked()

    async def wait_until_clear(self) -> None:
        async with self._turn:
            return

    def refused(self, ticket: Ticket, *, slow_down: bool) -> None:
        if ticket in self._sent:
            self._sent.remove(ticket)
        if slow_down:
            if ticket.sent > self._slowed:  # Otherwise it is one more refusal from the burst that slowed us.
                self._slowed = anyio.current_time()
                # A lone refusal may be chance, or a limit on bursts. One that comes while probing confirms the rate.
                confirmed = self._slowed - self._probe_from < PROBE_SECONDS
                self._probe_from = self._slowed + (STEADY_SECONDS if confirmed else 1)
                if not confirmed:  # A burst arrives later than it leaves, so only a whole second from now is safe.
                    self._due = self._slowed + 1
            accepted = sum(ticket.sent - 1 - JITTER_SECONDS < other.sent <= self._slowed for other in self._sent)
            self._ceiling = max(accepted, SLOWEST)

    def _gap(self) -> float:
        probing = max(anyio.current_time() - self._probe_from, 0)
        return 0.0 if probing > PROBE_SECONDS else 1 / (self._ceiling * (MARGIN + 0.01 * math.expm1(2 * probing)))

    def _delay(self, tokens: int) -> float:
        now, sent = anyio.current_time(), self._sent
        while sent and sent[0].sent <= now - MINUTE:
            sent.popleft()
        over_tpm = self._tpm < math.inf and sum(ticket.tokens for ticket in sent) + tokens > self._tpm
        if sent and (len(sent) >= self._rpm or over_tpm):
            return min(sent[0].sent + MINUTE - now, 1.0)  # Calls in flight may yet settle for less.
        if now < self._slowed + 1 and len(sent) >= self._ceiling:  # The second that was refused is still full.
            return max(self._due, sent[-self._ceiling].sent + 1 / MARGIN) - now
        return self._due - now
