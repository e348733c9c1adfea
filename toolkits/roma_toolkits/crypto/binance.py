"""The `binance` toolkit: public spot and USD-M futures market data."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from roma_engine import Strict, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.http.client import Address, Advice, RateLimit, Reply, Service, ServiceToolkit
from roma_toolkits.http.rows import MILLISECONDS, Moment, Row, iso, numbers, pick, span, table

BATCH = 1000  # The most rows in one reply.
DEFAULT_ROWS = 100
MAX_FUTURES_DEPTH = 1000
MAX_ROWS = 10_000


def _symbol(text: str) -> str:
    return re.sub(r"[-/\s]", "", text).upper()


Symbol = Annotated[str, Field(pattern=r"\w", description="A pair, such as BTCUSDT."), AfterValidator(_symbol)]
AnySymbol = Annotated[str, Field(description="A pair, such as BTCUSDT; all if empty."), AfterValidator(_symbol)]
Market = Literal["spot", "futures"]
Interval = Literal["1s", "1m", "3m", "5m", "15m", "30m", "1h", "2h", "4h", "6h", "8h", "12h", "1d", "3d", "1w", "1M"]
Rows = Annotated[int, Field(ge=0, le=MAX_ROWS, description="By default the latest 100, or all from start.")]

_ADVICE: Advice = {
    "-1121": "Write a pair such as BTCUSDT; symbols lists them.",
    403: "Binance's firewall refused the request. Try again later.",
    418: "Binance has banned this address for a while, for too many requests.",
    451: "Binance does not serve this region. Use another source, such as coingecko.",
}
_BEST = {"bid_quote": "bidPrice", "bid_size_base": "bidQty", "ask_quote": "askPrice", "ask_size_base": "askQty"}


_CANDLE_POSITIONS = {
    "open_quote": 1,
    "high_quote": 2,
    "low_quote": 3,
    "close_quote": 4,
    "volume_base": 5,
    "volume_quote": 7,
    "taker_buy_base": 9,
    "taker_buy_quote": 10,
}
"""A candle is a list. These are the positions of its amounts."""
_CANDLE_OPEN_TIME = 0
_CANDLE_TRADES = 8


class Weight(NamedTuple):
    """What a request counts against each market's rate limit."""

    spot: int
    futures: int


_DEPTH_WEIGHTS = {
    5: Weight(spot=5, futures=2),
    20: Weight(spot=5, futures=2),
    100: Weight(spot=5, futures=5),
    500: Weight(spot=25, futures=10),
    1000: Weight(spot=50, futures=20),
    5000: Weight(spot=250, futures=0),
}
"""By the size of order book that is asked for. Futures accept only certain sizes, and not the last."""


class Options(Strict):
    base_url: Address = ""
    futures_url: Address = ""


