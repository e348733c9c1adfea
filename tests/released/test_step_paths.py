"""Step paths are a stored format. A run finds its finished steps by path, so it pays again for one that is renamed."""

import json
import re
from pathlib import Path

import pytest

from tests.released.scenarios import NOTES, WAITING, finish, stage, start, step_paths

GOLDEN = json.loads((Path(__file__).parents[1] / "fixtures/release-2ac5c6a/step-paths.json").read_text())
SEGMENTS = """
    again aggregate answer ask- atomize call call- citations consent convert draft execute files group handle notes
    once- override plan propose question repeat result retry review revision round spent tool turn verify
"""


@pytest.mark.parametrize("scenario", [*WAITING, NOTES], ids=lambda scenario: scenario.goal)
async def test_a_run_stores_the_steps_that_the_release_stored(home, scenario):
    async with stage(home, scenario) as host:
        state = await finish(host, await start(host, scenario))
        assert await step_paths(host, state) == GOLDEN[scenario.goal]
    assert state["status"] == "completed"


def test_the_golden_paths_hold_every_segment():
    found = {word for lines in GOLDEN.values() for line in lines for word in re.findall(r"/([a-z]+-?)", line)}
    assert found == set(SEGMENTS.split())
