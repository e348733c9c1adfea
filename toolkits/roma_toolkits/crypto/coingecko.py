"""The `coingecko` toolkit: prices, markets and history of coins."""

from collections.abc import Sequence
from time import time
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from roma_engine import Strict, Tool, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.http.client import Address, Advice, Key, RateLimit, Service, ServiceToolkit, environment, segment
from roma_toolkits.http.rows import MILLISECONDS, Moment, Page, Row, absent, iso, pick, span, table

Coin = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
Currency = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z]{2,10}$")]

MAX_CATEGORIES = 10
DEFAULT_DAYS = 30
_CANDLE_WIDTHS = {
    1: "30 minutes",
    7: "4 hours",
    14: "4 hours",
    30: "4 hours",
    90: "4 days",
    180: "4 days",
    365: "4 days",
}
"""By the number of days asked for. CoinGecko accepts no other numbers, and chooses the width itself."""
_CHANGE_PERIODS = ("1h", "24h", "7d", "30d", "1y")
_FIND_ID = "Use search to find a coin's id, such as bitcoin."
_ADVICE: Advice = {
    "10002": "The operator must check COINGECKO_API_KEY.",
    "10005": "This needs a higher CoinGecko plan.",
    "10010": "The key is a paid one: the operator must set pro = true under [tools.coingecko].",
    "10011": "The key is a demo one: the operator must remove pro = true from [tools.coingecko].",
    "10012": "Without a paid plan, ask for the last 365 days at most, and one contract address at a time.",
    401: "The operator must check COINGECKO_API_KEY.",
    404: _FIND_ID,
    429: "Try again in a minute. A free demo key in COINGECKO_API_KEY raises the keyless limit.",
}


class Options(Strict):
    api_key: Key = environment("COINGECKO_API_KEY")
    pro: bool = False
    base_url: Address = ""


def _service(options: Options) -> Service:
    """The host, the key's header and the rate limit all depend on the plan."""
    key = options.api_key
    if options.pro:
        host = "pro-api.coingecko.com"
        headers = {"x-cg-pro-api-key": key}
        per_minute = 250
    elif key:
        host = "api.coingecko.com"
        headers = {"x-cg-demo-api-key": key}
        per_minute = 100
    else:
        host = "api.coingecko.com"
        headers = {}
        per_minute = 5
    url = options.base_url or f"https://{host}/api/v3"
    return Service("CoinGecko", url, RateLimit(per_minute, seconds=60), headers=headers, key=key, advice=_ADVICE)


