"""The MCP client against a child process."""

import json
import os
import signal
import sys

import anyio
import pytest

from roma_engine import Decision, OutcomeUnknown, ToolError
from tests.toolkits.scripted.legacy import PNG, READS, WRITES
from tests.toolkits.scripted.support import Person, is_running, legacy, loaded, until


@pytest.fixture
def run(tmp_path):
    return Person(tmp_path / "workspace")


@pytest.fixture
async def server(tmp_path):
    async with loaded(tmp_path, legacy()) as toolkit:
        yield toolkit


async def together(*calls):
    results = [None] * len(calls)

    async def keep(index):
        results[index] = await calls[index]

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            tasks.start_soon(keep, index)
    return results


def form(**properties):
    return {"message": "Well?", "requestedSchema": {"type": "object", "properties": properties}}


async def test_nothing_starts_before_first_need_and_then_only_once(tmp_path, run):
    starts = tmp_path / "starts"
    async with loaded(tmp_path, legacy(f"--starts={starts}")) as server:
        await anyio.wait_all_tasks_blocked()
        assert not starts.exists()
        results = await together(*(run.use(server, "meet", count=50) for _ in range(50)))
    assert {result.text for result in results} == {f"met in {int(starts.read_text())}"}


async def test_every_page_of_tools_is_listed_and_a_change_is_noticed(server, run):
    assert [tool.name for tool in await server.tools()] == READS + WRITES
    await run.use(server, "grow")
    await run.use(server, "echo", text="after the notification")
    assert (await run.use(server, "grown")).text == "grown"


@pytest.mark.parametrize(("approval", "asked"), [("writes", ["append"]), ("never", []), ("always", ["echo", "append"])])
async def test_policy_chooses_tools_and_consent(tmp_path, approval, asked):
    entry = legacy(include=["e*", "a*"], exclude=["echo"], approval="never")
    async with loaded(tmp_path, entry, exclude=["ask"], approval=approval) as server:
        tools = await server.tools()
    assert [(tool.name, tool.effects) for tool in tools] == [("echo", "none"), ("append", "outside")]
    assert [tool.name for tool in tools if tool.needs_approval] == asked
    assert "write" not in tools[0].kinds


async def test_a_filter_that_leaves_nothing_is_named(tmp_path):
    async with loaded(tmp_path, legacy(), include=["it__echo"]) as server:
        with pytest.raises(ToolError, match=r"no tool\. It has: echo"):
            await server.tools()


async def test_max_concurrency_keeps_calls_apart(tmp_path, run):
    async with loaded(tmp_path, legacy(), max_concurrency=1) as server:
        results = await together(*(run.use(server, "meet", count=2, seconds=0.3) for _ in range(2)))
    assert [result.text for result in results] == ["alone", "alone"]


async def test_the_child_gets_its_own_variables_and_the_call_its_trace_and_budget(tmp_path, run, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "not for children")
    monkeypatch.setenv("ROMA_CHAIN_DEPTH", "1")
    run.depth = 1
    async with loaded(tmp_path, legacy(env={"PORT": 80, "DEBUG": True, "ROMA_CHAIN_DEPTH": "0"})) as server:
        seen = (await run.use(server, "whoami")).data
    assert seen["env"].items() >= {"PORT": "80", "DEBUG": "true", "ROMA_CHAIN_DEPTH": "2"}.items()
    assert "OUR_KEY" not in seen["env"]
    assert seen["cwd"] == str(tmp_path)
    assert seen["meta"] == {"traceparent": run.traceparent, "roma/chain": {"depth": 2, "limits": run.remaining}}


async def test_every_form_of_content_reaches_the_model(server, run):
    content = [
        {"type": "text", "text": "Zürich (see https://example.org/wiki/Z_(city))."},
        {"type": "image", "mimeType": "image/png", "data": PNG},
        {"type": "audio", "mimeType": "audio/mpeg", "data": "AAEC"},
        {"type": "resource_link", "uri": "file:///a.txt", "name": "A"},
        {"type": "resource", "resource": {"uri": "note://b", "text": "Embedded words"}},
        {"type": "resource", "resource": {"uri": "note://c", "mimeType": "application/pdf", "blob": "JVBERg=="}},
    ]
    result = await run.use(server, "reply", content=content)
    files = {path.suffix: path for path in (run.folder / "it").iterdir()}
    assert files.keys() == {".png", ".mp3", ".pdf"}
    assert files[".pdf"].read_bytes() == b"%PDF"
    assert result.images == [f"it/{files['.png'].name}"]
    assert all(
        part in result.text for part in ["Zürich", "file:///a.txt", "Embedded", *(f.name for f in files.values())]
    )
    uris = ["file:///a.txt", "note://b", "note://c", "https://example.org/wiki/Z_(city)"]
    assert [source.uri for source in result.sources] == uris


