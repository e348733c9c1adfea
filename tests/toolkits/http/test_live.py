"""Calls to the real services: `pytest -m live tests/toolkits/http`, with keys in the environment."""

import os

import pytest

from roma_toolkits.crypto import arkham, binance, coingecko, defillama
from roma_toolkits.web import toolkit as web

pytestmark = pytest.mark.live


def needs(variable):
    return pytest.mark.skipif(not os.environ.get(variable), reason=f"{variable} is not set")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="serper", marks=needs("SERPER_API_KEY")),
        pytest.param({"api_key": ""}, id="searxng", marks=needs("SEARXNG_URL")),
        pytest.param({"api_key": "", "searxng_url": ""}, id="keyless"),
    ],
)
async def test_search(start, options):
    assert (await start(web, **options)("search", query="Roman aqueducts")).sources


async def test_wikipedia_and_fetch(start):
    use = start(web)
    found = (await use("wikipedia", query="Roman aqueduct")).sources[0]
    assert "water" in (await use("wikipedia", title=found.title)).text
    assert "water" in (await use("fetch", url=found.uri)).text


async def test_coingecko(start):
    assert (await start(coingecko)("price", ids=["bitcoin"])).data[0]["price_usd"] > 0


async def test_binance(start):
    for market in ("spot", "futures"):
        rows = (await start(binance)("candles", symbol="BTCUSDT", market=market, limit=3)).data
        assert len(rows) == 3 and all(0 < row["low_quote"] <= row["high_quote"] for row in rows)


async def test_defillama(start):
    use = start(defillama)
    assert (await use("chains")).data[0]["tvl_usd"] > 0
    assert (await use("pools", chain="Ethereum", min_tvl_usd=1e8)).data


@needs("ARKHAM_API_KEY")
async def test_arkham(start):
    assert (await start(arkham)("holders", token="tether", limit=3)).data[0]["value_usd"] > 0
