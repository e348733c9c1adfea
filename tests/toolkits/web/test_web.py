import json
import logging
from types import SimpleNamespace

import pytest
from ddgs.engines import ENGINES
from ddgs.exceptions import TimeoutException
from ddgs.http_client import HttpClient

from roma_engine import ToolError
from roma_toolkits.web import toolkit as web

HIT = {"title": "Rome", "link": "https://a.test/rome", "snippet": "Founded in 753 BC.", "position": 1}
RESULT = {"title": "Rome", "url": "https://a.test/rome", "content": "Founded in 753 BC.", "publishedDate": None}


@pytest.fixture
def serper(start, server):
    return start(web, api_key="serper-key", base_url=server.url, searxng_url=f"{server.url}/outranked")


@pytest.fixture
def searxng(start, server, monkeypatch):
    monkeypatch.setenv("SEARXNG_URL", f"{server.url}/")
    return start(web)


@pytest.fixture
def wiki(start, server):
    return start(web, wikipedia_url=server.url + "/{language}", contact="ops@example.org")


async def test_serper_searches(serper, server):
    server.on("/search", {"organic": [HIT], "answerBox": {"answer": "753 BC"}})
    result = await serper("search", query="rome", period="week", locale="de-AT", page=2)
    assert result.text == "Answer: 753 BC\n\n1. Rome\nhttps://a.test/rome\nFounded in 753 BC."
    assert [(source.title, source.uri) for source in result.sources] == [("Rome", "https://a.test/rome")]
    assert server.last.json == {"q": "rome", "page": 2, "tbs": "qdr:w", "hl": "de", "gl": "at"}
    assert (server.last.method, server.last.headers["X-API-KEY"]) == ("POST", "serper-key")


async def test_serper_gives_news_and_papers_their_details(serper, server):
    server.on("/news", {"news": [HIT | {"source": "Acta", "date": "2 hours ago"}]})
    server.on("/scholar", {"organic": [HIT | {"publicationInfo": "Annals", "year": 1999, "citedBy": 12}]})
    assert "date: 2 hours ago; publisher: Acta" in (await serper("news", query="rome")).text
    assert "publication: Annals; year: 1999; cited_by: 12" in (await serper("scholar", query="rome")).text


@pytest.mark.parametrize("body", [{}, {"organic": []}])
async def test_serper_finds_nothing(serper, server, body):
    server.on("/search", body)
    result = await serper("search", query="rome")
    assert result.text.startswith("No results") and result.sources == result.data == []


@pytest.mark.parametrize(
    ("status", "said", "remedy", "attempts"),
    [
        (403, "Unauthorized.", "SERPER_API_KEY", 1),
        (400, "Not enough credits", "add credits", 1),
        (400, "Query pattern not allowed for free accounts", "without quotes", 1),
        (429, "Too many requests", "Try again later", 3),
    ],
)
async def test_serper_errors(serper, server, status, said, remedy, attempts):
    server.on("/search", (status, {"message": said, "statusCode": status}))
    with pytest.raises(ToolError, match=f"{said}.*{remedy}"):
        await serper("search", query="rome")
    assert len(server.requests) == attempts


async def test_a_long_list_fits_and_cites_only_what_it_shows(searxng, server):
    hits = [RESULT | {"url": f"https://a.test/{n}/{'p' * 200}", "content": "word " * 900} for n in range(40)]
    server.on("/search", {"results": hits})
    result = await searxng("search", query="rome")
    assert len(result.text) < 7000 and len(result.data) == 40
    assert all(source.uri in result.text for source in result.sources)
    assert result.text.endswith(f"{40 - len(result.sources)} more did not fit.")


@pytest.mark.parametrize(("tool", "category"), [("search", "general"), ("news", "news"), ("scholar", "science")])
async def test_searxng_searches(searxng, server, tool, category):
    server.on("/search", {"results": [RESULT, RESULT | {"url": None}], "answers": [{"answer": "753 BC"}, {}]})
    result = await searxng(tool, query="css !important", page=3)
    assert result.text == "Answer: 753 BC\n\n1. Rome\nhttps://a.test/rome\nFounded in 753 BC."
    assert server.last.query == {"q": 'css "!important"', "format": "json", "categories": category, "pageno": "3"}


