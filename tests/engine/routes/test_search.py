"""A provider's own web search as the `web` toolkit's back end."""

import json

import pytest

from tests.engine.models.canned import canned, chat, claude, gemini, output_text, response
from tests.harness import inside
from tests.provider import calling, provider

PAGE = {"url": "https://example.org/bern", "title": "Bern"}
SUMMARY = "Bern is the seat of government."
CITED = {"type": "url_citation", "start_index": 0, "end_index": 4}
GROUNDING = {
    "webSearchQueries": ["capital"],
    "groundingChunks": [{"web": {"uri": PAGE["url"], "title": PAGE["title"]}}],
    "groundingSupports": [{"segment": {"startIndex": 0, "endIndex": 4, "text": "Bern"}, "groundingChunkIndices": [0]}],
}
SEARCHES = {
    "anthropic/claude-sonnet-5-5": (
        "web_search_2",
        claude(
            {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "capital"}},
            {
                "type": "web_search_tool_result",
                "tool_use_id": "srvtoolu_1",
                "content": [{"type": "web_search_result", "encrypted_content": "x", **PAGE}],
            },
            {"type": "text", "text": SUMMARY},
            server_tool_use={"web_search_requests": 1},
        ),
    ),
    "openai/gpt-6-luna": (
        "web_search",
        response(
            {
                "type": "web_search_call",
                "id": "ws_1",
                "status": "completed",
                "action": {"type": "search", "query": "q"},
            },
            output_text(SUMMARY, [CITED | PAGE]),
        ),
    ),
    "gemini/gemini-3.1-pro-preview": ("googleSearch", gemini({"text": SUMMARY}, groundingMetadata=GROUNDING)),
    "openrouter/anthropic/claude-sonnet-5.5": (
        '"id": "web"',
        chat({"content": SUMMARY, "annotations": [{"type": "url_citation", "url_citation": CITED | PAGE}]}, cost=0.02),
    ),
}
LEAST_FEE = 0.005  # Dollars. Every provider's search costs more, and the tokens of these replies far less.
SETTINGS = 'verify = "off"\ntoolkits = ["web"]\ntools.web.provider_search = true\n'
FREE = "input_usd_per_million = 0\noutput_usd_per_million = 0"


def searching(call):
    return call.tool_outputs[0] if call.tool_outputs else calling(("web__news", {"query": "capital", "period": "day"}))


async def search(home, table, **arguments):
    """A leaf that answers with what its one search gave. Only the search costs money."""
    with provider(searching) as leaf:
        (home / "roma.toml").write_text(f"{SETTINGS}{leaf.settings(FREE)}[models.search]\n{table}")
        subtasks = [{"id": "a", "goal": "Find it.", "atomic": True, "kind": "think", "executors": ["web"]}]
        async with inside() as host:
            return await host.solve(goal="root", subtasks=subtasks, combine="last", wait_seconds=120, **arguments)


def table(model, server):
    return f'model = "{model}"\napi_base = "{server.url}"\napi_key = "sk-stand-in-key"'


@pytest.mark.parametrize("model", SEARCHES)
async def test_a_search_brings_its_sources_and_its_fee(home, model):
    switch, reply = SEARCHES[model]
    with canned(lambda seen: reply) as server:
        result = await search(home, table(model, server))
    [request] = [json.dumps(seen.body) for seen in server.seen]
    assert switch in request
    assert "last day" in request
    assert SUMMARY in result["answer"]
    assert [source["uri"] for source in result["sources"]] == [PAGE["url"]]
    assert result["usage"]["cost_usd"] > LEAST_FEE


async def test_a_summary_without_pages_is_no_result(home):
    with canned(lambda seen: claude({"type": "text", "text": SUMMARY})) as server:
        result = await search(home, table("anthropic/claude-sonnet-5-5", server))
    assert "No results" in result["answer"]
    assert SUMMARY not in result["answer"]


async def test_a_search_that_the_budget_cannot_cover_is_not_made(home):
    with canned(lambda seen: claude()) as server:
        result = await search(home, table("anthropic/claude-sonnet-5-5", server), max_cost_usd=0.01)
    assert (server.seen, result["status"]) == ([], "partial")


async def test_a_model_without_a_provider_cannot_search(home):
    result = await search(home, 'model = "host"')
    assert "[models.search]" in result["answer"]
