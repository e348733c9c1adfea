"""LiteLLM over real sockets, against a scripted provider."""

import json
import socket
import sys
import threading
from collections import Counter

import pytest

from roma_engine import Tool, Toolkit, ToolResult
from tests.harness import inside
from tests.provider import Raw, calling, error, plan, provider, splitting

OFF = 'verify = "off"\ntoolkits = []\n'


async def solved(home, script, default="", plain=OFF, toolkits=(), **arguments):
    with provider(script) as model:
        (home / "roma.toml").write_text(plain + model.settings(default))
        async with inside(toolkits=toolkits) as host:
            result = await host.solve(**{"goal": "root", "max_depth": 0, "wait_seconds": 120, **arguments})
            trace = await host.pages(run_id=result["run_id"], node_id="0")
    return result, model.calls, json.dumps(trace)


async def test_each_role_and_kind_has_its_own_model_and_temperature(home):
    extra = '[models.write]\nmodel = "openai/poet"\ntemperature = 0.9\nmax_tokens = 77\n'
    script = splitting("root", "a", {"id": "b", "kind": "write"})
    _, calls, _ = await solved(home, script, "temperature = 0.2\n" + extra, "", max_depth=1)
    assert {(call.role, call.body["temperature"], call.body["max_tokens"]) for call in calls} == {
        *((role, 0.2, 8000) for role in ("atomizer", "planner", "executor", "aggregator", "verifier")),
        ("poet", 0.9, 77),
    }
    assert {call.headers["Authorization"] for call in calls} == {"Bearer sk-scripted-key"}


async def test_the_host_can_play_one_role_alone(home):
    with provider(splitting("root", "a", "b")) as model:
        (home / "roma.toml").write_text(model.settings().replace("openai/executor", "host"))
        async with inside() as host:
            state = await host.solve(goal="root", wait_seconds=120)
            assert [request["role"] for request in state["requests"]] == ["executor"] * 2
            assert (await host.play(state))["verified_by"] == "openai/verifier"


async def test_setting_a_model_takes_over_what_waits_for_the_host(home):
    async with inside() as host:
        state = await host.solve(goal="root")
        with provider() as model:
            (home / "roma.toml").write_text(model.settings())
            result = await host.solve(run_id=state["run_id"], wait_seconds=120)
    assert (result["status"], result["requests"]) == ("completed", [])


async def test_a_call_is_repeated_and_counted_once(home):
    replies = iter([error(429, "slow down", retry_after="0"), error(503, "busy"), "done"])
    result, calls, _ = await solved(home, lambda call: next(replies))
    assert (result["answer"], len(calls), result["usage"]["model_calls"]) == ("done", 3, 1)


async def test_a_leaf_that_always_gets_a_500_is_bounded_and_spares_its_siblings(home):
    def script(call):
        if call.role == "executor" and "bad" in call.task:
            return error(500, "boom")
        if call.role == "aggregator":
            return "good is in" if "result of good" in call.text else "lost"
        return {"planner": plan({"id": "bad", "goal": f"bad, by way of {call.task}"}), "verifier": {"ok": False}}.get(
            call.role
        )

    result, calls, _ = await solved(home, splitting("root", "good", "bad", then=script), plain="", max_depth=3)
    assert (result["status"], result["answer"]) == ("partial", "good is in")
    assert Counter(call.role for call in calls if "bad" in call.task)["executor"] <= 12


async def test_a_call_that_never_returns_times_out(home):
    release = threading.Event()
    try:
        result, calls, _ = await solved(
            home, lambda call: release.wait() if call.task == "root" else None, "timeout_seconds = 0.3"
        )
    finally:
        release.set()
    assert (result["status"], result["error"]["code"]) == ("failed", "timeout")
    assert len([call for call in calls if call.task == "root"]) <= 3


@pytest.mark.parametrize(
    ("refusal", "code"),
    [
        (error(401, "Incorrect API key provided: sk-scripted-key"), "bad_key"),
        (error(400, "Incorrect API key provided."), "bad_key"),
        (error(404, "The model does not exist"), "unknown_model"),
        (Raw({"message": "You exceeded your current quota.", "code": "insufficient_quota"}, status=429), "no_credit"),
        (error(429, '{"details": [{"retryDelay": "30000s"}]}'), "rate_limited"),
        (error(429, "Come back tomorrow", retry_after="86400"), "rate_limited"),
    ],
)
async def test_a_fault_of_the_provider_interrupts_and_the_run_resumes(home, refusal, code):
    with provider(
        splitting(
            "root", "a", {"id": "b", "depends_on": ["a"]}, then=lambda call: refusal if call.task == "b" else None
        )
    ) as model:
        (home / "roma.toml").write_text(OFF + model.settings())
        async with inside() as host:
            stopped = await host.solve(goal="root", wait_seconds=120)
            assert (stopped["status"], stopped["error"]["code"], stopped["gaps"]) == ("interrupted", code, [])
            assert "sk-scripted-key" not in json.dumps(stopped)
            model.script, model.calls[:] = lambda call: None, []
            (home / "roma.toml").write_text(OFF + model.settings().replace("sk-scripted-key", "sk-mended-key"))
            assert (await host.solve(run_id=stopped["run_id"]))["status"] == "completed"
    assert [(call.task, call.headers["Authorization"]) for call in model.calls] == [
        ("b", "Bearer sk-mended-key"),
        ("root", "Bearer sk-mended-key"),
    ]