async def test_searxng_takes_filters_and_may_find_nothing(searxng, server):
    server.on("/search", {"results": [], "unresponsive_engines": []})
    assert (await searxng("search", query="rome", period="day", locale="it-IT")).text.startswith("No results")
    assert (server.last.query["time_range"], server.last.query["language"]) == ("day", "it-IT")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"results": [], "unresponsive_engines": [["brave", "timeout"]]}, r"brave \(timeout\)"),
        ((403, "<!doctype html><title>403 Forbidden</title>"), "add json to search.formats"),
        ((400, {"error": "No query"}), "400: No query"),
        ((500, {"error": "search error"}), "500: search error"),
        ((429, "Too Many Requests"), "limiter"),
        ((302, "", {"Location": "/"}), "limiter"),
    ],
)
async def test_searxng_errors(searxng, server, reply, message):
    server.on("/search", reply)
    with pytest.raises(ToolError, match=message):
        await searxng("search", query="rome")


async def test_a_password_in_the_searxng_address_is_sent_and_kept_secret(start, server, caplog):
    caplog.set_level(logging.DEBUG)
    server.on("/search", {"results": [RESULT]})
    use = start(web, searxng_url=server.url.replace("//", "//me:opensesame@"))
    await use("search", query="rome")
    assert server.last.headers["Authorization"].startswith("Basic ")
    assert use.toolkit.secrets == ["opensesame"] and "opensesame" not in caplog.text


@pytest.fixture
def engines(monkeypatch):
    """The real ddgs, with one of its engines, whose HTTP replies are scripted by URL. Any other URL is refused."""
    for category in ("text", "news"):
        monkeypatch.setitem(ENGINES, category, {"duckduckgo": ENGINES[category]["duckduckgo"]})
    engines = SimpleNamespace(pages={}, sent={})

    def request(_, method, url, **options):
        engines.sent[url] = options.get("data") or options.get("params")
        if isinstance(text := engines.pages.get(url, ""), Exception):
            raise text
        return SimpleNamespace(status_code=200 if text else 429, text=text, content=text.encode())

    monkeypatch.setattr(HttpClient, "request", request)
    return engines


DUCK = "https://html.duckduckgo.com/html/"


async def test_without_a_key_ddgs_searches(start, engines):
    engines.pages[DUCK] = '<div class="body"><h2>Rome</h2><a href="https://a.test/rome">Founded in 753 BC.</a></div>'
    result = await start(web)("search", query="rome", period="month", locale="it-CH", page=2)
    assert result.data == [{"title": "Rome", "url": "https://a.test/rome", "snippet": "Founded in 753 BC."}]
    assert engines.sent[DUCK].items() >= {"q": "rome", "l": "ch-it", "df": "m", "s": "10"}.items()
    assert "without citation counts" in (await start(web)("scholar", query="rome")).text
    assert engines.sent[DUCK]["q"].startswith("rome site:arxiv.org")


async def test_without_a_key_ddgs_finds_news(start, engines):
    story = {"date": 1735689600, "title": "Rome", "excerpt": "Rain.", "url": "https://a.test/", "source": "Acta"}
    engines.pages["https://duckduckgo.com"] = 'vqd="4-1"'
    engines.pages["https://duckduckgo.com/news.js"] = json.dumps({"results": [story]})
    (row,) = (await start(web)("news", query="rome")).data
    assert (row["publisher"], row["snippet"], row["date"][:10]) == ("Acta", "Rain.", "2025-01-01")


async def test_a_keyless_search_that_is_refused_or_fails_names_the_alternatives(start, engines):
    with pytest.raises(ToolError, match="The engines may have refused it"):
        await start(web)("search", query="rome")
    engines.pages[DUCK] = TimeoutException("timed out")
    with pytest.raises(ToolError, match=r"timed out.*SERPER_API_KEY or SEARXNG_URL"):
        await start(web)("search", query="rome")


