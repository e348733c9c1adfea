"""People at any node."""

import anyio
import pytest
from mcp.types import ElicitResult

from tests.harness import Refused, inside, stdio
from tests.provider import plan, splitting

SPLIT = splitting("root", "a", "b")


def asked(host, role="executor"):
    return [call.task for call in host.calls if call.role == role]


async def test_plan_stops_with_an_estimate_and_executes_nothing(home):
    async with inside(SPLIT) as host:
        pending = await host.plan(goal="root")
        assert [call.role for call in host.calls] == ["planner"]
        [approval] = pending["approvals"]
        assert (pending["status"], approval["kind"], approval["node_id"]) == ("needs_approval", "plan", "0")
        assert [subtask["goal"] for subtask in approval["subtasks"]] == ["a", "b"]
        done = await host.approve(run_id=pending["run_id"], approval_ids=[approval["id"]], feedback="in French")
        again = await host.approve(run_id=pending["run_id"], approval_ids=[approval["id"]], feedback="in French")
    assert again == done
    assert done["usage"]["model_calls"] == 1 + approval["estimate"]["model_calls"]
    assert all("in French" in call.text for call in host.calls[1:])


async def test_a_goal_that_needs_no_plan_still_waits(home):
    async with inside(lambda call: None) as host:
        pending = await host.solve(goal="root", review=["plan"])
        assert (pending["approvals"][0]["subtasks"], asked(host)) == ([], [])
        assert (await host.approve(run_id=pending["run_id"]))["answer"] == "result of root"


async def test_an_edited_plan_is_checked_and_then_run(home):
    async with inside(SPLIT) as host:
        run_id = (await host.plan(goal="root"))["run_id"]
        with pytest.raises(Refused, match="cycle"):
            await host.approve(run_id=run_id, subtasks=plan({"id": "x", "depends_on": ["x"]})["subtasks"])
        assert (await host.approve(run_id=run_id, subtasks=plan("mine")["subtasks"]))["status"] == "completed"
    assert asked(host) == ["mine"]


async def test_a_plan_is_revised_with_feedback(home):
    async with inside(
        lambda call: plan("c") if "only c" in call.text and call.role == "planner" else SPLIT(call)
    ) as host:
        first = await host.plan(goal="root")
        with pytest.raises(Refused, match="needs feedback"):
            await host.approve(run_id=first["run_id"], decision="revise")
        second = await host.approve(run_id=first["run_id"], decision="revise", feedback="only c")
        stale = await host.approve(run_id=first["run_id"], approval_ids=[first["approvals"][0]["id"]])
    assert [subtask["goal"] for subtask in second["approvals"][0]["subtasks"]] == ["c"]
    assert stale["approvals"] == second["approvals"]


async def test_rejecting_the_roots_plan_cancels_the_run(home):
    async with inside(SPLIT) as host:
        result = await host.approve(run_id=(await host.plan(goal="root"))["run_id"], decision="reject")
    assert (result["status"], asked(host)) == ("cancelled", [])


async def test_all_plans_stops_at_inner_plans_and_a_rejected_one_is_a_gap(home):
    script = splitting("root", {"id": "a", "atomic": False}, "b", then=splitting("a", "x", "y"))
    async with inside(script) as host:
        run_id = (await host.solve(goal="root", review=["all_plans"]))["run_id"]
        inner = await host.approve(run_id=run_id)
        assert ([approval["node_id"] for approval in inner["approvals"]], asked(host)) == (["0.1"], ["b"])
        result = await host.approve(run_id=run_id, decision="reject")
    assert (result["status"], result["gaps"][0]["code"]) == ("partial", "rejected")


async def test_two_branches_wait_apart_across_a_restart(home):
    async with inside(SPLIT) as host:
        pending = await host.solve(goal="root", review=["results"])
    run_id, ids = pending["run_id"], {approval["goal"]: approval["id"] for approval in pending["approvals"]}
    async with inside(SPLIT) as host:
        with pytest.raises(Refused, match="approval_ids"):
            await host.approve(run_id=run_id)
        for _ in range(2):
            state = await host.approve(run_id=run_id, approval_ids=[ids["a"]], result="edited a")
            assert [approval["id"] for approval in state["approvals"]] == [ids["b"]]
        state = await host.approve(run_id=run_id, approval_ids=[ids["b"]], decision="revise", feedback="shorter")
        assert "shorter" in host.calls[-1].text
        state = await host.approve(run_id=run_id)
        with pytest.raises(Refused, match="approval_ids"):  # A repeat must not approve what has come since.
            await host.approve(run_id=run_id)
        assert [approval["node_id"] for approval in state["approvals"]] == ["0"]
    assert asked(host) == ["b"]
    assert "edited a" in next(call.text for call in host.calls if call.role == "aggregator")


