"""Whether a model is failing for everyone. All runs in a process share what is known of that.

    up --(failures in a row)--> doubted --(a probe fails)--> down --(a probe succeeds)--> up

A probe is a request too small and plain to be at fault itself. No other call is sent unless the model is up.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import anyio

from roma_engine.models.faults import Fault

FAILURES_IN_A_ROW = 3
BRIEF_LIMIT_SECONDS = 5  # A rate limit that lifts sooner is only a pace, which the throttle keeps.
FIRST_PROBE_SECONDS = 0.5  # The wait doubles with each probe that fails.
LONGEST_PROBE_SECONDS = 10.0
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Address:
    """A provider's address, which several models may share."""

    was_reached: bool = False
    """Whether it has ever answered. Until then, silence means a wrong setting rather than an outage."""


class Health:
    def __init__(self, name: str, address: Address | None = None) -> None:
        self.address = address or Address()
        self.state: Literal["up", "doubted", "down"] = "up"
        self.fault = Fault("provider_error", "")
        """The latest."""
        self.failed_probes = 0
        """A call that sees this rise knows that its own failures were not its fault."""
        self._name = name
        self._failures = 0
        self._failing_since = 0.0
        self._is_probing = False
        self._probe_at = 0.0
        self._probe_gap = FIRST_PROBE_SECONDS

    @property
    def is_probe_due(self) -> bool:
        return self.state != "up" and not self._is_probing and anyio.current_time() >= self._probe_at

    def succeeded(self, sent: float) -> None:
        self.address.was_reached = True
        began_earlier = sent < self._failing_since  # Calls in flight may end well after an outage has begun.
        if not began_earlier or self.fault.code == "rate_limited":
            self._failures = 0

    def failed(self, fault: Fault) -> None:
        if self.state != "up":
            return
        now = anyio.current_time()
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        self.fault = fault
        if self._failures < FAILURES_IN_A_ROW:
            return
        if (fault.retry_after or 0) >= BRIEF_LIMIT_SECONDS:
            self._go_down(fault)
        elif fault.code != "rate_limited" or now - self._failing_since >= BRIEF_LIMIT_SECONDS:
            self.doubt()

    def doubt(self) -> None:
        if self.state == "up":
            self.state = "doubted"
            self.probe_soon()

    def probe_soon(self) -> None:
        self._probe_at = 0.0

    @contextmanager
    def probing(self) -> Iterator[None]:
        self._is_probing = True
        try:
            yield
        finally:
            self._is_probing = False

    def probe_failed(self, fault: Fault) -> None:
        self.failed_probes += 1
        self._go_down(fault)

    def probe_succeeded(self) -> None:
        if self.state == "down":
            log.warning("%s answers again.", self._name)
        self.state = "up"
        self._failures = 0
        self._probe_gap = FIRST_PROBE_SECONDS

    def _go_down(self, fault: Fault) -> None:
        if self.state != "down":
            log.warning("%s fails for every call (%s), so its calls are paused.", self._name, fault.code)
        self.state = "down"
        self.fault = fault
        self._probe_at = anyio.current_time() + max(self._probe_gap, fault.retry_after or 0)
        self._probe_gap = min(2 * self._probe_gap, LONGEST_PROBE_SECONDS)
