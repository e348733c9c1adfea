import pytest

from roma_engine import ToolError
from roma_toolkits.crypto import binance

MS, TIME, MINUTE = 1735689600_000, "2025-01-01T00:00:00Z", 60_000


@pytest.fixture
def use(start, server):
    return start(binance, base_url=server.url, futures_url=f"{server.url}/f")


def series(count, item):
    """Binance's paging: the first `limit` from startTime, or else the latest."""

    def reply(request):
        first, last = int(request.query.get("startTime", 0)), int(request.query.get("endTime", 2 * MS))
        limit = int(request.query["limit"])
        if limit > 1000 or first > last:
            return 400, {"code": -1130, "msg": "Invalid data sent for a parameter."}
        items = [item(time) for time in range(MS, MS + count * MINUTE, MINUTE) if first <= time <= last]
        return items[:limit] if first else items[-limit:]

    return reply


def candle(time):
    return [time, "2.0", "4.0", "1.0", "3.0", "10", time + MINUTE - 1, "30", 7, "6", "18", "0"]


async def test_prices_are_numbers_from_the_right_market(use, server):
    server.on("/api/v3/ticker/price", {"symbol": "BTCUSDT", "price": "95000.10000000"})
    server.on("/f/fapi/v2/ticker/price", [{"symbol": name, "price": "0.5", "time": MS} for name in "AB"])
    assert (await use("price", symbol="btc/usdt")).data == [{"symbol": "BTCUSDT", "price_quote": 95000.1}]
    assert server.last.query == {"symbol": "BTCUSDT"}
    assert (await use("price", market="futures")).text == "symbol,price_quote\nA,0.5\nB,0.5"
    assert server.last.query == {}


async def test_only_the_rolling_ticker_gets_a_window(use, server):
    for path in ("/api/v3/ticker", "/api/v3/ticker/24hr"):
        server.on(path, {"symbol": "A", "priceChangePercent": "-2.5", "quoteVolume": "9", "openTime": MS})
    (row,) = (await use("stats", symbol="A")).data
    assert (row["change_percent"], row["volume_quote"], row["open_time"]) == (-2.5, 9, TIME)
    await use("stats", symbol="A", window="7d")
    assert [(request.path, request.query.get("windowSize")) for request in server.requests] == [
        ("/api/v3/ticker/24hr", None),
        ("/api/v3/ticker", "7d"),
    ]


async def test_books_and_trades(use, server):
    server.on("/f/fapi/v1/depth", {"bids": [["9", "1"]] * 20, "asks": [["11", "2"]] * 20})
    server.on("/api/v3/ticker/bookTicker", {"symbol": "A", "bidPrice": "9", "askQty": "2"})
    server.on("/api/v3/trades", [{"id": 1, "price": "9", "qty": "2", "time": MS, "isBuyerMaker": True}])
    rows = (await use("order_book", symbol="A", market="futures", depth=7)).data
    assert (server.last.query["limit"], len(rows)) == ("20", 14)
    assert rows[7] == {"side": "ask", "level": 1, "price_quote": 11, "size_base": 2}
    assert (await use("best_quotes", symbol="A")).data[0].items() >= {"bid_quote": 9, "ask_size_base": 2}.items()
    assert (await use("trades", symbol="A")).data[0].items() >= {"taker": "sell", "time": TIME, "size_base": 2}.items()


@pytest.mark.parametrize(
    ("arguments", "count", "requests"),
    [
        ({}, 100, 1),
        ({"start": "2025-01-01"}, 2500, 3),
        ({"start": "2025-01-01", "end": "2025-01-01T16:39"}, 1000, 1),
        ({"start": "2025-01-01", "limit": 2500}, 2500, 3),
        ({"start": "2026-01-01"}, 0, 1),
    ],
)
async def test_candles_page_through_a_range(use, server, arguments, count, requests):
    server.on("/api/v3/klines", series(2500, candle))
    result = await use("candles", symbol="A", interval="1m", **arguments)
    assert len(result.data) == len({row["open_time"] for row in result.data}) == count
    assert len(server.requests) == requests and "more rows" not in result.text


