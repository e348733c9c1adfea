"""The `binance` toolkit: public spot and USD-M futures market data."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from roma_engine import Strict, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.http.client import Address, Pace, Reply, Service, ServiceToolkit
from roma_toolkits.http.rows import Moment, Row, iso, numbers, pick, span, table

BATCH = 1000  # the most rows in one reply
MAX_ROWS = 10_000


def _symbol(text: str) -> str:
    return re.sub(r"[-/\s]", "", text).upper()


Symbol = Annotated[str, Field(pattern=r"\w", description="A pair, such as BTCUSDT."), AfterValidator(_symbol)]
AnySymbol = Annotated[str, Field(description="A pair, such as BTCUSDT; all if empty."), AfterValidator(_symbol)]
Market = Literal["spot", "futures"]
Interval = Literal["1s", "1m", "3m", "5m", "15m", "30m", "1h", "2h", "4h", "6h", "8h", "12h", "1d", "3d", "1w", "1M"]
Rows = Annotated[int, Field(ge=0, le=MAX_ROWS, description="By default the latest 100, or all from start.")]

_ADVICE: dict[int | str, str] = {
    "-1121": "Write a pair such as BTCUSDT; symbols lists them.",
    403: "Binance's firewall refused the request. Try again later.",
    418: "Binance has banned this address for a while, for too many requests.",
    451: "Binance does not serve this region. Use another source, such as coingecko.",
}
_BEST = {"bid_quote": "bidPrice", "bid_size_base": "bidQty", "ask_quote": "askPrice", "ask_size_base": "askQty"}


class Options(Strict):
    base_url: Address = ""
    futures_url: Address = ""


class Binance(ServiceToolkit):
    def __init__(self, options: Options) -> None:
        spot, futures = options.base_url or "https://api.binance.com", options.futures_url or "https://fapi.binance.com"
        self._spot = Service("Binance spot", spot, Pace(6000, 60), advice=_ADVICE)
        self._futures = Service("Binance futures", futures, Pace(2400, 60), advice=_ADVICE)
        self._funding_pace = Pace(500, 300)
        super().__init__(
            "binance",
            "Spot and futures market data from Binance. In BTCUSDT, _base fields are in BTC and _quote fields in USDT.",
            [
                *(self.price, self.stats, self.best_quotes, self.order_book, self.trades, self.candles, self.symbols),
                *(self.funding, self.funding_history, self.open_interest, self.open_interest_history, self.server_time),
            ],
            [self._spot, self._futures],
        )

    async def price(self, symbol: AnySymbol = "", market: Market = "spot") -> ToolResult:
        """Get the latest price of one pair or of all."""
        api, prefix = (self._spot, "/api/v3") if market == "spot" else (self._futures, "/fapi/v2")
        reply = await api.get(f"{prefix}/ticker/price", {"symbol": symbol}, weight=2 if symbol else 4)
        return await table(reply, (pick(each, "symbol") | numbers(each, price_quote="price") for each in _each(reply)))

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
            reply = await self._get(market, "/ticker/24hr", {"symbol": symbol}, (2, 1) if symbol else (80, 40))
        elif market == "spot" and symbol:
            reply = await self._spot.get("/api/v3/ticker", {"symbol": symbol, "windowSize": window}, weight=4)
        else:
            raise ToolError("A window other than 24h needs one symbol on the spot market. Otherwise use candles.")
        prices = {f"{name}_quote": f"{name}Price" for name in ("last", "open", "high", "low")}
        rows = (
            pick(each, "symbol")
            | numbers(each, **prices, average_quote="weightedAvgPrice", change_percent="priceChangePercent")
            | numbers(each, volume_base="volume", volume_quote="quoteVolume")
            | {"trades": each.get("count")}
            | {"open_time": iso(each.get("openTime"), 1000), "close_time": iso(each.get("closeTime"), 1000)}
            for each in _each(reply)
        )
        return await table(reply, rows)

    async def best_quotes(self, symbol: AnySymbol = "", market: Market = "spot") -> ToolResult:
        """Get the best bid and ask of one pair or of all."""
        reply = await self._get(market, "/ticker/bookTicker", {"symbol": symbol}, (2, 2) if symbol else (4, 5))
        return await table(reply, (pick(each, "symbol") | numbers(each, **_BEST) for each in _each(reply)))

    async def order_book(
        self, symbol: Symbol, market: Market = "spot", depth: Annotated[int, Field(ge=1, le=5000)] = 20
    ) -> ToolResult:
        """Get a pair's bids and asks, best first, to `depth` levels a side."""
        if market == "futures" and depth > 1000:
            raise ToolError("The futures order book has a depth of 1000 at most.")
        # Futures accept only these sizes.
        weights = {5: (5, 2), 20: (5, 2), 100: (5, 5), 500: (25, 10), 1000: (50, 20), 5000: (250, 0)}
        size = next(size for size in weights if size >= depth)
        reply = await self._get(market, "/depth", {"symbol": symbol, "limit": size}, weights[size])
        rows = (
            {"side": side, "level": level, "price_quote": float(price), "size_base": float(quantity)}
            for side in ("bid", "ask")
            for level, (price, quantity) in enumerate(reply.body[f"{side}s"][:depth], 1)
        )
        return await table(reply, rows)

    async def trades(
        self, symbol: Symbol, market: Market = "spot", limit: Annotated[int, Field(ge=1, le=BATCH)] = 100
    ) -> ToolResult:
        """Get a pair's latest trades."""
        reply = await self._get(market, "/trades", {"symbol": symbol, "limit": limit}, (25, 5))
        rows = (
            {"id": each["id"], "time": iso(each["time"], 1000), "taker": "sell" if each["isBuyerMaker"] else "buy"}
            | numbers(each, price_quote="price", size_base="qty", size_quote="quoteQty")
            for each in reply.body
        )
        return await table(reply, rows)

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
        columns = {"open_quote": 1, "high_quote": 2, "low_quote": 3, "close_quote": 4, "volume_base": 5}
        columns |= {"volume_quote": 7, "taker_buy_base": 9, "taker_buy_quote": 10}

        def row(candle: list[Any]) -> Row:
            values = {column: float(candle[index]) for column, index in columns.items()}
            return {"open_time": iso(candle[0], 1000), **values, "trades": candle[8]}

        async def get(query: Row) -> Reply:
            return await self._get(market, "/klines", {"symbol": symbol, "interval": interval, **query}, (2, 10))

        reply, items, note = await _series(get, 0, start, end, limit)
        return await table(reply, map(row, items), note)

    async def symbols(self, asset: str = "", market: Market = "spot") -> ToolResult:
        """List the pairs that Binance trades, or those with one asset, such as BTC."""
        reply = await self._get(market, "/exchangeInfo", {}, (20, 1))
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
        intervals = await self._futures.get("/fapi/v1/fundingInfo", pace=self._funding_pace)
        hours = {each["symbol"]: each.get("fundingIntervalHours") for each in intervals.body}
        rows = (
            pick(each, "symbol")
            | numbers(each, mark_quote="markPrice", index_quote="indexPrice", funding_rate_fraction="lastFundingRate")
            | {"interval_hours": hours.get(each["symbol"]), "next_funding": iso(each.get("nextFundingTime"), 1000)}
            for each in _each(reply)
        )
        return await table(reply, rows)

    async def funding_history(
        self, symbol: Symbol, start: Moment = "", end: Moment = "", limit: Rows = 0
    ) -> ToolResult:
        """Get a futures pair's past funding rates."""

        async def get(query: Row) -> Reply:
            return await self._futures.get("/fapi/v1/fundingRate", {"symbol": symbol, **query}, pace=self._funding_pace)

        reply, items, note = await _series(get, "fundingTime", start, end, limit)
        rows = (
            {"time": iso(each["fundingTime"], 1000)}
            | numbers(each, funding_rate_fraction="fundingRate", mark_quote="markPrice")
            for each in items
        )
        return await table(reply, rows, note)

    async def open_interest(self, symbol: Symbol) -> ToolResult:
        """Get a futures pair's current open interest."""
        reply = await self._futures.get("/fapi/v1/openInterest", {"symbol": symbol})
        row = {"symbol": symbol, "time": iso(reply.body["time"], 1000)}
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
            {"time": iso(each["timestamp"], 1000)}
            | numbers(each, open_interest_base="sumOpenInterest", open_interest_quote="sumOpenInterestValue")
            for each in reply.body
        )
        return await table(reply, rows)

    async def server_time(self) -> ToolResult:
        """Get Binance's current time."""
        reply = await self._spot.get("/api/v3/time")
        return await table(reply, [{"time": iso(reply.body["serverTime"], 1000)}])

    async def _get(self, market: Market, path: str, query: Row, weights: tuple[int, int]) -> Reply:
        """`weights` is what the request counts against the spot limit, and against the futures limit."""
        if market == "spot":
            return await self._spot.get(f"/api/v3{path}", query, weight=weights[0])
        return await self._futures.get(f"/fapi/v1{path}", query, weight=weights[1])


