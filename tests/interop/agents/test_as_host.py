"""The real agent programs as hosts, set up by `roma-mcp install` and nothing else."""

import json

import pytest

from tests.harness import COMMAND
from tests.interop.agents.launch import isolated
from tests.interop.agents.streaming import Use, streaming_provider

HOSTS = {
    "claude": ("claude-code", ["-p", "Go"]),
    "codex": ("codex", ["exec", "--skip-git-repo-check", "Go"]),
    "gemini": ("gemini", ["-p", "Go"]),
    "opencode": ("opencode", ["run", "--title", "x", "Go"]),
}


def use_of(name, tool, **arguments):
    """A call of one of our tools, as this program's model makes it."""
    if name == "codex":
        return Use("exec", f"text(await tools.mcp__roma__{tool}({json.dumps(arguments)}))", "functions")
    prefixes = {"claude": "mcp__roma__", "gemini": "mcp_roma_", "opencode": "roma_"}
    return Use(prefixes[name] + tool, arguments)


@pytest.mark.parametrize("name", HOSTS)
def test_a_host_solves_a_goal_on_its_first_turn_but_cannot_approve_by_itself(name, tmp_path):
    host, arguments = HOSTS[name]
    replies = [use_of(name, "solve", goal="Say it", max_depth=0), use_of(name, "approve", run_id="r0"), "Done."]
    with streaming_provider(lambda turn: replies[len(turn.tool_outputs)]) as provider:
        agent = isolated(name, tmp_path, provider)
        model = '[models.default]\ncommand = ["echo", "The answer of the run"]'
        (tmp_path / "roma" / "roma.toml").write_text(f'verify = "off"\n{model}')
        installed = agent.run_command([*COMMAND, "install", host])
        assert installed.returncode == 0, installed.stderr
        # Claude Code waits five seconds for a server, which a machine that is busy with other tests may exceed.
        agent.environment["MCP_CONNECT_TIMEOUT_MS"] = "30000"
        ran = agent.run(*arguments)

    outputs = provider.turns[-1].tool_outputs
    assert "The answer of the run" in outputs[0], ran.stderr
    assert name == "codex" or replies[0].name in provider.turns[0].tools
    # Had approve reached the server, that would have said that there is no such run. OpenCode ends at the refusal.
    refusal = ran.stderr if name == "opencode" else outputs[1]
    assert any(word in refusal for word in ("permission", "approval", "denied by policy")), refusal
    assert "'r0'" not in refusal
