"""What every native route must do, through LiteLLM and a stand-in that refuses as its provider does."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from roma_engine import Tool, Toolkit
from tests.engine.routes.standins.anthropic import Anthropic
from tests.engine.routes.standins.base import INPUT_TOKENS, OUTPUT_TOKENS, Say, serving
from tests.engine.routes.standins.chat import OPENROUTER_BILL, GeminiCompatible, OpenAIChat, OpenRouter
from tests.engine.routes.standins.gemini import Gemini
from tests.engine.routes.standins.ollama import Ollama
from tests.engine.routes.standins.responses import Responses
from tests.harness import inside
from tests.provider import plan

PRICES = "input_usd_per_million = 2\noutput_usd_per_million = 10"


@dataclass(frozen=True)
class Route:
    kind: type
    model: str
    shows_reasoning: bool = True


ROUTES = {
    "anthropic": Route(Anthropic, "anthropic/claude-sonnet-5-5"),
    "openai-chat": Route(OpenAIChat, "openai/gpt-5.2", shows_reasoning=False),
    "openai-responses": Route(Responses, "openai/responses/gpt-6-luna"),
    "gemini": Route(Gemini, "gemini/gemini-3.1-pro-preview"),
    "gemini-compatible": Route(GeminiCompatible, "openai/gemini-3.1-pro-preview"),
    "openrouter": Route(OpenRouter, "openrouter/anthropic/claude-sonnet-5.5"),
    "ollama": Route(Ollama, "ollama_chat/my-qwen"),
}


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def stream():
    return False


@pytest.fixture
def start(home, route, stream, monkeypatch):
    """Starts the route's stand-in with a script, and makes it the model. No request may be refused."""
    servers = []

    def start(script, *, top='verify = "off"', model=""):
        server = stack.enter_context(serving(route.kind, script))
        servers.append(server)
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)  # LiteLLM's look-up of a model goes by this.
        table = f'model = "{route.model}"\napi_base = "{server.url}"\napi_key = "sk-stand-in-key"'
        settings = f"toolkits = []\n{top}\n[models.default]\n{table}\nstream = {json.dumps(stream)}\n{model}"
        (home / "roma.toml").write_text(settings)
        return server

    with ExitStack() as stack:
        yield start
    assert [refusal for server in servers for refusal in server.refusals] == []
    assert all(heard.streams == stream for server in servers for heard in server.heard)


async def page(size: int, tags: list[str] | None = None) -> str:
    """Give a text."""
    return "x" * size


def kit(extra=0, **options):
    tools = [Tool.of(page, **options), *(Tool.of(page, name=f"topic{number}") for number in range(extra))]
    return [Toolkit("kit", "Tools.", tools)]


def calling(*sizes, text=""):
    return Say(text, [("kit__page", {"size": size}) for size in sizes])


def in_turn(*replies):
    left = list(replies)
    return lambda heard: left.pop(0) if left else "Done: ü 語"


def assert_reasoning_came_back(server, route):
    """Each request holds the reasoning of every reply before it."""
    if route.shows_reasoning:
        thoughts = [say.thought for say in server.said]
        assert [heard.reasoning for heard in server.heard] == [thoughts[:turn] for turn in range(len(thoughts))]


@streamed_or_not
async def test_a_leaf_uses_tools_over_several_turns_with_its_reasoning(start, route):
    found = Say(calls=[("tools__call", {"name": "kit__topic7", "arguments": '{"size": 2}'})])
    searching = Say(calls=[("tools__find", {"query": "topic7"})])
    replies = [calling(3, 4, text="Let me look."), calling(9000), searching, found]
    server = start(in_turn(*replies), top='verify = "off"\n[limits]\nmax_turns = 4')
    async with inside(toolkits=kit(extra=40)) as host:
        result = await host.solve(goal="Read a page.", max_depth=0)
    assert (result["error"], result["answer"]) == (None, "Done: ü 語")
    last = server.heard[-1]
    assert [output.split("\n")[1][:5] for output in last.outputs] == ["xxx", "xxxx", "xxxxx", "Call ", "xx"]
    assert "results__read" in last.outputs[2]
    assert_reasoning_came_back(server, route)
    assert all(heard.may_call for heard in server.heard[:-1])
    if route.kind is not Ollama:  # It has no way to list tools and forbid them.
        assert all(heard.tools == last.tools for heard in server.heard)
        assert not last.may_call