@pytest.mark.parametrize(
    ("said", "text"),
    [([], '{"a": "pear"}'), (["Found one."], 'Found one.\n{"a": "pear"}'), (["It is a pear."], "It is a pear.")],
)
async def test_structured_content_is_data_and_is_told_once(server, run, said, text):
    content = [{"type": "text", "text": words} for words in said]
    result = await run.use(server, "reply", content=content, structuredContent={"a": "pear"})
    assert (result.text, result.data) == (text, {"a": "pear"})


async def test_errors_go_back_as_known_outcomes_and_cite_nothing(server, run):
    result = await run.use(server, "reply", content=[{"type": "text", "text": "404 https://a.example"}], isError=True)
    assert (result.is_error, result.sources) == (True, [])
    with pytest.raises(ToolError, match="'it' refused the call: path is required") as caught:
        await run.use(server, "reply", error={"code": -32602, "message": "path is required"})
    assert not isinstance(caught.value, OutcomeUnknown)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "no-such-program"}, r"'it' is unusable: its command 'no-such-program' was not found.*absolute"),
        (legacy(cwd="nowhere"), r"nowhere is not a folder"),
        (legacy("--crash", env={"API_KEY": "hunter22"}), r"it exited.*The key \[secret\] has expired \(exit status 1"),
    ],
)
async def test_a_server_that_cannot_start_says_why(tmp_path, entry, message):
    async with loaded(tmp_path, entry) as server:
        with pytest.raises(ToolError, match=message):
            await server.tools()


@pytest.mark.parametrize("entry", [legacy("--fragile"), {"command": " ".join([sys.executable, *legacy()["args"]])}])
async def test_awkward_servers_start(tmp_path, run, entry):
    async with loaded(tmp_path, entry) as server:
        assert (await run.use(server, "echo", text="hi")).text == "hi"


async def test_a_server_that_hangs_at_the_start_is_ended_and_not_tried_again_at_once(tmp_path):
    starts = tmp_path / "starts"
    async with loaded(tmp_path, legacy("--mute", f"--starts={starts}"), start_seconds=1.5) as server:
        for _ in range(3):
            with pytest.raises(ToolError, match=r"'it' is unusable: it did not answer within 1.5 s"):
                await server.tools()
        assert not is_running(int(starts.read_text()))


async def test_death_in_mid_call_is_an_unknown_outcome_and_the_server_restarts(server, run, tmp_path):
    await run.use(server, "spawn")  # This grandchild holds the pipes open.
    with pytest.raises(OutcomeUnknown, match=r"'it' stopped.*out of cheese"):
        await run.use(server, "die", path=str(tmp_path / "calls"))
    assert (await run.use(server, "echo", text="back")).text == "back"
    assert (tmp_path / "calls").read_text() == "die\n"


async def test_death_between_calls_costs_no_call(server, run):
    echo, *_ = await server.tools()
    tether, pid, _ = (await run.use(server, "spawn")).data
    os.kill(pid, signal.SIGKILL)
    await until(lambda: not is_running(tether))
    await anyio.wait_all_tasks_blocked()
    assert (await echo.call({"text": "back"}, run)).text == "back"


@pytest.mark.parametrize(("tool", "restarts"), [("sleep", False), ("freeze", True)])
async def test_after_a_timeout_only_a_hung_server_is_restarted(tmp_path, run, tool, restarts):
    async with loaded(tmp_path, legacy(), timeout_seconds=0.7) as server:
        before = (await run.use(server, "whoami")).data["pid"]
        with pytest.raises(OutcomeUnknown, match=r"'it' did not answer within 0.7 s.*timeout_seconds"):
            await run.use(server, tool, seconds=60)
        assert ((await run.use(server, "whoami")).data["pid"] != before) == restarts


@pytest.mark.parametrize("flags", [[], ["--stubborn"]])
async def test_closing_leaves_no_process(tmp_path, run, flags):
    async with loaded(tmp_path, legacy(*flags)) as server:
        pids = (await run.use(server, "spawn")).data
        assert all(map(is_running, pids))
    await until(lambda: not any(map(is_running, pids)))
    with pytest.raises(ToolError, match="was closed"):
        await server.tools()


