"""Steps as spans under OpenTelemetry's GenAI conventions. A node's span is that of its result step."""

import json
import re
import time
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.trace import SpanKind

from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.text.strings import shorten

LONGEST_TEXT = 20_000  # Of one message. Collectors refuse large batches whole.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}
_IN_A_TOOL_CALL = re.compile(r"(.*)/(?:(?:call|ask)-[0-9a-f]{12}|once-|handle\d*(?:/|$))")


@dataclass
class Span:
    name: str
    attributes: dict[str, Any]
    kind: SpanKind = SpanKind.INTERNAL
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
    return [*(replace(other, ended=other.ended or nodes[0].ended) for other in others), *nodes]


def parent_of(step: Step) -> str | None:
    """The id of the step whose span is above this one's."""
    if step.role == "result":
        above = step.node_id.rpartition(".")[0]
        return f"{above}/result" if above else None
    return match[1] if (match := _IN_A_TOOL_CALL.match(step.id)) else f"{step.node_id}/result"


def describe(run: RunRecord, step: Step, *, content: bool) -> Span:
    """Without `content`, nothing that a person, model or tool wrote is in the span, but for a tool's name."""
    inputs, output = json.loads(step.inputs or "{}"), json.loads(step.output or "{}")
    code = message = None
    if step.role == "result":
        name = f"node {step.node_id}"
        span = Span(f"invoke_agent {name}", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name})
        span.attributes["roma.node.status"] = step.outcome
        texts = _exchange([{"role": "user", "content": inputs["goal"]}] if inputs else [], output)
        if output.get("failed"):
            code, message = output["gaps"][0]["code"], output["gaps"][0]["reason"]
    elif step.role == "tool":
        name = shorten(inputs.get("tool", ""), 100)
        span = Span(f"execute_tool {name}", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name})
        texts = {"gen_ai.tool.call.arguments": dump(inputs.get("arguments")), "gen_ai.tool.call.result": dump(output)}
        texts = {key: shorten(text, LONGEST_TEXT) for key, text in texts.items()}
        if output.get("is_error"):
            code, message = "tool_error", output.get("text")
    elif step.model:
        span = _chat(step)
        texts = _exchange(inputs.get("messages") or [{"role": "user", "content": inputs.get("prompt", "")}], output)
    else:
        span = Span(step.role, {})
        texts = {"roma.step.inputs": step.inputs, "roma.step.output": step.output}
        texts = {key: shorten(text, LONGEST_TEXT) for key, text in texts.items() if text}
        if step.role == "approval":
            span.attributes["roma.approval.kind"] = inputs["kind"]
            span.attributes["roma.approval.decision"] = output.get("decision", "approve" if step.answer else "none")
    if step.outcome == "error":
        code, message = output["code"], output["message"]
    elif step.outcome == "cancelled" or step.state != "done":
        code = "cancelled"
    span.attributes |= {"gen_ai.conversation.id": run.id, "roma.node.id": step.node_id}
    span.attributes |= {"roma.step.path": step.path, "roma.step.role": step.role} | (texts if content else {})
    if code:
        span.attributes["error.type"], span.error = code, shorten(message, 1000) if content and message else code
    return span


def _chat(step: Step) -> Span:
    provider, _, model = step.model.partition("/")
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model or provider,
    }
    if usage := step.usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        } | ({} if usage.unpriced_calls else {"roma.cost_usd": usage.cost_usd})
    return Span(f"chat {model or provider}", attributes, SpanKind.CLIENT)


def _exchange(messages: list[dict[str, Any]], output: dict[str, Any]) -> dict[str, str]:
    reply = _message({"role": "assistant", "content": output.get("text"), "calls": output.get("calls")})
    reply["finish_reason"] = "length" if output.get("cut_off") else "tool_call" if output.get("calls") else "stop"
    sides = {"input": [_message(message) for message in messages], "output": [reply] if reply["parts"] else []}
    return {f"gen_ai.{side}.messages": dump(listed) for side, listed in sides.items() if listed}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    text = shorten(message["content"] or "", LONGEST_TEXT)
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message.get("call_id"), "response": text}]
    else:
        parts = [{"type": "text", "content": text}] if text else []
    calls = [{"type": "tool_call", **call} for call in message.get("calls") or ()]
    return {"role": message["role"], "parts": parts + calls}
