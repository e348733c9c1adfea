"""Verification, and mending what it finds."""

import pytest

from roma_engine.errors import Failure
from tests.harness import inside
from tests.provider import plan, splitting


def executed(host):
    return [call.task for call in host.calls if call.role == "executor"]


async def test_a_rejection_adds_only_what_is_missing(home):
    def mend(call):
        if call.role == "verifier":
            return {"ok": "result of c" in call.text, "feedback": "c is missing"}
        return plan("a", {"id": "c", "depends_on": ["a"]}) if call.role == "planner" else None

    async with inside(splitting("root", "a", "b", then=mend)) as host:
        result = await host.solve(goal="root")
        nodes = await host.nodes(result)
    assert (result["status"], result["verified"], result["gaps"]) == ("completed", True, [])
    assert executed(host) == ["a", "b", "c"]
    assert nodes["0.3"]["depends_on"] == ["0.1"]
    repair = [call for call in host.calls if call.role == "planner"][1]
    assert "c is missing" in repair.text
    assert "result of b" in repair.text


async def test_repairs_are_bounded_and_a_rejected_answer_is_partial(home):
    (home / "roma.toml").write_text("[limits]\nmax_repairs = 1")
    async with inside(lambda call: {"ok": False, "feedback": "wrong"} if call.role == "verifier" else None) as host:
        result = await host.solve(goal="root")
    assert (result["status"], result["verified"], result["answer"]) == ("partial", False, "result of root")
    assert executed(host) == ["root", "root"]
    assert "wrong" in result["gaps"][0]["reason"]


async def test_an_unreadable_verdict_is_no_verdict(home):
    async with inside(lambda call: "Looks fine!" if call.role == "verifier" else None) as host:
        result = await host.solve(goal="root")
    assert (result["status"], result["verified"], result["verified_by"]) == ("completed", None, None)


async def test_a_leaf_that_proves_too_hard_is_planned_after_all(home):
    def script(call):
        if call.task == "hard":
            return {"executor": {"atomic": False}, "planner": plan("half", "other half")}.get(call.role)
        return None

    async with inside(splitting("root", "hard", then=script)) as host:
        result = await host.solve(goal="root")
        assert list(await host.nodes(result)) == ["0", "0.1", "0.1.1", "0.1.2"]
    assert result["status"] == "completed"


async def test_a_failed_subtask_takes_another_route_before_its_dependants_are_given_up(home):
    def script(call):
        if (call.role, call.task) == ("executor", "bad"):
            raise Failure("provider_error", "It broke.")
        return plan("detour", combine="last") if call.role == "planner" else None

    async with inside(splitting("root", "bad", {"id": "after", "depends_on": ["bad"]}, then=script)) as host:
        result = await host.solve(goal="root")
    assert (result["status"], executed(host)) == ("completed", ["bad", "detour", "after"])


async def test_reusing_an_id_replaces_a_section_in_its_place(home):
    def mend(call):
        if call.role == "verifier":
            return {"ok": "better" in call.text, "feedback": "one is weak"}
        return plan({"id": "one", "goal": "better one", "kind": "write"}) if call.role == "planner" else None

    sections = ({"id": name, "kind": "write"} for name in ("one", "two"))
    async with inside(splitting("root", *sections, combine="concat", then=mend)) as host:
        result = await host.solve(goal="root")
    assert (result["status"], result["answer"]) == ("completed", "result of better one\n\nresult of two")


async def test_verifying_all_catches_an_error_where_it_is_made(home):
    (home / "roma.toml").write_text('verify = "all"')

    def script(call):
        if call.role == "verifier":
            return {"ok": "2 + 2 = 5" not in call.text, "feedback": "check the sum"}
        if (call.role, call.task) == ("executor", "sum"):
            return "2 + 2 = 4" if "check the sum" in call.text else "2 + 2 = 5"
        return None

    async with inside(splitting("root", "sum", {"id": "use", "depends_on": ["sum"]}, then=script)) as host:
        result = await host.solve(goal="root")
    assert (result["status"], executed(host)) == ("completed", ["sum", "sum", "use"])
    assert not any("= 5" in call.text for call in host.calls if call.task != "sum")


