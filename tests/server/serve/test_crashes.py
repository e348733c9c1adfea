import os

import pytest

from tests.crashing import kill_at_random


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.timeout(400)
async def test_killed_servers_lose_nothing_and_repeat_nothing_finished(home):
    counts = await kill_at_random(home, kills=3, seed=1)
    faults = "runs lost", "finished calls repeated", "side effects doubled", "side effects missing", "integrity faults"
    assert ({name: counts[name] for name in faults}, counts["runs"]) == (dict.fromkeys(faults, 0), 3)
