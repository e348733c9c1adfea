import gzip
import logging
import socket
import subprocess
import sys
import threading
import traceback
from email.utils import formatdate
from types import SimpleNamespace

import anyio
import httpx
import pytest
from pydantic import ValidationError

from roma_engine import ToolError
from roma_engine.support import retry_after
from roma_toolkits.crypto import arkham, binance, coingecko, defillama
from roma_toolkits.http import client
from roma_toolkits.http.client import RateLimit, Service
from roma_toolkits.web import toolkit as web

KEY = "s3cret-key"


@pytest.fixture
async def api(server):
    api = Service("Acme", f"{server.url}/{KEY}", RateLimit(100, seconds=60), key=KEY)
    yield api
    await api.aclose()


async def test_requests_keep_to_a_weighted_limit(api, server, clock):
    server.on(f"/{KEY}/a", {})
    waited = []
    for weight in (40, 60, 1, 99, 1):
        await api.get("/a", weight=weight)
        waited.append(clock.now)
    assert waited == [0, 0, 60, 60, 120]


async def test_a_queue_longer_than_a_minute_is_refused(api, server, monkeypatch):
    server.on(f"/{KEY}/a", {})
    monkeypatch.setattr(client, "current_time", lambda: 0)
    await api.get("/a", weight=100)
    await api.get("/a", weight=100)
    with pytest.raises(ToolError, match=r"used up\. Try again in 120 s"):
        await api.get("/a")
    assert len(server.requests) == 2


@pytest.mark.parametrize(("header", "wait"), [("7", 7), (formatdate(30, usegmt=True), 30), ("soon", 1), (None, 1)])
async def test_retry_after_is_honoured(api, server, clock, monkeypatch, header, wait):
    monkeypatch.setattr(retry_after, "time", SimpleNamespace(time=lambda: 0))
    server.on(f"/{KEY}/a", (429, "slow down", {"Retry-After": header}), {"ok": 1})
    assert (await api.get("/a")).body == {"ok": 1}
    assert clock.now == wait


async def test_a_long_pause_holds_back_every_caller_until_it_ends(api, server, clock):
    server.on(f"/{KEY}/a", (429, "slow down", {"Retry-After": 600}), {})
    for _ in range(2):
        with pytest.raises(ToolError, match="Try again in 600 s"):
            await api.get("/a")
    assert len(server.requests) == 1
    clock.now = 600
    assert (await api.get("/a")).body == {}


@pytest.mark.parametrize(
    ("reply", "message", "attempts"),
    [
        ((500, "<html>Oops</html>"), r"^Acme answered 500\. Try again later\.$", 3),
        (None, "Cannot reach Acme at 127.0.0.1", 3),
        ((400, {"error": "bad"}), r"^Acme answered 400: bad\.$", 1),
        ((302, "", {"Location": "/elsewhere"}), "answered 302", 1),
        ("<html>Sign in to the Wi-Fi</html>", "did not answer with JSON", 1),
        ((200, b"plain", {"Content-Encoding": "gzip"}), "damaged", 1),
        ((200, gzip.compress(b"[1, 2, 3]")[:-9], {"Content-Encoding": "gzip"}), "cut short", 1),
        ((200, b"x", {"Content-Encoding": "gzip, gzip"}), "not asked for", 1),
    ],
)
async def test_only_passing_faults_are_retried(api, server, reply, message, attempts):
    server.on(f"/{KEY}/a", reply)
    with pytest.raises(ToolError, match=message):
        await api.get("/a")
    assert len(server.requests) == attempts


async def test_a_closed_port_is_named(ports):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports.add(port := closed.getsockname()[1])
        api = Service("Acme", f"http://127.0.0.1:{port}", RateLimit(9, seconds=1))
        with pytest.raises(ToolError, match=r"Cannot reach Acme at 127\.0\.0\.1"):
            await api.get("/")
        await api.aclose()


async def test_a_silent_service_times_out(api, server, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.05)
    done = threading.Event()
    server.on(f"/{KEY}/a", lambda _: done.wait(30) and None)
    with pytest.raises(ToolError, match="did not answer in"):
        await api.get("/a")
    done.set()


