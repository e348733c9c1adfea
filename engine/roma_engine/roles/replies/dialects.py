"""The markup in which open models write tool calls, when their server does not parse it for them.

Every dialect has an opening mark, and then calls in one of four shapes: a name with tagged parameters, a name with a
JSON object, a JSON object that holds the name, or a Python call.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from roma_engine.models.protocol import Call
from roma_engine.text.json_replies import bracketed, first_object, values
from roma_engine.text.strings import scrub

Schemas = Mapping[str, dict[str, Any]]
"""The parameters of each tool on offer, by its name."""
Found = tuple[list[Call], int]
"""Calls, and the position at which they end."""

_NAME = r"(?:(?:functions|tools|default_api)\.)?(?P<name>[A-Za-z_][\w.-]{0,80})"
_BAR = r"[|｜]"  # DeepSeek's tokens have a full-width bar.
_PREFIX = rf"(?:\w{{1,20}}:|{_BAR}DSML{_BAR})?"
OPENING_MARK = re.compile(
    "|".join(
        [
            rf"<{_PREFIX}(?:tool_?calls?|function_calls?|tool_use|tool_code|longcat_tool_call)>",
            rf"<{_PREFIX}(?:function|invoke)(?:=| name=)",
            rf"<{_BAR}(?:tool[_▁]call[\w▁]{{0,20}}|python_tag|python_start|START_ACTION){_BAR}>",
            r"\[(?:TOOL_CALLS|TOOL_REQUEST)\]",
            r"(?:<\|start\|>assistant ?)?(?:<\|channel\|>)?(?:commentary|analysis) to=",
            r"<\|start\|>assistant to=",
            r"```tool_(?:code|call)\b",
            r"\bfunctools(?=\[\{)",
        ]
    ),
    re.IGNORECASE,
)
# What a model writes after this mark, it has made up: the tool has not run yet.
_IMAGINED_OUTPUT = re.compile(r"(?:<|```|\[)(?:tool_(?:response|output|result)|function_results)", re.IGNORECASE)
_MARKUP = re.compile(r"<[^<>\n]{1,60}>|\[/?[A-Z_]{3,20}\]|```\w*|\b(?:function|json|print|assistant)\b")
LONGEST_GAP = 400  # Characters of markup between two calls.
MOST_CALLS = 500

_TAGGED_HEAD = re.compile(rf"""<{_PREFIX}(?:function|invoke)(?:=| name=)["']?{_NAME}["']?\s*>?""")
_TAGGED_END = re.compile(rf"</{_PREFIX}(?:function|invoke|tool_call)>")
_PARAMETER = re.compile(
    rf"""\s*<{_PREFIX}parameter(?:=| name=)["']?([^"'<>\s]+)["']?[^<>]*>\n?(.*?)\n?</{_PREFIX}parameter>""", re.DOTALL
)
_GLM_HEAD = re.compile(rf"<\w{{0,20}}tool_call>\s*{_NAME}(?=\s*(?:<\w*arg_key>|</\w*tool_call>))")
_GLM_PARAMETER = re.compile(r"\s*<\w*arg_key>([^<>]+)</\w*arg_key>\s*<\w*arg_value>(.*?)</\w*arg_value>", re.DOTALL)
# A name, perhaps a call's id, more special tokens, and the brace that starts the arguments.
_NAMED_HEAD = re.compile(
    rf"(?:to=|[>\]]\s*){_NAME}(?::\d+|\[CALL_ID\]\w+)?(?:\s|<[^<>\n]+>|\[ARGS\]|```|json|commentary|code){{0,12}}(?=\{{)"
)
_JSON_HEAD = re.compile(r"""(?:\[\s*)?\{(?=\s*["'])""")
_PYTHON_HEAD = re.compile(r"[A-Za-z_][\w.]{0,100}\(")
_PYTHON_TOKEN = re.compile(r"""('''|\"\"\"|['"])(?:\\.|(?!\1).)*+\1|[()]""", re.DOTALL)

_NAME_KEYS = ("tool", "name", "tool_name", "function", "action")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "action_input", "tool_input")
_OTHER_KEYS = ("type", "id", "tool_call_id")


def calls_from(text: str, start: int, schemas: Schemas) -> Found:
    """The calls that follow one another from a position on. None at all, if one of them cannot be read."""
    calls: list[Call] = []
    position = start
    while len(calls) < MOST_CALLS and (head := _next_head(text, position)):
        match, read = head
        found, end = read(match, schemas)
        if not found:
            return [], end
        calls += found
        position = end
    return calls, position


def _next_head(text: str, position: int) -> tuple[re.Match[str], Callable[[re.Match[str], Schemas], Found]] | None:
    """The start of the next call, and its reader. Words of prose end the calls, unless an opening mark follows."""
    heads = []
    for pattern, read in _SHAPES:
        if match := pattern.search(text, position, position + LONGEST_GAP):
            heads.append((match, read))
    if not heads:
        return None
    match, read = min(heads, key=lambda head: head[0].start())
    gap = text[position : match.start()]
    if _IMAGINED_OUTPUT.search(gap):
        return None
    if has_words(gap) and not OPENING_MARK.search(text, position, match.end()):
        return None
    return match, read


