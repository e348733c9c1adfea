"""A column's type and values, from cells as people write them. What is not certain gets a note."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

NUMERIC = ("BIGINT", "DECIMAL(38,0)", "DOUBLE")
_MISSING = re.compile(r"(?i)n/?a|n\.a\.|nan|null|none|[-–—?]|\.{1,3}|#(n/a|div/0!|value!|ref!|name\?|num!|null!)")
_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]{0,37})(?:\.[0-9]+)?")
_NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?(?P<before>(?:US|R|[AC])?[$€£¥₹₩]|USD|EUR|GBP|CHF|JPY)? ?(?P<inner>[-(])?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?)(?P<exponent>[eE][-+]?[0-9]{1,3})?(?P<minus>-)?"
    r"(?P<after> ?(?:[%$€£¥]|°[CF]?|[kcm]?[gml])| [^\W\d][\w/]{0,9})?(?P<close>\))?"
)
_STYLES = {
    mark: re.compile(rf"(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})?(?:[{mark}]\d+)?")
    for mark, group in (".,", ",.")
}
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IP_ADDRESS = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_VERSION = re.compile(r"\d{1,4}(?:\.(?:0|[1-9]\d{0,2}))?")
_CODE = re.compile(r"\d+[eE]\d+")
_LONG = re.compile(r"-?\d{16}")
_GROUPED = re.compile(r"\d+(?:[. ]\d+){2,}")
_DAYS = ("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y")
_EITHER_ORDER = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Column(NamedTuple):
    """`type` is SQL's, and None is a missing value. `note` completes the sentence "Column x ..."."""

    type: str
    values: list[Any]
    note: str = ""


class Nested(str):
    """A JSON list or object, as text."""


def decimal_mark(rows: Sequence[Sequence[Any]]) -> str:
    """The decimal mark that a table's unambiguous numbers agree on, if they do."""
    marks = set[str]()
    for cell in {cell for row in rows[:1000] for cell in row if isinstance(cell, str)}:
        fits = [mark for mark in ".," if number(cell, mark)]
        marks.update(fits if len(fits) == 1 and not _IP_ADDRESS.fullmatch(cell) else ())
    return marks.pop() if len(marks) == 1 else ""


def number(cell: Any, mark: str) -> tuple[Decimal, str] | None:
    """A cell's amount and unit, given the decimal mark. Codes with leading zeros and phone numbers are not amounts."""
    if not isinstance(cell, str):
        return (Decimal(repr(cell)), "") if type(cell) in (int, float) else None
    if len(cell) > 60:
        return None
    if mark == "." and (_PLAIN.fullmatch(cell) or cell.lower().lstrip("+-") in ("inf", "infinity")):
        return Decimal(cell), ""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("–", "-").replace("’", "'")
    match = _NUMBER.fullmatch(text)
    if not match or not _STYLES[mark].fullmatch(match["digits"]) or re.fullmatch(r"\+[\d ]{8,}|\d{39,}", text):
        return None
    if bool(match["close"]) != bool(match["open"] or match["inner"] == "("):
        return None
    digits = re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
    negative = match["close"] or match["minus"] or "-" in (match["sign"], match["inner"])
    unit = f"{match['before'] or ''}{match['after'] or ''}".strip()
    return Decimal(f"{'-' if negative else ''}{digits}{match['exponent'] or ''}"), unit


def column(cells: Sequence[Any], mark: str = "", semicolons: bool = False) -> Column:
    """Type a column. `mark` is the decimal mark seen elsewhere in the table. An empty cell is an empty string."""
    kinds = set(map(type, cells))
    if bool in kinds:  # True equals 1, so the two cannot be told apart as keys.
        cells = [str(cell).lower() if isinstance(cell, bool) else cell for cell in cells]
    distinct = [cell for cell in dict.fromkeys(cells) if cell != ""]
    if Nested in kinds and all(isinstance(cell, Nested) for cell in distinct):
        return Column("JSON", [cell or None for cell in cells])
    missing = {cell: None for cell in distinct if _is_missing(cell)}
    present = [cell for cell in distinct if cell not in missing]
    typed = present and (_booleans(present) or _numbers(present, mark, semicolons) or _dates(present))
    if not typed or typed.type == "VARCHAR":
        texts = [unicodedata.normalize("NFC", str(cell)) or None for cell in cells]
        return Column("VARCHAR", texts, typed.note if typed else _why_text(present, mark))
    values = dict(zip(present, typed.values, strict=True))
    blanks = f"has NULL for {', '.join(map(repr, list(missing)[:5]))}" if missing else ""
    return Column(typed.type, [values.get(cell) for cell in cells], ", and ".join(filter(None, (typed.note, blanks))))


def _is_missing(cell: Any) -> bool:
    return bool(_MISSING.fullmatch(cell)) if isinstance(cell, str) else cell != cell


def _all(parse: Callable[[Any], Any], cells: Sequence[Any]) -> list[Any] | None:
    values = []
    with suppress(ValueError, TypeError, OverflowError):
        for cell in cells:
            if (value := parse(cell)) is None:
                return None
            values.append(value)
        return values
    return None


def _booleans(cells: Sequence[Any]) -> Column | None:
    values = _all(lambda cell: {"true": True, "false": False}.get(str(cell).lower()), cells)
    return Column("BOOLEAN", values) if values else None


