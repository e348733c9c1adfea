"""Step paths are a stored format. A run finds its finished steps by path, so it pays again for one that is renamed."""

import json
import re
from pathlib import Path

import pytest

from roma_engine.errors import Interruption
from tests.harness import Host
from tests.released.scenarios import NOTES, WAITING, finish, script, stage, start, step_paths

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


class ResumingHost(Host):
    """Resumes a run whenever it is interrupted."""

    def __getattr__(self, tool):
        call = super().__getattr__(tool)
        solve = super().__getattr__("solve")

        async def call_and_resume(**arguments):
            state = await call(**arguments)
            while state.get("status") == "interrupted":
                state = await solve(run_id=state["run_id"])
            return state

        return call_and_resume


WITH_A_MODEL = [scenario for scenario in (*WAITING, NOTES) if not scenario.host_mode]


@pytest.mark.parametrize("scenario", WITH_A_MODEL, ids=lambda scenario: scenario.goal)
async def test_a_run_that_stops_at_every_model_call_does_no_step_twice(home, scenario):
    async with stage(home, scenario) as steady:
        await finish(steady, await start(steady, scenario))
    stopped_at = set()
    answered = []

    def stop_once(call):
        if call.text not in stopped_at:
            stopped_at.add(call.text)
            raise Interruption("unreachable", "The provider is down.")
        answered.append(call)
        return script(call)

    async with stage(home, scenario, model=stop_once) as plain:
        host = ResumingHost(plain.client, calls=answered)
        host.kit = plain.kit
        host.decided = []
        state = await finish(host, await start(host, scenario))
        assert await step_paths(host, state) == GOLDEN[scenario.goal]
    assert stopped_at
    assert sorted((call.role, call.task) for call in answered) == sorted(
        (call.role, call.task) for call in steady.calls
    )
    assert (host.kit.calls, host.decided) == (steady.kit.calls, steady.decided)
