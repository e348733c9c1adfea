"""Steps as spans under OpenTelemetry's GenAI conventions. A node's span is that of its result step."""

import json
import re
import time
from dataclasses import dataclass, field, replace
from typing import Any

from opentelemetry.trace import SpanKind

from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.strings import shorten

LONGEST_TEXT = 20_000  # Of one message. Collectors refuse large batches whole.
LONGEST_TOOL_NAME = 100
LONGEST_ERROR = 1000
# LiteLLM's names for providers, where the conventions have another.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}
# The id of a step that a tool made during its call. The group is the id of that call's step.
_IN_A_TOOL_CALL = re.compile(r"(.*)/(?:(?:call|ask)-[0-9a-f]{12}|once-|(?:handle|allowance)\d*(?:/|$))")


@dataclass
class Span:
    name: str
    attributes: dict[str, Any]
    kind: SpanKind = SpanKind.INTERNAL
    content: dict[str, str] = field(default_factory=dict)
    """The attributes that hold what a person, model or tool wrote."""
    error_type: str | None = None
    error: str | None = None


async def ended_with(store: Store, run: RunRecord, step: Step) -> list[Step]:
    """The steps whose spans are due now that this one is committed.

    What a host or person answered may have been stored by any process, so it is sent when its node ends.
    """
    if step.role not in ("result", "cancel"):
        return [step]
    ended_node = step.node_id if step.role == "result" else None  # A cancellation ends every unfinished node.
    starts = await store.node_starts(run.id, ended_node)
    others = await store.supplied_or_unfinished_steps(run.id, ended_node)
    if step.role == "cancel":
        ended = Step("", "result", "result", outcome="cancelled", ended=time.time())
        nodes = [replace(ended, node_id=node_id) for node_id in {step.node_id, *starts}]
    else:
        nodes = [step]
    # A resumed node began before this owner took it up, and a rerun's copied steps began before the run.
    nodes = [replace(node, started=max(starts.get(node.node_id, 0), run.started)) for node in nodes]
    others = [replace(other, ended=other.ended or nodes[0].ended) for other in others]
    return others + nodes


def parent_of(step: Step) -> str | None:
    """The id of the step whose span is above this one's."""
    if step.role == "result":
        above = step.node_id.rpartition(".")[0]
        return f"{above}/result" if above else None
    if match := _IN_A_TOOL_CALL.match(step.id):
        return match[1]
    return f"{step.node_id}/result"


def describe(run: RunRecord, step: Step, *, content: bool) -> Span:
    """Without `content`, nothing that a person, model or tool wrote is in the span, but for a tool's name."""
    inputs = json.loads(step.inputs or "{}")
    output = json.loads(step.output or "{}")
    if step.role == "result":
        span = _node_span(step, inputs, output)
    elif step.role == "tool":
        span = _tool_span(inputs, output)
    elif step.model:
        span = _chat_span(step, inputs, output)
    else:
        span = _other_span(step, inputs, output)

    if step.outcome == "error":
        span.error_type = output["code"]
        span.error = output["message"]
    elif step.outcome == "cancelled" or step.state != "done":
        span.error_type = "cancelled"

    span.attributes |= {
        "gen_ai.conversation.id": run.id,
        "roma.node.id": step.node_id,
        "roma.step.path": step.path,
        "roma.step.role": step.role,
    }
    if content:
        span.attributes |= span.content
    if span.error_type:
        span.attributes["error.type"] = span.error_type
    # An error's message may quote content, so without `content` its type stands in for it.
    span.error = shorten(span.error, LONGEST_ERROR) if content and span.error else span.error_type
    return span


def _node_span(step: Step, inputs: dict[str, Any], output: dict[str, Any]) -> Span:
    name = f"node {step.node_id}"
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name, "roma.node.status": step.outcome}
    messages = [{"role": "user", "content": inputs["goal"]}] if inputs else []
    span = Span(f"invoke_agent {name}", attributes, content=_exchange(messages, output))
    if output.get("failed"):
        span.error_type = output["gaps"][0]["code"]
        span.error = output["gaps"][0]["reason"]
    return span


def _tool_span(inputs: dict[str, Any], output: dict[str, Any]) -> Span:
    name = shorten(inputs.get("tool", ""), LONGEST_TOOL_NAME)
    span = Span(f"execute_tool {name}", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name})
    span.content["gen_ai.tool.call.arguments"] = shorten(dump(inputs.get("arguments")), LONGEST_TEXT)
    span.content["gen_ai.tool.call.result"] = shorten(dump(output), LONGEST_TEXT)
    if output.get("is_error"):
        span.error_type = "tool_error"
        span.error = output.get("text")
    return span


def _chat_span(step: Step, inputs: dict[str, Any], output: dict[str, Any]) -> Span:
    provider, _, model = step.model.partition("/")
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model or provider,
    }
    if usage := step.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
        if not usage.unpriced_calls:
            attributes["roma.cost_usd"] = usage.cost_usd
    messages = inputs.get("messages") or [{"role": "user", "content": inputs.get("prompt", "")}]
    return Span(f"chat {model or provider}", attributes, SpanKind.CLIENT, _exchange(messages, output))


def _other_span(step: Step, inputs: dict[str, Any], output: dict[str, Any]) -> Span:
    span = Span(step.role, {})
    if step.inputs:
        span.content["roma.step.inputs"] = shorten(step.inputs, LONGEST_TEXT)
    if step.output:
        span.content["roma.step.output"] = shorten(step.output, LONGEST_TEXT)
    if step.role == "approval":
        span.attributes["roma.approval.kind"] = inputs["kind"]
        span.attributes["roma.approval.decision"] = output.get("decision", "approve" if step.answer else "none")
    return span


def _exchange(messages: list[dict[str, Any]], output: dict[str, Any]) -> dict[str, str]:
    """The attributes for the messages sent and the reply. A side that is empty is left out."""
    attributes = {}
    if messages:
        attributes["gen_ai.input.messages"] = dump([_message(message) for message in messages])
    reply = _message({"role": "assistant", "content": output.get("text"), "calls": output.get("calls")})
    if reply["parts"]:
        reply["finish_reason"] = _finish_reason(output)
        attributes["gen_ai.output.messages"] = dump([reply])
    return attributes


def _finish_reason(output: dict[str, Any]) -> str:
    if output.get("cut_off"):
        return "length"
    return "tool_call" if output.get("calls") else "stop"


def _message(message: dict[str, Any]) -> dict[str, Any]:
    text = shorten(message["content"] or "", LONGEST_TEXT)
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message.get("call_id"), "response": text}]
    else:
        parts = [{"type": "text", "content": text}] if text else []
    calls = [{"type": "tool_call", **call} for call in message.get("calls") or ()]
    return {"role": message["role"], "parts": parts + calls}
