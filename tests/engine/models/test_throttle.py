import anyio
import pytest

from roma_engine.models import throttle


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when the throttle waits."""

    class Clock:
        now, Lock = 0.0, anyio.Lock

        def current_time(self):
            return self.now

        async def sleep(self, seconds):
            self.now += seconds + 1e-6

    monkeypatch.setattr(throttle, "anyio", clock := Clock())
    return clock


async def test_calls_are_paced_to_a_limit_and_freed_when_it_goes(clock):
    pace, accepted, refused = throttle.Throttle(), [], 0
    while len(accepted) < 600:
        clock.now += 0.001
        ticket = await pace.admit(1)
        if sum(sent > clock.now - 1 for sent in accepted) < 20:
            accepted.append(clock.now)
        else:
            refused += 1
            pace.refused(ticket, slow_down=True)
    assert len(accepted) / clock.now > 18
    assert refused < 30

    clock.now = later = clock.now + 20
    for _ in range(100):
        await pace.admit(1)
    assert clock.now == later
