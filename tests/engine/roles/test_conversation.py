"""A prompt only grows at its end, fits its window, and starts afresh when that is full."""

import json
import re
from itertools import pairwise

import anyio
import pytest

from roma_engine import Reply, Tool, Toolkit, Traits
from roma_engine.models.protocol import Call, as_prompt
from tests.engine.roles.test_tool_loop import kit, use
from tests.harness import inside

NATIVE = Traits(native_tools=True)
BOTH_WAYS = pytest.mark.parametrize("native", [True, False])


@pytest.fixture(autouse=True)
def settings(home):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []\n[limits]\nmax_depth = 0\nmax_turns = 12')


async def page(size: int, letter: str = "x") -> str:
    """Give a text."""
    return letter * size


def many_tools():
    return [Toolkit("kit", "Tools.", [Tool.of(page, name=f"topic{number}") for number in range(40)])]


def in_turn(*replies):
    """A script that gives these replies, or what these functions make of the call, and then answers."""
    left = list(replies)

    def script(call):
        reply = left.pop(0) if left else "done"
        return reply(call) if callable(reply) else reply

    return script


def thinking(name, **arguments):
    call = Call(id=f"id{len(str(arguments))}", name=name, arguments=arguments, carry={"signature": "s"})
    return Reply(calls=[call], carry={"thought": name})


def read_on(call):
    return use("results__read", name=re.findall(r'The whole is "(.*?)"', call.text)[-1], start=100)


def grows(earlier, later):
    same_start = later.messages[: len(earlier.messages)] == earlier.messages
    return same_start and later.tools == earlier.tools and as_prompt(later).startswith(as_prompt(earlier))


def only_grows(calls):
    return len(calls) > 1 and all(grows(earlier.request, later.request) for earlier, later in pairwise(calls))


@BOTH_WAYS
@pytest.mark.parametrize("context", ["", "Some context. " * 20_000], ids=["short", "long"])
async def test_cut_outputs_corrections_and_the_last_turn_only_add(native, context):
    same = use("kit__page", size=1)
    script = in_turn(use("kit__page", size=9000), read_on, "", same, same, same, same)
    async with inside(script, toolkits=kit(page), traits=Traits(native_tools=native)) as host:
        assert (await host.solve(goal="root", context=context))["answer"] == "done"
    assert only_grows(host.calls)
    assert "results__read" in host.calls[1].tools or "results__read(name, start?" in host.calls[1].text
    assert "[Characters 100 to 6100 of 9000]" in host.calls[2].text
    assert [call.request.must_answer for call in host.calls[-3:]] == [False, True, True]


async def test_a_call_without_tools_is_offered_none():
    async with inside(in_turn(), traits=NATIVE) as host:
        await host.solve(goal="root")
    assert host.calls[0].tools == []


@BOTH_WAYS
async def test_a_tool_that_was_found_is_called_without_changing_the_list(native):
    found = use("tools__call", name="kit__topic7", arguments='{"size": 3}') if native else use("kit__topic7", size=3)
    script = in_turn(use("tools__find", query="topic7"), found)
    async with inside(script, toolkits=many_tools(), traits=Traits(native_tools=native)) as host:
        await host.solve(goal="root")
    assert only_grows(host.calls)
    assert ("tools__call" in host.calls[0].tools) == native
    definition, output = host.calls[-1].tool_outputs
    assert "kit__topic7" in definition
    assert "letter" in definition
    assert output == "xxx"


async def test_a_resume_goes_on_from_what_was_sent_though_the_tools_have_changed():
    async def other() -> str:
        """A tool that came later."""
        return ""

    script = in_turn(thinking("kit__page", size=9000), thinking("kit__page", size=20))
    calls = []
    async with inside(script, toolkits=kit(page, needs_approval=True), traits=NATIVE) as host:
        state = await host.solve(goal="root")
        calls += host.calls
    for _ in range(2):
        async with inside(script, toolkits=kit(other, page, needs_approval=True), traits=NATIVE) as host:
            state = await host.decide(state)
            calls += host.calls
    assert state["answer"] == "done"
    assert only_grows(calls)
    said = calls[-1].request.messages[2]
    assert (said.carry, said.calls[0].carry) == ({"thought": "kit__page"}, {"signature": "s"})


async def test_each_of_the_hosts_prompts_starts_with_the_one_before():
    replies = [use("tools__find", query="topic7"), use("kit__topic7", size=9000), use("kit__topic7", size=5), "done"]
    prompts = []
    async with inside(toolkits=many_tools()) as host:
        state = await host.solve(goal="root")
    for reply in replies:
        [request] = state["requests"]
        prompts.append(request["prompt"])
        answer = {"id": request["id"], "text": reply if isinstance(reply, str) else json.dumps(reply)}
        async with inside(toolkits=many_tools()) as host:
            state = await host.respond(run_id=state["run_id"], answers=[answer])
    assert state["answer"] == "done"
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))
    assert prompts[-1].count("results__read(") == 1


