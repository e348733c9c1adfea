"""Programs as models, with stand-ins that print what the real ones do. tests/interop/agents/ runs the real ones."""

import json
import sys
import tomllib

import pytest

from roma_engine import RomaError
from roma_engine.errors import Failure, Interruption
from roma_engine.models.command import NESTING_VARIABLE, CommandModel
from roma_engine.models.protocol import Message, Request, ToolSpec
from roma_engine.models.settings import ModelSettings
from tests.harness import Refused, inside

STAND_IN = """
import json, os, sys, time
here = os.path.dirname(__file__)
scratch = os.path.dirname(os.getcwd())
seen = {"arguments": sys.argv[1:], "stdin": sys.stdin.buffer.read().decode(), "env": dict(os.environ)}
seen["folder"] = os.listdir()
seen["files"] = {name: open(f"{scratch}/{name}").read() for name in os.listdir(scratch) if "." in name}
with open(f"{here}/seen", "a+") as log:
    log.seek(0)
    attempt = len(log.readlines())
    print(json.dumps(seen), file=log)
script = json.load(open(f"{here}/script"))
step = script[min(attempt, len(script) - 1)]
print(step.get("out", ""), flush=True)
print(step.get("err", ""), file=sys.stderr, flush=True)
time.sleep(step.get("sleep", 0))
sys.exit(step.get("status", 0))
"""


def lines(*events):
    return "\n".join(json.dumps(event, ensure_ascii=False) for event in events)


TEXT = 'one\u2028two\n{"is_error": true}'
CLAUDE_TOKENS = {
    "input_tokens": 70,
    "cache_creation_input_tokens": 10,
    "cache_read_input_tokens": 20,
    "output_tokens": 5,
}
GEMINI_TOKENS = {"input": 40, "prompt": 50, "cached": 10, "candidates": 1, "thoughts": 1}
OPENCODE_TOKENS = {"input": 70, "output": 3, "reasoning": 2, "cache": {"read": 20, "write": 10}}
REPLIES = {
    "claude": lines({"is_error": False, "result": TEXT, "usage": CLAUDE_TOKENS, "total_cost_usd": 0.25}),
    "codex": lines(
        {"type": "error", "message": "Reconnecting... 1/5 (unexpected status 503)"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "Let me think."}},
        {"type": "item.completed", "item": {"type": "agent_message", "text": TEXT}},
        {"type": "turn.completed", "usage": {"input_tokens": 100, "cached_input_tokens": 20, "output_tokens": 5}},
    ),
    "gemini": json.dumps(
        {
            "response": TEXT,
            "stats": {"models": {"a": {"tokens": GEMINI_TOKENS}, "b": {"tokens": GEMINI_TOKENS | {"thoughts": 2}}}},
        },
        indent=2,
    ),
    "opencode": lines(
        {"type": "text", "part": {"text": TEXT}},
        {"type": "step_finish", "part": {"reason": "stop", "tokens": OPENCODE_TOKENS, "cost": 0.25}},
    ),
}


def claude_error(message, status=None):
    return {"out": lines({"is_error": True, "result": message, "api_error_status": status}), "status": 1}


def codex_error(message):
    return {"out": lines({"type": "turn.failed", "error": {"message": message}}), "status": 1}


def gemini_error(message, code):
    report = json.dumps({"error": {"message": message, "code": code}}, indent=2)
    return {"err": f"Error {{\n  status: {code}\n}}\n{report}", "status": code % 256}


