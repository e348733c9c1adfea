"""A's run is absent for B by every way in, and there for A and an admin.

The tools, resource templates, task methods, views and routes are read from the server, so a new one is tried too.
"""

import json
import re
from dataclasses import dataclass
from functools import partial

import httpx
import pytest

from roma_server.mcp.features.tasks import IDENTIFIER, Tasks
from roma_server.viewer.views import VIEWS
from tests.harness import cli, http_server
from tests.identities import RUNS, bearer

MODERN, LEGACY = "2026-07-28", "2025-11-25"
ABSENT = "r" + "0" * 16
FILE = "changes.patch"  # One view reads the file of this name.
PLAN = [  # It leaves a result, a file, a question, a request and a table that has no rows yet.
    {"id": "x", "goal": "x", "executors": ["files__write"], "arguments": {"path": FILE, "content": "private"}},
    {"id": "y", "goal": "y", "executors": ["human"]},
    {"id": "z", "goal": "z", "atomic": True},
    {"id": "rows", "goal": "Describe {item}", "for_each": "z"},
]


@dataclass
class Outcome:
    ok: bool
    text: str


class Identity:
    def __init__(self, client, token):
        self.client, self.headers, self.session = client, bearer(token), None

    def rest(self, method, path, body=None):
        with self.client.stream(method, path, json=body, headers=self.headers) as response:
            assert response.status_code in (200, 404), (method, path, response.read())
            return Outcome(response.status_code == 200, next(response.iter_lines()))

    def mcp(self, era, method, **params):
        headers = self.headers | {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": era}
        if era == MODERN:
            name = params.get("name") or params.get("uri") or params.get("taskId")
            headers |= {"Mcp-Method": method} | ({"Mcp-Name": name} if name else {})
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": era,
                "io.modelcontextprotocol/clientCapabilities": {"extensions": {IDENTIFIER: {}}},
            }
        elif method != "initialize":
            if not self.session:
                self.mcp(
                    era, "initialize", protocolVersion=era, capabilities={}, clientInfo={"name": "t", "version": "1"}
                )
            headers["Mcp-Session-Id"] = self.session
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        with self.client.stream("POST", "/mcp", json=body, headers=headers) as response:
            self.session = response.headers.get("mcp-session-id", self.session)
            text = next(line for line in response.iter_lines() if '"jsonrpc"' in line).removeprefix("data: ")
        message = json.loads(text)
        return Outcome("error" not in message and not message.get("result", {}).get("isError"), text)

    def result(self, era, method):
        return json.loads(self.mcp(era, method).text)["result"]


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    names = (["a"], ["b"], ["boss", "--admin"])
    tokens = [cli(home, "token", "add", *words).stdout.strip() for words in names]
    with http_server(home) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        yield [Identity(client, token) for token in tokens]


def start(who):
    run = json.loads(who.rest("POST", RUNS, {"goal": "private goal", "subtasks": PLAN}).text)
    assert (len(run["approvals"]), len(run["requests"]), len(run["artifacts"])) == (1, 1, 1), run
    return run


def check(people, way):
    """`way(who, run)` reaches for a run."""
    a, b, boss = people
    run = start(a)
    read = partial(a.rest, "GET", f"{RUNS}/{run['run_id']}")
    before, refusal = read(), way(b, run)
    assert (refusal.ok, "not found" in refusal.text) == (False, True), (way, refusal)
    assert refusal.text.replace(run["run_id"], ABSENT) == way(b, run | {"run_id": ABSENT}).text, way
    assert read() == before, way
    for who, its_run in ((a, run), (boss, start(a))):
        assert (outcome := way(who, its_run)).ok, (way, outcome)


def arguments_of(verb, field, run):
    """Arguments with which the verb succeeds for the run's owner."""
    needs = {
        "approve": {"result": "yes"},
        "respond": {"answers": [{"id": run["requests"][0]["id"], "text": "z"}]},
        "rerun": {"node_id": "0.3"},
        "steer": {"feedback": "Be brief."},
    }
    return {field: run["run_id"]} | ({"goal": "build on it"} if field == "from_run" else needs.get(verb, {}))