async def test_a_replacement_that_fails_leaves_the_old_result(home):
    (home / "roma.toml").write_text("[limits]\nmax_repairs = 1")

    def script(call):
        if call.task == "new a":
            raise Failure("provider_error", "It broke.")
        return {"verifier": {"ok": False}, "planner": plan({"id": "a", "goal": "new a"})}.get(call.role)

    async with inside(splitting("root", "a", "b", combine="concat", then=script)) as host:
        result = await host.solve(goal="root")
    assert (result["answer"], result["gaps"][0]["goal"]) == ("result of a\n\nresult of b", "new a")


def rejecting_once(mend):
    """A script whose verifier rejects the first answer, and which leaves the rest to `mend`."""
    verdicts = iter([{"ok": False, "feedback": "wrong"}])
    return lambda call: (call.role == "verifier" and next(verdicts, None)) or mend(call)


async def test_a_repair_that_cannot_be_combined_leaves_the_first_answer(home):
    def mend(call):
        if call.role == "aggregator" and "<objection>" in call.text:
            raise Failure("provider_error", "down")
        return {"aggregator": {"n": 1}, "planner": {"subtasks": []}}.get(call.role)

    async with inside(splitting("root", "a", "b", then=rejecting_once(mend))) as host:
        result = await host.solve(goal="root", output_schema={"type": "object"})
    assert (result["status"], result["data"]) == ("partial", {"n": 1})


@pytest.mark.parametrize("listed", ['["x", "y"]', "They are x and y [1].", "- [ ] x\n- [ ] y"])
async def test_a_repair_may_go_over_a_list_that_exists(home, listed):
    def mend(call):
        each = plan({"id": "each", "goal": "study {item}", "for_each": "list"})
        replies = {"executor": listed, "aggregator": ["x", "y"]} if call.task == "list" else {"planner": each}
        return replies.get(call.role)

    async with inside(splitting("root", "list", then=rejecting_once(mend))) as host:
        assert (await host.solve(goal="root"))["status"] == "completed"
    assert executed(host) == ["list", "study x", "study y"]


async def test_a_replacement_redoes_the_dependants_listed_with_it_and_hides_the_old_results(home):
    total = {"id": "total", "depends_on": ["rate"]}

    def mend(call):
        return plan({"id": "rate", "goal": "true rate"}, total, "other") if call.role == "planner" else None

    first = {"id": "rate", "goal": "false rate"}
    async with inside(splitting("root", first, total, "other", then=rejecting_once(mend))) as host:
        result = await host.solve(goal="root")
        assert sorted(executed(host)) == ["false rate", "other", "total", "total", "true rate"]
        await host.solve(goal="follow up", from_run=result["run_id"])
    seen = host.calls[-1].text
    assert ("true rate" in seen, "false rate" in seen) == (True, False)


async def test_a_rejection_stands_until_a_verifier_lifts_it(home):
    async with inside(rejecting_once(lambda call: "Hmm." if call.role == "verifier" else None)) as host:
        result = await host.solve(goal="root")
    assert (result["status"], [gap["code"] for gap in result["gaps"]]) == ("partial", ["unverified"])


async def test_a_repair_may_change_only_a_calls_arguments(home):
    def total(expression):
        return {"id": "a", "executors": ["calculator__evaluate"], "arguments": {"expression": expression}}

    mend = rejecting_once(lambda call: plan(total("6*7")) if call.role == "planner" else None)
    async with inside(splitting("root", total("6+7"), then=mend)) as host:
        result = await host.solve(goal="root")
        assert (await host.get_trace(run_id=result["run_id"], node_id="0.2"))["result"] == "42"


@pytest.mark.parametrize(
    ("repair", "answer", "note"),
    [
        (plan(), "result of root", ""),
        (plan({"id": "all", "kind": "write"}, combine="last"), "result of all", ""),
        (plan({"id": "end", "kind": "write"}), "result of a\n\nresult of end", ""),
        (None, "result of a", "unchanged"),
    ],
)
async def test_a_revision_of_joined_sections_changes_them_or_says_why_not(home, repair, answer, note):
    def mend(call):
        if repair is None and "In French" in call.text:
            raise Failure("provider_error", "down")
        return repair if call.role == "planner" and "<joining>" in call.text else None

    async with inside(splitting("root", {"id": "a", "kind": "write"}, combine="concat", then=mend)) as host:
        state = await host.solve(goal="root", review=["answer"])
        [approval] = (await host.approve(run_id=state["run_id"], decision="revise", feedback="In French"))["approvals"]
    assert approval["result"] == answer
    assert note in approval.get("note", "")
