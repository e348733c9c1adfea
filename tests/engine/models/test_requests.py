"""What a request carries, and how it changes when a provider refuses it."""

import json
import threading

import pytest

from roma_engine.models.protocol import Message, Request, ToolSpec
from roma_engine.models.provider import ProviderModel
from roma_engine.models.provider.media import MediaModel, Order
from roma_engine.models.retries import Setback
from roma_engine.models.settings import ModelSettings
from tests.engine.models.canned import Error, Stream, canned, chat, chunk, claude, gemini, output_text, response

MESSAGES = [Message(role="system", content="Be brief."), Message(role="user", content="Reply in JSON.")]
TOOL = ToolSpec(name="kit__echo", description="Echo.", parameters={"type": "object", "properties": {}})
ROW = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 1}, "note": {"type": "string"}, "more": {"type": "object"}},
    "required": ["id"],
}
ROWS = {"$defs": {"Row": ROW}, "type": "array", "items": {"$ref": "#/$defs/Row"}}
DONE = chat({"content": "done"})


def model_at(server, name="openai/x", **settings):
    return ProviderModel(ModelSettings(model=name, api_base=server.url, api_key="sk-stand-in-key", **settings))


def request(**fields):
    return Request(**{"role": "executor", "messages": MESSAGES, "max_tokens": 4000, **fields})


@pytest.mark.parametrize(
    ("name", "reply", "sent"),
    [
        ("openai/x", DONE, '"reasoning_effort": "low"'),
        ("openai/responses/gpt-6-luna", response(output_text("done")), '"effort": "low"'),
        ("anthropic/claude-sonnet-5-5", claude({"type": "text", "text": "done"}), '"effort": "low"'),
        ("gemini/gemini-3.1-pro-preview", gemini({"text": "done"}), '"thinkingLevel": "low"'),
        ("openrouter/anthropic/claude-sonnet-5.5", DONE, 'effort": "low"'),
    ],
)
async def test_reasoning_effort_is_sent_in_the_providers_form(name, reply, sent):
    with canned(lambda seen: reply) as server:
        await model_at(server, name, reasoning_effort="low").complete(request())
    assert sent in json.dumps(server.seen[0].body)


async def test_options_reach_the_provider():
    options = {"extra_body": {"enable_thinking": False}, "extra_headers": {"x-team": "a"}, "top_p": 0.5}
    with canned(lambda seen: DONE) as server:
        await model_at(server, options=options).complete(request())
    [seen] = server.seen
    assert (seen.body["enable_thinking"], seen.body["top_p"], seen.headers["x-team"]) == (False, 0.5, "a")


@pytest.mark.parametrize("name", ["openai/my-model", "hosted_vllm/my-model"])
async def test_a_local_server_gets_the_schema_as_it_is(name):
    with canned(lambda seen: chat({"content": "[]"})) as server:
        await model_at(server, name).complete(request(wants_json=True, reply_schema=ROWS))
    assert server.seen[0].body["response_format"]["json_schema"]["schema"] == ROWS


async def test_a_local_server_is_spared_the_limits_that_no_grammar_can_hold():
    plain = {"type": "string", "maxLength": 200, "pattern": "^[A-Z]+$"}
    long = {"type": "array", "maxItems": 5000, "items": {"type": "string", "maxLength": 200_000}}
    properties = {"plain": plain, "long": long, "pattern": {"type": "string", "pattern": r"^\d+$"}}
    with canned(lambda seen: DONE) as server:
        schema = {"type": "object", "properties": properties}
        await model_at(server).complete(request(wants_json=True, reply_schema=schema))
    assert server.seen[0].body["response_format"]["json_schema"]["schema"]["properties"] == {
        "plain": plain,
        "long": {"type": "array", "items": {"type": "string"}},
        "pattern": {"type": "string"},
    }
    assert long["maxItems"] == 5000


