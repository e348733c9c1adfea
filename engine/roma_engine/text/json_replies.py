"""Reading the JSON that a model meant, however it was wrapped."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from roma_engine.text.strings import scrub, shorten

_REASONING = re.compile(r"\A\s*<(think|thinking|reasoning)>.*?(</\1>|\Z)", re.DOTALL)
_OPENING = re.compile(r"[{\[]")
_SURELY_JSON = re.compile(r'\{\s*"|\[\s*[{\["]')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}\[\]]', re.DOTALL)
_MARK_OR_BOX = re.compile(r"\[(?:\d+| )\]")
_FENCE = re.compile(r"^ *```[a-zA-Z]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
MOST_CANDIDATES = 200  # Bounds the work on text that is full of stray brackets.


class Unusable(Exception):
    """A reply cannot be used. The message tells the model what would be right."""


def without_reasoning(text: str) -> str:
    return _REASONING.sub("", text).strip()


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
    fenced = [span for block in _FENCE.findall(text) for span in list(bracketed(block)) or [block]]
    lines = set(map(str.strip, text.splitlines()))
    bare = [span for span in bracketed(text) if span in lines or not _MARK_OR_BOX.fullmatch(span)]
    edges = [span for span in bare[-1:] if text.rstrip("` \n").endswith(span)]
    edges += [span for span in bare[:1] if text.lstrip().startswith(span)]
    spans = dict.fromkeys([*(span for span in edges if span[0] == "{"), *reversed(fenced), *reversed(bare)])
    for span in spans:
        try:
            yield _loads(span)
        except RecursionError:
            continue
        except ValueError:
            if span[:1] == "{" or re.match(r"""\[\s*[{\["'\d]""", span):  # Not every bracket in prose is a list.
                import json_repair

                yield scrub(json_repair.loads(span, skip_json_loads=True))


def _loads(text: str) -> Any:
    value = json.loads(text, strict=False, parse_constant=lambda _: None)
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


def check_schema(schema: dict[str, Any]) -> str | None:
    """What is wrong with a JSON Schema, if anything."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        return f"at {error.json_path}: {shorten(error.message, 300)}"
    if re.search(r'"\$ref": "(?!#)', written := json.dumps(schema)):
        return "a $ref must point inside the schema, starting with #"
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in () if '"$id"' in written else re.findall(r'"\$ref": ("#(?:[^"\\]|\\.)*")', written):
        try:
            resolver.lookup(json.loads(reference))
        except (Unresolvable, TypeError, ValueError):
            return f"the $ref {shorten(reference, 200)} leads nowhere"
    return None


def violation(value: Any, schema: dict[str, Any]) -> str | None:
    """How a value fails a schema, if it does. A reference is never fetched."""
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        error = exceptions.best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        return "the schema has a $ref that leads nowhere"
    return f"at {error.json_path}: {shorten(error.message, 300)}" if error else None


def read_data(text: str, schema: dict[str, Any]) -> Any:
    """The value in a text that satisfies a schema."""
    first = None
    for value in values(text):
        if schema.get("type") == "array":
            value = unwrap_list(value)
        if not (problem := violation(value, schema)):
            return value
        first = first or problem
    raise Unusable(f"Reply with only JSON that satisfies the schema; {first or 'no JSON was found'}.")


def unwrap_list(value: Any) -> Any:
    """Models and tools like to put a list in an object of its own."""
    if isinstance(value, dict) and len(lists := [item for item in value.values() if isinstance(item, list)]) == 1:
        return lists[0]
    return value