@BOTH_WAYS
@pytest.mark.parametrize("letter", ["x", "я", "語"])
@pytest.mark.parametrize("window", [9216, 18_432], ids=["4k", "8k"])
async def test_a_full_window_starts_a_fresh_conversation_without_reasoning(native, letter, window):
    pages = [thinking("kit__page", size=9000 + number, letter=letter) for number in range(9)]
    traits = Traits(prompt_characters=window, native_tools=native)
    async with inside(in_turn(*pages, read_on), toolkits=kit(page), traits=traits) as host:
        assert (await host.solve(goal="root", context=letter * 50_000))["answer"] == "done"
    requests = [call.request for call in host.calls]
    assert max(len(as_prompt(request).encode()) for request in requests) <= window
    fresh = [later for earlier, later in pairwise(requests) if not grows(earlier, later)]
    assert 0 < len(fresh) < len(requests) - 1
    assert all([message.role for message in request.messages] == ["system", "user"] for request in fresh)
    assert all(call.text.count("<task>root</task>") == 1 for call in host.calls)
    assert all(f"of {9000 + number} characters" in host.calls[number + 1].text for number in range(9))
    assert re.fullmatch(rf"\[Characters 100 to \d+ of 9008\]\n{letter}+", host.calls[-1].tool_outputs[-1])


async def test_a_window_that_cannot_hold_the_instructions_names_the_setting():
    async with inside(in_turn(), traits=Traits(prompt_characters=1000)) as host:
        state = await host.solve(goal="root")
    assert (state["status"], host.calls) == ("interrupted", [])
    assert "context_tokens" in state["error"]["message"]
    async with inside(in_turn()) as host:
        assert (await host.solve(run_id=state["run_id"]))["answer"] == "done"


async def test_neither_a_broken_nor_a_cut_reply_is_used():
    broken = thinking("kit__page", size=1).model_copy(update={"text": "half", "broken": True})
    async with inside(in_turn(broken, Reply(text="ha", cut_off=True)), toolkits=kit(page), traits=NATIVE) as host:
        assert (await host.solve(goal="root"))["answer"] == "done"
    assert [call.request.wants_longer_reply for call in host.calls] == [0, 0, 1]
    assert not any(message.carry or message.calls for message in host.calls[-1].request.messages)


async def test_the_model_is_told_of_calls_beyond_the_limit():
    async with inside(in_turn([use("kit__page", size=size) for size in range(25)]), toolkits=kit(page)) as host:
        await host.solve(goal="root")
    assert len(host.calls[1].tool_outputs) == 20
    assert "Only the first 20 of your 25 calls" in host.calls[1].text


async def test_an_example_that_the_model_stands_by_is_the_answer():
    example = 'You would write this:\n```\n<tool_call>{"name": "kit__page", "arguments": {}}</tool_call>\n```'
    async with inside(lambda call: example, toolkits=kit(page)) as host:
        assert (await host.solve(goal="root"))["answer"] == example
    assert len(host.calls) == 2


async def test_a_replay_reads_replies_as_before_though_their_tool_is_gone():
    async def wait() -> str:
        """Wait for a person."""
        return "waited"

    waiting = Toolkit("slow", "Waits.", [Tool.of(wait, needs_approval=True)])
    script = in_turn("[kit__page(size=3)]", "<kit__page><size>4</size></kit__page>", use("slow__wait"))
    async with inside(script, toolkits=[*kit(page), waiting]) as host:
        state = await host.solve(goal="root")
    async with inside(script, toolkits=[waiting]) as host:
        assert (await host.decide(state))["answer"] == "done"
    assert [call.tool_outputs for call in host.calls] == [["xxx", "waited"]]


def notebook(**options):
    lines = []

    async def write(line: str) -> str:
        """Add a line. An earlier call takes longer."""
        for _ in range(50 * (ord("d") - ord(line))):
            await anyio.lowlevel.checkpoint()
        lines.append(line)
        return "ok"

    async def read() -> str:
        """Read the lines."""
        return "".join(lines) or "nothing"

    return lines, [Toolkit("kit", "Notes.", [Tool.of(write, effects="outside", **options), Tool.of(read)])]


async def test_calls_that_change_things_take_effect_in_order():
    _, toolkits = notebook()
    read = Call(name="kit__read")
    a, b, c = (Call(name="kit__write", arguments={"line": line}) for line in "abc")
    reply = Reply(calls=[call.model_copy() for call in (read, a, b, read, c, read)])
    async with inside(in_turn(reply), toolkits=toolkits) as host:
        await host.solve(goal="root")
    assert host.calls[1].tool_outputs == ["nothing", "ok", "ok", "ab", "ok", "abc"]


async def test_writes_are_asked_for_together_and_keep_their_order_however_they_are_approved():
    lines, toolkits = notebook(needs_approval=True)
    script = in_turn([use("kit__write", line=line) for line in "abc"])
    async with inside(script, toolkits=toolkits) as host:
        state = await host.solve(goal="root")
    ids = {approval["arguments"]["line"]: approval["id"] for approval in state["approvals"]}
    for line in "cba":
        assert lines == []
        async with inside(script, toolkits=toolkits) as host:
            state = await host.approve(run_id=state["run_id"], approval_ids=[ids[line]])
    assert (state["answer"], lines) == ("done", ["a", "b", "c"])