def run_fields(schema):
    return [name for name in schema.get("properties", ()) if "run" in name]


def fill(template, run):
    values = {"id": run["run_id"], "run_id": run["run_id"], "name": FILE}
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)


def views(prefix):
    needs = {
        "step": "&node_id=0.1&path=result",
        "file": "&path={name}",
        "rows": "&node_id=0.4",
        "download": "&node_id=0.4&format=csv",
    }
    return [f"{prefix}{view}?run_id={{run_id}}{needs.get(view, '')}" for view in VIEWS if view != "setup"]


@pytest.mark.parametrize("era", [MODERN, LEGACY])
def test_every_tool(people, era):
    def call(tool, field, who, run):
        return who.mcp(era, "tools/call", name=tool, arguments=arguments_of(tool, field, run))

    fields = {tool["name"]: run_fields(tool["inputSchema"]) for tool in people[0].result(era, "tools/list")["tools"]}
    assert [tool for tool in fields if not fields[tool]] == ["describe"]
    for tool in fields:
        for field in fields[tool]:
            check(people, partial(call, tool, field))


@pytest.mark.parametrize("era", [MODERN, LEGACY])
def test_every_resource_and_subscription(people, era):
    def ask(method, template, who, run):
        if method == "subscriptions/listen":
            return who.mcp(era, method, notifications={"resourceSubscriptions": [fill(template, run)]})
        return who.mcp(era, method, uri=fill(template, run))

    templates = [t["uriTemplate"] for t in people[0].result(era, "resources/templates/list")["resourceTemplates"]]
    assert len(templates) >= 3
    for template in templates + views("ui://roma/views/"):
        check(people, partial(ask, "resources/read", template))
    for template in templates:
        check(people, partial(ask, "subscriptions/listen" if era == MODERN else "resources/subscribe", template))


@pytest.mark.parametrize("method", [binding.method for binding in Tasks(None).methods()])
def test_every_task_method(people, method):
    more = {"inputResponses": {}} if method == "tasks/update" else {}
    check(people, lambda who, run: who.mcp(MODERN, method, taskId=f"{run['run_id']}.0.1", **more))


def test_every_route(people):
    def send(method, path, verb, field, who, run):
        return who.rest(method, fill(path, run), arguments_of(verb, field, run) if method == "post" else None)

    without_a_run = []
    for path, operations in json.loads(people[0].rest("GET", "/openapi.json").text)["paths"].items():
        for method, operation in operations.items():
            body = operation["requestBody"]["content"]["application/json"]["schema"] if method == "post" else {}
            fields = ["run_id"] * ("{run_id}" in path) + run_fields(body)
            without_a_run += [] if fields else [(method, path)]
            for field in fields:
                check(people, partial(send, method, path, operation["operationId"], field))
    # An upload belongs to no run. tests/server/rest/test_uploads.py shows that it is only its sender's.
    assert sorted(without_a_run) == [
        ("delete", "/api/v1/uploads/{upload_id}"),
        ("delete", "/api/v1/uploads/{upload_id}/{name}"),
        ("get", RUNS),
        ("get", "/health"),
        ("put", "/api/v1/uploads/{upload_id}/{name}"),
    ]
    for path in views("/viewer/"):
        check(people, partial(send, "get", path, None, None))


def test_every_list(people):
    run_id = start(people[0])["run_id"]
    for who, listed in zip(people, (True, False, True), strict=True):
        pages = [who.rest("GET", RUNS)]
        for era in (MODERN, LEGACY):
            pages.append(who.mcp(era, "resources/list"))
            pages += [who.mcp(era, "tools/call", name="get_trace", arguments={"format": f}) for f in ("json", "text")]
        assert {(page.ok, run_id in page.text) for page in pages} == {(True, listed)}
    described = json.loads(people[1].mcp(MODERN, "tools/call", name="describe", arguments={}).text)["result"]
    assert (described["structuredContent"]["home"], run_id in str(described)) == (None, False)
