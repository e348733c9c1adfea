"""What the page is sent. The page itself is tested in a browser, in tests/interop/viewer/."""

import json
import subprocess
import sys
import time

import pytest
from mcp import MCPError

from roma_engine.errors import NotFound
from roma_server.cli.commands.look import ui
from roma_server.contract.caller import Caller
from roma_server.contract.verbs import VERBS
from roma_server.mcp.tools import APP_URI
from roma_server.viewer import markdown, views
from tests.harness import inside
from tests.served import served


def flat(tree):
    """Every element, at any depth."""
    return [found for item in tree if isinstance(item, list) for found in (item, *flat(item[2:]))]


def test_markdown_becomes_elements():
    assert markdown.elements("# Hi *you*\n\n3. `a<b`\n\n| n |\n|--:|") == [
        ["h1", {}, "Hi ", ["em", {}, "you"]],
        ["ol", {"start": 3}, ["li", {}, ["code", {}, "a<b"]]],
        ["table", {}, ["thead", {}, ["tr", {}, ["th", {"class": "right"}, "n"]]]],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "<img src=x onerror=alert(1)>",
        "[a](javascript:alert(1))",
        "[a](&#74;avascript:alert(1))",
        "<data:text/html,x>",
        "[a](/api/v1/runs)",
        "![a](data:image/png;base64,AAAA)",
    ],
)
def test_html_images_and_unsafe_links_stay_text(text):
    assert markdown.elements(text) == [["p", {}, text.replace("&#74;", "J")]]


def test_an_image_is_only_a_link():
    assert markdown.elements("![a](https://example.org/a.png)") == [
        ["p", {}, "!", ["a", {"href": "https://example.org/a.png"}, "a"]]
    ]


def test_markdown_of_any_depth_or_length_loses_no_text(monkeypatch):
    deep = markdown.elements("*" * 4000 + "core" + "*" * 4000)
    assert len(flat(deep)) <= markdown.DEEPEST and "core" in json.dumps(deep)
    monkeypatch.setattr(markdown, "LONGEST", 3)
    assert markdown.elements("*a* *b*") == [["p", {}, ["em", {}, "a"]], ["pre", {}, " *b*"]]


async def test_the_page_may_load_nothing_and_be_framed_by_nobody(home):
    async with served() as host:
        policy = (await host.http.get("/")).headers["content-security-policy"]
    assert "unsafe" not in policy
    assert all(rule in policy for rule in ("default-src 'none'", "frame-ancestors 'none'", "trusted-types 'none'"))


async def test_a_wait_for_approval_is_a_pause_in_the_timeline(home, monkeypatch):
    async with served(lambda call: None) as host:
        run_id = (await host.plan(goal="job"))["run_id"]
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + 3600)
        await host.approve(run_id=run_id)
        pauses = (await host.http.get("/viewer/run", params={"run_id": run_id})).json()["pauses"]
    assert max(end - start for start, end in pauses) >= 3600


async def test_tools_that_start_runs_name_the_app(home):
    async with inside() as host:
        tools = (await host.client.list_tools()).tools
        assert len(tools) == len(VERBS)
        assert len(json.dumps([tool.model_dump(by_alias=True) for tool in tools])) < 14_000
        shown = {tool.name for tool in tools if (tool.meta or {}).get("ui") == {"resourceUri": APP_URI}}
        assert shown == {"solve", "plan", "rerun"}
        assert APP_URI in [resource.uri for resource in (await host.client.list_resources()).resources]
        [page] = (await host.client.read_resource(APP_URI)).contents
    assert (page.mime_type, page.meta["ui"]["csp"]) == ("text/html;profile=mcp-app", {})


async def test_the_app_polls_for_changes_and_is_told_its_mistakes(home):
    async with inside() as host:

        async def view(address):
            return json.loads((await host.client.read_resource(f"ui://roma/views/{address}")).contents[0].text)

        run_id = (await host.solve(goal="job"))["run_id"]
        first = await view(f"tree?run_id={run_id}")
        unchanged = f"tree?run_id={run_id}&since={first['version']}"
        assert (len(first["nodes"]), (await view(unchanged))["nodes"]) == (1, [])
        await host.cancel(run_id=run_id)
        assert (await view(unchanged))["final"] and (await view(unchanged))["nodes"]
        mistakes = {"run?run_id=r1": "not found", "rnu": "'run'", "run?x=1": "'x'", f"step?run_id={run_id}": "no step"}
        for address, words in mistakes.items():
            with pytest.raises(MCPError, match=words):
                await view(address)


async def test_another_callers_run_is_absent_from_every_view(home):
    async with inside(lambda call: None) as host:
        query = {"run_id": (await host.solve(goal="job"))["run_id"], "path": "answer.md"}
        for name in set(views.VIEWS) - {"setup"}:
            with pytest.raises(NotFound, match=r"Run .* was not found"):
                await views.read(host.runs, Caller(name="other", admin=False), name, query)


def test_a_stdio_server_imports_neither_rest_nor_the_viewer():
    code = "import sys, roma_server.serve.stdio; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "roma_server.mcp.features.app" in loaded
    assert not {"fastapi", "roma_server.rest.routes", "roma_server.viewer"} & set(loaded)


@pytest.mark.parametrize(("browser", "terminal", "opens"), [(True, True, 1), (False, True, 0), (True, False, 0)])
def test_ui_opens_a_browser_on_the_run_only_from_a_terminal(monkeypatch, capsys, browser, terminal, opens):
    async def listen(port, on_listening):
        on_listening(f"http://127.0.0.1:{port}")

    opened = []
    monkeypatch.setattr("roma_server.serve.http.serve_viewer", listen)
    monkeypatch.setattr("typer.launch", opened.append)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    ui("r1", port=1234, browser=browser)
    assert "http://127.0.0.1:1234/#run=r1" in capsys.readouterr().err
    assert opened == ["http://127.0.0.1:1234/#run=r1"] * opens