def _each(reply: Reply) -> list[Any]:
    """Tickers are one object for a symbol, and otherwise a list."""
    return reply.body if isinstance(reply.body, list) else [reply.body]


async def _series(
    get: Callable[[Row], Awaitable[Reply]], time: int | str, start: str, end: str, limit: int
) -> tuple[Reply, list[Any], str]:
    """Page through a range. Gives the first reply, all items, and a note if the limit cut the range short."""
    first, last = span(start, end, 1000)
    if first is None:
        if limit > BATCH:
            raise ToolError(f"Give start to get more than {BATCH} rows.")
        reply = await get({"endTime": last, "limit": limit or 100})
        return reply, reply.body, ""
    limit = limit or MAX_ROWS
    replies: list[Reply] = []
    items: list[Any] = []
    while len(items) <= limit:  # one row past the limit shows whether, and where, the range goes on
        size = min(BATCH, limit + 1 - len(items))
        replies.append(await get({"startTime": first, "endTime": last, "limit": size}))
        items += replies[-1].body
        if len(replies[-1].body) < size or (last is not None and items[-1][time] >= last):
            break
        first = items[-1][time] + 1
    note = f"The range has more rows: go on with start={iso(items[limit][time], 1000)}." if len(items) > limit else ""
    return replies[0], items[:limit], note


def toolkit(config: ToolkitConfig) -> Toolkit:
    return Binance(Options.model_validate(dict(config.options)))
