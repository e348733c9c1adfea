"""Reading the JSON that a model meant, however it was wrapped."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from roma_engine.support.json_values import MOST_LEVELS, is_too_deep
from roma_engine.text.strings import scrub
from roma_engine.text.validation import violation

_OPENING = re.compile(r"[{\[]")
_SURELY_JSON = re.compile(r'\{\s*"|\[\s*[{\["]')
_LIKELY_JSON = re.compile(r"""\{|\[\s*[{\["'\d]""")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]', re.DOTALL)
_MARK_OR_BOX = re.compile(r"\[(?:\d+| )\]")
_FENCE = re.compile(r"^ *```[a-zA-Z]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
MOST_CANDIDATES = 200  # Bounds the work on text that is full of stray brackets.


class Unusable(Exception):
    """A reply cannot be used. The message tells the model what would be right."""


def read_json(text: str, fits: Callable[[Any], bool], wanted: str) -> Any:
    """The whole text as JSON, or else the last value in it that fits. Only invalid JSON is ever repaired."""
    for value in values(text):
        if fits(value):
            return value
    raise Unusable(f"Reply with only {wanted}.")


def values(text: str) -> Iterator[Any]:
    """The JSON values in a text, the likeliest answer first: the whole, an object that ends or starts it, what is
    fenced, then from last to first."""
    try:
        yield _loads(text)
        return
    except (ValueError, RecursionError):
        pass
    for span in _candidates(text):
        try:
            yield _loads(span)
        except RecursionError:
            continue
        except ValueError:
            if _LIKELY_JSON.match(span):  # Not every bracket in prose is a list.
                yield from _repaired(span)


def _repaired(span: str) -> Iterator[Any]:
    import json_repair

    try:
        value = json_repair.loads(span, skip_json_loads=True)
    except (ValueError, RecursionError):
        return
    if not is_too_deep(value):
        yield scrub(value)


def first_object(text: str) -> dict[str, Any] | str:
    """The likeliest JSON object in a text, or else the text."""
    return next((value for value in values(text) if isinstance(value, dict)), text)


def _candidates(text: str) -> list[str]:
    fenced = []
    for block in _FENCE.findall(text):
        fenced += list(bracketed(block)) or [block]
    # `[1]` and `[ ]` are a citation mark and a checkbox, unless they have a line to themselves.
    lines = {line.strip() for line in text.splitlines()}
    bare = [span for span in bracketed(text) if span in lines or not _MARK_OR_BOX.fullmatch(span)]
    at_edges = []
    if bare and text.rstrip("` \n").endswith(bare[-1]):
        at_edges.append(bare[-1])
    if bare and text.lstrip().startswith(bare[0]):
        at_edges.append(bare[0])
    objects_at_edges = [span for span in at_edges if span.startswith("{")]
    return list(dict.fromkeys([*objects_at_edges, *reversed(fenced), *reversed(bare)]))


def _loads(text: str) -> Any:
    value = json.loads(text, strict=False, parse_constant=lambda _: None)
    if is_too_deep(value):
        raise RecursionError  # As the parser itself does, further down.
    return scrub(value) if "\\u" in text else value


def bracketed(text: str) -> Iterator[str]:
    """The outermost spans whose brackets balance."""
    position = 0
    for _ in range(MOST_CANDIDATES):
        if not (opening := _OPENING.search(text, position)):
            return
        depth = 0
        for token in _TOKEN.finditer(text, opening.start()):
            depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
            if not depth:
                yield text[opening.start() : token.end()]
                position = token.end()
                break
        else:
            if _SURELY_JSON.match(text, opening.start()):
                return  # It was cut off, and a piece from inside it is not the answer.
            position = opening.end()


def read_data(text: str, schema: dict[str, Any]) -> Any:
    """The value in a text that satisfies a schema."""
    first_problem = None
    for value in values(text):
        if schema.get("type") == "array":
            value = unwrap_list(value)
        problem = violation(value, schema)
        if problem is None:
            return value
        first_problem = first_problem or problem
    problem = first_problem or f"no JSON of at most {MOST_LEVELS} levels was found"
    raise Unusable(f"Reply with only JSON that satisfies the schema; {problem}.")


def unwrap_list(value: Any) -> Any:
    """Models and tools like to put a list in an object of its own."""
    if not isinstance(value, dict):
        return value
    lists = [inner for inner in value.values() if isinstance(inner, list)]
    return lists[0] if len(lists) == 1 else value
