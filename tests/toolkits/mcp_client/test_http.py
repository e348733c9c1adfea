"""The MCP client on every transport and in both eras, and OAuth."""

import json
import stat
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp.server.request_state import RequestStateSecurity
from starlette.responses import JSONResponse

from roma_engine import OutcomeUnknown, RomaError, ToolError
from roma_toolkits.mcp_client import login
from tests.toolkits.scripted.modern import build
from tests.toolkits.scripted.oauth import Issuer, protected_app
from tests.toolkits.scripted.support import MODERN, Person, address, legacy_only, listener, loaded, refusing, serving

APPS = {
    "modern": lambda: build().streamable_http_app(),
    "legacy": lambda: legacy_only(build().streamable_http_app()),
    "sse": lambda: build().sse_app(sse_path="/mcp"),
}


@pytest.fixture
def run(tmp_path):
    return Person(tmp_path / "workspace")


@asynccontextmanager
async def entry_for(kind):
    if kind == "stdio":
        yield MODERN
    else:
        async with serving(APPS[kind]()) as url:
            yield {"url": f"{url}/mcp"}


@pytest.mark.parametrize("kind", ["stdio", *APPS])
async def test_calls_questions_and_resources_work(tmp_path, run, kind):
    run.replies = ["green"]
    async with entry_for(kind) as entry, loaded(tmp_path, entry) as server:
        assert ((await run.use(server, "era")).text >= "2026") == (kind in ("stdio", "modern"))
        assert (await run.use(server, "echo", text="é🌳", times=400_000)).text == "é🌳" * 400_000
        assert (await run.use(server, "paint")).text == "painted green"
        listed = (await run.use(server, "list_resources")).text
        assert listed == "note://plans (plans) What we mean to do.\nblob://{name} (blob)"
        note = await run.use(server, "read_resource", uri="note://plans")
        assert (note.text, note.sources[0].uri) == ("Plant trees.", "note://plans")
        blob = await run.use(server, "read_resource", uri="blob://x")
        assert (run.folder / blob.text.split()[-1].rstrip("]")).read_bytes() == b"%PDF x"
        with pytest.raises(ToolError, match="note://none"):
            await run.use(server, "read_resource", uri="note://none")
    assert [question.goal for question in run.asked] == ["Which colour?"]


async def test_an_answer_that_comes_after_the_server_forgot_the_question_still_counts(tmp_path, run):
    app = build(request_state_security=RequestStateSecurity.ephemeral(ttl=1)).streamable_http_app()
    run.replies, run.delay = ["red"], 2.1
    async with serving(app) as url, loaded(tmp_path, {"url": f"{url}/mcp"}, timeout_seconds=2) as server:
        assert (await run.use(server, "paint")).text == "painted red"
    assert len(run.asked) == 1


@pytest.mark.parametrize("kind", APPS)
async def test_a_restart_of_the_server_costs_no_call_and_its_absence_is_a_known_outcome(tmp_path, run, kind):
    sock = listener()
    port = sock.getsockname()[1]
    async with loaded(tmp_path, {"url": f"{address(sock)}/mcp", "type": "sse" if kind == "sse" else "http"}) as server:
        async with serving(APPS[kind](), sock):
            echo, *_ = await server.tools()
        async with serving(APPS[kind](), listener(port)):
            assert (await echo.call({"text": "back"}, run)).text == "back"
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(ToolError, match="'it' is unusable: it cannot be reached") as caught:
            await echo.call({"text": "gone"}, run)
        assert not isinstance(caught.value, OutcomeUnknown)


async def test_a_lost_session_that_is_reported_as_a_bad_request_is_renewed(tmp_path, run):
    app, sessions, lost = APPS["legacy"](), set(), set()
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No valid session ID provided"}}

    async def forgetful(scope, receive, send):
        if session := dict(scope.get("headers", ())).get(b"mcp-session-id"):
            sessions.add(session)
        await (JSONResponse(body, 400) if session in lost else app)(scope, receive, send)

    async with serving(forgetful) as url, loaded(tmp_path, {"url": f"{url}/mcp"}) as server:
        await server.tools()
        lost.update(sessions)
        assert (await run.use(server, "echo", text="back")).text == "back"
    assert len(sessions) == 2


