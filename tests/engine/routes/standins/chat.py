"""Chat completions, as OpenAI, OpenRouter and Gemini's compatible address each serve them."""

import json
import re

from tests.engine.routes.standins.base import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Heard,
    StandIn,
    check_name,
    halves,
    require,
    subschemas,
)

OPENROUTER_BILL = 0.0125  # Dollars a reply.


def check_openai_schema(schema, place, *, strict):
    require(schema.get("type") == "object", f"Invalid schema for {place}: it must be of 'type: \"object\"'.")
    for inner in subschemas(schema):
        require(inner.get("type") != "array" or "items" in inner, f"Invalid schema for {place}: array without items.")
        if not strict:
            continue
        require(not {"oneOf", "allOf", "not"} & inner.keys(), f"Invalid schema for {place}: keyword not permitted.")
        require({"type", "anyOf", "$ref"} & inner.keys(), f"Invalid schema for {place}: a 'type' key is required.")
        if inner.get("type") == "object":
            is_closed = inner.get("additionalProperties") is False
            require(is_closed, f"Invalid schema for {place}: 'additionalProperties' is required to be false.")
            is_whole = set(inner.get("required", ())) == set(inner.get("properties", ()))
            require(is_whole, f"Invalid schema for {place}: 'required' must include every key in properties.")


class Chat(StandIn):
    """The common form. A subclass adds its own rules, and its way to send reasoning."""

    def hear(self, path, body):
        require(path.endswith("/chat/completions"), f"Invalid URL (POST {path})")
        require("tool_choice" not in body or body.get("tools"), "'tool_choice' is only allowed with 'tools'.")
        require("stream_options" not in body or body.get("stream"), "'stream_options' is only allowed with 'stream'.")
        heard = Heard(body, may_call=body.get("tool_choice") != "none", streams=bool(body.get("stream")))
        for index, tool in enumerate(body.get("tools", ())):
            function = tool["function"]
            check_name(function["name"], f"tools[{index}].function.name")
            check_openai_schema(function["parameters"], f"function '{function['name']}'", strict=function.get("strict"))
            heard.tools.append(function["name"])

        unanswered = []
        for message in body["messages"]:
            content = message.get("content") or ""
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            texts = [part["text"] for part in parts if part["type"] == "text"]
            heard.images += len(parts) - len(texts)
            if message["role"] == "tool":
                require(message["tool_call_id"] in unanswered, "A 'tool' message must respond to 'tool_calls'.")
                unanswered.remove(message["tool_call_id"])
                heard.outputs += texts
                continue
            require(not unanswered, f"These tool_call_ids did not have response messages: {unanswered}")
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]
            heard.texts += texts
            if message["role"] == "assistant":
                heard.reasoning += self.reasoning_in(message)

        form = body.get("response_format", {})
        if form.get("type") == "json_object":
            require("json" in heard.text.lower(), "'messages' must contain the word 'json' to use 'json_object'.")
        if form.get("type") == "json_schema":
            heard.schema = form["json_schema"]["schema"]
            check_name(form["json_schema"]["name"], "response_format.json_schema.name")
            if "gpt" in body["model"]:  # Other makers' models have other rules, whatever the address.
                check_openai_schema(heard.schema, "response_format", strict=form["json_schema"].get("strict"))
        return heard

    def reasoning_in(self, message):
        return []

    def reasoning_pieces(self, say):
        """Fields of the deltas that come before the content."""
        return []

    def message(self, say):
        calls = [
            {"id": identifier, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for identifier, name, arguments in say.numbered_calls("call_")
        ]
        return {"role": "assistant", "content": say.text or None, **({"tool_calls": calls} if calls else {})}

    def usage(self):
        total = INPUT_TOKENS + OUTPUT_TOKENS
        return {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": total}

    def whole(self, heard, say):
        finished = "tool_calls" if say.calls else "stop"
        choice = {"index": 0, "message": self.message(say), "finish_reason": "length" if say.cut_off else finished}
        head = {"id": f"chatcmpl-{say.thought}", "created": 1, "model": heard.body["model"]}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": self.usage()}

    def events(self, heard, say):
        whole = self.whole(heard, say)
        [choice] = whole.pop("choices")
        usage = whole.pop("usage")
        head = whole | {"object": "chat.completion.chunk"}
        deltas = [{"role": "assistant", "content": ""}, *self.reasoning_pieces(say)]
        deltas += [{"content": piece} for piece in halves(say.text)]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            function = call["function"]
            deltas.append({"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]})
            for piece in halves(function["arguments"]):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        for delta in deltas:
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if self.streams_usage(heard.body):
            yield head | {"choices": [], "usage": usage}
        yield "[DONE]"

    def streams_usage(self, body):
        return body.get("stream_options", {}).get("include_usage")


class OpenAIChat(Chat):
    """Its reasoning stays hidden. From GPT-5.6 on, it takes tools here only while it does not reason."""

    def hear(self, path, body):
        require("max_tokens" not in body, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        require('"cache_control"' not in json.dumps(body), "Unknown parameter: 'cache_control'.")
        if re.match(r"gpt-(5\.[6-9]|6)", body.get("model", "")) and body.get("tools"):
            require(
                body.get("reasoning_effort") == "none",
                f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            )
        return super().hear(path, body)


class OpenRouter(Chat):
    """It bills each reply. It is stricter than the real one, which for most models only loses missing reasoning."""

    prefix = "/api/v1"

    def _detail(self, thought):
        signed = {"text": thought, "signature": f"signed-{thought}"}
        return {"type": "reasoning.text", **signed, "format": "anthropic-claude-v1", "index": 0}

    def reasoning_in(self, message):
        details = message.get("reasoning_details") or []
        require(details or not message.get("tool_calls"), "reasoning_details must be passed back with tool calls.")
        thoughts = [detail.get("text") for detail in details]
        require(details == [self._detail(thought) for thought in thoughts], "reasoning_details were modified.")
        return thoughts

    def reasoning_pieces(self, say):
        unsigned = self._detail(say.thought)
        signature = unsigned.pop("signature")
        pieces = [{"reasoning": text, "reasoning_details": [unsigned | {"text": text}]} for text in halves(say.thought)]
        return [*pieces, {"reasoning_details": [unsigned | {"text": "", "signature": signature}]}]

    def message(self, say):
        return super().message(say) | {"reasoning": say.thought, "reasoning_details": [self._detail(say.thought)]}

    def usage(self):
        return super().usage() | {"cost": OPENROUTER_BILL}

    def streams_usage(self, body):
        return True


class GeminiCompatible(Chat):
    """The first call of each reply has a signature, which must come back on that call."""

    prefix = "/v1beta/openai"

    def reasoning_in(self, message):
        signatures = []
        for call in (message.get("tool_calls") or [])[:1]:
            signature = (call.get("extra_content") or {}).get("google", {}).get("thought_signature")
            require(signature, f"Function call `{call['function']['name']}` is missing a thought_signature.")
            signatures.append(signature)
        return signatures

    def message(self, say):
        message = super().message(say)
        if say.calls:
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": say.thought}}
        return message
