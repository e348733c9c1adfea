"""Trying a model as a run would use it: for an answer, for a tool call, and for data that fits a schema."""

import json
from contextlib import suppress
from typing import Any

import anyio

from roma_engine import RomaError
from roma_engine.errors import Failure
from roma_engine.models.protocol import Host, Message, Model, Reply, Request, ToolSpec, without_native_tools
from roma_engine.roles.replies.reasoning import without_reasoning
from roma_engine.roles.replies.text_calls import read_calls
from roma_engine.text.json_replies import Unusable, read_data

REPLY_TOKENS = 2048  # The replies are a few words, but a model may reason first.
WARNING = "Warning:"

_TOOL = ToolSpec(
    name="weather__today",
    description="Today's weather in a city.",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
_SCHEMA = {
    "type": "object",
    "properties": {"sum": {"type": "integer"}},
    "required": ["sum"],
    "additionalProperties": False,
}


async def try_model(model: Model | Host) -> str:
    """A line for each finding. Only a model that gives no answer fails, since runs can work around the rest."""
    if isinstance(model, Host):
        return "The host that calls solve is the model, and needs no key. To use another, set ROMA_MODEL."
    findings = [await _try_answer(model)]
    for what, trial in (("a tool call", _try_tool), ("a schema", _try_schema)):
        try:
            findings.append(await trial(model))
        except Failure as failure:
            findings.append(f"{WARNING} the request with {what} failed. {failure}")
    return "\n".join(findings)


async def _try_answer(model: Model) -> str:
    priced = (await model.traits()).input_price is not None
    started = anyio.current_time()
    try:
        reply = await _ask(model, "Reply with the word ok.")
        if not (reply.text.strip() or reply.cut_off):  # A reasoning model may spend all on thought.
            raise Failure("empty", f"{model.name} gave an empty reply")
    except Failure as failure:
        remedy = "Check its table under [models] in roma.toml, or try again later"
        raise RomaError(f"{str(failure).rstrip('. :')}. {remedy}.") from None
    finding = f"{model.name} answered in {anyio.current_time() - started:.1f} s."
    if not priced and reply.usage and not reply.usage.unpriced_calls:
        finding += " Its cost is known only after each call, so a run can pass max_cost_usd by the calls in flight."
    elif not priced:
        finding += " Its price is unknown, so max_cost_usd cannot bind it."
    return _with_notes(finding, reply)


async def _try_tool(model: Model) -> str:
    reply = await _ask(model, "Use the tool to find today's weather in Oslo.", tools=[_TOOL])
    calls = reply.calls
    if not calls:
        with suppress(Unusable):
            calls = read_calls(without_reasoning(reply.text), {_TOOL.name: _TOOL.parameters}, wants_data=False)
    if not any(call.name == _TOOL.name and isinstance(call.arguments, dict) for call in calls):
        finding = f"{WARNING} it did not call a tool when asked to, so its leaves may answer without theirs."
    elif reply.calls:
        finding = "It called a tool natively."
    else:
        finding = "It called a tool in the text of its reply, not natively."
    return _with_notes(finding, reply)


async def _try_schema(model: Model) -> str:
    task = f"Add 2 and 3. Reply with only JSON that satisfies this schema: {json.dumps(_SCHEMA)}"
    reply = await _ask(model, task, wants_json=True, reply_schema=_SCHEMA)
    try:
        read_data(without_reasoning(reply.text), _SCHEMA)
    except Unusable:
        finding = f"{WARNING} its reply did not fit a simple schema, so its plans, verdicts and data may be unusable."
    else:
        finding = "Its reply fitted a schema."
    return _with_notes(finding, reply)


async def _ask(model: Model, task: str, **fields: Any) -> Reply:
    traits = await model.traits()
    messages = [
        Message(role="system", content="This is a test of the connection."),
        Message(role="user", content=f"<task>{task}</task>"),
    ]
    request = Request(role="executor", messages=messages, max_tokens=min(REPLY_TOKENS, traits.max_tokens), **fields)
    return await model.complete(request if traits.native_tools else without_native_tools(request))


def _with_notes(finding: str, reply: Reply) -> str:
    """The notes say what the provider refused, and what the request fell back on."""
    return " ".join([finding, *reply.notes])
