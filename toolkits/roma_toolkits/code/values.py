"""Values on their way out of the monty sandbox."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

from pydantic_core import to_jsonable_python

MAX_VALUE_CHARACTERS = 10_000_000

_CHARACTERS_PER_ITEM = 10
_BITS_PER_DIGIT = 3


def is_small_enough(value: Any) -> bool:
    """A list that holds another many times over is small in the sandbox, but not once it is written out."""
    size = 0
    pending = [value]
    while pending and size < MAX_VALUE_CHARACTERS:
        item = pending.pop()
        item = getattr(item, "attributes", item)  # An instance of one of the program's classes.
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // _BITS_PER_DIGIT
        elif isinstance(item, Iterable):
            parts = _parts(item)
            size += _CHARACTERS_PER_ITEM * len(parts)
            pending += parts
    return size < MAX_VALUE_CHARACTERS


def present(value: Any) -> tuple[str, Any]:
    """A program's last expression as text and, where it is one, as a JSON value."""
    if value is None:
        return "", None
    text = _as_text(value)
    if text is None:
        return "The result is too large to show. Write it to a file.", None
    if "<coroutine external_future" in text:
        return f"{text}\nTools are async: put `await` before each call.", None
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        return text, None
    try:
        return text, to_jsonable_python(value, inf_nan_mode="null")
    except ValueError:
        return text, None


def _parts(container: Iterable[Any]) -> list[Any]:
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(islice(container, MAX_VALUE_CHARACTERS // _CHARACTERS_PER_ITEM))  # A range may be endless.


def _as_text(value: Any) -> str | None:
    try:
        if not is_small_enough(value):
            return None
        return value if isinstance(value, str) else repr(value)
    except (ValueError, RecursionError):  # An integer with too many digits, or a value nested too deeply.
        return None
