import pytest

from roma_engine import ToolError
from roma_toolkits.crypto import arkham

KNOWN = {
    "address": "0xa",
    "chain": "base",
    "arkhamEntity": {"name": "Acme", "type": "cex"},
    "arkhamLabel": {"name": "Hot"},
}
UNKNOWN = {"address": "0xb", "chain": "base"}


@pytest.fixture
def use(start, server):
    return start(arkham, api_key="arkham-key", base_url=server.url)


async def test_a_missing_key_is_named(start):
    with pytest.raises(ToolError, match="ARKHAM_API_KEY"):
        await start(arkham).toolkit.tools()


async def test_an_address_and_its_balances(use, server):
    server.on("/intelligence/address/0xa", KNOWN)
    tokens = {"base": [{"symbol": "X", "usd": None}], "ethereum": [{"symbol": "ETH", "usd": 6}], "tron": None}
    server.on("/balances/address/0xa", {"balances": tokens})
    server.on("/chains", ["base"])
    (row,) = (await use("address", address="0xa")).data
    assert (row["entity"], row["label"], row["entity_type"]) == ("Acme", "Hot", "cex")
    rows = (await use("balances", address="0xa", chains="base, ethereum")).data
    assert [(row["chain"], row["value_usd"]) for row in rows] == [("ethereum", 6), ("base", None)]
    assert (server.last.query, server.last.headers["API-Key"]) == ({"chains": "base,ethereum"}, "arkham-key")
    assert (await use("chains")).data == [{"chain": "base"}]


async def test_top_tokens_send_every_required_parameter(use, server):
    token = {"token": {"id": "x"}, "current": {"inflowCexVolume": 5}, "previous": {"price": 2}}
    server.on("/token/top", {"total": 21, "tokens": [token]}, {"total": 21, "tokens": None})
    result = await use("top_tokens", min_market_cap_usd=1e9)
    assert server.last.query == {
        "timeframe": "24h",
        "orderByAgg": "volume",
        "orderByDesc": "true",
        "orderByPercent": "false",
        "from": "0",
        "size": "20",
        "minMarketCap": "1000000000",
    }
    assert (result.data[0]["cex_inflow_usd"], result.data[0]["previous_price_usd"]) == (5, 2)
    assert result.text.startswith("Note: 21 in all; page 2 has more.")
    assert (await use("top_tokens", page=3)).data == [] and server.last.query["from"] == "40"


async def test_holders_are_read_from_each_chain(use, server):
    holders = {"base": [{"address": KNOWN, "usd": 9}], "tron": [{"address": UNKNOWN, "usd": 1}]}
    server.on("/token/holders/x", {"addressTopHolders": holders, "entityTopHolders": {"base": holders["base"]}})
    rows = (await use("holders", token="x", page=10)).data
    assert [(row["chain"], row["entity"], row["value_usd"]) for row in rows] == [("base", "Acme", 9), ("tron", None, 1)]
    assert server.last.query["offset"] == "900"
    assert len((await use("holders", token="x", by_entity=True)).data) == 1
    assert server.last.query["groupByEntity"] == "true"


async def test_transfers_are_flat_and_dated_in_milliseconds(use, server):
    transfer = {
        "blockTimestamp": "2025-01-01T01:00:00+01:00",
        "fromAddress": KNOWN,
        "toAddress": UNKNOWN,
        "unitValue": 2,
    }
    server.on("/transfers", {"count": 1, "transfers": [transfer]}, {"count": 0, "transfers": None})
    (row,) = (await use("transfers", party="acme", flow="out", start="2025-01-01", min_usd=0.5)).data
    expected = {"time": "2025-01-01T00:00:00Z", "from_entity": "Acme", "to_address": "0xb", "amount_tokens": 2}
    assert row.items() >= expected.items()
    assert server.last.query.items() >= {"base": "acme", "timeGte": "1735689600000", "usdGte": "0.5"}.items()
    assert "nothing" in (await use("transfers", last="24h")).text


async def test_a_solana_transfer_names_the_owners_of_its_token_accounts(use, server):
    solana = {"fromAddress": UNKNOWN, "toAddress": UNKNOWN, "fromAddressOwner": KNOWN, "toAddressOwner": "wallet"}
    server.on("/transfers", {"count": 2, "transfers": [{"fromAddress": UNKNOWN}, solana]})
    other, row = (await use("transfers", party="acme")).data
    assert (row["from_owner_entity"], row["to_owner_address"], other["to_owner_address"]) == ("Acme", "wallet", None)


async def test_heavy_operations_go_one_a_second(use, server, clock):
    server.on("/chains", [])
    server.on("/token/top_flow/x", [{"address": KNOWN, "inUSD": 7}])
    for _ in range(3):
        await use("chains")
        assert (await use("flows", token="x")).data[0]["in_usd"] == 7
    assert clock.now == 2


@pytest.mark.parametrize(
    ("status", "headers", "remedy", "attempts"),
    [
        (400, {}, "", 1),
        (401, {}, "ARKHAM_API_KEY", 1),
        (402, {}, "used up", 1),
        (403, {}, "plan", 1),
        (404, {}, "Check the address", 1),
        (429, {"Retry-After": 1, "X-Intel-Datapoints-Remaining": 50}, "Try again later", 3),
        (429, {"X-Intel-Datapoints-Remaining": 0}, "will not help", 1),
        (500, {}, "Try again later", 3),
    ],
)
async def test_errors(use, server, status, headers, remedy, attempts):
    server.on("/chains", (status, {"error": "no"}, headers))
    with pytest.raises(ToolError, match=f"{status}: no.*{remedy}"):
        await use("chains")
    assert len(server.requests) == attempts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"last": "24h", "start": "2025-01-01"}, "either last"),
        ({"flow": "in"}, "Give party"),
        ({"limit": 1000, "page": 11}, "first 10000"),
    ],
)
async def test_what_arkham_would_refuse_is_not_sent(use, server, arguments, message):
    with pytest.raises(ToolError, match=message):
        await use("transfers", **arguments)
    assert not server.requests
