"""OpenAI's Responses API, for an account that stores nothing: reasoning comes back only in its encrypted form."""

import json
from itertools import count, pairwise

from tests.engine.routes.standins.base import INPUT_TOKENS, OUTPUT_TOKENS, Heard, StandIn, check_name, halves, require
from tests.engine.routes.standins.chat import check_openai_schema


class Responses(StandIn):
    """It is stricter than the real one, which misses a call's reasoning only if the call comes with its item's id."""

    def hear(self, path, body):
        require(path.endswith("/responses"), f"Invalid URL (POST {path})")
        for name in ("max_tokens", "messages", "response_format", "reasoning_effort"):
            require(name not in body, f"Unknown parameter: '{name}'.")
        require('"cache_control"' not in json.dumps(body), "Unknown parameter: 'cache_control'.")
        heard = Heard(body, may_call=body.get("tool_choice") != "none", streams=bool(body.get("stream")))
        if body.get("instructions"):
            heard.texts.append(body["instructions"])
        for index, tool in enumerate(body.get("tools", ())):
            check_name(tool["name"], f"tools[{index}].name")
            check_openai_schema(tool["parameters"], f"function '{tool['name']}'", strict=tool.get("strict"))
            heard.tools.append(tool["name"])
        for item in body["input"]:
            self._hear_item(heard, item)
        self._check_order(body["input"], heard.reasoning)

        form = body.get("text", {}).get("format", {})
        if form.get("type") == "json_object":
            has_word = "json" in json.dumps(body["input"]).lower()
            require(has_word, "Input messages must contain the word 'json' to use 'text.format' of 'json_object'.")
        if form.get("type") == "json_schema":
            heard.schema = form["schema"]
            check_openai_schema(heard.schema, "response_format", strict=form.get("strict"))
        return heard

    def _hear_item(self, heard, item):
        match item.get("type", "message"):
            case "reasoning":
                require("summary" in item, "Missing required parameter: 'summary'.")
                thought = item["id"].removeprefix("rs_")
                is_whole = item.get("encrypted_content") == f"sealed-{thought}"
                require(is_whole, f"Item with id '{item['id']}' not found. Items are not persisted.")
                heard.reasoning.append(thought)
            case "function_call_output":
                heard.outputs += _texts(item["output"])
            case "message":
                heard.texts += _texts(item["content"])
                heard.images += json.dumps(item["content"]).count('"type": "input_image"')

    def _check_order(self, items, thoughts):
        for item, following in pairwise([*items, {"role": "user"}]):
            if item.get("type") == "reasoning":
                leads_on = following.get("type") == "function_call" or following.get("role") == "assistant"
                require(leads_on, f"Item '{item['id']}' of type 'reasoning' lacks its required following item.")
        calls = {item["call_id"] for item in items if item.get("type") == "function_call"}
        answered = {item["call_id"] for item in items if item.get("type") == "function_call_output"}
        require(calls == answered, f"Function calls and their outputs do not match: {sorted(calls ^ answered)}.")
        for call in calls:
            has_reasoning = any(thought in call for thought in thoughts) or "thought" not in call
            require(has_reasoning, f"Item '{call}' of type 'function_call' lacks its required 'reasoning' item.")

    def whole(self, heard, say):
        summary = [{"type": "summary_text", "text": say.thought}]
        sealed = f"sealed-{say.thought}"
        output = [{"type": "reasoning", "id": f"rs_{say.thought}", "summary": summary, "encrypted_content": sealed}]
        done = {"status": "completed"}
        if say.text:
            content = [{"type": "output_text", "text": say.text, "annotations": []}]
            output.append(
                {"type": "message", "id": f"msg_{say.thought}", "role": "assistant", "content": content, **done}
            )
        for identifier, name, arguments in say.numbered_calls("call_"):
            call = {"call_id": identifier, "name": name, "arguments": json.dumps(arguments)}
            output.append({"type": "function_call", "id": f"fc_{identifier}", **call, **done})
        return {
            "id": f"resp_{say.thought}",
            "object": "response",
            "created_at": 1,
            "model": heard.body["model"],
            "status": "incomplete" if say.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if say.cut_off else None,
            "error": None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": INPUT_TOKENS,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": OUTPUT_TOKENS,
                "output_tokens_details": {"reasoning_tokens": OUTPUT_TOKENS // 2},
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }

    def events(self, heard, say):
        response = self.whole(heard, say)
        empty = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events = [{"type": "response.created", "response": response | empty}]
        for index, item in enumerate(response["output"]):
            events += _item_events(index, item)
        events.append({"type": f"response.{response['status']}", "response": response})
        return [event | {"sequence_number": number} for number, event in zip(count(), events, strict=False)]


def _texts(content):
    return [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]


def _item_events(index, item):
    place = {"item_id": item["id"], "output_index": index}
    if item["type"] == "reasoning":
        empty = {"summary": [], "encrypted_content": None}
        delta = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
        text = item["summary"][0]["text"]
    elif item["type"] == "message":
        empty = {"content": [], "status": "in_progress"}
        delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
        text = item["content"][0]["text"]
    else:
        empty = {"arguments": "", "status": "in_progress"}
        delta = {"type": "response.function_call_arguments.delta"}
        text = item["arguments"]
    return [
        {"type": "response.output_item.added", "output_index": index, "item": item | empty},
        *(delta | place | {"delta": piece} for piece in halves(text)),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]