def has_words(text: str) -> bool:
    """Whether there is anything but markup and punctuation."""
    return re.search(r"\w", _MARKUP.sub("", text)) is not None


def _read_tagged(head: re.Match[str], schemas: Schemas) -> Found:
    """Qwen-Coder, Llama's `<function=`, GLM, and `<invoke>`."""
    text = head.string
    if text[head.end() :].lstrip().startswith("{"):
        return _read_named(head, schemas)
    properties = schemas.get(head["name"], {}).get("properties", {})
    arguments = {}
    position = head.end()
    while parameter := _PARAMETER.match(text, position) or _GLM_PARAMETER.match(text, position):
        name = parameter[1].strip()
        arguments[name] = _typed(parameter[2], properties.get(name, {}))
        position = parameter.end()
    end = _TAGGED_END.search(text, position)
    if end is None or text[position : end.start()].strip():
        return [], position
    return [Call(name=head["name"], arguments=arguments)], end.end()


def _typed(value: str, schema: dict[str, Any]) -> Any:
    """Tagged parameters are all text. The tool's schema says which of them stand for something else."""
    if schema.get("type") == "string":
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _as_json(parse(value.strip()))
    return value


def _read_named(head: re.Match[str], _: Schemas) -> Found:
    """gpt-oss, DeepSeek, Kimi, and Mistral's newer models."""
    span, end = _json_at(head.string, head.string.index("{", head.end()))
    arguments = first_object(span)
    if isinstance(arguments, str):
        return [], end
    return [Call(name=head["name"], arguments=arguments)], end


def _read_json(head: re.Match[str], _: Schemas) -> Found:
    """Hermes, Qwen, Llama, Phi, Granite, Command, and Mistral's older models."""
    span, end = _json_at(head.string, head.start())
    return _calls_in(next(values(span), None)), end


def _json_at(text: str, start: int) -> tuple[str, int]:
    span = next(bracketed(text[start:]), "")
    if not span or not text.startswith(span, start):
        return "", len(text)
    return span, start + len(span)


def _calls_in(value: Any) -> list[Call]:
    """The calls, if the value is nothing else."""
    if isinstance(value, list):
        each = [_calls_in(entry) for entry in value]
        return [call for calls in each for call in calls] if all(each) else []
    if not isinstance(value, dict):
        return []
    for wrapper in ("tool_calls", "tool_call", "function_call", "functionCall", "function"):
        if isinstance(value.get(wrapper), dict | list):
            return _calls_in(value[wrapper])
    name = next((value[key] for key in _NAME_KEYS if key in value), None)
    if not isinstance(name, str) or not value.keys() <= {*_NAME_KEYS, *_ARGUMENT_KEYS, *_OTHER_KEYS}:
        return []
    named = re.fullmatch(_NAME, name)
    if named is None:
        return []
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if value.get(key)), {})
    if not isinstance(arguments, dict):
        arguments = first_object(str(arguments))
    return [Call(name=named["name"], arguments=arguments)]


def _read_python(head: re.Match[str], schemas: Schemas) -> Found:
    """Gemma, and the lists of Llama 3.2 and 4. The text is parsed, and never run."""
    text = head.string
    depth = 0
    end = len(text)
    for token in _PYTHON_TOKEN.finditer(text, head.start()):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            end = token.end()
            break
    try:
        return [_python_call(ast.parse(text[head.start() : end], mode="eval").body, schemas)], end
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return [], end


def _python_call(node: ast.expr, schemas: Schemas) -> Call:
    if not isinstance(node, ast.Call):
        raise TypeError("not a call")
    path = ast.unparse(node.func).removesuffix(".call")
    if path == "print" and len(node.args) == 1:
        return _python_call(node.args[0], schemas)
    name = path.rpartition(".")[2]
    parameters = list(schemas.get(name, {}).get("properties", ()))
    nodes = dict(zip(parameters[: len(node.args)], node.args, strict=True))
    nodes.update({str(keyword.arg): keyword.value for keyword in node.keywords})
    return Call(name=name, arguments={key: _python_value(value) for key, value in nodes.items()})


def _python_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):  # Models mix in JSON's true, false and null.
        return json.loads(node.id)
    return _as_json(ast.literal_eval(node))


def _as_json(value: Any) -> Any:
    """Raises TypeError or ValueError for what JSON cannot hold."""
    return scrub(json.loads(json.dumps(value, allow_nan=False)))


_SHAPES = (
    (_TAGGED_HEAD, _read_tagged),
    (_GLM_HEAD, _read_tagged),
    (_NAMED_HEAD, _read_named),
    (_JSON_HEAD, _read_json),
    (_PYTHON_HEAD, _read_python),
)
