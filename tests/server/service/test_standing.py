"""A decision that comes too late is never dropped in silence."""

import json

import anyio
import pytest

from tests.harness import cli, inside
from tests.provider import splitting

SPLIT = splitting("root", "a", "b")
EDITED = [{"id": "mine", "goal": "my own step", "atomic": True}]
LATE = {
    "reject": {"decision": "reject"},
    "revise": {"decision": "revise", "feedback": "Shorter."},
    "edit": {"subtasks": EDITED},
    "feedback": {"feedback": "In French."},
}


@pytest.mark.parametrize("late", LATE.values(), ids=LATE)
async def test_a_decision_that_lost_says_what_stands(home, late):
    async with inside(SPLIT) as host:
        pending = await host.plan(goal="root")
        done = await host.decide(pending)
        for result in (await host.decide(pending, **late), await host.approve(run_id=done["run_id"], **late)):
            [standing] = result["not_applied"]
            assert (standing["id"], standing["decision"]) == (pending["approvals"][0]["id"], "approve")
            assert "already approved as it was proposed" in result["warnings"][0]
            assert "not applied" in result["next"]
            assert (result["answer"], result["usage"]) == (done["answer"], done["usage"])


@pytest.mark.parametrize("decision", [{}, LATE["reject"], LATE["edit"]], ids=["approve", "reject", "edit"])
async def test_the_same_decision_twice_is_harmless(home, decision):
    async with inside(SPLIT) as host:
        pending = await host.plan(goal="root")
        first = await host.decide(pending, **decision)
        assert "not_applied" not in first
        assert await host.decide(pending, **decision) == first
        assert await host.approve(run_id=first["run_id"], **decision) == first


async def test_of_decisions_sent_at_once_all_but_one_hear_which_plan_ran(home):
    results = {}

    async def edit(host, goal):
        results[goal] = await host.decide(pending, subtasks=[{"id": "x", "goal": goal, "atomic": True}])

    async with inside(SPLIT) as one, inside(SPLIT) as two:
        pending = await one.plan(goal="root")
        async with anyio.create_task_group() as tasks:
            for host, goal in [(one, "first"), (two, "second"), (one, "third")]:
                tasks.start_soon(edit, host, goal)
        ran = (await one.nodes(pending))["0.1"]["goal"]
    assert "not_applied" not in results.pop(ran)
    assert all(f"an edited plan: {ran}" in result["not_applied"][0]["message"] for result in results.values())


async def test_a_decision_with_nothing_to_decide_says_so(home):
    async with inside(SPLIT) as host:
        done = await host.solve(goal="root")
        revised = await host.approve(run_id=done["run_id"], **LATE["revise"])
        pending = await host.plan(goal="root")
        await host.cancel(run_id=pending["run_id"])
        approved = await host.decide(pending)
    assert revised["not_applied"] == [{"id": None, "decision": None, "message": "No approval was pending."}]
    assert "no longer waits" in approved["warnings"][0]

    rejected = cli(home, "approve", done["run_id"], "--decision", "reject", "--json")
    assert (rejected.returncode, json.loads(rejected.stdout)["not_applied"]) == (1, revised["not_applied"])
