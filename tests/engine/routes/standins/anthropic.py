"""Anthropic's Messages API, for a model that binds each thinking block to all that precedes it."""

import json
from hashlib import sha256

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

MOST_CACHE_MARKS = 4
LARGEST_IMAGE = 10 * 2**20  # Of base64.
UNSUPPORTED_KEYWORDS = {"oneOf", "not", "minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems"}


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without_marks(value):
    if isinstance(value, list):
        return [_without_marks(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _without_marks(inner) for key, inner in value.items() if key != "cache_control"}
    return value


def _signature(body, position, thought):
    """It covers the thought, the system prompt, the tools and the messages before this position."""
    messages = []
    for message in body["messages"][:position]:
        blocks = [block for block in _blocks(message["content"]) if block["type"] != "thinking"]
        for block in blocks:
            is_result = block["type"] == "tool_result"
            messages.append([message["role"], block | {"content": _blocks(block["content"])} if is_result else block])
    bound = _without_marks([thought, _blocks(body.get("system", [])), body.get("tools"), messages])
    return sha256(json.dumps(bound, sort_keys=True).encode()).hexdigest()


class Anthropic(StandIn):
    prefix = ""

    def error(self, message):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    def hear(self, path, body):
        require(path.startswith("/v1/messages"), f"Not found: {path}")
        require("max_tokens" in body, "max_tokens: Field required")
        marks = json.dumps(body).count('"cache_control": {')
        require(marks <= MOST_CACHE_MARKS, f"A maximum of 4 blocks with cache_control may be provided. Found {marks}.")
        require(body["messages"][-1]["role"] == "user", "The conversation must end with a user message.")
        choice = body.get("tool_choice", {}).get("type", "auto")
        require(choice in ("auto", "none"), "Thinking may not be enabled when tool_choice forces tool use.")

        heard = Heard(body, may_call=choice != "none", streams=bool(body.get("stream")))
        heard.texts += [block["text"] for block in _blocks(body.get("system", []))]
        for index, tool in enumerate(body.get("tools", ())):
            check_name(tool["name"], f"tools.{index}.custom.name", longest=128)
            require(tool["input_schema"].get("type") == "object", f"tools.{index}.custom.input_schema.type: not object")
            heard.tools.append(tool["name"])
        require(len(set(heard.tools)) == len(heard.tools), "tools: Tool names must be unique.")
        if form := body.get("output_config", {}).get("format") or body.get("output_format"):
            heard.schema = form["schema"]
            self._check_schema(heard.schema)
        for position in range(len(body["messages"])):
            self._hear_message(heard, position)
        return heard

    def _check_schema(self, schema):
        for inner in subschemas(schema):
            unsupported = UNSUPPORTED_KEYWORDS & inner.keys()
            require(not unsupported, f"output_config.format.schema: {sorted(unsupported)} is not supported")
            if inner.get("type") == "object":
                is_closed = inner.get("additionalProperties") is False
                require(is_closed, "output_config.format.schema: 'additionalProperties' must be set to false")

    def _hear_message(self, heard, position):
        body = heard.body
        place = f"messages.{position}"
        blocks = _blocks(body["messages"][position]["content"])
        require(blocks, f"{place}: all messages must have non-empty content")
        for block in blocks:
            match block["type"]:
                case "text":
                    require(block["text"].strip(), f"{place}: text content blocks must be non-empty")
                    heard.texts.append(block["text"])
                case "image":
                    require(len(block["source"]["data"]) <= LARGEST_IMAGE, f"{place}: image exceeds 10 MB maximum")
                    heard.images += 1
                case "thinking":
                    is_bound = block.get("signature") == _signature(body, position, block["thinking"])
                    require(is_bound, f"{place}: Invalid `signature`. The block is bound to a different conversation.")
                    heard.reasoning.append(block["thinking"])
                case "tool_use":
                    require(heard.tools, "Requests with `tool_use` blocks must define `tools`.")
                    check_name(block["id"], f"{place}.tool_use.id")
                    following = _blocks(body["messages"][position + 1]["content"])
                    is_answered = block["id"] in [result.get("tool_use_id") for result in following]
                    require(is_answered, f"{place}: a `tool_use` has no `tool_result` immediately after")
                case "tool_result":
                    heard.outputs += [inner["text"] for inner in _blocks(block["content"])]

    def whole(self, heard, say):
        signature = _signature(heard.body, len(heard.body["messages"]), say.thought)
        content = [{"type": "thinking", "thinking": say.thought, "signature": signature}]
        if say.text:
            content.append({"type": "text", "text": say.text})
        for identifier, name, arguments in say.numbered_calls("toolu_"):
            content.append({"type": "tool_use", "id": identifier, "name": name, "input": arguments})
        finished = "tool_use" if say.calls else "end_turn"
        return {
            "id": f"msg_{say.thought}",
            "type": "message",
            "role": "assistant",
            "model": heard.body["model"],
            "content": content,
            "stop_reason": "max_tokens" if say.cut_off else finished,
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }

    def events(self, heard, say):
        message = self.whole(heard, say)
        start = {"content": [], "stop_reason": None, "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": 1}}
        yield {"type": "message_start", "message": message | start}
        yield {"type": "ping"}
        for index, block in enumerate(message["content"]):
            empty, deltas = _in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}


def _in_pieces(block):
    """The fields that a block starts without, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in halves(block["text"])]
    if block["type"] == "tool_use":
        pieces = halves(json.dumps(block["input"]))
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    deltas = [{"type": "thinking_delta", "thinking": piece} for piece in halves(block["thinking"])]
    return {"thinking": "", "signature": ""}, [*deltas, {"type": "signature_delta", "signature": block["signature"]}]