async def test_a_timeout_and_a_gateway_error_are_unknown_outcomes(tmp_path, run):
    app = refusing(APPS["modern"](), 504, lambda headers: headers.get("mcp-name") == "echo")
    async with serving(app) as url, loaded(tmp_path, {"url": f"{url}/mcp"}, timeout_seconds=1) as server:
        with pytest.raises(OutcomeUnknown, match="HTTP 504"):
            await run.use(server, "echo", text="hi")
        with pytest.raises(OutcomeUnknown, match="did not answer"):
            await run.use(server, "hang")


@pytest.mark.parametrize("kind", ["modern", "sse"])
async def test_headers_are_sent_and_a_refusal_says_what_to_mend(tmp_path, run, monkeypatch, kind):
    monkeypatch.setenv("THE_TOKEN", "right-token")
    app = refusing(APPS[kind](), 401, lambda headers: headers.get("authorization") != "Bearer right-token")
    async with serving(app) as url:
        entry = {"url": f"{url}/mcp", "headers": {"Authorization": "Bearer ${THE_TOKEN}"}}
        async with loaded(tmp_path, entry) as server:
            assert (await run.use(server, "echo", text="in")).text == "in"
        for headers, message in [
            ({"Authorization": "Bearer no"}, "refused the credentials"),
            ({}, "roma-mcp login it"),
        ]:
            async with loaded(tmp_path, entry | {"headers": headers}) as server:
                with pytest.raises(ToolError, match=message):
                    await server.tools()


@pytest.mark.parametrize("kind", APPS)
@pytest.mark.parametrize("status", [429, 504])
async def test_an_http_error_costs_one_call(tmp_path, run, kind, status):
    failing = []
    app = refusing(APPS[kind](), status, lambda headers: "content-length" in headers and failing and failing.pop())
    async with serving(app) as url, loaded(tmp_path, {"url": f"{url}/mcp"}) as server:
        await server.tools()
        failing.append(True)
        with pytest.raises(ToolError) as caught:
            await run.use(server, "echo", text="hi")
        assert ("HTTP 429" in str(caught.value), isinstance(caught.value, OutcomeUnknown)) == (
            status == 429,
            status == 504,
        )
        assert (await run.use(server, "echo", text="back")).text == "back"


async def test_a_wrong_path_is_named(tmp_path):
    async with serving(APPS["modern"]()) as url, loaded(tmp_path, {"url": f"{url}/wrong"}) as server:
        with pytest.raises(ToolError, match=r"HTTP 404.*Check its url"):
            await server.tools()


async def log_in_with_a_browser(home):
    async def browse(url):
        async with httpx2.AsyncClient(follow_redirects=True) as browser:
            await browser.get(url)

    async with anyio.create_task_group() as tasks:
        try:
            await login(home, "it", lambda line: tasks.start_soon(browse, line.split()[-1]))
        except RomaError as error:
            return str(error)
    return None


async def test_login_stores_tokens_privately_and_they_are_refreshed(tmp_path, run):
    sock = listener()
    issuer = Issuer()
    url = f"{address(sock)}/mcp"
    app = protected_app(issuer, address(sock))
    async with serving(app, sock):
        async with loaded(tmp_path, {"url": url}) as server:
            with pytest.raises(ToolError, match=r"needs a login.* `roma-mcp login it`"):
                await server.tools()
        issuer.agrees = False
        assert "Could not log in to 'it'" in await log_in_with_a_browser(tmp_path)
        issuer.agrees = True
        assert await log_in_with_a_browser(tmp_path) is None
        assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "logins").iterdir()] == [0o600]
        async with loaded(tmp_path, {"url": url}) as server:
            assert (await run.use(server, "echo", text="in")).text == "in"
            issuer.access.clear()
            assert (await run.use(server, "echo", text="refreshed")).text == "refreshed"
            issuer.access.clear()
            issuer.refresh.clear()
            with pytest.raises(ToolError, match="roma-mcp login it") as caught:
                await run.use(server, "echo", text="revoked")
            assert not isinstance(caught.value, OutcomeUnknown)


async def test_login_says_why_it_cannot_begin(tmp_path):
    async with serving(APPS["modern"]()) as url:
        entries = {
            "local": {"command": "x"},
            "off": {"url": url, "disabled": True},
            "keyed": {"url": url, "headers": {"Authorization": "x"}},
            "open": {"url": f"{url}/mcp"},
        }
        (tmp_path / "mcp.json").write_text(json.dumps({"servers": entries}))
        faults = {"local": "local command", "off": "disabled", "keyed": "has credentials", "open": "Could not log in"}
        for name, message in (faults | {"other": "no server 'other'"}).items():
            with pytest.raises(RomaError, match=message):
                await login(tmp_path, name, print)