async def test_an_edited_answer_is_no_longer_the_verified_one(home):
    async with inside(SPLIT) as host:
        pending = await host.solve(goal="root", review=["answer"])
        assert pending["approvals"][0]["result"] == "result of root"
        result = await host.approve(run_id=pending["run_id"], result="my words")
    assert (result["status"], result["answer"], result["verified"]) == ("completed", "my words", None)


async def test_an_approved_branch_goes_on_while_another_still_works(home):
    slow, followed = anyio.Event(), anyio.Event()

    async def script(call):
        if call.task == "slow":
            await slow.wait()
        if call.task == "next":
            followed.set()

    subtasks = plan("slow", {"id": "checked", "review": True}, {"id": "next", "depends_on": ["checked"]})["subtasks"]
    async with inside(script) as host:
        state = await host.solve(goal="root", subtasks=subtasks, wait_seconds=0)
        while not state["approvals"]:
            state = await host.solve(run_id=state["run_id"], wait_seconds=0.05)
        assert state["status"] == "running"
        await host.approve(run_id=state["run_id"], wait_seconds=0)
        await followed.wait()
        slow.set()
        assert (await host.solve(run_id=state["run_id"]))["status"] == "completed"


async def test_a_human_leaf_is_a_question(home):
    subtasks = plan({"id": "Which city?", "executors": ["human"]}, {"id": "b", "depends_on": ["Which city?"]})
    async with inside(lambda call: None) as host:
        pending = await host.solve(goal="root", subtasks=subtasks["subtasks"])
        assert [(approval["kind"], approval["goal"]) for approval in pending["approvals"]] == [
            ("question", "Which city?")
        ]
        with pytest.raises(Refused, match="answer in result"):
            await host.approve(run_id=pending["run_id"])
        with pytest.raises(Refused, match="use approve"):
            await host.respond(run_id=pending["run_id"], answers=[{"id": pending["approvals"][0]["id"], "text": "x"}])
        await host.approve(run_id=pending["run_id"], result="Oslo")
    assert "Oslo" in host.calls[0].text


async def test_approvals_outrank_requests_and_cancel_voids_both(home):
    async with inside() as host:
        state = await host.solve(goal="root", subtasks=plan({"id": "q", "executors": ["human"]}, "b")["subtasks"])
        assert (state["status"], len(state["approvals"]), len(state["requests"])) == ("needs_approval", 1, 1)
        await host.cancel(run_id=state["run_id"])
        late = await host.respond(run_id=state["run_id"], answers=[{"id": state["requests"][0]["id"], "text": "x"}])
    assert (late["status"], late["approvals"], late["requests"], late["usage"]["model_calls"]) == (
        "cancelled",
        [],
        [],
        0,
    )


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_only_an_explicit_yes_in_the_hosts_dialog_approves(home, mode):
    replies = [
        ElicitResult(action="decline"),
        ElicitResult(action="accept"),
        ElicitResult(action="accept", content={"confirm": False}),
        ElicitResult(action="accept", content={"confirm": True}),
    ]
    shown = []

    async def elicit(context, params):
        shown.append(params.message)
        return replies[len(shown) - 1]

    async with stdio(home, mode=mode, elicitation_callback=elicit) as host:
        run_id = (await host.plan(goal="root", subtasks=plan("the step")["subtasks"]))["run_id"]
        statuses = [(await host.approve(run_id=run_id))["status"] for _ in replies]
        assert statuses == ["needs_approval"] * 3 + ["needs_input"]
        (home / "roma.toml").write_text("confirm_approvals = false")
        run_id = (await host.plan(goal="root", subtasks=plan("the step")["subtasks"]))["run_id"]
        assert (await host.approve(run_id=run_id))["status"] == "needs_input"
    assert len(shown) == 4
    assert "the step" in shown[0]


async def test_revising_a_for_each_plan_steers_its_items(home):
    subtasks = plan("list", {"id": "each", "goal": "do {item}", "for_each": "list", "review": True})["subtasks"]
    async with inside(lambda call: '["x"] [1]' if call.task == "list" else None) as host:
        run_id = (await host.solve(goal="root", subtasks=subtasks))["run_id"]
        await host.approve(run_id=run_id, decision="revise", feedback="briefly")
        await host.approve(run_id=run_id)
    assert "briefly" in next(call.text for call in host.calls if call.task == "do x")


async def test_rerunning_a_rejected_answer_keeps_its_subtasks(home):
    async with inside(SPLIT) as host:
        run_id = (await host.solve(goal="root", review=["answer"]))["run_id"]
        await host.approve(run_id=run_id, decision="reject")
        assert (await host.rerun(run_id=run_id))["status"] == "needs_approval"
    assert asked(host) == ["a", "b"]