def opencode_error(message, status):
    return {"out": lines({"type": "error", "error": {"data": {"message": message, "statusCode": status}}}), "status": 1}


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        (folder / "program.py").write_text(STAND_IN)

    def model(self, cli, *script, **settings):
        """Each step of the script is what one start prints. The last is repeated."""
        (self.folder / "script").write_text(json.dumps(script or [{"out": f"A warning\n{REPLIES[cli]}"}]))
        command = [sys.executable, "-S", str(self.folder / "program.py")]
        return CommandModel(ModelSettings(cli=cli, command=command, **settings))

    @property
    def starts(self):
        return [json.loads(line) for line in (self.folder / "seen").read_text().splitlines()]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    for name in ("CODEX_HOME", "XDG_CONFIG_HOME", "OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR", "OPENCODE_CONFIG_CONTENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("roma_engine.models.command.model.FIRST_BACKOFF_SECONDS", 0)
    return StandIn(tmp_path)


def request(text="<task>x</task>"):
    messages = [Message(role="system", content="Be brief."), Message(role="user", content=text)]
    return Request(role="executor", messages=messages, tools=[ToolSpec(name="add", description="Adds.", parameters={})])


@pytest.mark.parametrize(("cli", "cost"), [("claude", 0.25), ("codex", 0), ("gemini", 0), ("opencode", 0.25)])
async def test_the_reply_and_its_real_usage_are_read(cli, cost, stand_in, monkeypatch):
    monkeypatch.setenv("CLAUDECODE", "1")
    reply = await stand_in.model(cli, model="small").complete(request("/clear all"))
    usage = reply.usage
    assert (reply.text, usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (TEXT, 100, 20, 5)
    assert (usage.cost_usd, usage.unpriced_calls) == (cost, 0 if cost else 1)
    [start] = stand_in.starts
    assert start["stdin"] == "The message:\n/clear all" and start["folder"] == [] and "small" in start["arguments"]
    assert start["files"]["system.md"].startswith("Be brief.") and "add(): Adds." in start["files"]["system.md"]
    assert start["env"][NESTING_VARIABLE] and "CLAUDECODE" not in start["env"]


async def test_prices_in_the_settings_give_the_cost_and_the_reserve(stand_in):
    model = stand_in.model("codex", input_usd_per_million=1000, output_usd_per_million=2000)
    usage = (await model.complete(request())).usage
    assert (usage.cost_usd, usage.unpriced_calls) == (pytest.approx(0.11), 0)
    assert (await model.traits()).output_price == 0.002


@pytest.mark.parametrize(
    ("cli", "step", "code"),
    [
        ("claude", claude_error("Not logged in · Please run /login"), "bad_key"),
        ("claude", claude_error("You've hit your 5-hour limit · resets 9:31am (UTC)", 429), "no_credit"),
        ("claude", claude_error("Credit balance is too low", 400), "no_credit"),
        ("codex", codex_error("Missing environment variable: `KEY`."), "bad_key"),
        ("codex", codex_error("You\u2019ve hit your usage limit. Try again later."), "no_credit"),
        ("codex", {"out": lines({"type": "error", "message": "unexpected status 401"}), "sleep": 600}, "bad_key"),
        ("gemini", gemini_error("Specify GEMINI_API_KEY", 41), "bad_key"),
        ("gemini", gemini_error("API key not valid.", 400), "bad_key"),
        ("gemini", gemini_error("You have exhausted your daily quota on this model.", 429), "no_credit"),
        ("opencode", opencode_error("No", 401), "bad_key"),
        (
            "opencode",
            {"err": 'timestamp=1 message="stream error" error.error="Usage limit"', "sleep": 600},
            "no_credit",
        ),
        (None, {"out": "You've hit your weekly limit", "status": 1}, "no_credit"),
    ],
)
async def test_a_fault_of_the_account_interrupts_at_the_first_start(cli, step, code, stand_in):
    with pytest.raises(Interruption) as caught:
        await stand_in.model(cli, step).complete(request())
    assert (caught.value.code, len(stand_in.starts)) == (code, 1)


@pytest.mark.parametrize(
    ("cli", "step"),
    [("codex", codex_error("unexpected status 400: No")), ("claude", {"status": 1}), (None, {"status": 1})],
)
async def test_an_echo_of_the_prompt_is_never_the_error(cli, step, stand_in):
    goal = "<task>Explain this:\ninsufficient funds\n</task>"
    with pytest.raises(Failure) as caught:
        await stand_in.model(cli, step | {"err": f"user\n{goal}\nERROR: No"}).complete(request(goal))
    assert "insufficient" not in str(caught.value) and "No" in str(caught.value)


async def test_a_passing_fault_is_tried_again(stand_in):
    model = stand_in.model("claude", claude_error("API Error: 529", 529), {"out": REPLIES["claude"]})
    assert (await model.complete(request())).text == TEXT


async def test_a_reply_that_was_cut_off_or_refused_says_so(stand_in):
    steps = [{"out": lines({"result": "Half", "stop_reason": reason})} for reason in ("max_tokens", "refusal")]
    model = stand_in.model("claude", *steps)
    assert (await model.complete(request())).cut_off
    assert (await model.complete(request())).refused


async def test_output_that_is_not_the_programs_json_is_no_reply(stand_in):
    with pytest.raises(Failure, match="Unknown command"):
        await stand_in.model("claude", {"out": "Unknown command"}).complete(request())


async def test_a_program_that_hangs_or_floods_is_ended(stand_in, monkeypatch):
    with pytest.raises(Failure, match="timeout_seconds"):
        await stand_in.model(None, {"sleep": 600}, timeout_seconds=0.2).complete(request())
    monkeypatch.setattr("roma_engine.models.command.process.LONGEST_OUTPUT", 10)
    with pytest.raises(Failure, match="more than 10 bytes"):
        await stand_in.model(None, {"out": "x" * 20}).complete(request())


async def test_codex_keeps_the_users_provider_and_its_secrets_stay_off_the_command_line(stand_in, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(
        'model = "mine"\nmodel_provider = "our.proxy"\nnotify = ["beep"]\n[mcp_servers.git]\ncommand = "git-mcp"\n'
        '[model_providers."our.proxy"]\nexperimental_bearer_token = "hush1"\nhttp_headers = { X-Key = "hush2" }'
    )
    await stand_in.model("codex", reasoning_effort="low").complete(request())
    [start] = stand_in.starts
    overrides = tomllib.loads("\n".join(word for word in start["arguments"] if "=" in word and word[0] != "-"))
    provider = overrides["model_providers"]["our.proxy"]
    assert (overrides["model"], overrides["model_reasoning_effort"]) == ("mine", "low")
    assert (start["env"][provider["env_key"]], start["env"][provider["env_http_headers"]["X-Key"]]) == (
        "hush1",
        "hush2",
    )
    assert not any(word in str(start["arguments"]) for word in ("hush", "beep", "git-mcp"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"cli": "claude", "api_key": "k", "temperature": 0}, "api_key, temperature"),
        ({"cli": "claude", "reasoning_effort": "none"}, "reasoning_effort"),
        ({"cli": "gemini", "reasoning_effort": "low"}, "reasoning_effort"),
        ({"cli": "codex", "max_tokens": 100, "vision": True, "rpm": 5}, "max_tokens, rpm, vision"),
        ({"cli": "codex", "input_usd_per_million": 1}, "output_usd_per_million"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, named):
    with pytest.raises(RomaError, match=named):
        CommandModel(ModelSettings(**settings))


async def test_beneath_a_model_no_run_starts_and_no_program_does(home, stand_in, monkeypatch):
    monkeypatch.setenv(NESTING_VARIABLE, "1")
    async with inside() as host:
        with pytest.raises(Refused, match="agent of another run"):
            await host.solve(goal="again")
    with pytest.raises(Interruption, match="agent of another run"):
        await stand_in.model("claude").complete(request())
