"""The `arkham` toolkit: who holds and moves tokens on chain."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from roma_engine import Strict, Tool, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.http.client import (
    Address,
    Advice,
    Key,
    RateLimit,
    Reply,
    Service,
    ServiceToolkit,
    environment,
    segment,
)
from roma_toolkits.http.rows import MILLISECONDS, Moment, Page, Row, iso, pick, span, table

Token = Annotated[str, Field(description="A CoinGecko id, such as ethereum.")]
Chains = Annotated[str, Field(description="Chain names with commas between; all if empty.")]
Last = Annotated[str, Field(pattern=r"^(\d+[A-Za-z])?$", description="A time up to now, such as 24h or 7d.")]
Size = Annotated[int, Field(ge=1, le=100)]
Bound = Annotated[float, Field(ge=0, description="0 sets no bound.")]

MAX_HOLDERS = 1_000  # Arkham pages no further than these.
MAX_TRANSFERS = 10_000

_ADVICE: Advice = {
    401: "The operator must check ARKHAM_API_KEY.",
    402: "The Arkham account's credit or label quota is used up, so trying again will not help.",
    403: "This is outside the Arkham account's plan.",
    404: "Check the address, or the token's CoinGecko id.",
}


class Options(Strict):
    api_key: Key = environment("ARKHAM_API_KEY")
    base_url: Address = ""


def _status(reply: Reply) -> int:
    """A 429 may mean that the billing period's quota is spent, which no wait mends."""
    if reply.status == 429 and reply.headers.get("x-intel-datapoints-remaining") == "0":
        return 402
    return reply.status


class Arkham(ServiceToolkit):
    def __init__(self, options: Options) -> None:
        key = options.api_key
        url = options.base_url or "https://api.arkm.com"
        self._api = Service(
            "Arkham",
            url,
            RateLimit(20, seconds=1),
            headers={"API-Key": key},
            key=key,
            advice=_ADVICE,
            status_of=_status,
        )
        self._heavy_limit = RateLimit(1, seconds=1)  # For the endpoints that Arkham calls heavy.
        super().__init__(
            "arkham",
            "Owners, balances, holders and transfers on blockchains, from Arkham.",
            [self.address, self.balances, self.top_tokens, self.holders, self.flows, self.transfers, self.chains],
            [self._api],
        )

    async def tools(self) -> Sequence[Tool]:
        if not self._api.key:
            raise ToolError("Arkham needs a key. Set ARKHAM_API_KEY, or api_key under [tools.arkham] in roma.toml.")
        return await super().tools()

    async def address(self, address: str, chain: str = "") -> ToolResult:
        """Find who is behind an address."""
        reply = await self._api.get(f"/intelligence/address/{segment(address)}", {"chain": chain})
        details = pick(reply.body, "chain", entity_id="arkhamEntity.id", entity_type="arkhamEntity.type")
        return await table(reply, [_party(reply.body) | details])

    async def balances(self, address: str, chains: Chains = "") -> ToolResult:
        """List the tokens that an address holds, most valuable first."""
        reply = await self._api.get(f"/balances/address/{segment(address)}", {"chains": _comma_list(chains)})
        columns = {"token": "id", "balance_tokens": "balance", "price_usd": "price", "value_usd": "usd"}
        rows = []
        for chain, tokens in (reply.body["balances"] or {}).items():
            for token in tokens or []:
                rows.append({"chain": chain, **pick(token, "name", "symbol", **columns)})
        rows.sort(key=lambda row: row["value_usd"] or 0, reverse=True)
        return await table(reply, rows)

    async def top_tokens(
        self,
        timeframe: Literal["1h", "6h", "12h", "24h", "7d"] = "24h",
        order_by: Annotated[str, Field(pattern=r"^(price|(volume|inflow|outflow|netflow)(Cex|Dex)?)$")] = "volume",
        descending: bool = True,
        by_percent_change: bool = False,
        chains: Chains = "",
        min_market_cap_usd: Bound = 0,
        max_market_cap_usd: Bound = 0,
        limit: Size = 20,
        page: Page = 1,
    ) -> ToolResult:
        """Rank tokens by their flows on exchanges, against the timeframe before.

        `order_by` is price, volume, inflow, outflow or netflow; the last four may end in Cex or Dex.
        """
        query = {
            "timeframe": timeframe,
            "orderByAgg": order_by,
            "orderByDesc": descending,
            "orderByPercent": by_percent_change,
            "chains": _comma_list(chains),
            "minMarketCap": _bound(min_market_cap_usd),
            "maxMarketCap": _bound(max_market_cap_usd),
            "from": (page - 1) * limit,
            "size": limit,
        }
        reply = await self._api.get("/token/top", query, extra_limit=self._heavy_limit)
        rows = (_top_token_row(token) for token in reply.body["tokens"] or [])
        return await table(reply, rows, _more_note(reply.body.get("total"), limit, page))

    async def holders(self, token: Token, by_entity: bool = False, limit: Size = 100, page: Page = 1) -> ToolResult:
        """List a token's largest holders on each chain, by address or by owner."""
        query = {"groupByEntity": by_entity, "limit": limit, "offset": _offset(limit, page, MAX_HOLDERS)}
        reply = await self._api.get(f"/token/holders/{segment(token)}", query)
        by_chain = reply.body["entityTopHolders" if by_entity else "addressTopHolders"] or {}
        rows = []
        for chain, holders in by_chain.items():
            rows += [_holder_row(chain, holder) for holder in holders or []]
        return await table(reply, rows, "share_of_cap is on Arkham's own scale; check it against value_usd.")

    async def flows(self, token: Token, last: Last = "24h", chains: Chains = "", limit: Size = 50) -> ToolResult:
        """List the addresses that received and sent the most of a token."""
        query = {"timeLast": last or "24h", "chains": _comma_list(chains), "limit": limit}
        reply = await self._api.get(f"/token/top_flow/{segment(token)}", query, extra_limit=self._heavy_limit)
        return await table(reply, map(_flow_row, reply.body))

    async def transfers(
        self,
        party: Annotated[str, Field(description="Addresses or entity ids, on the side that `flow` says.")] = "",
        flow: Literal["all", "in", "out", "self"] = "all",
        counterparties: str = "",
        tokens: str = "",
        chains: Chains = "",
        last: Last = "",
        start: Moment = "",
        end: Moment = "",
        min_usd: Bound = 0,
        max_usd: Bound = 0,
        order_by: Literal["time", "value", "usd"] = "time",
        descending: bool = True,
        limit: Annotated[int, Field(ge=1, le=1650)] = 20,
        page: Page = 1,
    ) -> ToolResult:
        """Search transfers by party, token, time and size.

        Write several parties or tokens with commas between.
        """
        if last and (start or end):
            raise ToolError("Give either last, or start and end.")
        if not party and (flow != "all" or counterparties):
            raise ToolError("flow and counterparties are relative to party. Give party too.")
        first_ms, last_ms = span(start, end, MILLISECONDS)
        query = {
            "base": _comma_list(party),
            "flow": flow if party else None,
            "counterparties": _comma_list(counterparties),
            "tokens": _comma_list(tokens),
            "chains": _comma_list(chains),
            "timeLast": last,
            "timeGte": first_ms,
            "timeLte": last_ms,
            "usdGte": _bound(min_usd),
            "usdLte": _bound(max_usd),
            "sortKey": order_by,
            "sortDir": "desc" if descending else "asc",
            "limit": limit,
            "offset": _offset(limit, page, MAX_TRANSFERS),
        }
        reply = await self._api.get("/transfers", query, extra_limit=self._heavy_limit)
        rows = map(_transfer_row, reply.body["transfers"] or [])
        return await table(reply, rows, _more_note(reply.body.get("count"), limit, page))

    async def chains(self) -> ToolResult:
        """List the chains that Arkham covers."""
        reply = await self._api.get("/chains")
        return await table(reply, ({"chain": name} for name in reply.body))


