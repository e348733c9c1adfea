import logging

import pytest

from roma_engine import ToolError
from roma_toolkits.crypto import defillama

SECONDS, TIME, DAY = 1735689600, "2025-01-01T00:00:00Z", 86_400
POOLS = [
    {"pool": "a", "chain": "Base", "project": "aave-v3", "symbol": "USDC", "tvlUsd": 5, "apy": 4, "stablecoin": True},
    {"pool": "b", "chain": "Ethereum", "project": "curve", "symbol": "USDC-WETH", "tvlUsd": 9, "apy": None},
]


@pytest.fixture
def use(start, server):
    return start(defillama, base_url=server.url, yields_url=f"{server.url}/y", coins_url=f"{server.url}/c")


@pytest.fixture
def pro(start, server):
    return start(defillama, api_key="llama-key", pro_url=server.url)


async def test_protocols_are_ranked_and_filtered(use, server):
    aave = {"slug": "aave", "category": "Lending", "chains": ["Base", "Ethereum"], "tvl": 9}
    server.on("/protocols", [{"slug": "new", "tvl": None, "category": None}, aave])
    assert [row["slug"] for row in (await use("protocols")).data] == ["aave", "new"]
    for filters in ({"chain": "base"}, {"category": "lending"}, {"name": "AAV"}):
        assert [(row["chains"], row["tvl_usd"]) for row in (await use("protocols", **filters)).data] == [
            ("Base, Ethereum", 9)
        ]
    assert "nothing" in (await use("protocols", chain="bas")).text


async def test_value_locked(use, server):
    days = [{"date": SECONDS + n * DAY, "totalLiquidityUSD": n, "tvl": n} for n in (-1, 0, 1)]
    server.on("/tvl/aave", 0)
    server.on("/protocol/aave", {"tvl": days, "currentChainTvls": {"Base": 2, "Ethereum": 7}})
    server.on("/v2/chains", [{"name": "Base", "tvl": 2}, {"name": "OP Mainnet", "tvl": 3}])
    server.on("/v2/historicalChainTvl/OP%20Mainnet", days)
    assert (await use("tvl", protocol="aave")).data == [{"protocol": "aave", "tvl_usd": 0}]
    result = await use("tvl_history", protocol="aave", start="2025-01-01", end="2025-01-01")
    assert result.data == [{"time": TIME, "tvl_usd": 0}] and "Ethereum 7, Base 2" in result.text
    assert (await use("chains")).data[0]["name"] == "OP Mainnet"
    assert [row["tvl_usd"] for row in (await use("chain_history", chain="OP Mainnet")).data] == [-1, 0, 1]


async def test_fees(use, server):
    server.on("/summary/fees/aave", {"total24h": 5, "totalDataChart": [[SECONDS, 5]]})
    server.on("/overview/fees/base", {"total24h": 8, "protocols": [{"name": "A"}, {"name": "B", "total24h": 8}]})
    assert (await use("fees", protocol="aave")).data[0]["last_24h_usd"] == 5
    assert (await use("fees_history", protocol="aave", measure="revenue")).data == [{"time": TIME, "revenue_usd": 5}]
    assert server.last.query == {"dataType": "dailyRevenue"}
    result = await use("chain_fees", chain="base")
    assert result.text.startswith("Note: Total fees on base: last_24h_usd 8\n") and result.data[0]["name"] == "B"
    assert server.last.query["excludeTotalDataChart"] == server.last.query["excludeTotalDataChartBreakdown"] == "true"


@pytest.mark.parametrize(
    ("filters", "pools"),
    [
        ({"symbol": "usdc"}, "ba"),
        ({"symbol": "weth"}, "b"),
        ({"chain": "base"}, "a"),
        ({"project": "curve"}, "b"),
        ({"min_tvl_usd": 6}, "b"),
        ({"stablecoins": True}, "a"),
        ({"min_tvl_usd": 10}, ""),
    ],
)
async def test_pools_need_no_key(use, server, filters, pools):
    server.on("/y/pools", {"status": "success", "data": POOLS})
    assert [row["pool"] for row in (await use("pools", **filters)).data] == list(pools)


async def test_pool_history_and_prices(use, server):
    server.on("/y/chart/a", {"data": [{"timestamp": "2025-01-01T00:00:00.000Z", "tvlUsd": 5, "apy": 4.5}]})
    server.on(
        "/c/prices/current/coingecko:tether,x", {"coins": {"coingecko:tether": {"price": 1, "timestamp": SECONDS}}}
    )
    assert (await use("pool_history", pool="a")).data[0].items() >= {"time": TIME, "apy_percent": 4.5}.items()
    result = await use("prices", coins=["coingecko:tether", "x"])
    assert result.text.startswith("Note: Not found: x.") and (result.data[0]["price_usd"], result.data[0]["time"]) == (
        1,
        TIME,
    )


async def test_a_key_adds_tools_and_its_absence_is_named(use, pro):
    free, paid = [{tool.name for tool in await each.toolkit.tools()} for each in (use, pro)]
    assert paid - free == {"borrow_rates", "perpetuals", "chain_assets", "liquidity"}
    assert "DEFILLAMA_API_KEY" in use.toolkit.description


async def test_paid_operations_keep_the_key_out_of_logs_and_sources(pro, server, caplog):
    caplog.set_level(logging.DEBUG)
    perp = {"baseAsset": "BTC", "fundingRate": 0.01, "timestamp": TIME, "fundingTimePrevious": SECONDS * 1000}
    server.on("/llama-key/api/tvl/aave", 5)
    server.on("/llama-key/yields/poolsBorrow", {"data": [POOLS[0] | {"apyBaseBorrow": 6}]})
    server.on("/llama-key/yields/perps", {"data": [perp, perp | {"baseAsset": "ETH"}]})
    server.on("/llama-key/api/chainAssets", {"base": {"total": {"total": "12.5"}}, "timestamp": SECONDS})
    server.on("/llama-key/api/historicalLiquidity/usdt", {"any": ["shape"]})
    assert (await pro("tvl", protocol="aave")).sources[0].uri == f"{server.url}/REDACTED/api/tvl/aave"
    (row,) = (await pro("borrow_rates")).data
    assert (row["supply_apy_percent"], row["borrow_apy_base_percent"]) == (4, 6)
    assert [row["previous_funding"] for row in (await pro("perpetuals", asset="btc")).data] == [TIME]
    assert [(row["chain"], row["total_usd"]) for row in (await pro("chain_assets")).data] == [("base", 12.5)]
    assert (await pro("liquidity", token="usdt")).data == {"any": ["shape"]}
    assert "llama-key" not in caplog.text


@pytest.mark.parametrize(
    ("reply", "message", "attempts"),
    [
        ((400, "Protocol not found"), "Protocol not found. Check the name", 1),
        ((404, {"message": "Protocol not found"}), "Protocol not found. Check the name", 1),
        ((403, "No access to /llama-key/api"), "/REDACTED/api.*DEFILLAMA_API_KEY", 1),
        ((500, "Internal server error"), "Internal server error", 3),
        ((429, "", {"Retry-After": 2}), "429. Try again later", 3),
    ],
)
async def test_errors(pro, server, reply, message, attempts):
    server.on("/llama-key/api/tvl/x", reply)
    with pytest.raises(ToolError, match=message):
        await pro("tvl", protocol="x")
    assert len(server.requests) == attempts
