"""Ollama's own API. Like the real one, it says nothing when it drops what does not fit its window."""

import json

from tests.engine.routes.standins.base import INPUT_TOKENS, OUTPUT_TOKENS, Heard, StandIn, halves, require

DEFAULT_WINDOW = 4096
BYTES_A_TOKEN = 3.5


def _tokens(value):
    return len(json.dumps(value, ensure_ascii=False).encode()) / BYTES_A_TOKEN


class Ollama(StandIn):
    prefix = ""
    stream_type = "application/x-ndjson"

    def serve(self, path, body):
        if path != "/api/show":
            return super().serve(path, body)
        facts = {"general.architecture": "qwen3", "qwen3.context_length": 40_960}
        shown = {"template": "{{ .Tools }}", "capabilities": ["completion", "tools", "thinking"], "model_info": facts}
        return 200, "application/json", json.dumps(shown)

    def error(self, message):
        return {"error": message}

    def frame(self, event):
        return json.dumps(event) + "\n"

    def hear(self, path, body):
        require(path == "/api/chat", f"404 page not found: {path}")
        form = body.get("format")
        require(form in (None, "", "json") or isinstance(form, dict), 'invalid format: expected "json" or a schema')
        heard = Heard(body, schema=form if isinstance(form, dict) else None, streams=body.get("stream", True))
        heard.tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        heard.may_call = not form  # A format binds every token of the reply, so it leaves no way to write a call.

        messages = list(body["messages"])
        window = body.get("options", {}).get("num_ctx", DEFAULT_WINDOW)
        while len(messages) > 2 and _tokens([body.get("tools"), messages]) > window:
            del messages[1]
        if _tokens([body.get("tools"), messages]) > window:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"][-window:]}

        for message in messages:
            content = message.get("content", "")
            require(isinstance(content, str), "json: cannot unmarshal array into a field of type string")
            for call in message.get("tool_calls") or ():
                require(isinstance(call["function"]["arguments"], dict), "json: cannot unmarshal string into arguments")
            (heard.outputs if message["role"] == "tool" else heard.texts).append(content)
            heard.images += len(message.get("images") or ())
            if message.get("thinking"):
                heard.reasoning.append(message["thinking"])
        return heard

    def _chunk(self, heard, **message):
        head = {"model": heard.body["model"], "created_at": "2026-01-01T00:00:00Z", "done": False}
        return head | {"message": {"role": "assistant", "content": "", **message}}

    def _calls(self, say):
        calls = [
            {"id": identifier, "function": {"index": index, "name": name, "arguments": arguments}}
            for index, (identifier, name, arguments) in enumerate(say.numbered_calls("call_"))
        ]
        return {"tool_calls": calls} if calls else {}

    def _end(self, say):
        reason = "length" if say.cut_off else "stop"
        return {"done": True, "done_reason": reason, "prompt_eval_count": INPUT_TOKENS, "eval_count": OUTPUT_TOKENS}

    def whole(self, heard, say):
        return self._chunk(heard, content=say.text, thinking=say.thought, **self._calls(say)) | self._end(say)

    def events(self, heard, say):
        yield from (self._chunk(heard, thinking=piece) for piece in halves(say.thought))
        yield from (self._chunk(heard, content=piece) for piece in halves(say.text))
        if say.calls:
            yield self._chunk(heard, **self._calls(say))
        yield self._chunk(heard) | self._end(say)
