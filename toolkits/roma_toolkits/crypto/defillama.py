"""The `defillama` toolkit: value locked, fees and yields of DeFi protocols."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field

from roma_engine import Strict, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.http.client import Address, Advice, Key, RateLimit, Service, ServiceToolkit, environment, segment
from roma_toolkits.http.rows import MILLISECONDS, Moment, Row, absent, iso, numbers, pick, span, table

Slug = Annotated[str, Field(description="A protocol's slug, such as aave-v3.")]
Measure = Literal["fees", "revenue", "holders_revenue"]

MAX_PARTS_SHOWN = 20
_MEASURES = {"fees": "dailyFees", "revenue": "dailyRevenue", "holders_revenue": "dailyHoldersRevenue"}
_FIND = "Check the name: protocols, chains and pools list the valid ones."
_BAD_KEY = "The operator must check DEFILLAMA_API_KEY and its plan."
_ADVICE: Advice = {400: _FIND, 404: _FIND, 401: _BAD_KEY, 402: _BAD_KEY, 403: _BAD_KEY}
_YIELD = {"tvl_usd": "tvlUsd", "apy_percent": "apy", "apy_base_percent": "apyBase", "apy_reward_percent": "apyReward"}
_TOTALS = {"last_24h_usd": "total24h", "last_7d_usd": "total7d", "all_time_usd": "totalAllTime"}


class Options(Strict):
    api_key: Key = environment("DEFILLAMA_API_KEY")
    base_url: Address = ""
    yields_url: Address = ""
    coins_url: Address = ""
    pro_url: Address = ""


class DefiLlama(ServiceToolkit):
    def __init__(self, options: Options) -> None:
        key = options.api_key
        rate_limit = RateLimit(5, seconds=1)
        # With a key, every API is served from one host, with the key in the path.
        pro_url = f"{options.pro_url or 'https://pro-api.llama.fi'}/{quote(key, safe='')}"

        def service(url: str) -> Service:
            return Service("DefiLlama", url, rate_limit, key=key, advice=_ADVICE)

        def default_url(name: str) -> str:
            return f"{pro_url}/{name}" if key else f"https://{name}.llama.fi"

        self._api = service(options.base_url or default_url("api"))
        self._yields = service(options.yields_url or default_url("yields"))
        self._coins = service(options.coins_url or default_url("coins"))
        self._pro = service(pro_url)

        description = "Value locked (TVL), fees, yields and token prices in DeFi, from DefiLlama."
        functions: list[Callable[..., Awaitable[ToolResult]]] = [
            self.protocols,
            self.tvl,
            self.tvl_history,
            self.chains,
            self.chain_history,
            self.fees,
            self.fees_history,
            self.chain_fees,
            self.pools,
            self.pool_history,
            self.prices,
        ]
        if key:
            functions += [self.borrow_rates, self.perpetuals, self.chain_assets, self.liquidity]
        else:
            description += " Borrow rates, perpetuals, chain assets and liquidity need DEFILLAMA_API_KEY."
        super().__init__("defillama", description, functions, [self._api, self._yields, self._coins, self._pro])

    async def protocols(self, name: str = "", category: str = "", chain: str = "") -> ToolResult:
        """List protocols with their slugs, largest TVL first.

        `name` matches any part of a name or slug. TVL is the total on all chains, even when `chain` is given.
        """
        reply = await self._api.get("/protocols")
        columns = {"tvl_usd": "tvl", "change_1d_percent": "change_1d", "change_7d_percent": "change_7d"}
        rows = (
            pick(each, "slug", "name", "symbol", "category", **columns, market_cap_usd="mcap", chains="chains")
            for each in _matching(_largest_first(reply.body, "tvl"), category=category, chains=chain)
            if name.lower() in f"{each.get('name')} {each.get('slug')}".lower()
        )
        return await table(reply, rows)

    async def tvl(self, protocol: Slug) -> ToolResult:
        """Get a protocol's current TVL."""
        reply = await self._api.get(f"/tvl/{segment(protocol)}")
        return await table(reply, [{"protocol": protocol, "tvl_usd": float(reply.body)}])

    async def tvl_history(self, protocol: Slug, start: Moment = "", end: Moment = "") -> ToolResult:
        """Get a protocol's daily TVL, and its current split by chain."""
        period = span(start, end)
        reply = await self._api.get(f"/protocol/{segment(protocol)}")
        rows = ({"time": iso(each["date"]), "tvl_usd": each.get("totalLiquidityUSD")} for each in reply.body["tvl"])
        note = _split_note(reply.body.get("currentChainTvls") or {})
        return await table(reply, _within(rows, period), note)

    async def chains(self) -> ToolResult:
        """List chains, largest TVL first."""
        reply = await self._api.get("/v2/chains")
        columns = {"tvl_usd": "tvl", "token": "tokenSymbol", "coingecko_id": "gecko_id"}
        return await table(reply, (pick(each, "name", **columns) for each in _largest_first(reply.body, "tvl")))

    async def chain_history(self, chain: str, start: Moment = "", end: Moment = "") -> ToolResult:
        """Get a chain's daily TVL, without liquid staking and double counting."""
        period = span(start, end)
        reply = await self._api.get(f"/v2/historicalChainTvl/{segment(chain)}")
        rows = ({"time": iso(each["date"]), "tvl_usd": each.get("tvl")} for each in reply.body)
        return await table(reply, _within(rows, period))

    async def fees(self, protocol: Slug, measure: Measure = "fees") -> ToolResult:
        """Get a protocol's total fees or revenue for the last day, the last week and all time."""
        reply = await self._api.get(f"/summary/fees/{segment(protocol)}", {"dataType": _MEASURES[measure]})
        totals = pick(reply.body, **_TOTALS, change_1d_percent="change_1d")
        return await table(reply, [{"protocol": protocol, "measure": measure, **totals}])

    async def fees_history(
        self, protocol: Slug, measure: Measure = "fees", start: Moment = "", end: Moment = ""
    ) -> ToolResult:
        """Get a protocol's daily fees or revenue."""
        period = span(start, end)
        reply = await self._api.get(f"/summary/fees/{segment(protocol)}", {"dataType": _MEASURES[measure]})
        rows = ({"time": iso(day), f"{measure}_usd": value} for day, value in reply.body.get("totalDataChart") or [])
        return await table(reply, _within(rows, period))

    async def chain_fees(self, chain: str, measure: Measure = "fees") -> ToolResult:
        """Rank the protocols on a chain by fees or revenue."""
        query = {"dataType": _MEASURES[measure], "excludeTotalDataChart": True, "excludeTotalDataChartBreakdown": True}
        reply = await self._api.get(f"/overview/fees/{segment(chain)}", query)
        totals = pick(reply.body, **_TOTALS)
        known = [f"{name} {total}" for name, total in totals.items() if total is not None]
        note = f"Total {measure} on {chain}: {', '.join(known)}" if known else ""
        protocols = _largest_first(reply.body["protocols"], "total24h")
        rows = (pick(each, "name", "slug", "category", **_TOTALS) for each in protocols)
        return await table(reply, rows, note)

    async def pools(
        self, chain: str = "", project: str = "", symbol: str = "", min_tvl_usd: float = 0, stablecoins: bool = False
    ) -> ToolResult:
        """List yield pools with their APY, largest first.

        `symbol` matches any part of a pool's symbol. `stablecoins` keeps only pools of stablecoins.
        """
        reply = await self._yields.get("/pools")
        pools = _pools(reply.body, chain, project, symbol)
        pools = (pool for pool in pools if (pool.get("tvlUsd") or 0) >= min_tvl_usd)
        if stablecoins:
            pools = (pool for pool in pools if pool.get("stablecoin"))
        rows = (pick(pool, "pool", "chain", "project", "symbol", "stablecoin", **_YIELD) for pool in pools)
        return await table(reply, rows)

    async def pool_history(self, pool: str, start: Moment = "", end: Moment = "") -> ToolResult:
        """Get a pool's daily APY and TVL, by the id that pools gives."""
        period = span(start, end)
        reply = await self._yields.get(f"/chart/{segment(pool)}")
        rows = ({"time": iso(each["timestamp"]), **pick(each, **_YIELD)} for each in reply.body["data"])
        return await table(reply, _within(rows, period))

    async def prices(self, coins: Annotated[list[str], Field(min_length=1, max_length=100)]) -> ToolResult:
        """Get current token prices, naming each as chain:address or coingecko:id."""
        reply = await self._coins.get(f"/prices/current/{','.join(map(segment, coins))}")
        rows = (
            {"coin": name, **pick(each, "symbol", price_usd="price", confidence="confidence")}
            | {"time": iso(each.get("timestamp"))}
            for name, each in reply.body["coins"].items()
        )
        return await table(reply, rows, absent(coins, reply.body["coins"], "Write chain:address or coingecko:id."))

    async def borrow_rates(self, chain: str = "", project: str = "", symbol: str = "") -> ToolResult:
        """List lending pools with their supply and borrow rates."""
        reply = await self._pro.get("/yields/poolsBorrow")
        columns = {
            "supply_apy_percent": "apy",
            "borrow_apy_base_percent": "apyBaseBorrow",
            "borrow_apy_reward_percent": "apyRewardBorrow",
            "supplied_usd": "totalSupplyUsd",
            "borrowed_usd": "totalBorrowUsd",
            "loan_to_value": "ltv",
        }
        pools = _pools(reply.body, chain, project, symbol)
        return await table(reply, (pick(each, "pool", "chain", "project", "symbol", **columns) for each in pools))

    async def perpetuals(self, asset: str = "", marketplace: str = "") -> ToolResult:
        """List funding rates and open interest of perpetual futures, in each marketplace's own units."""
        reply = await self._pro.get("/yields/perps")
        markets = _matching(reply.body["data"], baseAsset=asset, marketplace=marketplace)
        return await table(reply, map(_perpetual_row, markets))

    async def chain_assets(self) -> ToolResult:
        """List the value of the assets on each chain, by origin."""
        reply = await self._pro.get("/api/chainAssets")
        columns = {f"{name}_usd": f"{name}.total" for name in ("total", "canonical", "native")}
        rows = (
            {"chain": name, **numbers(each, **columns, third_party_usd="thirdParty.total")}
            for name, each in reply.body.items()
            if isinstance(each, dict)  # A timestamp sits among the chains.
        )
        return await table(reply, rows)

    async def liquidity(self, token: str) -> ToolResult:
        """Get a token's liquidity over time, as DefiLlama sends it."""
        reply = await self._pro.get(f"/api/historicalLiquidity/{segment(token)}")
        return ToolResult(text=reply.text, data=reply.body, sources=[reply.source])