async def test_wikipedia_searches_in_rank_order(wiki, server):
    pages = [{"index": 10, "title": "AC/DC?", "extract": "Band."}, {"index": 9, "title": "Altes Rom"}]
    server.on("/de/w/api.php", {"query": {"pages": pages}, "continue": {"gsroffset": 16}}, {"batchcomplete": True})
    result = await wiki("wikipedia", query="rom", language="de", page=2)
    assert [each.uri for each in result.sources] == [f"{server.url}/de/wiki/{x}" for x in ("Altes_Rom", "AC/DC%3F")]
    assert "Page 3 has more" in result.text
    assert server.last.query.items() >= {"gsrsearch": "rom", "gsroffset": "8", "formatversion": "2"}.items()
    assert "(ops@example.org)" in server.last.headers["User-Agent"]
    assert (await wiki("wikipedia", query="zzz", language="de")).text.startswith("No results")


async def test_wikipedia_reads_an_article_in_pages(wiki, server):
    server.on("/en/w/api.php", {"parse": {"title": "Rome", "text": "<p>" + "Old. " * 2000 + "The end.</p>"}})
    assert "page 1 of 2" in (await wiki("wikipedia", title="Roma")).text
    result = await wiki("wikipedia", title="Roma", page=2)
    assert "The end." in result.text and result.sources[0].uri == f"{server.url}/en/wiki/Rome"
    assert len(server.requests) == 1 and server.last.query["action"] == "parse"


async def test_wikipedia_keeps_infoboxes_and_tables(wiki, server):
    article = """<table class="infobox"><tr><th>Founded</th><td><a href="/x">753 BC</a>
    <span style="display: none">-0753</span><sup class="reference">[1]</sup></td></tr></table>
    <div class="mw-heading"><h2>People</h2></div><table class="wikitable"><tr><th>Year</th><th>Count</th></tr>
    <tr><td rowspan="2">1871</td><td>212</td></tr><tr><td>213</td></tr></table><div class="navbox">Capitals</div>"""
    server.on("/en/w/api.php", {"parse": {"title": "Rome", "text": article}})
    text = (await wiki("wikipedia", title="Rome")).text
    assert "| Founded | 753 BC |" in text and "## People" in text
    assert text.endswith("| 1871 | 212 |\n| 1871 | 213 |")


@pytest.mark.parametrize(
    ("reply", "message", "attempts"),
    [
        ({"error": {"code": "missingtitle", "info": "No such page"}}, "no article 'X'", 1),
        ({"error": {"code": "invalidtitle", "info": "Bad title"}}, "no article 'X'", 1),
        ({"error": {"code": "badvalue", "info": "Unrecognized value"}}, "Unrecognized value", 1),
        ({"error": {"code": "maxlag", "info": "Waiting for a database"}}, "Waiting for a database", 3),
        ((429, "Too many requests", {"Retry-After": 5}), "set contact", 3),
        ((403, "Please set a user-agent"), "set contact", 1),
    ],
)
async def test_wikipedia_errors(wiki, server, reply, message, attempts):
    server.on("/en/w/api.php", reply)
    with pytest.raises(ToolError, match=message):
        await wiki("wikipedia", title="X")
    assert len(server.requests) == attempts


@pytest.mark.parametrize(("contact", "wait"), [("", 60), ("ops@example.org", 0)])
async def test_a_contact_raises_wikipedias_rate_limit(start, server, clock, contact, wait):
    server.on("/w/api.php", {})
    use = start(web, wikipedia_url=server.url, contact=contact)
    for _ in range(11):
        await use("wikipedia", query="rome")
    assert clock.now == wait


@pytest.mark.parametrize("arguments", [{}, {"query": "a", "title": "b"}, {"query": "a", "language": "other.test/"}])
async def test_wikipedia_refuses_wrong_arguments(wiki, server, arguments):
    with pytest.raises(ToolError, match=r"either query|language"):
        await wiki("wikipedia", **arguments)
    assert not server.requests