class Binance(ServiceToolkit):
    def __init__(self, options: Options) -> None:
        spot = options.base_url or "https://api.binance.com"
        futures = options.futures_url or "https://fapi.binance.com"
        self._spot = Service("Binance spot", spot, RateLimit(6000, seconds=60), advice=_ADVICE)
        self._futures = Service("Binance futures", futures, RateLimit(2400, seconds=60), advice=_ADVICE)
        self._funding_limit = RateLimit(500, seconds=300)
        super().__init__(
            "binance",
            "Spot and futures market data from Binance. In BTCUSDT, _base fields are in BTC and _quote fields in USDT.",
            [
                self.price,
                self.stats,
                self.best_quotes,
                self.order_book,
                self.trades,
                self.candles,
                self.symbols,
                self.funding,
                self.funding_history,
                self.open_interest,
                self.open_interest_history,
                self.server_time,
            ],
            [self._spot, self._futures],
        )

    async def price(self, symbol: AnySymbol = "", market: Market = "spot") -> ToolResult:
        """Get the latest price of one pair or of all."""
        weight = 2 if symbol else 4
        if market == "spot":
            reply = await self._spot.get("/api/v3/ticker/price", {"symbol": symbol}, weight=weight)
        else:
            reply = await self._futures.get("/fapi/v2/ticker/price", {"symbol": symbol}, weight=weight)
        rows = (pick(ticker, "symbol") | numbers(ticker, price_quote="price") for ticker in _tickers(reply))
        return await table(reply, rows)

    async def stats(
        self,
        symbol: AnySymbol = "",
        market: Market = "spot",
        window: Annotated[str, Field(pattern=r"^(([1-9]|[1-5]\d)m|([1-9]|1\d|2[0-4])h|[1-7]d)$")] = "24h",
    ) -> ToolResult:
        """Get the price change, range and volume over the last 24 hours.

        For one spot pair, `window` may instead be 1m to 59m, 1h to 23h, or 1d to 7d.
        """
        if window in ("24h", "1d"):
            weight = Weight(spot=2, futures=1) if symbol else Weight(spot=80, futures=40)
            reply = await self._get(market, "/ticker/24hr", {"symbol": symbol}, weight)
        elif market == "spot" and symbol:
            reply = await self._spot.get("/api/v3/ticker", {"symbol": symbol, "windowSize": window}, weight=4)
        else:
            raise ToolError("A window other than 24h needs one symbol on the spot market. Otherwise use candles.")
        return await table(reply, map(_stats_row, _tickers(reply)))

    async def best_quotes(self, symbol: AnySymbol = "", market: Market = "spot") -> ToolResult:
        """Get the best bid and ask of one pair or of all."""
        weight = Weight(spot=2, futures=2) if symbol else Weight(spot=4, futures=5)
        reply = await self._get(market, "/ticker/bookTicker", {"symbol": symbol}, weight)
        rows = (pick(ticker, "symbol") | numbers(ticker, **_BEST) for ticker in _tickers(reply))
        return await table(reply, rows)

    async def order_book(
        self, symbol: Symbol, market: Market = "spot", depth: Annotated[int, Field(ge=1, le=5000)] = 20
    ) -> ToolResult:
        """Get a pair's bids and asks, best first, to `depth` levels a side."""
        if market == "futures" and depth > MAX_FUTURES_DEPTH:
            raise ToolError(f"The futures order book has a depth of {MAX_FUTURES_DEPTH} at most.")
        size = min(size for size in _DEPTH_WEIGHTS if size >= depth)
        reply = await self._get(market, "/depth", {"symbol": symbol, "limit": size}, _DEPTH_WEIGHTS[size])
        rows = []
        for side in ("bid", "ask"):
            for level, (price, quantity) in enumerate(reply.body[f"{side}s"][:depth], 1):
                rows.append({"side": side, "level": level, "price_quote": float(price), "size_base": float(quantity)})
        return await table(reply, rows)

    async def trades(
        self, symbol: Symbol, market: Market = "spot", limit: Annotated[int, Field(ge=1, le=BATCH)] = 100
    ) -> ToolResult:
        """Get a pair's latest trades."""
        reply = await self._get(market, "/trades", {"symbol": symbol, "limit": limit}, Weight(spot=25, futures=5))
        return await table(reply, map(_trade_row, reply.body))

    async def candles(
        self,
        symbol: Symbol,
        interval: Interval = "1d",
        market: Market = "spot",
        start: Moment = "",
        end: Moment = "",
        limit: Rows = 0,
    ) -> ToolResult:
        """Get a pair's open, high, low, close and volume over time.

        Oldest first. The newest candle may still be open.
        """
        if market == "futures" and interval == "1s":
            raise ToolError("Futures have no 1s candles. Use 1m or longer.")

        async def get(period: Row) -> Reply:
            query = {"symbol": symbol, "interval": interval, **period}
            return await self._get(market, "/klines", query, Weight(spot=2, futures=10))

        reply, candles, note = await _series(get, _CANDLE_OPEN_TIME, start, end, limit)
        return await table(reply, map(_candle_row, candles), note)

    async def symbols(self, asset: str = "", market: Market = "spot") -> ToolResult:
        """List the pairs that Binance trades, or those with one asset, such as BTC."""
        reply = await self._get(market, "/exchangeInfo", {}, Weight(spot=20, futures=1))
        rows = (
            pick(each, "symbol", "status", base="baseAsset", quote="quoteAsset", contract="contractType")
            for each in reply.body["symbols"]
            if not asset or _symbol(asset) in (each["baseAsset"], each["quoteAsset"], each["symbol"])
        )
        return await table(reply, rows)

    async def funding(self, symbol: AnySymbol = "") -> ToolResult:
        """Get the mark price and latest funding rate of one futures pair or of all.

        The rate is for one funding interval, whose length differs among pairs and is not stated for all.
        """
        reply = await self._futures.get("/fapi/v1/premiumIndex", {"symbol": symbol}, weight=1 if symbol else 10)
        intervals = await self._futures.get("/fapi/v1/fundingInfo", extra_limit=self._funding_limit)
        hours = {each["symbol"]: each.get("fundingIntervalHours") for each in intervals.body}
        rows = (_funding_row(ticker, hours.get(ticker["symbol"])) for ticker in _tickers(reply))
        return await table(reply, rows)

    async def funding_history(
        self, symbol: Symbol, start: Moment = "", end: Moment = "", limit: Rows = 0
    ) -> ToolResult:
        """Get a futures pair's past funding rates."""

        async def get(query: Row) -> Reply:
            return await self._futures.get(
                "/fapi/v1/fundingRate", {"symbol": symbol, **query}, extra_limit=self._funding_limit
            )

        reply, items, note = await _series(get, "fundingTime", start, end, limit)
        rows = (
            {"time": iso(each["fundingTime"], MILLISECONDS)}
            | numbers(each, funding_rate_fraction="fundingRate", mark_quote="markPrice")
            for each in items
        )
        return await table(reply, rows, note)

    async def open_interest(self, symbol: Symbol) -> ToolResult:
        """Get a futures pair's current open interest."""
        reply = await self._futures.get("/fapi/v1/openInterest", {"symbol": symbol})
        row = {"symbol": symbol, "time": iso(reply.body["time"], MILLISECONDS)}
        return await table(reply, [row | numbers(reply.body, open_interest_base="openInterest")])

    async def open_interest_history(
        self,
        symbol: Symbol,
        interval: Literal["5m", "15m", "30m", "1h", "2h", "4h", "6h", "12h", "1d"] = "1d",
        limit: Annotated[int, Field(ge=1, le=500)] = 30,
    ) -> ToolResult:
        """Get a futures pair's open interest over the last month at most."""
        query = {"symbol": symbol, "period": interval, "limit": limit}
        reply = await self._futures.get("/futures/data/openInterestHist", query)
        rows = (
            {"time": iso(each["timestamp"], MILLISECONDS)}
            | numbers(each, open_interest_base="sumOpenInterest", open_interest_quote="sumOpenInterestValue")
            for each in reply.body
        )
        return await table(reply, rows)

    async def server_time(self) -> ToolResult:
        """Get Binance's current time."""
        reply = await self._spot.get("/api/v3/time")
        return await table(reply, [{"time": iso(reply.body["serverTime"], MILLISECONDS)}])

    async def _get(self, market: Market, path: str, query: Row, weight: Weight) -> Reply:
        if market == "spot":
            return await self._spot.get(f"/api/v3{path}", query, weight=weight.spot)
        return await self._futures.get(f"/fapi/v1{path}", query, weight=weight.futures)


