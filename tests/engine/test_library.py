import re
import subprocess
import sys
from pathlib import Path

import pytest

import roma_engine
from roma_engine import Limits, ModelRoles, Plan, Result, RomaError, Subtask, Tool, Toolkit, solve
from roma_engine.errors import Interruption
from tests.harness import scripted
from tests.provider import provider, splitting


def test_the_public_names_are_these():
    assert " ".join(sorted(roma_engine.__all__)) == (
        "Approval Brief Decision FunctionModel Gap Limits Model ModelRoles OutcomeUnknown Plan Reply Request Result "
        "RomaError Source Strict Subtask Tool ToolContext ToolError ToolResult Toolkit ToolkitConfig Traits Usage "
        "Verdict solve"
    )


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
