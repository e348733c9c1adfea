"""Runs that a release left waiting go on under today's code, with nothing done again. `record` wrote the fixtures."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.scenarios import CHAINED, WAITING, finish, stage, waiting_ids

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("release-*"))
SCENARIOS = {scenario.goal: scenario for scenario in (*WAITING, *CHAINED)}
STORED_RUNS = [
    pytest.param(release, goal, stored, id=f"{release.name}-{goal}")
    for release in RELEASES
    for goal, stored in json.loads((release / "waiting.json").read_text()).items()
]


def closing(goal):
    return [f"aggregator {goal}", f"verifier {goal}"]


# What each run has left to do. "executor a" is a call of that role on the task "a".
MODEL_CALLS = {
    "plan": ["executor a", "executor b", *closing("plan")],
    "revised plan": ["executor a", "executor b", *closing("revised plan")],
    "result": [],
    "revised result": [],
    "question": ["executor b", *closing("question")],
    "tool": ["executor look, then send", *closing("tool")],
    "retry": closing("retry"),
    "second retry": closing("second retry"),
    "repeat": ["executor post twice", *closing("repeat")],
    "handle": ["executor relayed", *closing("handle")],
    "program": closing("program"),
    "repair": closing("repair"),
    "for_each": closing("for_each"),
    "convert": ["executor do x", "executor do y", *closing("convert")],
    "repair by for_each": ["executor do x", "executor do y", *closing("repair by for_each")],
    "citations": [],
    "rerun": closing("rerun"),
    "host request": ["executor b", *closing("host request")],
    "chained request": ["executor b", *closing("inner"), *closing("chained request")],
    "chained approval": closing("chained approval"),
}
TOOL_CALLS = {
    "tool": ["send them"],
    "retry": ["post retry"],
    "second retry": ["post second retry"],
    "repeat": ["post repeat"],
    "program": ["send program", "look after"],
}
# The result of node 0.1, where it shows that stored state came back.
FIRST_RESULTS = {
    "handle": "finished second job",
    "program": "saw before",
    "chained request": "result of inner",
    "chained approval": "result of inner",
}


@pytest.mark.parametrize(("release", "goal", "stored"), STORED_RUNS)
async def test_a_waiting_run_goes_on_with_nothing_done_again(home, tmp_path, release, goal, stored):
    scenario = SCENARIOS[goal]
    shutil.copytree(release / "home", home, dirs_exist_ok=True)
    inner_home = shutil.copytree(release / "inner", tmp_path / "inner") if scenario in CHAINED else None
    async with stage(home, scenario, inner_home) as host:
        state = await host.solve(run_id=stored["run_id"])
        assert waiting_ids(state) == stored["ids"]
        state = await finish(host, state)
        assert state["status"] == "completed"
        if goal in FIRST_RESULTS:
            node = await host.get_trace(run_id=state["run_id"], node_id="0.1")
            assert FIRST_RESULTS[goal] in node["result"]
    assert sorted(f"{call.role} {call.task}" for call in host.calls) == sorted(MODEL_CALLS[goal])
    assert host.kit.calls == TOOL_CALLS.get(goal, [])
    assert len(host.decided) == (0 if goal == "host request" else 1), "A person was asked again."
    if goal != "handle":  # Its tool reports the same total, whatever the host answers.
        assert state["usage"]["model_calls"] == stored["model_calls"] + len(host.calls)