def _stats_row(ticker: Any) -> Row:
    amounts = numbers(
        ticker,
        last_quote="lastPrice",
        open_quote="openPrice",
        high_quote="highPrice",
        low_quote="lowPrice",
        average_quote="weightedAvgPrice",
        change_percent="priceChangePercent",
        volume_base="volume",
        volume_quote="quoteVolume",
    )
    return {
        "symbol": ticker.get("symbol"),
        **amounts,
        "trades": ticker.get("count"),
        "open_time": iso(ticker.get("openTime"), MILLISECONDS),
        "close_time": iso(ticker.get("closeTime"), MILLISECONDS),
    }


def _trade_row(trade: Any) -> Row:
    return {
        "id": trade["id"],
        "time": iso(trade["time"], MILLISECONDS),
        "taker": "sell" if trade["isBuyerMaker"] else "buy",
        **numbers(trade, price_quote="price", size_base="qty", size_quote="quoteQty"),
    }


def _candle_row(candle: list[Any]) -> Row:
    amounts = {column: float(candle[position]) for column, position in _CANDLE_POSITIONS.items()}
    return {"open_time": iso(candle[_CANDLE_OPEN_TIME], MILLISECONDS), **amounts, "trades": candle[_CANDLE_TRADES]}


def _funding_row(ticker: Any, interval_hours: int | None) -> Row:
    return {
        "symbol": ticker["symbol"],
        **numbers(ticker, mark_quote="markPrice", index_quote="indexPrice", funding_rate_fraction="lastFundingRate"),
        "interval_hours": interval_hours,
        "next_funding": iso(ticker.get("nextFundingTime"), MILLISECONDS),
    }


def _tickers(reply: Reply) -> list[Any]:
    """Tickers are one object for a symbol, and otherwise a list."""
    return reply.body if isinstance(reply.body, list) else [reply.body]


async def _series(
    get: Callable[[Row], Awaitable[Reply]], time_key: int | str, start: str, end: str, limit: int
) -> tuple[Reply, list[Any], str]:
    """Page through a range. Gives the first reply, all items, and a note if the limit cut the range short.

    `time_key` is the key or position at which an item has its time.
    """
    first, last = span(start, end, MILLISECONDS)
    if first is None:
        if limit > BATCH:
            raise ToolError(f"Give start to get more than {BATCH} rows.")
        reply = await get({"endTime": last, "limit": limit or DEFAULT_ROWS})
        return reply, reply.body, ""
    limit = limit or MAX_ROWS
    replies: list[Reply] = []
    items: list[Any] = []
    while len(items) <= limit:  # One row past the limit shows whether, and where, the range goes on.
        size = min(BATCH, limit + 1 - len(items))
        reply = await get({"startTime": first, "endTime": last, "limit": size})
        replies.append(reply)
        items += reply.body
        if len(reply.body) < size:
            break
        newest = items[-1][time_key]
        if last is not None and newest >= last:
            break
        first = newest + 1
    note = ""
    if len(items) > limit:
        note = f"The range has more rows: go on with start={iso(items[limit][time_key], MILLISECONDS)}."
    return replies[0], items[:limit], note


def toolkit(config: ToolkitConfig) -> Toolkit:
    return Binance(Options.model_validate(dict(config.options)))
