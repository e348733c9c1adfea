"""The times of a run's steps. They also give the steps' order, so they must never go back."""

import time

from roma_engine.storage.records import Step

TICK_SECONDS = 1e-6  # Keeps two steps apart where the system's clock is coarse.


class Timeline:
    """The wall clock, but never earlier than anything that the run has recorded.

    If the clock is set back, or another machine's was ahead, time goes on from the latest step at its usual pace.
    """

    def __init__(self) -> None:
        self._latest = 0.0
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        self._catch_up(time.time())
        self._latest = max(time.monotonic() + self._offset, self._latest + TICK_SECONDS)
        return self._latest

    def follow(self, step: Step) -> None:
        """Make every later time come after this step, which another process may have written."""
        moment = max(step.started, step.ended or 0)
        if moment > self._latest:
            self._latest = moment
            self._catch_up(moment)

    def _catch_up(self, moment: float) -> None:
        self._offset = max(self._offset, moment - time.monotonic())
