import asyncio
import base64
import json

import anyio
import pytest
from mcp import MCPError, types
from mcp.server.subscriptions import ResourcesListChanged, ResourceUpdated

from roma_engine.storage.records import Step
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.mcp.features import resources, subscriptions
from tests.harness import connect, http_server, inside, stdio
from tests.provider import splitting

pytestmark = pytest.mark.filterwarnings("ignore:resources/(un)?subscribe is removed")
ERAS = pytest.mark.parametrize("mode", ["auto", "legacy"])


def writing(name, content):
    return {"id": "w", "goal": "write", "executors": ["files__write"], "arguments": {"path": name, "content": content}}


async def read(host, uri):
    [content] = (await host.client.read_resource(uri)).contents
    return content


class Updates:
    """The message handler of a host from before 2026."""

    def __init__(self):
        self.uris = asyncio.Queue()

    async def __call__(self, message):
        if isinstance(message, types.ResourceUpdatedNotification):
            self.uris.put_nowait(message.params.uri)


@ERAS
async def test_a_run_its_trace_and_its_files_are_listed_and_read(home, mode):
    async with inside(lambda call: None, mode=mode) as host:
        result = await host.solve(goal="report", subtasks=[writing("out/é 100%.md", "naïve\r\n")])
        uri, [answer, artifact] = f"roma://runs/{result['run_id']}", result["artifacts"]
        listed = await host.client.list_resources()
        expected = [uri, f"{uri}/trace", artifact["uri"], answer["uri"]]
        assert [r.uri for r in listed.resources if r.uri.startswith("roma:")] == expected
        assert json.loads((await read(host, uri)).text)["answer"] == result["answer"]
        assert json.loads((await read(host, f"{uri}/trace")).text)["nodes"] == [*(await host.nodes(result)).values()]
        file = await read(host, artifact["uri"])
        assert (file.text, file.mime_type) == ("naïve\r\n", "text/markdown")
        assert (await read(host, artifact["uri"].replace("out/", "out%2F"))).text == file.text
        assert listed.cache_scope == (await host.client.read_resource(uri)).cache_scope == "private"
        templates = (await host.client.list_resource_templates()).resource_templates
        assert [t.uri_template.removeprefix("roma://runs/{id}") for t in templates] == ["", "/trace", "/files/{name}"]


async def test_a_long_answer_and_a_large_trace_are_whole(home):
    async with inside(lambda call: "x" * 30_000 if call.role == "aggregator" else None) as host:
        result = await host.solve(
            goal="big", subtasks=[{"id": f"s{n}", "goal": "g", "atomic": True} for n in range(99)]
        )
        uri = f"roma://runs/{result['run_id']}"
        assert json.loads((await read(host, uri)).text)["answer"] == "x" * 30_000
        assert len(json.loads((await read(host, f"{uri}/trace")).text)["nodes"]) == 100


async def test_binary_files_come_as_blobs_and_huge_ones_are_refused(home, monkeypatch):
    async with inside() as host:
        run = await host.runs.store.run((await host.solve(goal="draw"))["run_id"])
        await host.runs.wiring.workspace(run.id).blobs.put(run.id, "a" * 64, b"\x89PNG\0")
        await host.runs.store.writer.record(run, Step("0", "draw", "tool", "done", files={"a.png": "a" * 64}))
        file = await read(host, uri := f"roma://runs/{run.id}/files/a.png")
        assert (base64.b64decode(file.blob), file.mime_type) == (b"\x89PNG\0", "image/png")
        monkeypatch.setattr(resources, "LARGEST_FILE", 4)
        with pytest.raises(MCPError, match="Open it at the path"):
            await read(host, uri)


async def test_the_list_pages(home):
    async with inside() as host:
        ids = [(await host.solve(goal=f"job {n}"))["run_id"] for n in range(32)]
        first = await host.client.list_resources()
        second = await host.client.list_resources(cursor=first.next_cursor)
        assert [r.name for r in first.resources + second.resources if r.name in ids] == ids[::-1]
        assert second.next_cursor is None
        with pytest.raises(MCPError, match="cursor"):
            await host.client.list_resources(cursor="nonsense")


