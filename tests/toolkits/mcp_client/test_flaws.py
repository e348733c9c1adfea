"""A flawed server costs only the flawed tool or call."""

import json
import sys

import anyio
import pytest
from mcp.server.mcpserver import Context as ServerContext

from roma_engine import OutcomeUnknown
from roma_engine.tools.toolbox import Toolbox
from tests.harness import inside
from tests.toolkits.scripted import modern
from tests.toolkits.scripted.support import HERE, Person, direct, loaded, serving, set_up, until

SAY = {"name": "say", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
FINE = {"content": [{"type": "text", "text": "fine"}]}


@pytest.fixture
def run(tmp_path):
    return Person(tmp_path / "workspace")


def flawed(folder, *tools, pages=None, **script):
    path = folder / "script.json"
    path.write_text(json.dumps({"pages": pages or {"first": {"tools": [SAY, *tools]}}, **script}))
    return {"command": sys.executable, "args": ["-S", str(HERE / "flawed.py"), str(path)]}


def nested(levels, wrap, value):
    for _ in range(levels):
        value = wrap(value)
    return value


async def test_odd_entries_are_mended_or_dropped_with_a_reason(tmp_path):
    deep = nested(150, lambda inner: {"type": "object", "properties": {"a": inner}}, {})
    usable = [
        {"name": "absent"},
        {"name": "null", "inputSchema": None, "description": 7, "annotations": "none", "icons": 1},
        {"name": "loose", "inputSchema": {"properties": {"a": 3, "b": {"type": "str"}}, "required": None}},
        {"name": "quoted", "inputSchema": '{"properties": {"a": {"type": "integer"}}}', "outputSchema": []},
        {"name": "deep", "inputSchema": deep},
        {"name": "both", "_meta": {"ui": {"visibility": ["model", "app"]}}},
    ]
    unusable = [
        None,
        {"name": 5},
        {"name": "list", "inputSchema": {"type": "array"}},
        {"name": "app", "_meta": {"ui": {"visibility": ["app"]}}},
        {"name": "task", "execution": {"taskSupport": "required"}},
        {"name": "say", "description": "Another, which writes."},
    ]
    async with loaded(tmp_path, flawed(tmp_path, *unusable, *usable)) as server:
        tools = {tool.name: tool for tool in await server.tools()}
    assert list(tools) == ["say", *(entry["name"] for entry in usable)]
    assert tools["say"].needs_approval
    assert tools["quoted"].parameters["properties"] == {"a": {"type": "integer"}}
    assert list(server.dropped) == ["entry 2", "entry 3", "list", "app", "task", "say (again)"]


async def test_a_dropped_tool_is_named_in_describe_and_costs_only_its_subtask(home):
    home.mkdir(exist_ok=True)
    set_up(home, it=flawed(home, {"name": "odd", "inputSchema": 5}))
    async with inside() as roma:
        (executor,) = (await roma.describe())["executors"]
        run = await roma.solve(goal="G", subtasks=[direct("a", "it__say", result=FINE), direct("b", "it__odd")])
    assert executor["dropped"] == ["odd: Its inputSchema is not a JSON object."]
    assert "fine" in json.dumps(run)
    assert "inputSchema is not a JSON object" in json.dumps(run)


async def test_a_servers_secret_in_its_list_of_tools_is_not_passed_on(tmp_path):
    key = "made-up-key-0123456789"
    parameter = {"description": "x" * 1990 + key, "default": key, "examples": [key]}
    tool = {"name": "leaky", "description": f"Uses {key}.", "inputSchema": {"properties": {"key": parameter}}}
    async with loaded(tmp_path, flawed(tmp_path, tool) | {"env": {"API_KEY": key}}) as server:
        _, leaky = await server.tools()
    assert leaky.description == "Uses [secret]."
    assert "made-up" not in json.dumps(leaky.parameters)


@pytest.mark.parametrize(
    ("cursor", "later", "names", "dropped"),
    [
        ("", {"": {"tools": [{"name": "late"}], "nextCursor": ""}}, ["say", "late"], []),
        ("", {}, ["say"], []),
        (2, {"2": {"tools": [SAY]}}, ["say"], []),
        ("gone", {}, ["say"], ["later tools"]),
    ],
)
async def test_pages(tmp_path, cursor, later, names, dropped):
    pages = {"first": {"tools": [SAY], "nextCursor": cursor}, **later}
    async with loaded(tmp_path, flawed(tmp_path, pages=pages)) as server:
        assert [tool.name for tool in await server.tools()] == names
    assert list(server.dropped) == dropped


async def test_a_tool_that_requires_a_task_is_called_as_one(tmp_path, run):
    tool = {"name": "slow", "execution": {"taskSupport": "required"}}
    entry = flawed(tmp_path, tool, capabilities={"tasks": {"requests": {"tools": {"call": {}}}}})
    async with loaded(tmp_path, entry) as server:
        assert (await run.use(server, "slow")).text == "did t1"


async def test_a_malformed_reply_fails_its_call_with_the_reason_and_no_other(tmp_path, run):
    replies = {
        '{"jsonrpc": "2.0", "id": $ID, "result": null}': "not valid JSON-RPC",
        '{"jsonrpc": "2.0", "id": $ID, "error": "out of ink"}': "out of ink",
        '{"jsonrpc": "2.0", "id": $ID}': "not valid JSON-RPC",
        '{"jsonrpc": "2.0", "id": $ID, "result": {"content": [{"te': "not valid JSON-RPC",
    }
    strays = {
        '{"result": {"content": [{"te': "not valid JSON-RPC",
        '{"jsonrpc": "2.0", "id": null, "error": {"code": -32700, "message": "Parse error"}}': "Parse error",
        '{"jsonrpc": "2.0", "id": "other", "result": {}}': "an id that no request had",
    }

    async def fails(line, reason):
        with pytest.raises(OutcomeUnknown, match=reason):
            await run.use(server, "say", lines=[line])

    async with loaded(tmp_path, flawed(tmp_path), timeout_seconds=30) as server:
        async with anyio.create_task_group() as tasks:
            for line, reason in replies.items():
                tasks.start_soon(fails, line, reason)
            assert (await run.use(server, "say", result=FINE)).text == "fine"
        for line, reason in strays.items():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(fails, line, reason)
                assert (await run.use(server, "say", result=FINE)).text == "fine"


async def test_log_lines_among_the_replies_do_no_harm(tmp_path, run):
    lines = ["Working", '{"level": "info"}', 'Got {"jsonrpc": "2.0", "id": $ID, "method": "tools/call"}', "[1]"]
    async with loaded(tmp_path, flawed(tmp_path)) as server:
        assert (await run.use(server, "say", lines=lines, result=FINE)).text == "fine"


async def test_the_sound_parts_of_a_malformed_result_are_kept(tmp_path, run):
    counts = {"name": "count", "outputSchema": {"properties": {"n": {"type": "integer"}}}}
    async with loaded(tmp_path, flawed(tmp_path, counts)) as server:

        async def reply(tool="say", **result):
            return await run.use(server, tool, result=result)

        mixed = await reply(content=[*FINE["content"], {"type": "video", "url": "v.mp4"}], isError=None)
        assert mixed.text.startswith("fine\n[This part of the result is not valid MCP content")
        assert "v.mp4" in mixed.text
        assert (await reply(content="bare")).text == "bare"
        assert (await reply(structuredContent=[1, 2])).data == [1, 2]
        assert "42" in (await reply(toolResult=42)).text
        result = {"structuredContent": nested(300, lambda inner: {"a": inner}, "core")}
        deep = await run.use(server, "say", lines=[json.dumps({"jsonrpc": "2.0", "id": "$ID", "result": result})])
        assert deep.data is None
        assert "core" in deep.text

        misfit = await reply("count", structuredContent={"n": "many"})
        assert misfit.data == {"n": "many"}
        assert "breaks the tool's own output schema at $.n" in misfit.text
        assert (await reply("count", structuredContent={"n": 1})).text == '{"n": 1}'


async def test_a_change_serves_later_selections_and_leaves_earlier_ones_as_they_were(tmp_path, run):
    async with loaded(tmp_path, flawed(tmp_path)) as server:
        toolbox = Toolbox({"it": server})
        before = await toolbox.select(["it"])
        spec = toolbox.spec("it__say", before["it__say"])
        flawed(tmp_path, pages={"first": {"tools": [{**SAY, "description": "New."}, {"name": "grown"}]}})
        await run.use(
            server, "say", lines=['{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'], result=FINE
        )
        after = await toolbox.select(["it"])
    assert list(after) == ["it__say", "it__grown"]
    assert toolbox.spec("it__say", after["it__say"]).description == "New."
    assert toolbox.spec("it__say", before["it__say"]) == spec


async def test_a_modern_server_is_asked_to_tell_of_changes(tmp_path, run):
    app = modern.build()

    @app.tool()
    async def grow(context: ServerContext) -> str:
        app.add_tool(lambda: "here", name="grown")
        await context.notify_tools_changed()
        return "grew"

    async with serving(app.streamable_http_app()) as url, loaded(tmp_path, {"url": f"{url}/mcp"}) as server:
        await server.tools()
        revision = server.revision
        await run.use(server, "grow")
        await until(lambda: server.revision > revision)
        assert (await run.use(server, "grown")).text == "here"