def _top_token_row(token: Any) -> Row:
    row = pick(token, token="token.id", symbol="token.symbol", market_cap_usd="token.marketCap")
    for prefix, period in (("", "current"), ("previous_", "previous")):
        figures = pick(
            token.get(period),
            price_usd="price",
            cex_inflow_usd="inflowCexVolume",
            dex_inflow_usd="inflowDexVolume",
            cex_outflow_usd="outflowCexVolume",
            dex_outflow_usd="outflowDexVolume",
        )
        row |= _prefixed(prefix, figures)
    return row


def _holder_row(chain: str, holder: Any) -> Row:
    row = {"chain": chain, **_party(holder.get("address"))}
    if holder.get("entity"):
        row |= pick(holder, entity="entity.name")
    return row | pick(holder, balance_tokens="balance", value_usd="usd", share_of_cap="pctOfCap")


def _flow_row(flow: Any) -> Row:
    return {
        **_party(flow.get("address")),
        **pick(flow, chain="address.chain", in_usd="inUSD", out_usd="outUSD"),
        **pick(flow, in_tokens="inValue", out_tokens="outValue"),
    }


def _transfer_row(transfer: Any) -> Row:
    return {
        "time": iso(transfer.get("blockTimestamp")),
        **pick(transfer, "chain", symbol="tokenSymbol", amount_tokens="unitValue", value_then_usd="historicalUSD"),
        **_prefixed("from_", _party(transfer.get("fromAddress"))),
        **_prefixed("to_", _party(transfer.get("toAddress"))),
        **pick(transfer, transaction="transactionHash"),
        **_owners(transfer),
    }


def _owners(transfer: Any) -> Row:
    """On Solana a token moves between token accounts, and these are the wallets that own them."""
    owners: Row = {}
    for side in ("from", "to"):
        owner = transfer.get(f"{side}AddressOwner")
        owners |= _prefixed(f"{side}_owner_", _party({"address": owner} if isinstance(owner, str) else owner))
    return owners


def _party(address: Any) -> Row:
    return pick(address, "address", entity="arkhamEntity.name", label="arkhamLabel.name")


def _prefixed(prefix: str, row: Row) -> Row:
    return {prefix + column: value for column, value in row.items()}


def _comma_list(names: str) -> str:
    return ",".join(names.replace(",", " ").split())


def _bound(amount: float) -> float | None:
    """The amount as a query has it: left out if it is 0, and without ".0" if it is whole."""
    if not amount:
        return None
    return int(amount) if amount == int(amount) else amount


def _offset(limit: int, page: int, most_rows: int) -> int:
    if limit * page > most_rows:
        raise ToolError(f"Arkham gives only the first {most_rows} rows, so limit times page may not exceed that.")
    return (page - 1) * limit


def _more_note(total: int | None, limit: int, page: int) -> str:
    return f"{total} in all; page {page + 1} has more." if total and total > limit * page else ""


def toolkit(config: ToolkitConfig) -> Toolkit:
    return Arkham(Options.model_validate(dict(config.options)))
