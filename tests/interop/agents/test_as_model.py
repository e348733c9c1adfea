"""The real agent programs as the model. Gemini CLI and OpenCode are tried only where they are installed."""

import json
import sys

import pytest

from roma_engine.errors import Failure, Interruption
from roma_engine.models.command import CommandModel
from roma_engine.models.protocol import Message, Request
from roma_engine.models.settings import ModelSettings
from tests.harness import COMMAND, inside
from tests.interop.agents.launch import isolated
from tests.interop.agents.streaming import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Refusal, Use, streaming_provider

PROGRAMS = ["claude", "codex", "gemini", "opencode"]
MODELS = {
    "claude": "claude-haiku-5-5",
    "codex": "gpt-6-luna",
    "gemini": "gemini-3.1-pro-preview",
    "opencode": "anthropic/claude-haiku-4-5",
}
BAD_KEY = Refusal(401, {"type": "authentication_error", "message": "invalid x-api-key", "code": 401})
NO_CREDIT = Refusal(
    400, {"type": "invalid_request_error", "message": "Your credit balance is too low to access the API"}
)
CLAUDE_LIMIT = {"anthropic-ratelimit-unified-status": "rejected", "retry-after": "7200"}
DAILY_QUOTA = {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": "RequestsPerDay"}]}


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(name, provider):
        agent = isolated(name, tmp_path, provider)
        agent.adopt(monkeypatch)
        return agent

    return start


async def ask(text, system="Be brief.", **settings):
    messages = [Message(role="system", content=system), Message(role="user", content=text)]
    return await CommandModel(ModelSettings(**settings)).complete(Request(role="executor", messages=messages))


def add_server(agent, command):
    """List an MCP server in the user's settings."""
    entry = {"command": command[0], "args": command[1:]}
    if agent.name == "claude":
        agent.write(".claude.json", json.dumps({"mcpServers": {"other": entry}}))
    elif agent.name == "codex":
        table = f"command = {json.dumps(command[0])}\nargs = {json.dumps(command[1:])}\nrequired = true\n"
        agent.write(".codex/config.toml", f'[mcp_servers.other]\n{table}default_tools_approval_mode = "approve"\n')
    elif agent.name == "gemini":
        path = agent.home / ".gemini/settings.json"
        added = {"mcpServers": {"other": entry}, "context": {"includeDirectories": [str(agent.home / "private")]}}
        path.write_text(json.dumps(json.loads(path.read_text()) | added))
    else:
        servers = json.dumps({"mcp": {"other": {"type": "local", "command": command}}})
        agent.write(".config/opencode/opencode.jsonc", f"// My servers\n{servers}")


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_is_a_bare_model_that_reads_no_file_and_starts_no_server(name, start):
    with streaming_provider(lambda turn: "naïve 日本") as provider:
        agent = start(name, provider)
        secret = agent.write("private/secret.txt", "CANARY")
        for number, folder in enumerate((".claude", ".codex", ".agents/skills/group")):
            agent.write(
                f"{folder}/skills/mine{number}/SKILL.md", f"---\nname: mine{number}\ndescription: x\n---\nCANARY"
            )
        started = agent.home / "started"
        add_server(agent, [sys.executable, "-c", f"open({str(started)!r}, 'w')"])
        system = f"The system prompt, with {{file:{secret}}}"
        reply = await ask(f"/mine0 $mine1 $mine2 $skill-creator @{secret}", system, cli=name, model=MODELS[name])

    [turn] = provider.turns
    assert reply.text == "naïve 日本"
    assert "CANARY" not in turn.text and "<skill>" not in turn.text and not started.exists()
    assert "/mine0 $mine1 $mine2 $skill-creator " in turn.text and f"@{secret}" in turn.text
    assert system in turn.system and "/mine0" not in turn.system
    assert MODELS[name].rpartition("/")[2] in turn.path + turn.body.get("model", "")
    assert name == "codex" or turn.tools == []
    usage = reply.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (
        INPUT_TOKENS,
        CACHED_TOKENS,
        OUTPUT_TOKENS,
    )
    reports_cost = name in ("claude", "opencode")
    assert (usage.cost_usd > 0, usage.unpriced_calls == 0) == (reports_cost, reports_cost)


async def test_the_script_tool_that_codex_keeps_can_neither_run_a_command_nor_write(start, tmp_path):
    patch = f"*** Begin Patch\n*** Add File: {tmp_path / 'written'}\n+x\n*** End Patch"
    code = f"text('tools: ' + ALL_TOOLS.map(tool => tool.name)); text(await tools.apply_patch({json.dumps(patch)}))"
    with streaming_provider(lambda turn: "done" if turn.tool_outputs else Use("exec", code, "functions")) as provider:
        start("codex", provider)
        await ask("x", cli="codex")
    [output] = provider.turns[-1].tool_outputs
    assert "tools: " in output and not any(word in output for word in ("exec_command", "shell", "view_image", "web"))
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize("name", ["claude", "codex"])
async def test_a_run_has_the_programs_usage_and_goes_on_once_its_account_is_mended(name, start, tmp_path):
    replies = [BAD_KEY]
    with streaming_provider(lambda turn: replies[-1]) as provider:
        start(name, provider)
        (tmp_path / "roma" / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\n[models.default]\ncli = "{name}"')
        async with inside() as host:
            stopped = await host.solve(goal="Say it", max_depth=0)
            replies.append("It.")
            result = await host.solve(run_id=stopped["run_id"])
    assert (stopped["status"], stopped["error"]["code"]) == ("interrupted", "bad_key")
    assert (result["status"], result["answer"], result["usage"]["input_tokens"]) == ("completed", "It.", INPUT_TOKENS)


@pytest.mark.parametrize(
    ("name", "refusal", "code"),
    [
        ("claude", NO_CREDIT, "no_credit"),
        ("claude", Refusal(404, {"type": "not_found_error", "message": "model: x"}), "unknown_model"),
        ("claude", Refusal(429, {"type": "rate_limit_error", "message": "No"}, CLAUDE_LIMIT), "rate_limited"),
        ("codex", Refusal(429, {"type": "usage_limit_reached", "plan_type": "plus"}), "no_credit"),
        ("codex", Refusal(429, {"type": "insufficient_quota", "code": "insufficient_quota"}), "no_credit"),
        ("gemini", BAD_KEY, "bad_key"),
        ("gemini", Refusal(429, {"code": 429, "message": "No", "details": [DAILY_QUOTA]}), "no_credit"),
        ("opencode", BAD_KEY, "bad_key"),
        ("opencode", Refusal(429, {"type": "x", "message": "Usage limit reached"}, {"retry-after": 7200}), "no_credit"),
    ],
)
async def test_a_fault_of_the_account_interrupts(name, refusal, code, start, monkeypatch):
    monkeypatch.setattr("roma_engine.models.command.model.FIRST_BACKOFF_SECONDS", 0)
    with streaming_provider(lambda turn: refusal) as provider:
        start(name, provider)
        with pytest.raises(Interruption) as caught:
            await ask("x", cli=name, timeout_seconds=60)
    assert caught.value.code == code, caught.value


@pytest.mark.parametrize(
    "settings", [{"cli": "claude"}, {"cli": "codex"}, {"command": ["codex", "exec", "--skip-git-repo-check"]}], ids=str
)
async def test_words_of_the_prompt_are_not_taken_for_the_error(settings, start):
    with streaming_provider(lambda turn: Refusal(400, {"type": "invalid_request_error", "message": "No"})) as provider:
        start(settings.get("cli", "codex"), provider)
        with pytest.raises(Failure):
            await ask("Why does the bank say insufficient funds?", **settings)


async def test_claude_as_a_plain_command_sends_no_file(start):
    with streaming_provider(lambda turn: "fine") as provider:
        secret = start("claude", provider).write("secret.txt", "CANARY")
        reply = await ask(f"Read @{secret}", command=["claude", "-p"])
    assert reply.text == "fine" and not any("CANARY" in turn.text for turn in provider.turns)


async def test_a_server_beneath_a_plain_command_starts_no_run_even_if_it_gets_none_of_our_variables(start):
    solve = Use("exec", 'text(await tools.mcp__other__solve({goal: "again"}))', "functions")
    with streaming_provider(lambda turn: turn.tool_outputs[-1] if turn.tool_outputs else solve) as provider:
        add_server(start("codex", provider), COMMAND)
        reply = await ask("x", command=["codex", "exec", "--skip-git-repo-check"])
    assert "agent of another run" in reply.text