def _split_note(tvl_by_part: dict[str, float | None]) -> str:
    if not tvl_by_part:
        return ""
    amounts = {name: value or 0 for name, value in tvl_by_part.items()}
    largest = sorted(amounts, key=lambda name: amounts[name], reverse=True)[:MAX_PARTS_SHOWN]
    split = ", ".join(f"{name} {amounts[name]:.0f}" for name in largest)
    return f"Largest parts now, in USD (borrowed, staking and pool2 are not TVL): {split}"


def _perpetual_row(market: Any) -> Row:
    return {
        **pick(market, "marketplace", "market", asset="baseAsset"),
        **numbers(market, funding_rate="fundingRate", open_interest="openInterest", index_price="indexPrice"),
        "time": iso(market.get("timestamp")),
        "previous_funding": iso(market.get("fundingTimePrevious"), MILLISECONDS),
    }


def _largest_first(items: list[Any], name: str) -> list[Any]:
    return sorted(items, key=lambda item: item.get(name) or 0, reverse=True)


def _matching(items: Iterable[Any], **wanted: str) -> Iterator[Any]:
    """The items that have each wanted value in the field of that name. An empty value matches every item."""
    for item in items:
        if all(_holds(item.get(name), text) for name, text in wanted.items() if text):
            yield item


def _holds(value: Any, text: str) -> bool:
    """Whether the value is the text, or is a list with the text in it. Case is ignored."""
    values = value if isinstance(value, list) else [value]
    return text.strip().lower() in [str(each).lower() for each in values]


def _pools(body: Any, chain: str, project: str, symbol: str) -> Iterator[Any]:
    pools = _matching(_largest_first(body["data"], "tvlUsd"), chain=chain, project=project)
    return (pool for pool in pools if symbol.upper() in (pool.get("symbol") or "").upper())


def _within(rows: Iterable[Row], period: tuple[int | None, int | None]) -> Iterator[Row]:
    first, last = map(iso, period)  # ISO times in UTC sort as text.
    for row in rows:
        if first and row["time"] < first:
            continue
        if last and row["time"] > last:
            continue
        yield row


def toolkit(config: ToolkitConfig) -> Toolkit:
    return DefiLlama(Options.model_validate(dict(config.options)))