def _numbers(cells: Sequence[Any], mark: str, semicolons: bool) -> Column | None:
    point, comma = (_all(partial(number, mark=style), cells) for style in ".,")
    notes = []
    if point and comma and point != comma:
        example = next(cell for cell, a, b in zip(cells, point, comma, strict=True) if a != b)
        chosen = mark or ("," if semicolons and "," in example else ".")
        parsed = point if chosen == "." else comma
        if chosen != mark and (semicolons or "," in example):
            notes.append(f"is ambiguous: {example!r} was read as {parsed[cells.index(example)][0]}")
    elif not (parsed := point or comma or []):
        return None
    amounts, units = [amount for amount, _ in parsed], {unit for amount, unit in parsed if unit or amount}
    if len(units) > 1:
        return Column("VARCHAR", [], f"is text, as its units differ: {', '.join(map(repr, sorted(units)[:5]))}")
    texts = {cell: amount for cell, amount in zip(cells, amounts, strict=True) if isinstance(cell, str)}
    if len(texts) == len(cells) and (reason := _why_no_amounts(texts)):
        return Column("VARCHAR", [], f"is text, as {reason}")
    notes += _doubts(texts)
    if any(units):
        notes.append(f"is in {units.pop()!r}, which was removed from its values")
    if all(amount.is_finite() and amount.adjusted() < 38 and amount == int(amount) for amount in amounts):
        kind = "BIGINT" if all(amount.adjusted() < 18 for amount in amounts) else "DECIMAL(38,0)"
        return Column(kind, list(map(int, amounts)), ", and ".join(notes))
    values = list(map(float, amounts))
    rounded = [cell for cell, a, value in zip(cells, amounts, values, strict=True) if _is_long(cell) and a != value]
    if rounded and len(set(values)) < len(set(amounts)):
        return Column("VARCHAR", [], f"is text, as {rounded[0]!r} has more digits than a DOUBLE can tell apart")
    notes += [f"rounds long numbers such as {cell!r}" for cell in rounded[:1]]
    return Column("DOUBLE", values, ", and ".join(notes))


def _is_long(cell: Any) -> bool:
    return not isinstance(cell, float) and bool(_LONG.match(str(cell)))


def _why_no_amounts(texts: dict[str, Decimal]) -> str:
    """What shows that a column's cells name things, though each can be read as a number."""
    if all(map(_IP_ADDRESS.fullmatch, texts)):
        return f"{next(iter(texts))!r} looks like an IP address"
    if (code := next(filter(_CODE.fullmatch, texts), "")) and not any(re.search(r"[-+.,]", text) for text in texts):
        return f"{code!r} looks like a code: if it is a number, use CAST"
    if all(map(_VERSION.fullmatch, texts)) and (twins := _twins({t: a for t, a in texts.items() if a % 1})):
        return f"{twins} may be different versions: if they are amounts, use CAST"
    return ""


def _doubts(texts: dict[str, Decimal]) -> list[str]:
    """A note on the first sign that reading these cells as numbers lost something."""
    if twins := _twins(texts):
        return [f"has {twins} as the same number"]
    odd = [text for text in texts if _GROUPED.fullmatch(text) or _CODE.fullmatch(text)]
    if all(map(_VERSION.fullmatch, texts)) and len({len(text.partition(".")[2]) for text in texts} - {0}) > 1:
        odd = [text for text, amount in texts.items() if text.endswith("0") and amount % 1]
    return [f"has {text!r} as the number {texts[text].normalize():f}" for text in odd[:1]]


def _twins(texts: dict[str, Decimal]) -> str:
    """Two spellings of one amount, if there are any."""
    first: dict[Decimal, str] = {}
    pairs = ((first.setdefault(amount, text), text) for text, amount in texts.items())
    return next((f"{one!r} and {other!r}" for one, other in pairs if one != other), "")


def _dates(cells: Sequence[Any]) -> Column | None:
    def parse(cell: Any, pattern: str) -> datetime:
        if isinstance(cell, date) or re.match(r"\d{4}-\d\d-\d\d", cell):
            return datetime.fromisoformat(str(cell))
        return datetime.strptime(cell, pattern)

    readings = {}
    for pattern in (day + clock for day in (*_DAYS, *_EITHER_ORDER) for clock in _TIMES):
        if moments := _all(partial(parse, pattern=pattern), cells):
            readings[pattern] = moments
            if not pattern.startswith(_EITHER_ORDER):
                break
    if not readings:
        return None
    moments, *others = readings.values()
    if any(other != moments for other in others):
        choices = " or ".join(map(repr, readings))
        return Column("VARCHAR", [], f"is text, as {cells[0]!r} may be day or month first: use strptime with {choices}")
    if any(moment.tzinfo for moment in moments):
        return Column(
            "TIMESTAMP", [m.astimezone(UTC).replace(tzinfo=None) if m.tzinfo else m for m in moments], "is UTC"
        )
    if all(moment.time() == time() for moment in moments):
        return Column("DATE", [moment.date() for moment in moments])
    return Column("TIMESTAMP", moments)


def _why_text(cells: Sequence[Any], mark: str) -> str:
    sample = cells[:100_000]
    odd = [cell for cell in sample if not number(cell, mark or ".")]
    if odd and len(odd) <= len(sample) / 2:
        return f"is text, as {str(odd[0])[:40]!r} is not a plain number: clean it, or use TRY_CAST"
    return ""
