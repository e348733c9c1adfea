"""Whether a table's cells and rows are the ones that their labels ask for."""

import json
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from roma_engine.text.templates import as_text

_TRUTH = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}

Gold = TypeVar("Gold")
Given = TypeVar("Given")


class Cell(NamedTuple):
    """A label. A file may have "$1,200.50" or "3 May 2026" where a table has a number or a date."""

    written: Any
    typed: Any


def plain(value: Any) -> str:
    """Text to compare, without regard to case or spacing. Nothing at all is the empty text."""
    if value is None:
        return ""
    return " ".join(unicodedata.normalize("NFKC", as_text(value)).casefold().split())


def is_same(gold: Cell, given: Any) -> bool:
    if plain(given) in (plain(gold.written), plain(gold.typed)):
        return True
    if isinstance(given, bool):
        return _TRUTH.get(plain(gold.written)) is given
    if isinstance(given, int | float):
        return _is_number(gold.typed, given)
    if isinstance(given, dict | list):
        return bool(_parsed(gold.written) == given)
    return False


def _is_number(gold: Any, given: float) -> bool:
    number = _parsed(gold)
    if isinstance(number, bool) or not isinstance(number, int | float):
        return False
    if isinstance(number, int) and isinstance(given, int):
        return number == given
    try:
        return math.isclose(number, given, rel_tol=1e-14)  # Only the noise of binary fractions is forgiven.
    except OverflowError:
        return False


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def is_right(gold: Sequence[Mapping[str, Cell]], given: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> bool:
    """Whether an item has the rows that it should, in any order, as far as these columns go."""

    def agree(wanted: Mapping[str, Cell], row: Mapping[str, Any]) -> bool:
        return all(is_same(wanted[name], row.get(name)) for name in columns)

    return _pair_off(gold, given, agree)


def _pair_off(golds: Sequence[Gold], givens: Sequence[Given], agree: Callable[[Gold, Given], bool]) -> bool:
    if len(golds) != len(givens):
        return False
    left = list(givens)
    for gold in golds:
        position = next((position for position, given in enumerate(left) if agree(gold, given)), None)
        if position is None:
            return False
        del left[position]
    return True
