import gzip
import threading

import pytest

from roma_engine import ToolError
from roma_toolkits.web import fetch
from roma_toolkits.web import toolkit as web
from tests.toolkits.pdf import pdf


@pytest.fixture
def use(start):
    return start(web, allow_private=True)


async def test_a_page_is_read_in_its_charset_and_cited_where_it_ended(use, server):
    html = "<html><title>Цены</title><script>hidden()</script><body><p>Хлеб стоит 40 рублей.</p></body></html>"
    headers = {"Content-Type": "text/html; charset=koi8-r", "Content-Encoding": "gzip"}
    server.on("/old", (301, "", {"Location": "/new"}))
    server.on("/new", (200, gzip.compress(html.encode("koi8-r")), headers))
    result = await use("fetch", url=f" {server.url}/old#top")
    assert "Хлеб стоит 40 рублей." in result.text and "hidden" not in result.text
    assert [(source.title, source.uri) for source in result.sources] == [("Цены", f"{server.url}/new")]


async def test_a_pdf_is_read(use, server):
    server.on("/paper", (200, pdf("Revenue was 42 million."), {"Content-Type": "application/octet-stream"}))
    assert "Revenue was 42 million." in (await use("fetch", url=f"{server.url}/paper")).text


async def test_paging_loses_nothing_and_fetches_once(use, server):
    lines = [f"line {number:04} of the log" for number in range(900)]
    server.on("/log.txt", "\n".join(lines))
    pages = [(await use("fetch", url=f"{server.url}/log.txt", page=page)).text for page in (1, 2, 3)]
    assert [line for page in pages for line in page.splitlines() if line.startswith("line")] == lines
    assert max(map(len, pages)) < 7000
    with pytest.raises(ToolError, match="1 to 3"):
        await use("fetch", url=f"{server.url}/log.txt", page=4)
    assert len(server.requests) == 1


async def test_the_least_recently_read_document_is_dropped(use, server, monkeypatch):
    monkeypatch.setattr(fetch, "CACHED_DOCUMENTS", 2)
    server.on("/", "text")
    for name in "abacab":
        await use("fetch", url=f"{server.url}/?n={name}")
    assert [request.query["n"] for request in server.requests] == list("abcb")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((404, "gone"), "answered 404. Check the URL"),
        ((429, "slow"), "answered 429. Try again later"),
        ((302, "", {"Location": "/"}), "redirects more than 10"),
        (None, "Cannot load the page"),
        ("", "no text"),
        (bytes(range(256)) * 8, "binary"),
        ((200, "", {"Content-Length": 10**10}), "larger than 30 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_failure_is_explained_and_not_kept(use, server, reply, message):
    server.on("/", reply)
    with pytest.raises(ToolError, match=message):
        await use("fetch", url=server.url)
    server.on("/", "mended")
    assert "mended" in (await use("fetch", url=server.url)).text


async def test_a_silent_page_times_out(use, server, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_SECONDS", 0.05)
    done = threading.Event()
    server.on("/", lambda _: done.wait(30) and None)
    with pytest.raises(ToolError, match="too long"):
        await use("fetch", url=server.url)
    done.set()


async def test_reading_a_document_has_a_time_limit(use, server, monkeypatch):
    monkeypatch.setattr(fetch, "READ_SECONDS", 0)
    server.on("/", pdf("Slow."))
    with pytest.raises(ToolError, match=r"time limit of 0 s"):
        await use("fetch", url=server.url)


async def test_with_allow_private_the_proxy_variable_is_used(use, server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    server.on("/page", "through the proxy")
    assert "through the proxy" in (await use("fetch", url="http://site.test/page")).text
    assert server.last.headers["Host"] == "site.test"