async def test_a_conversation_goes_on_after_a_restart(start, route):
    server = start(in_turn(calling(9000), calling(5, 6)))
    async with inside(toolkits=kit(needs_approval=True)) as host:
        state = await host.solve(goal="root", context="Some context. " * 30_000, max_depth=0)
    while state["status"] == "needs_approval":
        async with inside(toolkits=kit(extra=1, needs_approval=True)) as host:
            state = await host.decide(state)
    assert state["error"] is None
    assert (state["status"], len(server.heard)) == ("completed", 3)
    assert [heard.task for heard in server.heard] == ["root"] * 3
    assert_reasoning_came_back(server, route)


async def test_a_small_window_is_compacted_and_never_overrun(start):
    server = start(in_turn(*(calling(9000 + turn) for turn in range(5))), model="context_tokens = 4096")
    async with inside(toolkits=kit()) as host:
        result = await host.solve(goal="root", context="背景の説明です。" * 3000, max_depth=0)
    assert (result["status"], [heard.task for heard in server.heard]) == ("completed", ["root"] * 6)
    assert any(not heard.outputs for heard in server.heard[1:])


@streamed_or_not
async def test_replies_that_are_cut_off_or_written_as_markup_are_followed_up(start):
    replies = [calling(2), Say("The ans", cut_off=True), "<kit__page><size>3</size></kit__page>", calling(3)]
    server = start(in_turn(*replies))
    async with inside(toolkits=kit()) as host:
        result = await host.solve(goal="root", max_depth=0)
    assert (result["answer"], len(server.heard[-1].outputs)) == ("Done: ü 語", 2)


SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "people": {"type": "integer", "minimum": 0},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["city", "people"],
}


@pytest.mark.parametrize(
    ("schema", "data"),
    [(SCHEMA, {"city": "Bern", "people": 1}), ({"type": "array", "items": SCHEMA}, [{"city": "Bern", "people": 1}])],
    ids=["object", "list"],
)
async def test_roles_and_output_schemas_are_asked_for_in_the_providers_form(start, schema, data):
    def script(heard):
        replies = {"atomizer": {"atomic": False}, "planner": plan("a", "b"), "aggregator": data}
        return replies.get(heard.role)

    server = start(script, top="")
    async with inside() as host:
        result = await host.solve(goal="root", output_schema=schema)
    assert (result["status"], result["data"]) == ("completed", data)
    schemas = {heard.role: json.dumps(heard.schema) for heard in server.heard}
    assert "atomic" in schemas["atomizer"]
    assert "feedback" in schemas["verifier"]
    assert schemas["executor"] == "null"
    if schema["type"] == "object":
        assert "people" in schemas["aggregator"]


async def test_a_leaf_with_an_output_schema_can_still_call_tools(start, route):
    server = start(in_turn(calling(3), {"city": "Bern", "people": 1}))
    async with inside(toolkits=kit()) as host:
        result = await host.solve(goal="root", output_schema=SCHEMA, max_depth=0)
    assert result["data"] == {"city": "Bern", "people": 1}
    assert server.heard[0].may_call
    assert_reasoning_came_back(server, route)


@streamed_or_not
async def test_usage_is_the_providers_own_and_its_cost_is_known(start, route):
    is_unlisted = route.kind is GeminiCompatible
    start(in_turn(calling(3)), model=PRICES if is_unlisted else "")
    async with inside(toolkits=kit()) as host:
        usage = (await host.solve(goal="root", max_depth=0))["usage"]
    counted = (usage["model_calls"], usage["input_tokens"], usage["output_tokens"])
    assert counted == (2, 2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS)
    assert usage["cost_usd"] == pytest.approx(2 * cost_of_a_reply(route))
    assert not usage.get("unpriced_calls")


def cost_of_a_reply(route):
    import litellm

    if route.kind is Ollama:
        return 0
    if route.kind is OpenRouter:
        return OPENROUTER_BILL
    if route.kind is GeminiCompatible:
        return (2 * INPUT_TOKENS + 10 * OUTPUT_TOKENS) / 1e6
    prices = litellm.get_model_info(route.model.replace("responses/", ""))
    return INPUT_TOKENS * prices["input_cost_per_token"] + OUTPUT_TOKENS * prices["output_cost_per_token"]
