"""MCP servers as leaves, from the host's call to the server's process and back."""

import json
import os
import signal
from pathlib import Path

import pytest

from roma_engine import Traits
from tests.harness import inside, stdio
from tests.provider import splitting
from tests.toolkits.scripted.support import MODERN, direct, is_running, legacy, parent_of, set_up, until


def use(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def executor(*turns):
    """A script whose executor gives these replies in turn. A function is given the call."""
    replies = iter(turns)

    def script(call):
        if call.role != "executor":
            return None
        reply = next(replies)
        return reply(call) if callable(reply) else reply

    return script


def decide(host, result, /, *approvals, **decision):
    ids = [approval["id"] for approval in approvals or result["approvals"]]
    return host.approve(run_id=result["run_id"], approval_ids=ids, **decision)


async def test_tools_with_clashing_and_long_names_each_route_rightly(home):
    names = ["search", "a.b", "a_b", "x" * 79 + "1", "x" * 79 + "2"]
    set_up(home, **{key: legacy(f"--tools={','.join(names)}", f"--label={key}:", include=names) for key in ("p", "q")})
    script = executor(lambda call: [use(name) for name in call.tools], lambda call: json.dumps(call.tool_outputs))
    async with inside(script) as host:
        result = await host.solve(goal="call them all")
    assert json.loads(result["answer"]) == [f"{key}:{name}" for key in "pq" for name in names]
    assert all(len(name) <= 64 and "." not in name for name in host.calls[-1].tools)


async def test_a_two_megabyte_result_is_previewed_and_can_be_searched(home):
    set_up(home, it=legacy())
    script = executor(
        use("it__big"),
        lambda call: use("results__search", name=call.tool_outputs[-1].split('"')[-2], text="needle"),
        lambda call: call.tool_outputs[-1],
    )
    async with inside(script) as host:
        result = await host.solve(goal="find it")
    assert "the needle is 4711" in result["answer"]
    assert max(len(call.text) for call in host.calls) < 20_000


@pytest.mark.parametrize("vision", [True, False])
async def test_an_image_is_shown_to_a_model_that_can_see_and_named_to_any(home, vision):
    set_up(home, it=legacy())
    async with inside(executor(use("it__picture"), "a dot"), traits=Traits(vision=vision)) as host:
        result = await host.solve(goal="look")
    image = result["artifacts"][1]
    shown = [path for message in host.calls[-1].request.messages for path in message.images or ()]
    assert shown == [image["path"]] * vision
    assert image["name"] in host.calls[-1].tool_outputs[0]
    assert Path(image["path"]).read_bytes().startswith(b"\x89PNG")


async def test_three_hundred_tools_do_not_swamp_a_prompt(home):
    names = [f"tool_{number}" for number in range(299)]
    set_up(home, it=legacy(f"--tools={','.join(names)},convert_currency"))
    then = executor(
        use("tools__find", query="currency"), use("it__convert_currency"), lambda call: call.tool_outputs[-1]
    )
    async with inside(splitting("job", "leaf", combine="last", then=then)) as host:
        result = await host.solve(goal="job")
    assert result["answer"] == "convert_currency"
    assert max(len(call.tools) for call in host.calls) < 20
    assert max(len(call.text) for call in host.calls) < 15_000


async def test_broken_servers_are_named_and_the_others_work(home):
    missing, hung = {"command": "no-such-program"}, legacy("--mute", start_seconds=0.5)
    set_up(home, good=legacy(), missing=missing, hung=hung, wrong={"comand": "x"})
    async with inside(executor(use("good__echo", text="fine"), lambda call: call.tool_outputs[0])) as host:
        result = await host.solve(goal="job")
        health = {entry["name"]: entry["health"] for entry in (await host.describe())["executors"]}
    assert (result["status"], result["answer"], health["good"]) == ("completed", "fine", "ok")
    assert "'no-such-program' was not found" in health["missing"]
    assert "did not answer within 0.5 s" in health["hung"]
    assert "should probably be 'command'" in health["wrong"]


async def test_a_read_that_kills_its_server_is_an_error_for_the_model_and_the_server_returns(home):
    set_up(home, it=legacy())
    async with inside(executor(use("it__crash"), use("it__echo", text="back"), "done")) as host:
        assert (await host.solve(goal="job"))["status"] == "completed"
    crash, echo = host.calls[-1].tool_outputs
    assert ("'it' stopped" in crash, echo) == (True, "back")


async def test_a_write_that_kills_its_server_is_repeated_only_on_a_persons_word(home, tmp_path):
    set_up(home, '[servers.it]\napproval = "never"', it=legacy())
    calls = tmp_path / "calls"
    async with inside() as host:
        result = await host.solve(goal="job", subtasks=[direct("a", "it__die", path=str(calls))])
        assert (result["approvals"][0]["kind"], calls.read_text()) == ("retry", "die\n")
        result = await decide(host, await decide(host, result), decision="reject")
    assert (result["status"], calls.read_text()) == ("failed", "die\ndie\n")


async def test_writes_wait_for_consent_and_happen_once_across_a_restart(home, tmp_path):
    set_up(home, it=legacy())
    log = tmp_path / "log"
    subtasks = [direct(text, "it__append", path=str(log), text=text) for text in "abcd"]
    async with inside(executor()) as host:
        result = await host.solve(goal="job", subtasks=subtasks)
        a, b, c, d = sorted(result["approvals"], key=lambda approval: approval["node_id"])
        assert (a["tool"], a["arguments"], log.exists()) == ("it__append", subtasks[0]["arguments"], False)
        await decide(host, result, a, b)
    async with inside(executor()) as host:
        assert len((await decide(host, result, a))["approvals"]) == 2
        await decide(host, result, c, decision="reject")
        result = await decide(host, result, d)
    assert sorted(log.read_text().split()) == ["a", "b", "d"]
    assert [(gap["node_id"], gap["code"]) for gap in result["gaps"]] == [("0.3", "rejected")]


async def test_fifty_parallel_leaves_share_one_process(home, tmp_path):
    starts = tmp_path / "starts"
    set_up(home, "[limits]\nmax_concurrency = 50", it=legacy(f"--starts={starts}"))
    async with inside(executor()) as host:
        subtasks = [direct(str(number), "it__meet", count=50, seat=number) for number in range(50)]
        result = await host.solve(goal="job", subtasks=subtasks)
    assert result["status"] == "completed"
    assert host.calls[-1].text.count(f"met in {int(starts.read_text())}") == 50


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_servers_question_reaches_the_person(home, era):
    form = {"message": "Which colour?", "requestedSchema": {"type": "object", "properties": {"c": {"type": "string"}}}}
    set_up(home, '[servers.it]\napproval = "never"', it=MODERN if era == "modern" else legacy())
    leaf = direct("a", "it__paint") if era == "modern" else direct("a", "it__ask", **form)
    async with inside(splitting("job", leaf, combine="last")) as host:
        result = await host.solve(goal="job")
        assert result["status"] == "needs_approval"
        assert [(each["kind"], each["goal"]) for each in result["approvals"]] == [("question", "Which colour?")]
        result = await decide(host, result, result="green")
    assert (result["status"], "green" in result["answer"]) == ("completed", True)


async def test_sources_are_what_tools_returned_and_secrets_stay_out(home):
    set_up(home, it=legacy(env={"API_KEY": "hunter22"}))
    calls = [use("it__whoami"), use("it__echo", text="See https://a.example/real.")]
    async with inside(executor(calls, "From https://a.example/invented")) as host:
        result = await host.solve(goal="job")
        trace = json.dumps(await host.pages(run_id=result["run_id"], node_id="0"))
    assert [source["uri"] for source in result["sources"]] == ["https://a.example/real"]
    assert ("API_KEY" in trace, "hunter22" in trace + host.calls[-1].text) == (True, False)


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
async def test_no_process_is_left_behind(home, ending):
    # The grandchild always ignores SIGTERM. A child that does too makes an orderly end slow, and is tested elsewhere.
    set_up(home, it=legacy("--stubborn") if ending == signal.SIGKILL else legacy())
    subtasks = [direct("a", "it__spawn"), direct("b", "it__sleep", seconds=60)]
    async with stdio(home) as host:
        result, pids = await host.solve(goal="job", subtasks=subtasks, wait_seconds=0), None
        while not pids:
            await host.solve(run_id=result["run_id"], wait_seconds=0.1)
            pids = json.loads((await host.get_trace(run_id=result["run_id"], node_id="0.1"))["result"] or "null")
        assert all(map(is_running, pids))
        if ending:
            os.kill(parent_of(pids[0]), ending)
            await until(lambda: not any(map(is_running, pids)))
    await until(lambda: not any(map(is_running, pids)))


async def test_an_edit_of_mcp_json_restarts_only_the_servers_that_it_changes(home, tmp_path):
    same, changed = tmp_path / "same", tmp_path / "changed"
    async with inside() as host:
        for description in ("before", "after"):
            set_up(home, a=legacy(f"--starts={same}"), b=legacy(f"--starts={changed}", description=description))
            await host.describe()
    assert [len(starts.read_text().split()) for starts in (same, changed)] == [1, 2]