@pytest.mark.parametrize(
    "reply",
    [
        b" " * 2000,
        (200, b" " * 2000, {"Content-Length": None}),
        (200, gzip.compress(b" " * 500_000), {"Content-Encoding": "gzip"}),
    ],
    ids=["declared", "undeclared", "compressed"],
)
async def test_a_reply_past_the_size_cap_is_refused(api, server, monkeypatch, reply):
    monkeypatch.setattr(client, "MAX_BYTES", 1000)
    server.on(f"/{KEY}/a", reply)
    with pytest.raises(ToolError, match="larger than"):
        await api.get("/a")


async def test_compressed_json_with_a_byte_order_mark_and_nan_is_read(api, server):
    server.on(f"/{KEY}/a", (200, gzip.compress('\ufeff["é", NaN]'.encode()), {"Content-Encoding": "gzip"}))
    assert (await api.get("/a")).body == ["é", None]


async def test_a_key_reaches_no_log_error_or_source(api, server, caplog):
    caplog.set_level(logging.DEBUG)
    server.on(f"/{KEY}/a", {}, (401, {"error": f"{'x' * 295}{KEY} is wrong"}))
    reply = await api.get("/a")
    with pytest.raises(ToolError) as raised:
        await api.get("/a")
    assert reply.source.uri == f"{server.url}/REDACTED/a"
    assert reply.source.uri in caplog.text
    assert KEY[:5] not in caplog.text + "".join(traceback.format_exception(raised.value))


async def test_overlapping_calls_share_one_client_which_closing_releases(api, server, monkeypatch):
    opened = []

    class Recorded(httpx.AsyncClient):
        def __init__(self, **options):
            super().__init__(**options)
            opened.append(self)

    monkeypatch.setattr(httpx, "AsyncClient", Recorded)
    server.on(f"/{KEY}/a", {})
    filters = logging.getLogger("httpx").filters
    before = len(filters)
    async with anyio.create_task_group() as group:
        for _ in range(10):
            group.start_soon(api.get, "/a")
    await api.aclose()
    assert len(server.requests) == 10
    assert [each.is_closed for each in opened] == [True]
    assert len(filters) == before


@pytest.mark.parametrize(
    ("module", "variable"),
    [(web, "SERPER"), (coingecko, "COINGECKO"), (defillama, "DEFILLAMA"), (arkham, "ARKHAM")],
)
async def test_keys_come_from_the_option_or_else_the_environment(start, monkeypatch, module, variable):
    monkeypatch.setenv(f"{variable}_API_KEY", " from-env\n")
    assert start(module).toolkit.secrets == ["from-env"]
    assert start(module, api_key="from-option").toolkit.secrets == ["from-option"]
    with pytest.raises(ValidationError, match="copy it again") as raised:
        start(module, api_key="two\nlines")
    assert "lines" not in str(raised.value)


@pytest.mark.parametrize("module", [web, coingecko, binance, defillama, arkham])
async def test_options_are_checked_and_tools_are_described(start, module):
    with pytest.raises(ValidationError, match="Did you mean 'base_url'"):
        start(module, baseurl="x")
    with pytest.raises(ValidationError, match="give an address"):
        start(module, base_url="example.org")
    for tool in await start(module, **({} if module is binance else {"api_key": KEY})).toolkit.tools():
        summary = tool.description.splitlines()[0]
        assert summary.endswith(".") and len(summary) < 100
        assert (tool.kinds, tool.effects) == (("search",) if module is web else ("search", "code"), "none")
        assert not any(word in str(tool.parameters) for word in ("$ref", "anyOf"))


def test_listing_tools_imports_no_heavy_library():
    program = """
import anyio, pathlib, sys
from roma_engine import ToolkitConfig
from roma_toolkits.crypto import arkham
from roma_toolkits.crypto import binance
from roma_toolkits.crypto import coingecko
from roma_toolkits.crypto import defillama
from roma_toolkits.web import toolkit as web
for module in (arkham, binance, coingecko, defillama, web):
    options = {"api_key": "k"} if module is arkham else {}
    anyio.run(module.toolkit(ToolkitConfig(pathlib.Path(), options=options)).tools)
print({"httpx", "ddgs", "trafilatura", "pypdf"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