async def test_a_schema_is_made_strict_for_openai_and_the_reply_is_turned_back():
    written = {"value": [{"id": 1, "note": None, "more": '{"a": 2}'}]}
    with canned(lambda seen: chat({"content": json.dumps(written)})) as server:
        reply = await model_at(server, "openai/gpt-5.2").complete(request(wants_json=True, reply_schema=ROWS))
    schema = server.seen[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["value"]["items"]["required"] == ["id", "note", "more"]
    assert json.loads(reply.text) == [{"id": 1, "more": {"a": 2}}]


async def test_a_server_that_takes_no_schema_is_asked_for_json():
    def script(seen):
        if seen.body["response_format"]["type"] == "json_schema":
            return Error(400, {"message": "response_format json_schema is not supported"})
        return chat({"content": "[]"})

    with canned(script) as server:
        model = model_at(server)
        for _ in range(2):
            await model.complete(request(wants_json=True, reply_schema=ROWS))
    assert [seen.body["response_format"]["type"] for seen in server.seen] == ["json_schema", *["json_object"] * 2]


async def test_a_vague_refusal_costs_no_other_conversation_its_tools():
    replies = iter([Error(400, {"message": "Something is wrong with a function message."}), DONE, DONE])
    with canned(lambda seen: next(replies)) as server:
        model = model_at(server)
        for _ in range(2):
            await model.complete(request(tools=[TOOL]))
    assert ["tools" in seen.body for seen in server.seen] == [True, False, True]


async def test_tools_that_litellm_would_drop_are_described_in_the_prompt():
    with canned(lambda seen: DONE) as server:
        reply = await model_at(server, "perplexity/sonar-pro").complete(request(tools=[TOOL]))
    assert TOOL.name in json.dumps(server.seen[0].body["messages"])
    assert "no native tool calls" in reply.notes[0]


async def test_a_stream_that_falls_silent_times_out():
    release = threading.Event()

    def events():
        yield chunk({"role": "assistant", "content": "Half"})
        release.wait()

    with canned(lambda seen: Stream(events())) as server, pytest.raises(Setback) as raised:
        try:
            await model_at(server, stream=True, timeout_seconds=0.5).send(request())
        finally:
            release.set()
    assert raised.value.fault.code == "timeout"


async def test_a_stream_that_breaks_off_is_no_answer():
    half = Stream([chunk({"role": "assistant", "content": "Half"})])
    with canned(lambda seen: half) as server, pytest.raises(Setback) as raised:
        await model_at(server, stream=True).send(request())
    assert (raised.value.fault.code, raised.value.spent.model_calls) == ("provider_error", 1)


@pytest.mark.parametrize(
    ("name", "reply"),
    [("openai/x", chat({"content": "Half"}, "error")), ("gemini/x", gemini(finish_reason="MALFORMED_FUNCTION_CALL"))],
)
async def test_a_reply_that_the_provider_marks_as_broken_is_marked(name, reply):
    with canned(lambda seen: reply) as server:
        assert (await model_at(server, name).send(request())).broken


@pytest.mark.parametrize(
    ("name", "reason"),
    [("openai/x", "network_error"), ("openrouter/a/x", "error"), ("deepseek/x", "insufficient_system_resource")],
)
async def test_a_stream_that_the_provider_marks_as_broken_is_marked(name, reason):
    with canned(lambda seen: Stream([chunk({"content": "Half"}), chunk({}, reason), "data: [DONE]"])) as server:
        assert (await model_at(server, name, stream=True).send(request())).broken


async def test_a_stream_that_ends_in_an_error_is_no_refusal():
    events = [chunk({"content": "Half"}), chunk({}, "error")]
    with canned(lambda seen: Stream(events)) as server, pytest.raises(Setback) as raised:
        await model_at(server, stream=True).send(request())
    assert raised.value.fault.code == "provider_error"


@pytest.mark.parametrize("words", ["insufficient funds", "an invalid API key", "an unknown model"])
async def test_an_error_that_quotes_the_prompt_says_nothing_of_the_account(words):
    task = Message(role="user", content=f"<task>Why did the payment fail with {words}?</task>")
    refusal = Error(400, {"message": f"Could not process this input: {task.content}"})
    with canned(lambda seen: refusal) as server, pytest.raises(Setback) as raised:
        await model_at(server).send(Request(role="executor", messages=[MESSAGES[0], task], max_tokens=100))
    assert raised.value.fault.code == "bad_request"


async def test_a_window_that_a_refusal_states_is_learnt():
    refusal = Error(400, {"message": "This model's maximum context length is 4096 tokens."})
    with canned(lambda seen: refusal) as server:
        model = model_at(server)
        with pytest.raises(Setback):
            await model.send(request())
        traits = await model.traits()
    assert traits.prompt_characters / 3 + traits.max_tokens <= 4096


async def test_an_option_that_a_media_error_quotes_is_hidden():
    options = {"extra_headers": {"x-team": "private-team-value"}}
    with canned(lambda seen: Error(400, {"message": "Bad header private-team-value"})) as server:
        model = MediaModel(ModelSettings(model="openai/x", api_base=server.url, api_key="sk-key", options=options))
        with pytest.raises(Setback, match="Bad header") as raised:
            await model.make(Order("image", "A cat"))
    assert "private-team-value" not in str(raised.value)
