"""Reading the JSON that a model meant, however it was wrapped."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from roma_engine.text.strings import scrub, shorten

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
                import json_repair

                yield scrub(json_repair.loads(span, skip_json_loads=True))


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
    written = json.dumps(schema)
    if re.search(r'"\$ref": "(?!#)', written):
        return "a $ref must point inside the schema, starting with #"
    if '"$id"' in written:
        return None  # References are then relative to it, and only validating a value shows whether they lead anywhere.
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in re.findall(r'"\$ref": ("#(?:[^"\\]|\\.)*")', written):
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
    first_problem = None
    for value in values(text):
        if schema.get("type") == "array":
            value = unwrap_list(value)
        problem = violation(value, schema)
        if problem is None:
            return value
        first_problem = first_problem or problem
    raise Unusable(f"Reply with only JSON that satisfies the schema; {first_problem or 'no JSON was found'}.")


def unwrap_list(value: Any) -> Any:
    """Models and tools like to put a list in an object of its own."""
    if not isinstance(value, dict):
        return value
    lists = [inner for inner in value.values() if isinstance(inner, list)]
    return lists[0] if len(lists) == 1 else value
