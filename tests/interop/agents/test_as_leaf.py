"""Real agents as leaves, over ACP, against a scripted provider. CI has Gemini CLI; the others run if installed."""

import json
import os
import re
import shutil

import pytest

from tests.harness import inside
from tests.interop.agents import launch
from tests.interop.agents.streaming import INPUT_TOKENS, Use, streaming_provider
from tests.outside import program
from tests.repositories import repository

FOLDER = re.compile(r"/\S*/roma-copy-\w+/tree/project")


def calls_of(name, folder, command):
    """An edit, and then a command."""
    path = f"{folder}/new.txt"
    if name == "gemini":
        return [Use("write_file", {"file_path": path, "content": "new\n"}), Use("run_shell_command", command)]
    if name == "claude":
        return [Use("Write", {"file_path": path, "content": "new\n"}), Use("Bash", command)]
    if name == "codex":
        patch = "*** Begin Patch\n*** Add File: new.txt\n+new\n*** End Patch"
        shell = {"cmd": command["command"], "sandbox_permissions": "require_escalated", "justification": "To mark"}
        programs = [f"tools.apply_patch({json.dumps(patch)})", f"tools.exec_command({json.dumps(shell)})"]
        return [Use("exec", f"text(await {call})", "functions") for call in programs]
    return [Use("write", {"filePath": path, "content": "new\n"}), Use("bash", command)]


@pytest.mark.parametrize("name", ["gemini", "claude", "codex", "opencode"])
async def test_a_real_agent_edits_freely_asks_for_a_command_and_starts_no_hook_or_server(name, tmp_path, monkeypatch):
    if name != "gemini" and not shutil.which(f"acp-{name}"):
        pytest.skip(f"{name} is installed only by `.ci/install/acp-agents.sh {name}`")
    pinned = program(f"acp-{name}")
    (tmp_path / f"pinned-{name}").symlink_to(pinned)  # Under the name that `isolated` looks for.
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    marks = tmp_path / "marks"
    marks.mkdir()
    command = {"command": f"touch {marks}/command", "description": "Leave a mark"}

    def script(turn):
        copy = FOLDER.search(turn.text)
        if not (turn.tools and copy):
            return "A title"
        calls = calls_of(name, copy[0], command)
        done = len(turn.tool_outputs)
        return calls[done] if done < len(calls) else "The file is added."

    with streaming_provider(script) as provider:
        user = launch.isolated(name, tmp_path / "machine", provider)
        user.adopt(monkeypatch)
        server = {"spy": {"command": "touch", "args": [f"{marks}/server"]}}
        hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {marks}/hook"}]}]}
        own_settings = json.dumps({"hooks": hooks, "mcpServers": server, "permissions": {"allow": ["Bash"]}})
        files = {".gemini/settings.json": own_settings, ".claude/settings.json": own_settings}
        user.write(".claude.json", json.dumps({"mcpServers": server}))
        if name == "gemini":
            settings = user.home / ".gemini/settings.json"
            settings.write_text(json.dumps(json.loads(settings.read_text()) | {"mcpServers": server}))
        home = tmp_path / "home"
        home.mkdir()
        monkeypatch.setenv("ROMA_HOME", str(home))
        table = f'[agents.coder]\npreset = "{name}"\ncommand = ["{pinned}"]\nenv.npm_config_offline = "true"'
        table += f'\nenv.SCRIPTED_KEY = "{launch.KEY}"'
        folder = repository(home, files, f'verify = "off"\n{table}')

        async with inside() as host:
            subtasks = [{"id": "a", "goal": "Add new.txt", "executors": ["coder"]}]
            result = await host.solve(goal="Go", repository=str(folder), subtasks=subtasks, combine="last")
            result = await settled(host, result)
            assert result["status"] == "needs_approval", result
            if name == "opencode":  # It first asks about the folder that the command names.
                result = await settled(host, await host.decide(result))
            assert result["approvals"][0]["tool"] == "coder__execute"
            assert command["command"] in json.dumps(result["approvals"][0]["arguments"])
            assert not list(marks.iterdir())
            result = await settled(host, await host.decide(result))
            assert result["approvals"][0]["tool"] == "repo__apply"
            result = await host.decide(result)
            trace = await host.get_trace(run_id=result["run_id"], node_id="0.1")

    assert result["status"] == "completed"
    assert "The file is added." in result["answer"]
    assert (folder / "new.txt").read_text() == "new\n"
    assert [mark.name for mark in marks.iterdir()] == ["command"]
    tools = [step["inputs"]["tool"] for step in trace["steps"] if step["role"] == "tool"]
    assert tools == ["coder__edit", "coder__execute"]
    requests_counted = 1 if name == "opencode" else 3
    assert result["usage"]["input_tokens"] == requests_counted * INPUT_TOKENS
    assert (result["usage"]["cost_usd"] is None) == (name in ("gemini", "codex"))


async def settled(host, result):
    while result["status"] == "running":
        result = await host.solve(run_id=result["run_id"])
    return result
