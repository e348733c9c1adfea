"""Gemini's own API, for a model of the third generation or later."""

import base64
import json
import re

from tests.engine.routes.standins.base import INPUT_TOKENS, OUTPUT_TOKENS, Heard, StandIn, halves, require, subschemas

# `parameters` and `responseSchema` take a part of OpenAPI's schemas. The fields named `...JsonSchema` take any.
UNKNOWN_FIELDS = {"additionalProperties", "$ref", "$defs", "$schema", "const", "oneOf", "exclusiveMinimum"}


def _field(value, name, default=None):
    """The API takes each field's name in both spellings."""
    snake_case = re.sub(r"[A-Z]", lambda letter: f"_{letter[0].lower()}", name)
    return value.get(name, value.get(snake_case, default))


def _check_schema(schema, place):
    for inner in subschemas(schema):
        unknown = UNKNOWN_FIELDS & inner.keys()
        require(not unknown, f"Invalid JSON payload received. Unknown name {sorted(unknown)} at '{place}'.")
        require(not isinstance(inner.get("type"), list), f"Invalid JSON payload received. '{place}.type' is a list.")
        require(all(isinstance(value, str) for value in inner.get("enum", ())), f"Invalid value at '{place}.enum'.")
        require(inner.get("type", "").lower() != "array" or "items" in inner, f"{place}.items: missing field.")


class Gemini(StandIn):
    prefix = "/v1beta"

    def error(self, message):
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}

    def hear(self, path, body):
        require(re.search(r":(streamG|g)enerateContent", path), f"Not found: {path}")
        mode = _field(_field(body, "toolConfig", {}), "functionCallingConfig", {}).get("mode", "AUTO")
        heard = Heard(body, may_call=mode != "NONE", streams=":stream" in path)
        heard.texts += [part["text"] for part in _field(body, "systemInstruction", {}).get("parts", ())]
        for tool in body.get("tools", ()):
            for index, function in enumerate(_field(tool, "functionDeclarations", ())):
                place = f"tools[0].function_declarations[{index}]"
                require(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", function["name"]), f"{place}.name: Invalid name.")
                _check_schema(function.get("parameters"), f"{place}.parameters")
                heard.tools.append(function["name"])

        config = _field(body, "generationConfig", {})
        _check_schema(_field(config, "responseSchema"), "generation_config.response_schema")
        heard.schema = _field(config, "responseJsonSchema") or _field(config, "responseSchema")
        if heard.schema:
            require(_field(config, "responseMimeType") == "application/json", "A schema needs the JSON mime type.")

        unanswered = 0
        for content in body["contents"]:
            require(content["parts"], "contents.parts must not be empty.")
            answers = [answer for part in content["parts"] if (answer := _field(part, "functionResponse"))]
            require(len(answers) == unanswered, "There must be as many function responses as function calls.")
            heard.outputs += ["\n".join(map(str, answer["response"].values())) for answer in answers]
            heard.texts += [part["text"] for part in content["parts"] if "text" in part and not part.get("thought")]
            heard.images += sum(bool(_field(part, "inlineData")) for part in content["parts"])
            calls = [part for part in content["parts"] if _field(part, "functionCall")]
            unanswered = len(calls)
            if calls:
                heard.reasoning += self._thoughts_of(calls[0])
        return heard

    def _thoughts_of(self, part):
        signature = _field(part, "thoughtSignature")
        require(signature, "Function call is missing a thought_signature in functionCall parts.")
        thought = base64.b64decode(signature).decode(errors="replace")
        if thought == "skip_thought_signature_validator":  # Documented, for calls that the model did not make.
            return []
        require(thought in [say.thought for say in self.said], "Corrupted thought signature.")
        return [thought]

    def _parts(self, say, texts):
        parts = [{"text": text} for text in texts if text]
        calls = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in say.calls]
        signed = calls[0] if calls else next(reversed(parts), {})
        signed["thoughtSignature"] = base64.b64encode(say.thought.encode()).decode()
        return [{"text": f"Summary of {say.thought}", "thought": True}, *parts, *calls]

    def _response(self, say, parts, *, is_last):
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
        usage = {"promptTokenCount": INPUT_TOKENS, "totalTokenCount": INPUT_TOKENS}
        if is_last:
            candidate["finishReason"] = "MAX_TOKENS" if say.cut_off else "STOP"
            usage["candidatesTokenCount"] = usage["thoughtsTokenCount"] = OUTPUT_TOKENS // 2
            usage["totalTokenCount"] += OUTPUT_TOKENS
        return {"responseId": say.thought, "candidates": [candidate], "usageMetadata": usage}

    def whole(self, heard, say):
        return self._response(say, self._parts(say, [say.text]), is_last=True)

    def events(self, heard, say):
        for part in self._parts(say, halves(say.text)):
            yield json.dumps(self._response(say, [part], is_last=False))
        yield json.dumps(self._response(say, [{"text": ""}], is_last=True))