async def test_wrong_addresses_are_invalid_params(home):
    async with inside() as host:
        run = f"roma://runs/{(await host.solve(goal='job'))['run_id']}"
        for uri in ("roma://runs/none", f"{run}/other", f"{run}/files/none", f"{run}/files/..%2F..%2Froma.toml"):
            with pytest.raises(MCPError) as caught:
                await read(host, uri)
            assert (caught.value.code, caught.value.data) == (types.INVALID_PARAMS, {"uri": uri})


async def test_a_listener_hears_of_progress_files_new_runs_and_deletion(home, monkeypatch):
    monkeypatch.setattr(subscriptions, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(subscriptions, "LIST_SECONDS", 0.02)
    async with inside(splitting("job", writing("a.txt", "text"))) as host:
        run_id = (await host.plan(goal="job"))["run_id"]
        uris = [f"roma://runs/{run_id}{part}" for part in ("", "/trace", "/files/a.txt")]

        async def hears(action, expected, **wanted):
            async with host.client.listen(**wanted) as events:
                await action()
                with anyio.fail_after(60):
                    while expected:
                        expected.discard(await anext(events))

        await hears(lambda: host.approve(run_id=run_id), set(map(ResourceUpdated, uris)), resource_subscriptions=uris)
        await hears(lambda: host.solve(goal="more"), {ResourcesListChanged()}, resources_list_changed=True)
        deleted = {ResourceUpdated(uris[0])}
        await hears(lambda: host.runs.delete(Caller(), run_id), deleted, resource_subscriptions=uris)


async def test_an_unchanged_or_unsubscribed_resource_is_quiet(home, monkeypatch):
    monkeypatch.setattr(subscriptions, "POLL_SECONDS", 0.02)
    async with inside(mode="legacy", message_handler=(updates := Updates())) as host:
        ids = [(await host.solve(goal=goal))["run_id"] for goal in ("still", "dropped", "changed")]
        for run_id in ids:
            await host.client.subscribe_resource(f"roma://runs/{run_id}")
        await host.client.unsubscribe_resource(f"roma://runs/{ids[1]}")
        for run_id in ids[1:]:
            await host.cancel(run_id=run_id)
        with anyio.fail_after(60):
            assert await updates.uris.get() == f"roma://runs/{ids[2]}"
        monkeypatch.setattr(subscriptions, "MOST_SUBSCRIPTIONS", 2)
        with pytest.raises(MCPError, match="At most 2"):
            await host.client.subscribe_resource(f"roma://runs/{ids[1]}")


async def hear_another_process(connecting, here, mode):
    run_id = (await here.solve(goal="job"))["run_id"]
    uri, updates = f"roma://runs/{run_id}", Updates()
    async with connecting(mode=mode, message_handler=updates) as host:
        assert host.client.server_capabilities.resources.subscribe
        with anyio.fail_after(60):
            if mode == "legacy":
                await host.client.subscribe_resource(uri)
                await here.runs.cancel(Caller(), arguments.Cancel(run_id=run_id))
                assert await updates.uris.get() == uri
            else:
                async with host.client.listen(resource_subscriptions=[uri]) as events:
                    await here.runs.cancel(Caller(), arguments.Cancel(run_id=run_id))
                    assert await anext(events) == ResourceUpdated(uri)
        assert json.loads((await read(host, uri)).text)["status"] == "cancelled"


@ERAS
async def test_a_change_by_another_process_is_heard_on_stdio(home, mode):
    async with inside() as here:
        await hear_another_process(lambda **options: stdio(home, **options), here, mode)


async def test_a_change_by_another_process_is_heard_over_http(home):
    with http_server(home) as server:
        async with inside() as here:
            for mode in ("auto", "legacy"):
                await hear_another_process(lambda **options: connect(f"{server.url}/mcp", **options), here, mode)