async def test_an_unreachable_provider_and_an_unknown_one_interrupt(home):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with inside() as host:
            for name, code in (
                ("openai/x", "unreachable"),
                ("anthropic/x", "unreachable"),
                ("nonsense", "unknown_model"),
            ):
                address = f"http://127.0.0.1:{closed.getsockname()[1]}"
                (home / "roma.toml").write_text(
                    f'[models.default]\nmodel = "{name}"\napi_base = "{address}"\napi_key = "k"'
                )
                result = await host.solve(goal="root", wait_seconds=120)
                assert (result["status"], result["error"]["code"]) == ("interrupted", code)


@pytest.mark.parametrize("name", ["response_format", "temperature"])
async def test_a_refused_parameter_is_left_out(home, name):
    def script(call):
        return error(400, f"Unsupported parameter: '{name}'") if name in call.body else None

    result, _, trace = await solved(home, script, "temperature = 0.5", "toolkits = []\n")
    assert (result["status"], result["verified"]) == ("completed", True)
    assert f"refused `{name}`" in trace


async def echo(arguments, context):
    return ToolResult(text=f"echo {arguments}")


AWKWARD = {"$defs": {"P": {"type": "array"}}, "properties": {"p": {"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]}}}
KIT = Toolkit("kit", "Tools.", [Tool("a.b" + "c" * 80, "Echo.", AWKWARD, echo), Tool("cursed", "Echo.", {}, echo)])


async def test_tools_are_adapted_and_one_that_cannot_be_is_dropped_and_named(home):
    def script(call):
        if "kit__cursed" in call.tools:
            return error(400, "Invalid schema for function 'kit__cursed'")
        return call.tool_outputs[0] if call.tool_outputs else calling((call.tools[0], {"p": [1]}))

    result, calls, trace = await solved(home, script, toolkits=[KIT])
    [tool] = [tool for tool in calls[-1].body["tools"] if tool["function"]["name"].startswith("kit__")]
    assert "echo {'p': [1]}" in result["answer"]
    assert len(tool["function"]["name"]) == 64
    parameter = tool["function"]["parameters"]["properties"]["p"]
    assert parameter == {"type": ["array", "null"], "items": {"description": "Any JSON value."}}
    assert "refused the tool kit__cursed" in trace


async def test_a_model_without_native_tools_uses_the_json_form(home):
    def script(call):
        if call.tools:
            return error(400, "This model does not support tools")
        return "done" if "echo {}" in call.text else {"tool": "kit__cursed", "arguments": {}}

    assert (await solved(home, script, toolkits=[KIT]))[0]["answer"] == "done"


async def test_a_reply_cut_by_length_is_not_taken(home):
    result, _, _ = await solved(home, lambda call: Raw({"content": "Half a tho"}, "length"))
    assert (result["status"], result["error"]["code"], result["usage"]["model_calls"]) == ("failed", "cut_off", 3)


USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}


@pytest.mark.parametrize(
    ("table", "cost"),
    [
        ("", None),
        ("input_usd_per_million = 1\noutput_usd_per_million = 10", 0.002),
        ("input_usd_per_million = 0\noutput_usd_per_million = 0", 0),
        ('model = "openai/gpt-4o"', 200 * 2.5e-6 + 800 * 1.25e-6 + 100 * 1e-5),
    ],
)
async def test_cost_is_priced_with_cached_tokens_or_null(home, table, cost):
    result, _, _ = await solved(home, lambda call: Raw({"content": "done"}, usage=USAGE), f"[models.think]\n{table}")
    assert result["usage"]["cost_usd"] == (cost and pytest.approx(cost))
    assert result["usage"]["cached_tokens"] == 800


async def test_the_fallback_answers_what_the_first_model_cannot(home):
    result, calls, trace = await solved(
        home, lambda call: error(500, "boom") if call.role == "executor" else "done", 'fallback = "openai/spare"'
    )
    assert (result["answer"], calls[-1].role) == ("done", "spare")
    assert '"model": "openai/spare"' in trace


async def test_the_fallback_has_the_same_context_and_is_named_for_its_verdict(home):
    def script(call):
        return {"verifier": error(400, "no"), "spare": {"ok": True}}.get(call.role)

    settings = 'fallback = "openai/spare"\ncontext_tokens = 128000'
    result, calls, _ = await solved(home, script, settings, plain="toolkits = []\n", context="word " * 30_000)
    assert (result["verified_by"], calls[0].text.count("word ")) == ("openai/spare", 30_000)


async def test_a_failing_fallback_does_not_hide_what_to_mend(home):
    refusals = {"executor": error(402, "Pay up"), "spare": error(400, "no")}
    result, _, _ = await solved(home, lambda call: refusals[call.role], 'fallback = "openai/spare"')
    assert (result["status"], result["error"]["code"]) == ("interrupted", "no_credit")


async def test_a_filtered_reply_is_a_refusal_and_is_paid_for_once(home):
    result, _, _ = await solved(home, lambda call: Raw({"content": "I"}, "content_filter"))
    assert (result["error"]["code"], result["usage"]["model_calls"]) == ("refused", 1)


async def test_calls_that_one_provider_holds_back_leave_their_slots_to_another(home):
    with provider() as slow, provider() as idle:
        other = f'[profiles.other.models.default]\napi_base = "{idle.url}"\n'
        (home / "roma.toml").write_text(OFF + slow.settings("rpm = 1") + other)
        async with inside() as host:
            large = await host.solve(goal="large", subtasks=plan(*map(str, range(40)))["subtasks"], wait_seconds=0)
            while not large["usage"]["model_calls"]:
                large = await host.solve(run_id=large["run_id"], wait_seconds=0.05)
            small = await host.solve(goal="small", profile="other", max_depth=0)
    assert (small["status"], len(slow.calls)) == ("completed", 1)


async def test_context_tokens_bounds_the_prompt(home):
    _, [call], _ = await solved(home, None, "context_tokens = 4000", context="word " * 10_000)
    assert len(call.text) / 3 + call.body["max_tokens"] <= 4000


async def test_what_siblings_share_is_marked_for_claudes_cache(home):
    with provider(lambda call: error(400, "no")) as model:
        table = f'model = "anthropic/claude-sonnet-5-5"\napi_base = "{model.url}"\napi_key = "sk-scripted-key"'
        (home / "roma.toml").write_text(f"{OFF}[models.default]\n{table}")
        async with inside() as host:
            await host.solve(goal="root", max_depth=0, context="word " * 2000)
    [call] = model.calls
    shared, own = call.body["messages"][0]["content"]
    assert (shared["cache_control"], own) == ({"type": "ephemeral"}, {"type": "text", "text": "<task>root</task>"})


@pytest.mark.parametrize("limit", ["rpm = 2", "tpm = 20000"])
async def test_rpm_and_tpm_hold_calls_back(home, limit):
    with provider(lambda call: Raw({"content": "x"}, usage={"prompt_tokens": 8000, "completion_tokens": 1})) as model:
        (home / "roma.toml").write_text(OFF + model.settings(limit))
        async with inside() as host:
            state = await host.solve(goal="root", subtasks=plan(*"abcd")["subtasks"], wait_seconds=0)
            while state["usage"]["model_calls"] < 2:
                state = await host.solve(run_id=state["run_id"], wait_seconds=0.05)
    assert (state["status"], len(model.calls)) == ("running", 2)


AGENT = """
import sys
prompt = sys.stdin.buffer.read().decode()
print("a banner", file=sys.stderr)
task = prompt.partition("<task>")[2].partition("</task>")[0]
if task == "crash":
    sys.exit("not logged in")
sys.stdout.buffer.write(('{"atomic": true, "ok": true}' if "only JSON" in prompt else f"{sys.argv[1]} {task}").encode())
"""


async def test_a_command_is_a_model(home):
    (home / "agent.py").write_text(AGENT)
    command = json.dumps([sys.executable, str(home / "agent.py"), "$HOME;"])
    (home / "roma.toml").write_text(f"[models.default]\ncommand = {command}")
    async with inside() as host:
        result = await host.solve(goal="naïve 日本")
        assert (result["answer"], result["verified"], result["usage"]["cost_usd"]) == ("$HOME; naïve 日本", True, None)
        crashed = await host.solve(goal="crash", max_depth=0)
        assert (crashed["status"], "not logged in" in crashed["error"]["message"]) == ("interrupted", True)
        for script, outcome in (("sleep 600 & echo hello", ("completed", "hello")), ("exit 3", ("failed", None))):
            (home / "roma.toml").write_text(f'{OFF}[models.default]\ncommand = ["sh", "-c", "{script}"]')
            result = await host.solve(goal="root", max_depth=0)
            assert (result["status"], result["answer"]) == outcome
        (home / "roma.toml").write_text('[models.default]\ncommand = ["no-such-agent"]')
        missing = await host.solve(goal="root")
    assert missing["status"] == "interrupted"
    assert "no-such-agent" in missing["error"]["message"]


@pytest.mark.parametrize(
    ("refusal", "status", "tools_kept"),
    [
        (error(404, "No endpoints found that support tool use"), "completed", False),
        (error(400, "Invalid function schema: missing required key 'items'"), "completed", False),
        (error(400, "tool_use_failed: <function=kit__cursed>"), "completed", True),
        (error(403, "Your input was flagged"), "failed", True),
    ],
)
async def test_a_fault_of_one_request_does_not_interrupt_the_run(home, refusal, status, tools_kept):
    replies = iter([refusal, "done"])
    result, calls, _ = await solved(home, lambda call: next(replies), toolkits=[KIT])
    assert (result["status"], "kit__cursed" in calls[-1].tools) == (status, tools_kept)