class CoinGecko(ServiceToolkit):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._api = _service(options)
        super().__init__(
            "coingecko",
            "Prices, market data and history of cryptocurrencies, from CoinGecko.",
            [
                self.search,
                self.price,
                self.token_price,
                self.markets,
                self.coin,
                self.history,
                self.candles,
                self.coins,
                self.global_market,
            ],
            [self._api],
        )

    async def tools(self) -> Sequence[Tool]:
        if self._options.pro and not self._options.api_key:
            raise ToolError("CoinGecko's pro plan needs a key. Set COINGECKO_API_KEY, or remove pro = true.")
        return await super().tools()

    async def search(self, query: Annotated[str, Field(min_length=1)]) -> ToolResult:
        """Find a coin's id by its name or symbol."""
        reply = await self._api.get("/search", {"query": query})
        categories = [str(category["id"]) for category in reply.body.get("categories", [])[:MAX_CATEGORIES]]
        note = f"Matching categories: {', '.join(categories)}" if categories else ""
        rows = (pick(coin, "id", "name", "symbol", "market_cap_rank") for coin in reply.body["coins"])
        return await table(reply, rows, note)

    async def price(
        self, ids: Annotated[list[Coin], Field(min_length=1, max_length=250)], currency: Currency = "usd"
    ) -> ToolResult:
        """Get the current prices of coins by id, such as bitcoin."""
        return await self._prices("/simple/price", "ids", ids, currency, _FIND_ID)

    async def token_price(
        self, platform: Coin, addresses: Annotated[list[str], Field(min_length=1)], currency: Currency = "usd"
    ) -> ToolResult:
        """Get the current prices of tokens by contract address on a platform, such as ethereum."""
        path = f"/simple/token_price/{segment(platform)}"
        return await self._prices(path, "contract_addresses", addresses, currency, "Check the platform and address.")

    async def markets(
        self,
        ids: Annotated[list[Coin], Field(max_length=250)] = [],  # noqa: B006
        category: str = "",
        currency: Currency = "usd",
        order: Literal["market_cap_desc", "market_cap_asc", "volume_desc", "volume_asc"] = "market_cap_desc",
        limit: Annotated[int, Field(ge=1, le=250)] = 100,
        page: Page = 1,
    ) -> ToolResult:
        """Rank coins by market cap or volume, with price changes from an hour to a year."""
        query = {
            "vs_currency": currency,
            "ids": ",".join(ids),
            "category": category,
            "order": order,
            "per_page": limit,
            "page": page,
            "price_change_percentage": ",".join(_CHANGE_PERIODS),
        }
        reply = await self._api.get("/coins/markets", query)
        rows = [_market_row(coin, currency) for coin in reply.body]
        note = ""
        if len(rows) == limit:
            note = f"Page {page + 1} may have more."
        elif page == 1:  # This is the only page, so an id that it lacks is unknown.
            note = absent(ids, (coin["id"] for coin in reply.body), _FIND_ID)
        return await table(reply, rows, note)

    async def coin(self, id: Coin, currency: Currency = "usd") -> ToolResult:
        """Describe one coin, with its categories, contracts, supply and market figures."""
        unwanted = dict.fromkeys(("localization", "tickers", "community_data", "developer_data"), False)
        reply = await self._api.get(f"/coins/{segment(id)}", unwanted)
        return await table(reply, [_coin_row(reply.body, currency)])

    async def history(
        self,
        id: Coin,
        days: Annotated[int, Field(ge=0, description="The last so many days; 30 if no start is given.")] = 0,
        start: Moment = "",
        end: Moment = "",
        currency: Currency = "usd",
    ) -> ToolResult:
        """Get a coin's price, market cap and volume over time.

        Points are 5 minutes apart for one day, hourly up to 90 days, and daily beyond.
        """
        first, last = span(start, end)
        if (days and start) or (end and not start):
            raise ToolError("Give either days, or start with an optional end.")
        path = f"/coins/{segment(id)}/market_chart"
        if start:
            query = {"vs_currency": currency, "from": first, "to": last or int(time())}
            reply = await self._api.get(f"{path}/range", query)
        else:
            reply = await self._api.get(path, {"vs_currency": currency, "days": days or DEFAULT_DAYS})
        caps = dict(reply.body["market_caps"])
        volumes = dict(reply.body["total_volumes"])
        rows = (
            {
                "time": iso(moment, MILLISECONDS),
                f"price_{currency}": price,
                f"market_cap_{currency}": caps.get(moment),
                f"volume_24h_{currency}": volumes.get(moment),
            }
            for moment, price in reply.body["prices"]
        )
        return await table(reply, rows)

    async def candles(self, id: Coin, days: int = 30, currency: Currency = "usd") -> ToolResult:
        """Get a coin's open, high, low and close over the last 1, 7, 14, 30, 90, 180 or 365 days."""
        if days not in _CANDLE_WIDTHS:
            raise ToolError("days must be 1, 7, 14, 30, 90, 180 or 365.")
        reply = await self._api.get(f"/coins/{segment(id)}/ohlc", {"vs_currency": currency, "days": days})
        columns = [f"{name}_{currency}" for name in ("open", "high", "low", "close")]
        rows = []
        for close_time, *prices in reply.body:
            row: Row = dict(zip(columns, prices, strict=True))
            rows.append({"close_time": iso(close_time, MILLISECONDS), **row})
        return await table(reply, rows, f"Each candle spans {_CANDLE_WIDTHS[days]}.")

    async def coins(self) -> ToolResult:
        """List the id, symbol and name of every coin, as a very long table."""
        reply = await self._api.get("/coins/list")
        return await table(reply, (pick(coin, "id", "symbol", "name") for coin in reply.body))

    async def global_market(self, currency: Currency = "usd") -> ToolResult:
        """Get the size of the whole crypto market, and the shares of Bitcoin and Ether."""
        reply = await self._api.get("/global")
        data = reply.body["data"]
        columns = {
            f"market_cap_{currency}": f"total_market_cap.{currency}",
            f"volume_24h_{currency}": f"total_volume.{currency}",
            "btc_share_percent": "market_cap_percentage.btc",
            "eth_share_percent": "market_cap_percentage.eth",
        }
        row = pick(data, "active_cryptocurrencies", **columns) | {"updated": iso(data.get("updated_at"))}
        return await table(reply, [row])

    async def _prices(self, path: str, parameter: str, names: list[str], currency: str, remedy: str) -> ToolResult:
        flags = {f"include_{name}": True for name in ("market_cap", "24hr_vol", "24hr_change", "last_updated_at")}
        reply = await self._api.get(path, {parameter: ",".join(names), "vs_currencies": currency, **flags})
        columns = {
            f"price_{currency}": currency,
            f"market_cap_{currency}": f"{currency}_market_cap",
            f"volume_24h_{currency}": f"{currency}_24h_vol",
            "change_24h_percent": f"{currency}_24h_change",
        }
        rows = [
            {"id": name, **pick(quote, **columns), "updated": iso(quote.get("last_updated_at"))}
            for name, quote in reply.body.items()
            if currency in quote
        ]
        found = (str(row["id"]) for row in rows)
        return await table(reply, rows, absent(names, found, f"{remedy} Check the currency too."))


def _market_row(coin: Any, currency: str) -> Row:
    columns = {
        f"price_{currency}": "current_price",
        f"market_cap_{currency}": "market_cap",
        f"volume_24h_{currency}": "total_volume",
        f"all_time_high_{currency}": "ath",
    }
    for period in _CHANGE_PERIODS:
        columns[f"change_{period}_percent"] = f"price_change_percentage_{period}_in_currency"
    row = pick(coin, "id", "symbol", "name", "market_cap_rank", **columns, circulating_supply="circulating_supply")
    row["updated"] = iso(coin.get("last_updated"))
    return row


def _coin_row(coin: Any, currency: str) -> Row:
    columns = {
        f"price_{currency}": f"market_data.current_price.{currency}",
        f"market_cap_{currency}": f"market_data.market_cap.{currency}",
        f"volume_24h_{currency}": f"market_data.total_volume.{currency}",
        f"all_time_high_{currency}": f"market_data.ath.{currency}",
        "circulating_supply": "market_data.circulating_supply",
        "total_supply": "market_data.total_supply",
        "max_supply": "market_data.max_supply",
        "homepage": "links.homepage",
        "description": "description.en",
    }
    row = pick(coin, "id", "symbol", "name", "categories", **columns)
    addresses = coin.get("platforms") or {}
    row["contracts"] = ", ".join(f"{platform}:{address}" for platform, address in addresses.items() if address)
    return row


def toolkit(config: ToolkitConfig) -> Toolkit:
    return CoinGecko(Options.model_validate(dict(config.options)))
