"""Checking values against a JSON Schema in bounded time, since one run's schema must not stall every other run.

`jsonschema` does the checking. Its keywords that can take for ever are replaced, and its steps are counted.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from roma_engine.support.json_values import TOO_DEEP, is_too_deep, nested_values
from roma_engine.text.strings import shorten

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

MATCH_SECONDS = 0.05  # For a pattern that needs backtracking. An honest match takes microseconds.
BASE_STEPS = 20_000
STEPS_A_VALUE = 200  # Keywords checked. Only alternatives that refer to themselves need more.
LONGEST_MESSAGE = 300

Keyword = Callable[[Any, Any, Any, Any], Iterable["ValidationError"] | None]
_steps_left: ContextVar[int] = ContextVar("steps_left")


class _TooSlow(Exception):
    """The message says which part of the schema is to blame."""


def check_schema(schema: dict[str, Any]) -> str | None:
    """What is wrong with a JSON Schema, if anything."""
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if is_too_deep(schema):
        return f"it {TOO_DEEP}"
    try:
        jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator).check_schema(schema)
    except jsonschema.SchemaError as error:
        return f"at {error.json_path}: {shorten(error.message, LONGEST_MESSAGE)}"
    except RecursionError:
        return "it is nested too deeply"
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
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    if is_too_deep(value):
        return f"the value {TOO_DEEP}"
    _steps_left.set(BASE_STEPS + STEPS_A_VALUE * sum(1 for _ in nested_values(value)))
    try:
        error = best_match(_validator(json.dumps(schema)).iter_errors(value))
    except (Unresolvable, RecursionError):
        return "the schema has a $ref that leads nowhere"
    except _TooSlow as slow:
        return str(slow)
    if error is None:
        return None
    return f"at {error.json_path}: {shorten(error.message, LONGEST_MESSAGE)}"


@lru_cache(maxsize=64)
def _validator(written: str) -> "Validator":
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    draft = validators.validator_for(json.loads(written), Draft202012Validator)
    schema = json.loads(written, object_hook=_without_draft)
    validator: Validator = _bounded(draft)(schema, registry=Registry())
    return validator


def _without_draft(part: dict[str, Any]) -> dict[str, Any]:
    """On meeting `$schema`, the library would go back to its own keywords."""
    if isinstance(part.get("$schema"), str):
        del part["$schema"]
    return part


@cache
def _bounded(draft: Any) -> Any:
    from jsonschema.validators import extend

    replaced: dict[str, Keyword] = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties(draft.VALIDATORS["additionalProperties"]),
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
    }
    keywords = {name: _counted(replaced.get(name, stock)) for name, stock in draft.VALIDATORS.items()}
    return extend(draft, keywords)  # type: ignore[no-untyped-call]


def _counted(keyword: Keyword) -> Keyword:
    def check(validator: Any, setting: Any, value: Any, schema: Any) -> Iterable["ValidationError"] | None:
        left = _steps_left.get()
        if left <= 0:
            raise _TooSlow("the value is nested too deeply to check against the schema's alternatives")
        _steps_left.set(left - 1)
        return keyword(validator, setting, value, schema)

    return check


def _error(message: str) -> "ValidationError":
    from jsonschema import ValidationError

    return ValidationError(message)


# Patterns


def _matches(pattern: str, text: str) -> bool:
    if linear := _in_linear_time(pattern):
        return linear.isinstance_python(text)

    import regex

    try:
        return regex.search(pattern, text, timeout=MATCH_SECONDS) is not None
    except TimeoutError:
        raise _TooSlow(f"{shorten(text, 100)!r} does not seem to match {shorten(pattern, 100)!r}") from None


@lru_cache(maxsize=256)
def _in_linear_time(pattern: str) -> SchemaValidator | None:
    """Pydantic's engine never backtracks. So it cannot take a pattern that looks around or refers back."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator["ValidationError"]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield _error(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> Iterator["ValidationError"]:
    if not isinstance(value, dict):
        return
    for pattern, subschema in by_pattern.items():
        for key, inner in value.items():
            if _matches(pattern, key):
                yield from validator.descend(inner, subschema, path=key, schema_path=pattern)


def _additional_properties(stock: Keyword) -> Keyword:
    """The library's own check, with the keys that match a pattern already picked out for it."""

    def check(validator: Any, setting: Any, value: Any, schema: Any) -> Iterable["ValidationError"] | None:
        patterns = schema.get("patternProperties")
        if patterns and isinstance(value, dict):
            matched = {key: True for key in value if any(_matches(pattern, key) for pattern in patterns)}
            schema = {"properties": matched | schema.get("properties", {})}
        return stock(validator, setting, value, schema)

    return check


# Numbers and lists


def _multiple_of(validator: Any, unit: float, value: Any, schema: Any) -> Iterator["ValidationError"]:
    """By the numbers as they are written. In binary, 19.99 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(unit)):
        yield _error(f"{value!r} is not a multiple of {unit}")


def _unique_items(validator: Any, is_wanted: bool, value: Any, schema: Any) -> Iterator["ValidationError"]:
    """In one pass. The library compares every object with every other."""
    if is_wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield _error("the list has an element more than once")


def _hashable(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((key, _hashable(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, bool):
        return str(value).encode()  # To Python, true equals 1.
    return value
