import pytest

from roma_engine import ToolError
from roma_toolkits.crypto import coingecko

SECONDS, TIME = 1735689600, "2025-01-01T00:00:00Z"
QUOTE = {"eur": 9.5, "eur_market_cap": 95, "eur_24h_vol": None, "eur_24h_change": -1.5, "last_updated_at": SECONDS}


@pytest.fixture
def use(start, server):
    return start(coingecko, base_url=server.url)


async def test_prices_carry_their_units_and_name_what_is_missing(use, server):
    server.on("/simple/price", {"bitcoin": QUOTE, "dead": {}})
    result = await use("price", ids=["Bitcoin", "btc", "dead"], currency="EUR")
    figures = {"price_eur": 9.5, "market_cap_eur": 95, "volume_24h_eur": None, "change_24h_percent": -1.5}
    assert result.data == [{"id": "bitcoin", **figures, "updated": TIME}]
    assert result.text.startswith("Note: Not found: btc, dead. Use search") and "price_eur: 9.5" in result.text
    assert server.last.query.items() >= {"ids": "bitcoin,btc,dead", "include_24hr_vol": "true"}.items()
    assert result.sources[0].uri.startswith(f"{server.url}/simple/price?")


async def test_token_addresses_match_in_any_case(use, server):
    server.on("/simple/token_price/ethereum", {"0xab": QUOTE})
    result = await use("token_price", platform="ethereum", addresses=["0xAB"], currency="eur")
    assert result.data[0]["price_eur"] == 9.5 and "Not found" not in result.text


async def test_markets_page_until_empty(use, server):
    coins = [{"id": name, "current_price": 2, "price_change_percentage_7d_in_currency": 3} for name in "abc"]
    server.on("/coins/markets", lambda request: coins[(int(request.query["page"]) - 1) * 2 :][:2])
    first, second, third = [await use("markets", limit=2, page=page) for page in (1, 2, 3)]
    assert first.text.startswith("Note: Page 2 may have more.\nid,symbol,name,") and "may have more" not in second.text
    assert [(row["id"], row["price_usd"], row["change_7d_percent"]) for row in second.data] == [("c", 2, 3)]
    assert third.data == third.sources == [] and "nothing" in third.text


async def test_history_sends_seconds_and_joins_series_by_their_milliseconds(use, server):
    ms = SECONDS * 1000
    chart = {"prices": [[ms, 1], [ms + 1000, 2]], "market_caps": [[ms + 1000, 20]], "total_volumes": [[ms, 7]]}
    server.on("/coins/bitcoin/market_chart/range", chart)
    server.on("/coins/bitcoin/market_chart", chart)
    result = await use("history", id="bitcoin", start="2025-01-01", end="2025-01-01T02:00:00+01:00")
    assert server.last.query == {"vs_currency": "usd", "from": str(SECONDS), "to": str(SECONDS + 3600)}
    assert result.data[0] == {"time": TIME, "price_usd": 1, "market_cap_usd": None, "volume_24h_usd": 7}
    assert (await use("history", id="bitcoin", days=7)).data[1]["market_cap_usd"] == 20
    assert server.last.query["days"] == "7"


async def test_candles_are_dated_by_their_close(use, server):
    server.on("/coins/bitcoin/ohlc", [[SECONDS * 1000, 2, 4, 1, 3]])
    result = await use("candles", id="bitcoin", days=90)
    assert result.data == [{"close_time": TIME, "open_usd": 2, "high_usd": 4, "low_usd": 1, "close_usd": 3}]
    assert "4 days" in result.text


async def test_lookups(use, server):
    coin = {"id": "tether", "symbol": "usdt", "name": "Tether"}
    details = {"platforms": {"": "", "tron": "T1"}, "links": {"homepage": ["https://a.test", ""]}}
    server.on("/search", {"coins": [coin | {"market_cap_rank": 3}], "categories": [{"id": "stablecoins"}]})
    server.on("/coins/list", [coin] * 20_000)
    server.on("/coins/tether", coin | details | {"market_data": {"current_price": {"usd": 1}, "ath": None}})
    server.on("/global", {"data": {"total_market_cap": {"usd": 3e12}, "market_cap_percentage": {"btc": 55}}})
    assert (await use("search", query="usdt")).data == [coin | {"market_cap_rank": 3}]
    assert len((await use("coins")).data) == 20_000
    (row,) = (await use("coin", id="tether")).data
    assert (row["price_usd"], row["contracts"], row["homepage"]) == (1, "tron:T1", "https://a.test")
    (row,) = (await use("global_market")).data
    assert (row["market_cap_usd"], row["btc_share_percent"]) == (3e12, 55)


@pytest.mark.parametrize(
    ("options", "headers", "wait"),
    [
        ({}, {}, 60),
        ({"api_key": "k3y"}, {"x-cg-demo-api-key": "k3y"}, 0),
        ({"api_key": "k3y", "pro": True}, {"x-cg-pro-api-key": "k3y"}, 0),
    ],
)
async def test_the_plan_sets_the_header_and_the_pace(start, server, clock, options, headers, wait):
    server.on("/coins/list", [])
    use = start(coingecko, base_url=server.url, **options)
    for _ in range(6):
        await use("coins")
    assert {name: value for name, value in server.last.headers.items() if name.startswith("x-cg")} == headers
    assert clock.now == wait


async def test_the_pro_plan_needs_a_key(start):
    with pytest.raises(ToolError, match="COINGECKO_API_KEY"):
        await start(coingecko, pro=True).toolkit.tools()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((400, {"status": {"error_code": 10010, "error_message": "Wrong root"}}), "Wrong root.*set pro = true"),
        ((401, {"error": {"status": {"error_code": 10012, "error_message": "Too old"}}}), "Too old.*365 days"),
        ((400, {"error_code": 10011, "status": {"error_message": "Demo key"}}), "Demo key.*remove pro"),
        ((404, {"error": "coin not found"}), "coin not found. Use search"),
        ((429, "Throttled", {"Retry-After": 60}), "Throttled.*demo key"),
        (["unexpected"], "not in the expected form"),
    ],
)
async def test_errors(use, server, reply, message):
    server.on("/coins/x", reply)
    with pytest.raises(ToolError, match=message):
        await use("coin", id="x")


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("candles", {"days": 5}, "1, 7, 14"),
        ("history", {"days": 5, "start": "2025-01-01"}, "either days"),
        ("history", {"start": "last week"}, "ISO form"),
        ("history", {"start": "2025-02-01", "end": "2025-01-01"}, "after end"),
        ("coin", {"id": ".."}, "not a name"),
    ],
)
async def test_wrong_arguments_send_nothing(use, server, tool, arguments, message):
    with pytest.raises(ToolError, match=message):
        await use(tool, **{"id": "x", **arguments})
    assert not server.requests


async def test_an_id_stays_one_part_of_the_path(use, server):
    server.on("/coins/..%2Fkey%3Fa%23b", {"id": "odd"})
    assert (await use("coin", id="../key?a#b")).data[0]["id"] == "odd"