async def test_a_range_cut_by_the_limit_says_where_it_goes_on(use, server):
    server.on("/f/fapi/v1/klines", series(5, candle))
    result = await use("candles", symbol="A", market="futures", interval="1m", start="2025-01-01", limit=2)
    assert result.text.splitlines()[:3] == [
        "Note: The range has more rows: go on with start=2025-01-01T00:02:00Z.",
        "open_time,open_quote,high_quote,low_quote,close_quote,volume_base,volume_quote,taker_buy_base,taker_buy_quote,trades",
        f"{TIME},2.0,4.0,1.0,3.0,10.0,30.0,6.0,18.0,7",
    ]


async def test_funding(use, server):
    index = {"markPrice": "10", "indexPrice": "9", "lastFundingRate": "0.0001", "nextFundingTime": MS}
    server.on("/f/fapi/v1/premiumIndex", [index | {"symbol": name} for name in "AB"])
    server.on("/f/fapi/v1/fundingInfo", [{"symbol": "A", "fundingIntervalHours": 4}])
    server.on(
        "/f/fapi/v1/fundingRate", series(1200, lambda t: {"fundingTime": t, "fundingRate": "0.5", "markPrice": ""})
    )
    rows = (await use("funding")).data
    assert [(row["funding_rate_fraction"], row["interval_hours"]) for row in rows] == [(0.0001, 4), (0.0001, None)]
    rows = (await use("funding_history", symbol="A", start="2025-01-01")).data
    assert (len(rows), rows[0]) == (1200, {"time": TIME, "funding_rate_fraction": 0.5, "mark_quote": None})


async def test_open_interest_symbols_and_time(use, server):
    server.on("/f/fapi/v1/openInterest", {"openInterest": "5.5", "time": MS})
    past = {"sumOpenInterest": "5", "sumOpenInterestValue": "50"}
    server.on("/f/futures/data/openInterestHist", [past | {"timestamp": time} for time in (MS, str(MS))])
    pairs = [{"symbol": f"{base}USDT", "baseAsset": base, "quoteAsset": "USDT"} for base in ("BTC", "ETH")]
    server.on("/api/v3/exchangeInfo", {"symbols": pairs})
    server.on("/api/v3/time", {"serverTime": MS})
    assert (await use("open_interest", symbol="A")).data == [{"symbol": "A", "time": TIME, "open_interest_base": 5.5}]
    expected = {"time": TIME, "open_interest_base": 5, "open_interest_quote": 50}
    assert (await use("open_interest_history", symbol="A")).data == [expected] * 2
    assert [row["symbol"] for row in (await use("symbols", asset="eth")).data] == ["ETHUSDT"]
    assert (await use("server_time")).data == [{"time": TIME}]


async def test_heavy_requests_count_by_weight(use, server, clock):
    server.on("/api/v3/depth", {"bids": [], "asks": []})
    for _ in range(25):
        assert clock.now == 0
        await use("order_book", symbol="A", depth=5000)
    assert clock.now == 60


@pytest.mark.parametrize(
    ("reply", "message", "attempts"),
    [
        ((400, {"code": -1121, "msg": "Invalid symbol."}), "Invalid symbol. Write a pair", 1),
        ((451, {"code": 0, "msg": "Restricted location"}), "does not serve this region", 1),
        ((403, "<html>Request blocked</html>"), "firewall", 1),
        ((429, {"code": -1003, "msg": "Too much weight"}, {"Retry-After": 9}), "Too much weight", 3),
        ((418, {"code": -1003, "msg": "IP banned"}, {"Retry-After": 120}), "banned.*120 s", 1),
    ],
)
async def test_errors(use, server, reply, message, attempts):
    server.on("/api/v3/ticker/price", reply)
    with pytest.raises(ToolError, match=message):
        await use("price", symbol="A")
    assert len(server.requests) == attempts


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("stats", {"window": "1w"}, "window"),
        ("stats", {"window": "4h", "market": "futures"}, "spot market"),
        ("candles", {"interval": "1s", "market": "futures"}, "no 1s"),
        ("candles", {"limit": 1001}, "Give start"),
        ("order_book", {"depth": 1001, "market": "futures"}, "1000 at most"),
    ],
)
async def test_what_binance_would_refuse_is_not_sent(use, server, tool, arguments, message):
    with pytest.raises(ToolError, match=message):
        await use(tool, symbol="A", **arguments)
    assert not server.requests
