"""A cost is never understated, and the cap binds whatever is known of it."""

import threading

import pytest

from roma_engine.models.provider import ProviderModel
from roma_engine.models.retries import PROBE
from roma_engine.models.settings import ModelSettings
from tests.engine.models.canned import canned, chat, claude
from tests.harness import inside
from tests.provider import plan

LEAVES = plan(*"abcdefgh")["subtasks"]


async def solve(home, server, model, table="", **arguments):
    table = f'model = "{model}"\napi_base = "{server.url}"\napi_key = "sk-stand-in-key"\n{table}'
    (home / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\n[models.default]\n{table}')
    async with inside() as host:
        return await host.solve(goal="root", wait_seconds=120, **arguments)


async def test_a_new_name_of_a_known_family_has_no_price(home):
    with canned(lambda seen: claude({"type": "text", "text": "done"})) as server:
        result = await solve(home, server, "anthropic/claude-sonnet-9-9", "stream = false", max_depth=0)
    assert (result["answer"], result["usage"]["cost_usd"]) == ("done", None)
    assert any("price" in warning for warning in result["warnings"])


async def test_bills_bind_the_cap_of_a_model_without_a_price(home):
    with canned(lambda seen: chat({"content": "done"}, cost=0.3)) as server:
        result = await solve(home, server, "openrouter/new/model", subtasks=LEAVES, max_cost_usd=1)
    assert result["status"] == "partial"
    assert 0 < result["usage"]["cost_usd"] == pytest.approx(0.3 * len(server.seen))
    assert result["usage"]["cost_usd"] <= 1


async def test_an_attempt_that_timed_out_counts_at_its_reserve(home):
    release = threading.Event()
    answered = chat({"content": "done"}, prompt_tokens=1, completion_tokens=0)

    def late_at_first(seen):
        if len(server.seen) == 1:
            release.wait()
        return answered

    table = "timeout_seconds = 1.5\nmax_tokens = 1000\ninput_usd_per_million = 0\noutput_usd_per_million = 100"
    with canned(late_at_first) as server:
        result = await solve(home, server, "openai/x", table, max_depth=0)
        release.set()
    timed_out = result["usage"]["model_calls"] - 1  # On a busy machine, more than the first may.
    assert result["answer"] == "done"
    assert 0 < result["usage"]["cost_usd"] == pytest.approx(0.1 * timed_out)


async def test_the_reserve_is_at_the_tier_that_the_prompt_can_reach():
    model = ProviderModel(ModelSettings(model="gemini/gemini-3.1-pro-preview"))
    await model.traits()
    short = model.rates(PROBE, 1000)
    long = model.rates(PROBE, 250_000)
    assert long.input_price > short.input_price
    assert long.output_price > short.output_price
