"""Reading what came back: the text, the calls, the reasoning to return, the sources, and the cost."""

import json
import math
from collections.abc import Iterator
from typing import Any

from roma_engine.models.protocol import Call, Reply, estimate
from roma_engine.models.provider.adapter import Exchange
from roma_engine.models.provider.listing import Prices
from roma_engine.text.json_replies import values
from roma_engine.text.strings import scrub
from roma_engine.values.tasks import Source, Usage

BROKEN = frozenset(
    {"error", "network_error", "abort", "insufficient_system_resource", "malformed_function_call", "malformed_response"}
    | {"unexpected_tool_call", "too_many_tool_calls", "missing_thought_signature", "malformed_tool_use"}
)
"""Providers' reasons for ending a reply, which LiteLLM reports as an ordinary stop."""
_REASONING = ("thinking_blocks", "reasoning_content", "reasoning_items")
_KEPT_BY_LITELLM = ("phase", "openai_responses_replay", "thought_signatures")
_OF_A_CALL = ("extra_content", "provider_specific_fields")
_GROWING = ("text", "summary")  # The fields of a streamed `reasoning_details` entry that come in pieces.


def read(exchange: Exchange) -> Reply:
    choice = exchange.response.choices[0]
    message = choice.message
    calls = [_call(call) for call in message.tool_calls or ()]
    carry = _reasoning(message)
    if exchange.chunks:
        _add_what_streaming_drops(exchange.chunks, calls, carry)
    native_reason = str(_specific(choice).get("native_finish_reason") or exchange.stream_ending)
    refusal = _specific(message).get("refusal") or getattr(message, "refusal", None)
    return Reply(
        text=scrub(message.content or ""),
        calls=calls,
        cut_off=choice.finish_reason == "length",
        refused=choice.finish_reason == "content_filter" or bool(refusal),
        broken=native_reason.lower() in BROKEN,
        carry=_plain(carry) if calls and carry else None,
    )


def _call(call: Any) -> Call:
    text = scrub(call.function.arguments or "").strip() or "{}"
    arguments = next((value for value in values(text) if isinstance(value, dict)), text)
    carry = _present(call, _OF_A_CALL)
    return Call(
        id=call.id or "", name=scrub(call.function.name or ""), arguments=arguments, carry=_plain(carry) or None
    )


def _reasoning(message: Any) -> dict[str, Any]:
    carry = _present(message, _REASONING)
    specific = _specific(message)
    if details := specific.get("reasoning_details"):
        carry["reasoning_details"] = details
    if kept := {name: specific[name] for name in _KEPT_BY_LITELLM if specific.get(name)}:
        carry["provider_specific_fields"] = kept
    return carry


def _add_what_streaming_drops(chunks: list[Any], calls: list[Call], carry: dict[str, Any]) -> None:
    """LiteLLM joins the chunks without OpenRouter's reasoning, and without the signatures on calls."""
    details: list[dict[str, Any]] = []
    calls_by_id = {call.id: call for call in calls}
    for delta in _deltas(chunks):
        for piece in getattr(delta, "reasoning_details", None) or ():
            _add_detail(details, piece)
        for part in delta.tool_calls or ():
            extra = getattr(part, "extra_content", None)
            if extra and part.id in calls_by_id:
                call = calls_by_id[part.id]
                call.carry = {**(call.carry or {}), "extra_content": _plain(extra)}
    if details:
        carry["reasoning_details"] = details


def _add_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    last = details[-1] if details else {}
    is_same_entry = all(last.get(name) == piece.get(name) for name in ("type", "index"))
    if not details or not is_same_entry or "data" in piece:
        details.append(dict(piece))
        return
    for name, value in piece.items():
        if name in _GROWING:
            last[name] = (last.get(name) or "") + (value or "")
        elif value:
            last[name] = value


def _deltas(chunks: list[Any]) -> Iterator[Any]:
    return (chunk.choices[0].delta for chunk in chunks if chunk.choices)


def _specific(part: Any) -> dict[str, Any]:
    return getattr(part, "provider_specific_fields", None) or {}


def _present(part: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(part, name) for name in names if getattr(part, name, None)}


def _plain(value: Any) -> Any:
    return scrub(json.loads(json.dumps(value, default=dict)))


# Web search


def sources(response: Any) -> list[Source]:
    """The pages that the provider's search found: those that the reply cites, and then the others."""
    message = response.choices[0].message
    specific = _specific(message)
    pages = [note.get("url_citation", note) for note in _plain(getattr(message, "annotations", None) or [])]
    for citations in specific.get("citations") or ():
        pages += citations if isinstance(citations, list) else []
    for result in specific.get("web_search_results") or ():
        pages += result["content"] if isinstance(result.get("content"), list) else []
    pages += getattr(response, "search_results", None) or []
    found: dict[str, Source] = {}
    for page in scrub(pages):
        if isinstance(page, dict) and page.get("url"):
            found.setdefault(page["url"], Source(uri=page["url"], title=page.get("title") or ""))
    return list(found.values())


# Cost


def tokens_used(response: Any, prompt_characters: int) -> Usage:
    """As yet unpriced. Where the provider counts no tokens, they are estimated."""
    counted: Any = getattr(response, "usage", None)
    if not getattr(counted, "prompt_tokens", 0):
        return estimate(prompt_characters, response.choices[0].message.content or "")
    return Usage(
        model_calls=1,
        input_tokens=counted.prompt_tokens,
        output_tokens=counted.completion_tokens or 0,
        cached_tokens=getattr(counted.prompt_tokens_details, "cached_tokens", 0) or 0,
        unpriced_calls=1,
    )


def bill(usage: Any) -> float | None:
    """What the provider says that the call cost, from the `usage` of its reply."""
    fields = dict(usage or {})
    cost = fields.get("cost")
    if isinstance(cost, dict):  # Perplexity's.
        cost = cost.get("total_cost")
    if not isinstance(cost, int | float) or not 0 <= cost < math.inf:
        return None
    if fields.get("is_byok"):  # OpenRouter's fee alone. The user's own key paid for the rest.
        cost += (fields.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return float(cost)


def priced(usage: Usage, prices: Prices, known_cost: float | None) -> Usage:
    """With the cost that is known, or else that of its tokens, if they have a price."""
    rates = prices.highest(usage.input_tokens)
    if known_cost is None and rates:
        known_cost = usage.input_tokens * rates[0] + usage.output_tokens * rates[1]
    if known_cost is None:
        return usage
    return usage.model_copy(update={"cost_usd": known_cost, "unpriced_calls": 0})


def spent_in_vain(exchange: Exchange, prompt_characters: int, prices: Prices) -> Usage | None:
    """What a request that ended in an error has cost, if the model had begun to reply."""
    if exchange.chunks:
        pieces = []
        for delta in _deltas(exchange.chunks):
            pieces += [delta.content, getattr(delta, "reasoning_content", None)]
            pieces += [part.function.arguments for part in delta.tool_calls or ()]
        return priced(estimate(prompt_characters, "".join(filter(None, pieces))), prices, None)

    body = exchange.body()
    counts = body.get("usage") or body.get("usageMetadata")  # The second is Gemini's.
    if not isinstance(counts, dict):
        return None
    prompt = counts.get("prompt_tokens") or counts.get("input_tokens") or counts.get("promptTokenCount") or 0
    total = counts.get("total_tokens") or counts.get("totalTokenCount") or prompt
    usage = Usage(model_calls=1, input_tokens=prompt, output_tokens=max(total - prompt, 0), unpriced_calls=1)
    return priced(usage, prices, bill(counts))
