"""Columns of numbers, with either decimal mark, thousands separators, units and accountants' minus signs."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from roma_toolkits.formats.cells.column import Column, join_notes, parse_all, stays_text

NUMERIC_TYPES = ("BIGINT", "DECIMAL(38,0)", "DOUBLE")

_BIGINT_DIGITS = 18
_DECIMAL_DIGITS = 38
_MAX_AMOUNT_CHARACTERS = 60
_SAMPLE_ROWS = 1_000

_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]{0,37})(?:\.[0-9]+)?")
_AMOUNT = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?"
    r"(?P<currency>(?:US|R|[AC])?[$€£¥₹₩]|USD|EUR|GBP|CHF|JPY)? ?"
    r"(?P<inner_sign>[-(])?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3})?"
    r"(?P<trailing_minus>-)?"
    r"(?P<unit> ?(?:[%$€£¥]|°[CF]?|[kcm]?[gml])| [^\W\d][\w/]{0,9})?"
    r"(?P<close>\))?"
)
# Well-formed digits for each decimal mark. Groups of two are for Indian numbers, such as 12,34,567.
_DIGITS = {
    ".": re.compile(r"(?:0|[1-9]\d*|[1-9]\d{0,2}(?:[,' ]\d{2,3})*[,' ]\d{3})?(?:\.\d+)?"),
    ",": re.compile(r"(?:0|[1-9]\d*|[1-9]\d{0,2}(?:[.' ]\d{2,3})*[.' ]\d{3})?(?:,\d+)?"),
}
_TYPOGRAPHY = str.maketrans("−–’", "--'")
_PHONE_OR_LONG_ID = re.compile(r"\+[\d ]{8,}|\d{39,}")
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IP_ADDRESS = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_VERSION = re.compile(r"\d{1,4}(?:\.(?:0|[1-9]\d{0,2}))?")
_CODE = re.compile(r"\d+[eE]\d+")
_MANY_GROUPS = re.compile(r"\d+(?:[. ]\d+){2,}")
_TOO_LONG_FOR_DOUBLE = re.compile(r"-?\d{16}")


class Amount(NamedTuple):
    value: Decimal
    unit: str = ""


def parse_amount(cell: Any, mark: str) -> Amount | None:
    """A cell's amount, given the decimal mark. Codes with leading zeros and phone numbers are not amounts."""
    if type(cell) in (int, float):
        return Amount(Decimal(repr(cell)))
    if not isinstance(cell, str) or len(cell) > _MAX_AMOUNT_CHARACTERS:
        return None
    if mark == "." and (_PLAIN.fullmatch(cell) or cell.lower().lstrip("+-") in ("inf", "infinity")):
        return Amount(Decimal(cell))

    text = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)
    match = _AMOUNT.fullmatch(text)
    if not match or not _DIGITS[mark].fullmatch(match["digits"]) or _PHONE_OR_LONG_ID.fullmatch(text):
        return None
    parts = match.groupdict(default="")
    in_brackets = "(" in (parts["open"], parts["inner_sign"])
    if in_brackets != bool(parts["close"]):
        return None
    digits = re.sub(rf"[^\d{mark}]", "", parts["digits"]).replace(",", ".")
    if in_brackets or "-" in (parts["sign"], parts["inner_sign"], parts["trailing_minus"]):
        digits = f"-{digits}"
    unit = parts["currency"] + parts["unit"]
    return Amount(Decimal(digits + parts["exponent"]), unit.strip())


def decimal_mark(rows: Sequence[Sequence[Any]]) -> str:
    """The decimal mark that a table's unambiguous numbers agree on, if they do."""
    texts = {cell for row in rows[:_SAMPLE_ROWS] for cell in row if isinstance(cell, str)}
    marks = set()
    for text in texts:
        fitting = [mark for mark in ".," if parse_amount(text, mark)]
        if len(fitting) == 1 and not _IP_ADDRESS.fullmatch(text):
            marks.add(fitting[0])
    return marks.pop() if len(marks) == 1 else ""


