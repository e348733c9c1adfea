"""The main job, through the real command and a real client."""

import json

import pytest

from tests.harness import connect, http_server, inside, stdio
from tests.provider import provider, splitting

LEAVES = [f"leaf {number}" for number in range(8)]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_host_is_the_model_by_default(home, mode):
    async with stdio(home, mode=mode) as host:
        result = await host.play(await host.solve(goal="compare"), splitting("compare", "a", "b"))
        nodes = await host.nodes(result)
    assert (result["status"], result["answer"]) == ("completed", "result of compare")
    assert (result["verified"], result["verified_by"]) == (True, "host")
    assert [(node["id"], node["key"], node["status"]) for node in nodes.values()] == [
        ("0", "root", "completed"),
        ("0.1", "a", "completed"),
        ("0.2", "b", "completed"),
    ]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_http_serves_both_eras_with_progress(home, mode):
    seen = []

    async def progress(done, total, message):
        seen.append(done)

    with http_server(home) as server:
        async with connect(f"{server.url}/mcp", mode=mode) as host:
            started = await host.client.call_tool("solve", {"goal": "compare"}, progress_callback=progress)
            assert json.loads(started.content[0].text) == started.structured_content
            result = await host.play(started.structured_content, splitting("compare", "a", "b"))
    assert result["status"] == "completed"
    assert seen == [0]


async def test_eight_atomic_leaves_cost_eleven_calls(home):
    with provider(splitting("root", *LEAVES)) as model:
        (home / "roma.toml").write_text('verify = "off"\n' + model.settings())
        async with stdio(home) as host:
            result = await host.solve(goal="root")
            leaf = await host.get_trace(run_id=result["run_id"], node_id="0.3")
    assert result["status"] == "completed"
    assert len(model.calls) == result["usage"]["model_calls"] == 11
    assert all(f"result of {goal}" in model.calls[-1].text for goal in LEAVES)
    step = leaf["steps"][0]
    assert (leaf["result"], step["model"], step["usage"]["output_tokens"]) == (
        "result of leaf 2",
        "openai/executor",
        10,
    )
    assert "<task>leaf 2</task>" in step["inputs"]["messages"][1]["content"]
    assert "sk-scripted-key" not in json.dumps(leaf)


@pytest.mark.parametrize("kind", ["think", "write", "search", "code"])
async def test_six_verified_leaves_take_four_responses(home, kind):
    script = splitting("root", *({"id": f"s{n}", "goal": f"{n} " + "word " * 40, "kind": kind} for n in range(6)))
    async with inside() as host:
        responses, respond = [], host.respond
        host.respond = lambda **arguments: responses.append(arguments) or respond(**arguments)
        result = await host.play(await host.solve(goal="root"), script)
    assert result["status"] == "completed"
    assert [len(response["answers"]) for response in responses] == [1, 6, 1, 1]


async def test_the_tool_list_is_small_and_plain(home):
    async with inside() as host:
        tools = (await host.client.list_tools()).tools
    listing = json.dumps([{"name": t.name, "description": t.description, "inputSchema": t.input_schema} for t in tools])
    assert {t.name for t in tools} == {
        "solve",
        "plan",
        "approve",
        "get_trace",
        "respond",
        "work",
        "steer",
        "cancel",
        "rerun",
        "describe",
    }
    assert len(listing) < 14_000
    assert "$ref" not in listing
    assert "anyOf" not in listing
    assert {t.name for t in tools if t.annotations.read_only_hint} == {"get_trace", "describe"}


async def test_text_that_many_steps_share_is_stored_once(home):
    context = "".join(f"Fact {number}. " for number in range(5000))
    async with inside(splitting("root", *LEAVES)) as host:
        result = await host.solve(goal="root", context=context)
        pages = await host.pages(run_id=result["run_id"], node_id="0.8")
        sql = "SELECT (SELECT sum(length(body)) FROM texts) + (SELECT sum(length(inputs)) FROM steps)"
        [(stored,)] = await host.runs.store.database.read(sql)
    assert context in "".join(step["inputs"] for page in pages for step in page["steps"] if step["role"] == "executor")
    assert stored < 1.5 * len(context)
