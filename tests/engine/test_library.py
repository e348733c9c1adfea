import re
import subprocess
import sys
from pathlib import Path

import pytest

from roma_engine import Interruption, Limits, ModelRoles, Plan, Result, RomaError, Subtask, Tool, Toolkit, solve
from tests.harness import scripted
from tests.provider import provider, splitting


def test_the_documented_example_runs(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    with provider(lambda call: '{"atomic": true, "ok": true}') as model:
        monkeypatch.setenv("OPENAI_API_BASE", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-scripted-key")
        ran = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=True)
    assert ran.stdout == '{"atomic": true, "ok": true}\n'
    assert len(model.calls) == 3


async def test_a_role_can_be_replaced():
    class Fixed(ModelRoles):
        async def atomize(self, at, brief):
            return brief.task.depth > 0

        async def plan(self, at, brief):
            return Plan(subtasks=[Subtask(id=word, goal=word) for word in brief.task.goal.split()], combine="concat")

        async def execute(self, at, brief):
            return Result(text=brief.task.goal.upper())

    calls = []
    result = await solve("a b", scripted(lambda call: None, calls), roles=Fixed())
    assert (result.text, result.verified) == ("A\n\nB", True)
    assert [call.role for call in calls] == ["verifier"]


async def test_a_function_is_a_tool():
    async def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    def script(call):
        if call.role == "executor":
            return call.tool_outputs[0] if call.tool_outputs else {"tool": "maths__double", "arguments": {"number": 21}}
        return None

    result = await solve("go", scripted(script, []), toolkits=[Toolkit("maths", "Maths.", [Tool.of(double)])])
    assert result.text == "42"


async def test_a_folder_lets_a_run_resume(tmp_path):
    def broken(call):
        if call.task == "b":
            raise Interruption("bad_key", "Mend the key.")

    first, second, limits = [], [], Limits(max_concurrency=1)
    with pytest.raises(RomaError, match="Mend the key"):
        await solve("root", scripted(splitting("root", "a", "b", then=broken), first), folder=tmp_path, limits=limits)
    result = await solve("root", scripted(lambda call: None, second), folder=str(tmp_path))
    assert result.status == "completed"
    assert [(call.role, call.task) for call in second] == [
        ("executor", "b"),
        ("aggregator", "root"),
        ("verifier", "root"),
    ]
    with pytest.raises(RomaError, match="another goal"):
        await solve("other", scripted(lambda call: None, []), folder=tmp_path)


@pytest.mark.parametrize(
    "change", [{"verify": "off"}, {"output_schema": {"type": "string"}}, {"limits": Limits(max_cost_usd=9)}]
)
async def test_a_resume_with_other_arguments_is_refused_by_name(tmp_path, change):
    calls = []
    model = scripted(lambda call: None, calls)
    first = await solve("root", model, folder=tmp_path)
    calls.clear()
    [name] = change
    with pytest.raises(RomaError, match=f"other values of {name}"):
        await solve("root", model, folder=tmp_path, **change)
    assert await solve("root", model, folder=tmp_path, limits=Limits()) == first
    assert calls == []


@pytest.mark.parametrize(
    "subtasks",
    [
        [Subtask(id="a", goal="a", depends_on=["absent"])],
        [Subtask(id="a", goal="a", depends_on=["b"]), Subtask(id="b", goal="b", depends_on=["a"])],
        [Subtask(id="a", goal="a"), Subtask(id="a", goal="b")],
        [Subtask(id="a", goal="a", for_each="absent")],
        [Subtask(id="a", goal="a", arguments={})],
    ],
)
async def test_a_planners_unusable_plan_leaves_the_task_to_be_executed_directly(subtasks, caplog):
    class Careless(ModelRoles):
        async def atomize(self, at, brief):
            return False

        async def plan(self, at, brief):
            return Plan(subtasks=subtasks)

    result = await solve("root", scripted(lambda call: None, []), roles=Careless())
    assert (result.status, result.text) == ("completed", "result of root")
    assert "plan that cannot be used" in caplog.text


@pytest.mark.parametrize("role", ["execute", "aggregate"])
async def test_a_role_may_fail_without_giving_a_gap(role):
    async def give_up(self, at, brief):
        return Result(failed=True, text="No luck.")

    roles = type("Failing", (ModelRoles,), {role: give_up})()
    result = await solve("root", scripted(splitting("root", "a", "b"), []), roles=roles, limits=Limits(max_repairs=0))
    assert result.status == "failed"
    assert {(gap.code, gap.reason) for gap in result.gaps} == {("failed", "No luck.")}


@pytest.mark.parametrize("error", [ConnectionError("no route"), TimeoutError("no route"), ValueError("no route")])
async def test_a_models_own_error_is_named_and_the_run_resumes(tmp_path, error):
    def unreachable(call):
        raise error

    with pytest.raises(RomaError, match=f"The model scripted raised {type(error).__name__}: no route") as raised:
        await solve("root", scripted(unreachable, []), folder=tmp_path)
    assert "internal" not in str(raised.value)
    assert (await solve("root", scripted(lambda call: None, []), folder=tmp_path)).status == "completed"