def read_numbers(cells: Sequence[Any], mark: str, semicolons: bool) -> Column | None:
    """The column, if each of these distinct cells is an amount."""
    amounts, ambiguity = _parse_column(cells, mark, semicolons)
    if not amounts:
        return None
    # A bare zero fits any unit.
    units = sorted({amount.unit for amount in amounts if amount.unit or amount.value})
    if len(units) > 1:
        return stays_text(f"its units differ: {', '.join(map(repr, units[:5]))}")

    values = [amount.value for amount in amounts]
    written = {cell: value for cell, value in zip(cells, values, strict=True) if isinstance(cell, str)}
    if len(written) == len(cells):
        reason = _why_identifiers(written)
        if reason:
            return stays_text(reason)

    note = join_notes(ambiguity, _lost_spelling(written))
    if any(units):
        note = join_notes(note, f"is in {units[0]!r}, which was removed from its values")
    if all(map(_is_integer, values)):
        fits_bigint = all(value.adjusted() < _BIGINT_DIGITS for value in values)
        return Column("BIGINT" if fits_bigint else "DECIMAL(38,0)", list(map(int, values)), note)
    return _as_doubles(cells, values, note)


def _parse_column(cells: Sequence[Any], mark: str, semicolons: bool) -> tuple[list[Amount] | None, str]:
    """The amounts, and a note if the decimal mark had to be guessed."""
    with_point = parse_all(partial(parse_amount, mark="."), cells)
    with_comma = parse_all(partial(parse_amount, mark=","), cells)
    if not with_point or not with_comma or with_point == with_comma:
        return with_point or with_comma, ""
    if mark:
        return (with_point if mark == "." else with_comma), ""

    index = next(i for i in range(len(cells)) if with_point[i] != with_comma[i])
    example = cells[index]
    if not semicolons and "," not in example:
        return with_point, ""
    # Spreadsheets write semicolons between cells where the comma is the decimal mark.
    amounts = with_comma if semicolons and "," in example else with_point
    return amounts, f"is ambiguous: {example!r} was read as {amounts[index].value}"


def _is_integer(value: Decimal) -> bool:
    return value.is_finite() and value.adjusted() < _DECIMAL_DIGITS and value == int(value)


def _as_doubles(cells: Sequence[Any], values: list[Decimal], note: str) -> Column:
    doubles = list(map(float, values))
    for cell, value, double in zip(cells, values, doubles, strict=True):
        is_long = not isinstance(cell, float) and _TOO_LONG_FOR_DOUBLE.match(str(cell))
        if not is_long or value == double:
            continue
        if len(set(doubles)) < len(set(values)):
            return stays_text(f"{cell!r} has more digits than a DOUBLE can tell apart")
        return Column("DOUBLE", doubles, join_notes(note, f"rounds long numbers such as {cell!r}"))
    return Column("DOUBLE", doubles, note)


def _why_identifiers(written: dict[str, Decimal]) -> str:
    """What shows that a column's cells name things, though each can be read as a number."""
    if all(map(_IP_ADDRESS.fullmatch, written)):
        return f"{next(iter(written))!r} looks like an IP address"
    codes = [text for text in written if _CODE.fullmatch(text)]
    if codes and not any(re.search(r"[-+.,]", text) for text in written):
        return f"{codes[0]!r} looks like a code: if it is a number, use CAST"
    if all(map(_VERSION.fullmatch, written)):
        fractions = {text: value for text, value in written.items() if value % 1}
        spellings = _two_spellings(fractions)
        if spellings:
            return f"{spellings} may be different versions: if they are amounts, use CAST"
    return ""


def _lost_spelling(written: dict[str, Decimal]) -> str:
    """A note on the first sign that reading these cells as numbers lost something."""
    spellings = _two_spellings(written)
    if spellings:
        return f"has {spellings} as the same number"
    if _may_be_versions(written):
        doubtful = [text for text, value in written.items() if text.endswith("0") and value % 1]
    else:
        doubtful = [text for text in written if _MANY_GROUPS.fullmatch(text) or _CODE.fullmatch(text)]
    if not doubtful:
        return ""
    return f"has {doubtful[0]!r} as the number {written[doubtful[0]].normalize():f}"


def _may_be_versions(written: dict[str, Decimal]) -> bool:
    """Amounts tend to have one number of decimals, and versions such as 1.9 and 1.10 do not."""
    if not all(map(_VERSION.fullmatch, written)):
        return False
    decimals = {len(text.partition(".")[2]) for text in written if "." in text}
    return len(decimals) > 1


def _two_spellings(written: dict[str, Decimal]) -> str:
    """Two spellings of one number, quoted for a note, if there are any."""
    seen: dict[Decimal, str] = {}
    for text, value in written.items():
        if value in seen:
            return f"{seen[value]!r} and {text!r}"
        seen[value] = text
    return ""
