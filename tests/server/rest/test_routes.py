import json
import re
import signal

import anyio
import httpx
import jsonschema
import pytest

from roma_engine import RomaError
from roma_engine.errors import StoreError
from roma_server.rest import wire
from roma_server.viewer.views import VIEWS
from tests.harness import cli, http_server, stdio
from tests.provider import splitting
from tests.served import served

RUNS = "/api/v1/runs"
JSON = {"content-type": "application/json"}
pytestmark = pytest.mark.usefixtures("home")


def writes(name, content="text"):
    arguments = {"path": name, "content": content}
    return {"id": name, "goal": f"write {name}", "executors": ["files__write"], "arguments": arguments}


async def post(host, path="", **body):
    response = await host.http.post(RUNS + path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


async def events(response):
    async for line in response.aiter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


async def test_a_run_over_rest_is_the_run_that_mcp_sees():
    async with served(splitting("job", "a", "b")) as host:
        result = await post(host, goal="job", request_id="once")
        run = f"{RUNS}/{result['run_id']}"
        assert (result["status"], result["answer"]) == ("completed", "result of job")
        assert result == await host.solve(run_id=result["run_id"]) == (await host.http.get(run)).json()
        assert result == await post(host, goal="job", request_id="once")
        assert (await host.http.get(RUNS)).json() == await host.get_trace()
        for query in ({}, {"node_id": "0.1"}, {"format": "mermaid"}):
            trace = await host.http.get(f"{run}/trace", params=query)
            assert trace.json() == await host.get_trace(run_id=result["run_id"], **query)


async def test_approve_respond_rerun_and_cancel():
    async with served() as host:
        result = await post(host, goal="job", subtasks=[{"id": "a", "goal": "a", "atomic": True}], review=["plan"])
        run = f"/{result['run_id']}"
        result = await post(host, f"{run}/approve", subtasks=[{"id": "b", "goal": "edited", "atomic": True}])
        [request] = result["requests"]
        assert "<task>edited</task>" in request["prompt"]
        result = await post(host, f"{run}/respond", answers=[{"id": request["id"], "text": "done"}])
        assert result["progress"] == {"done": 1, "total": 2}
        assert (await host.http.post(f"{RUNS}{run}/cancel", headers=JSON)).json()["status"] == "cancelled"
        again = await post(host, f"{run}/rerun", node_id="0", result="corrected")
        assert (again["answer"], again["run_id"] != result["run_id"]) == ("corrected", True)


async def test_the_document_describes_every_field_that_is_sent():
    async with served(splitting("job", "a", writes("a.txt"))) as host:
        document = (await host.http.get("/openapi.json")).json()
        for schema in document["components"]["schemas"].values():
            schema["additionalProperties"] = False
        for result in (await post(host, goal="job"), await post(host, goal="job", review=["plan"])):
            for route in ("", "/{run_id}", "/{run_id}/trace", "/{run_id}/trace?node_id=0", "/{run_id}/artifacts"):
                described = document["paths"][RUNS + route.partition("?")[0]]["get"]["responses"]["200"]
                sent = (await host.http.get(RUNS + route.format(**result))).json()
                jsonschema.validate(sent, document | described["content"]["application/json"]["schema"])
        assert (await host.http.get("/docs")).status_code == 404


async def test_events_carry_changes_only_and_end_with_the_run():
    release = anyio.Event()

    async def hold(call):
        if call.task == "slow":
            await release.wait()

    async with served(splitting("job", "quick", "slow", then=hold)) as host:
        result, seen = await post(host, goal="job", wait_seconds=0), []
        async with host.http.stream("GET", f"{RUNS}/{result['run_id']}/events") as response:
            async for name, data in events(response):
                seen += [(node["id"], node["status"]) for node in data.get("nodes", ())]
                if {("0.1", "completed"), ("0.2", "running")} <= set(seen):
                    release.set()
                last = name, data.get("answer")
        assert last == ("state", "result of job")
        assert seen.count(("0.1", "completed")) == seen.count(("0.2", "completed")) == 1


async def test_events_say_so_when_the_run_is_deleted():
    async with served() as host:
        run_id = (await post(host, goal="job"))["run_id"]
        async with host.http.stream("GET", f"{RUNS}/{run_id}/events") as response:
            async for name, data in events(response):
                last = name, data
                if name == "state":
                    await host.runs.store.delete(run_id)
        assert last[0] == "error" and "not found" in last[1]["error"]


async def test_reading_never_resumes_a_run():
    called = anyio.Event()

    async def hang(call):
        called.set()
        await anyio.sleep_forever()

    async with served(hang) as host:
        run_id = (await post(host, goal="job", wait_seconds=0))["run_id"]
        await called.wait()
    async with served(lambda call: None) as host:
        run = f"{RUNS}/{run_id}"
        views = [f"/viewer/{name}?run_id={run_id}" for name in ("run", "tree", "node")]
        for path in (RUNS, run, f"{run}/trace", f"{run}/artifacts", *views):
            assert (await host.http.get(path)).status_code == 200
        async with host.http.stream("GET", f"{run}/events") as response:
            stream = events(response)
            assert [(await anext(stream))[0] for _ in range(2)] == ["nodes", "state"]
        assert ((await host.http.get(run)).json()["status"], host.calls) == ("interrupted", [])
        assert (await post(host, run_id=run_id))["status"] == "completed"


async def test_artifacts_are_downloads_that_cannot_run():
    names = {"page.html": "application/octet-stream", "a/b é.svg": "application/octet-stream", "t.csv": "text/csv"}
    async with served(lambda call: None) as host:
        result = await post(host, goal="job", subtasks=[writes(name, "<script>1</script>") for name in names])
        folder = f"{RUNS}/{result['run_id']}/artifacts"
        assert {artifact["name"] for artifact in (await host.http.get(folder)).json()["artifacts"]} > set(names)
        for name, kind in names.items():
            response = await host.http.get(f"{folder}/{name}")
            assert response.text == "<script>1</script>"
            assert response.headers["content-type"].startswith(kind)
            assert response.headers["content-disposition"].startswith("attachment;")
            assert response.headers["x-content-type-options"] == "nosniff"
            assert "sandbox" in response.headers["content-security-policy"]
        assert (await host.http.get(f"{folder}/..%2F..%2F..%2Froma.db")).status_code == 404


async def test_wrong_requests_are_told_what_would_be_right(monkeypatch):
    async def endless():
        for _ in range(3):
            yield b" " * 100_000

    monkeypatch.setattr(wire, "LARGEST_BODY", 250_000)
    cases = [
        ("POST", "", {"json": {"gaol": "x"}}, 400, "Did you mean 'goal'"),
        ("POST", "", {"json": {}}, 400, "Give a goal"),
        ("POST", "", {"json": ["x"]}, 400, "JSON object"),
        ("POST", "", {"content": "{", "headers": JSON}, 400, "not valid JSON"),
        ("POST", "", {"content": b'{"goal": "\xff"}', "headers": JSON}, 400, "not valid JSON"),
        ("POST", "", {"content": "[" * 200_000, "headers": JSON}, 400, "too deeply"),
        ("POST", "", {"content": '{"goal": "x", "wait_seconds": NaN}', "headers": JSON}, 400, "wait_seconds"),
        ("POST", "", {"content": '{"goal": "x"}', "headers": {"content-type": "text/plain"}}, 415, "Content-Type"),
        ("POST", "", {"json": {"goal": "x" * 250_000}}, 413, "files"),
        ("POST", "", {"content": endless(), "headers": JSON}, 413, "files"),
        ("POST", "/r1/cancel", {"json": {"run_id": "r2"}}, 400, "another run"),
        ("POST", "/r1/cancel", {"json": {}}, 404, "not found"),
        ("GET", "/r1/events", {}, 404, "not found"),
        ("GET", "/r%00", {}, 400, "run_id"),
        ("GET", "/r1/trace?node=0", {}, 400, "Did you mean 'node_id'"),
        ("GET", "?cursor=x", {}, 400, "next_cursor"),
        ("PATCH", "/r1", {}, 405, "openapi.json"),
    ]
    async with served() as host:
        for method, path, options, status, words in cases:
            response = await host.http.request(method, RUNS + path, **options)
            assert (response.status_code, words in response.json()["error"]) == (status, True), response.text
        assert (await host.get_trace())["runs"] == []


async def test_an_error_chooses_its_status(monkeypatch):
    class Busy(RomaError):
        status = 429

    async with served() as host:
        for error, status in ((StoreError("The disk is full."), 503), (Busy("Wait."), 429)):

            async def fail(*_, error=error):
                raise error

            monkeypatch.setattr(host.runs, "trace", fail)
            response = await host.http.get(RUNS)
            assert (response.status_code, response.json()) == (status, {"error": str(error)})


async def test_a_traceparent_header_is_continued():
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    async with served() as host:
        response = await host.http.post(RUNS, json={"goal": "job"}, headers={"traceparent": parent})
        assert (await host.runs.store.spec(response.json()["run_id"])).traceparent == parent


async def test_every_route_with_data_needs_the_token_and_refuses_other_origins(monkeypatch):
    monkeypatch.setenv("ROMA_TOKEN", "the-right-token")
    async with served() as host:
        run_id = (await host.plan(goal="job", subtasks=[{"id": "a", "goal": "a"}]))["run_id"]
        paths = (await host.http.get("/openapi.json")).json()["paths"]
        routes = [(method, path) for path in paths.keys() - {"/health"} for method in paths[path]]
        routes += [("get", f"/viewer/{name}?run_id={{run_id}}") for name in VIEWS]
        assert len(routes) > 15
        foreign = {"authorization": "Bearer the-right-token", "origin": "http://localhost:1"}
        for method, path in routes:
            for headers, status in (({}, 401), ({"authorization": "Bearer wrong"}, 401), (foreign, 403)):
                url = path.format(run_id=run_id, name="answer.md", upload_id="u")
                assert (await host.http.request(method, url, headers=headers, json={})).status_code == status, path
        assert (await host.http.get(RUNS, params={"token": "the-right-token"})).status_code == 401
        assert (await host.get_trace(run_id=run_id))["status"] == "needs_approval"
        assert (await host.http.get("/health")).json() == {"status": "ok"}
        page = await host.http.get("/")
        assert page.status_code == 200 and run_id not in page.text


async def test_ui_steers_a_run_that_a_stdio_server_started_and_stops_cleanly(home, capfd):
    with http_server(home, "ui") as ui:
        async with stdio(home) as host, httpx.AsyncClient(base_url=ui.url, timeout=60, trust_env=False) as http:
            run_id = (await host.plan(goal="job", subtasks=[{"id": "a", "goal": "a"}]))["run_id"]
            assert [run["run_id"] for run in (await http.get(RUNS)).json()["runs"]] == [run_id]
            await http.post(f"{RUNS}/{run_id}/approve", json={})
            assert (await host.solve(run_id=run_id))["status"] == "needs_input"
            assert (await http.post("/mcp", json={})).status_code == 404
            second = cli(home, "ui", "--port", re.sub(r".*:", "", ui.url))
            assert second.returncode and "Choose another --port" in second.stderr
            async with http.stream("GET", f"{RUNS}/{run_id}/events"):
                ui.send_signal(signal.SIGINT)
                assert ui.wait(60) == 0
    assert "ERROR" not in capfd.readouterr().err