@pytest.mark.parametrize(
    ("question", "replies", "expected"),
    [
        (form(name={"type": "string"}), ["123"], {"action": "accept", "content": {"name": "123"}}),
        (form(sure={"type": "boolean"}), ["Yes"], {"action": "accept", "content": {"sure": True}}),
        (form(n={"type": "integer", "maximum": 5}), ["many", "9", "3"], {"action": "accept", "content": {"n": 3}}),
        (form(n={"type": "integer"}), ["a", "b", "c"], {"action": "cancel"}),
        (form(), ["no", "yes"], {"action": "accept", "content": {}}),
        (form(name={"type": "string"}), [Decision(decision="reject")], {"action": "decline"}),
        (
            {"mode": "url", "message": "Well?", "url": "https://a.example", "elicitationId": "1"},
            [""],
            {"action": "accept"},
        ),
    ],
)
async def test_elicitation_becomes_a_question(server, run, question, replies, expected):
    run.replies = list(replies)
    assert (await run.use(server, "ask", **question)).data == expected
    assert [(each.kind, each.goal, each.output_schema) for each in run.asked] == [("question", "Well?", None)] * len(
        replies
    )


async def test_a_form_carries_its_schema_and_the_wait_is_off_the_clock(tmp_path, run):
    question = form(a={"type": "string"}, b={"type": "integer", "default": 7})
    run.replies, run.delay = ['{"a": "x"}'], 1.2
    async with loaded(tmp_path, legacy(), timeout_seconds=0.8) as server:
        assert (await run.use(server, "ask", **question)).data["content"] == {"a": "x", "b": 7}
    assert run.asked[0].output_schema == question["requestedSchema"]


async def test_an_unlabelled_question_goes_to_the_call_that_is_still_open(server, run, tmp_path):
    other = Person(tmp_path / "other")
    run.replies = ["mine"]
    await server.tools()
    _, asked = await together(
        other.use(server, "sleep", seconds=0.3), run.use(server, "ask", **form(a={"type": "string"}))
    )
    assert (asked.data["content"], other.asked) == ({"a": "mine"}, [])


@pytest.mark.parametrize("same_run", [True, False])
async def test_two_unlabelled_questions_never_cross_runs(server, run, tmp_path, monkeypatch, same_run):
    monkeypatch.setattr("roma_toolkits.mcp_client.session.questions.SETTLE_SECONDS", 0.2)
    run.replies, run.delay = ["x"], 0.1
    other = Person(run.folder if same_run else tmp_path / "other", replies=["x"], delay=0.1)
    await server.tools()
    results = await together(*(each.use(server, "ask", **form(a={"type": "string"})) for each in (run, other)))
    if same_run:
        assert [result.data["content"] for result in results] == [{"a": "x"}] * 2
    else:
        assert any("max_concurrency = 1" in result.text for result in results)


@pytest.mark.parametrize(
    ("words", "own_home", "depth", "message"),
    [
        (["roma-mcp"], True, "0", "is this roma-mcp itself"),
        (["uvx", "roma-mcp@latest"], True, "0", "is this roma-mcp itself"),
        (["roma-mcp"], False, "3", "may be 3 deep"),
        (["./wrapper.sh"], True, "4", "may be 3 deep"),
    ],
)
async def test_no_endless_chain_starts(tmp_path, monkeypatch, words, own_home, depth, message):
    monkeypatch.setenv("ROMA_CHAIN_DEPTH", depth)
    entry = {
        "command": words[0],
        "args": words[1:],
        "env": {"ROMA_HOME": str(tmp_path if own_home else tmp_path / "b")},
    }
    async with loaded(tmp_path, entry) as server:
        with pytest.raises(ToolError, match=message):
            await server.tools()


async def test_importing_the_package_leaves_the_sdk_unloaded():
    code = "import json, sys, roma_toolkits.mcp_client; print(json.dumps(list(sys.modules)))"
    assert "mcp" not in json.loads((await anyio.run_process([sys.executable, "-c", code])).stdout)


async def test_the_operator_can_say_that_a_tool_only_reads(tmp_path):
    async with loaded(tmp_path, legacy(), include=["append"], read_only=["app*"]) as server:
        [tool] = await server.tools()
    assert (tool.effects, tool.needs_approval) == ("none", False)
