"""A file of questions with their gold answers. Every value stays text: 007 is not 7."""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roma_engine import RomaError, ToolError
from roma_engine.text.strings import scrub, shorten
from roma_server.contract.arguments import LONGEST_GOAL
from roma_toolkits.formats.delimited import check_widths, split, unfenced
from roma_toolkits.formats.text import decode

LARGEST_FILE = 200_000_000  # Bytes.
MOST_QUESTIONS = 100_000
HEADER_WITHIN = 100_000  # Characters from the start of a table.
# In order of preference: where a file has both true_answer and answer, the second is some model's.
QUESTION = ("question", "prompt", "problem")
ANSWER = ("true_answer", "answer", "answers")
ALIASES = ("answer_aliases", "aliases")
_COLUMNS = f"The question is under {' or '.join(QUESTION)}, and the gold answer under {' or '.join(ANSWER)}."
_JSON_START = re.compile(r"\[?\s*\{")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?:#|//).*)*")
Record = tuple[str, Sequence[tuple[str, Any]]]
"""Its place in the file, and its names and values."""


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    answers: tuple[str, ...]
    """The gold answer, then its aliases."""


def read_questions(path: Path) -> list[Question]:
    questions: list[Question] = []
    try:
        for place, fields in _records(path):
            if len(questions) == MOST_QUESTIONS:
                raise ToolError(f"It has over {MOST_QUESTIONS:,} questions. Split it.")
            questions.append(_question(place, fields, len(questions) + 1))
    except OSError as error:
        raise RomaError(f"Cannot read {path}: {error.strerror}.") from error
    except ToolError as error:
        raise RomaError(f"Cannot use {path}. {error}") from None
    if not questions:
        raise RomaError(f"{path} has no questions. {_COLUMNS}")
    return questions


def _records(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise ToolError(f"It is over {LARGEST_FILE // 10**6} MB. Split it, or leave out the other columns.")
    if content.startswith(b"PAR1"):
        return _from_parquet(path)
    try:
        text = unfenced(decode(content))
    except ToolError:
        raise ToolError("It is not text. Save it as CSV, TSV or JSON Lines.") from None
    start = _skip(text, 0)
    if _JSON_START.match(text[start : start + 200]):
        return _from_json(text, start)
    return _from_table(text)


def _separator_line(text: str) -> str:
    """A `sep=` line for the reader of tables. The header shows the separator more surely than rows of prose do."""
    for line in text[:HEADER_WITHIN].split("\n"):
        for separator in "\t,;|":
            if _is_header(line.split(separator)):
                return f"sep={separator}\n"
    return ""


def _from_table(text: str) -> Iterator[Record]:
    grid, _ = split(_separator_line(text) + text)
    start = next((index for index, row in enumerate(grid) if _is_header(row)), None)
    if start is None:
        first = ", ".join(next((row for row in grid if any(row)), ["nothing"]))
        raise ToolError(f"No row names the columns; it starts with: {shorten(first, 200)}. {_COLUMNS}")
    check_widths(grid, start)
    for number, row in enumerate(grid[start:], start + 1):
        if any(row) and row != grid[start]:
            yield f"Row {number}", list(zip(grid[start], row, strict=False))


def _from_json(text: str, at: int) -> Iterator[Record]:
    """Objects one after another, whether on a line each or not, or in a list."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
    line = 1
    counted = 0
    while at < len(text):
        line = line + text.count("\n", counted, at)
        counted = at
        try:
            value, at = decoder.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ToolError(f"The value that starts on line {line} is not valid JSON: {error}.") from None
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"Item {number}" if isinstance(value, list) else f"Line {line}"
            if not isinstance(item, dict):
                raise ToolError(f'{place} is not an object such as {{"question": "...", "answer": "..."}}.')
            yield place, list(item.items())
        at = _skip(text, at)


def _from_parquet(path: Path) -> Iterator[Record]:
    import duckdb

    try:
        with duckdb.connect() as database:
            table = database.read_parquet(glob.escape(str(path.resolve())))
            names = [name for name in table.columns if _key(name) in ("id", *QUESTION, *ANSWER, *ALIASES)]
            if not _is_header(names):
                raise ToolError(f"Its columns are {shorten(', '.join(table.columns), 200)}. {_COLUMNS}")
            rows = table.select(*map(duckdb.ColumnExpression, names)).limit(MOST_QUESTIONS + 1).fetchall()
    except duckdb.Error as error:
        raise ToolError(f"It is not whole Parquet; download it again. {shorten(str(error), 300)}") from None
    for number, row in enumerate(rows, 1):
        yield f"Row {number}", list(zip(names, row, strict=True))


def _question(place: str, fields: Sequence[tuple[str, Any]], number: int) -> Question:
    keys = [_key(name) for name, _ in fields]

    def value(names: Sequence[str]) -> Any:
        name = next((name for name in names if name in keys), None)
        if name and keys.count(name) > 1:
            raise ToolError(f"{place} has two columns named {name}. Rename one.")
        return fields[keys.index(name)][1] if name else None

    asked = _texts(place, value(QUESTION))
    answers = _texts(place, value(ANSWER))
    if len(asked) != 1 or not answers:
        lack = "answer" if len(asked) == 1 else "question"
        raise ToolError(f"{place} has no {lack}. Fill it in or remove it. {_COLUMNS}")
    if len(asked[0]) > LONGEST_GOAL:
        raise ToolError(f"{place} has a question of over {LONGEST_GOAL:,} characters. Shorten it.")
    aliases = _texts(place, _as_list(place, value(ALIASES)))
    ids = _texts(place, value(["id"]))
    return Question(ids[0] if ids else str(number), asked[0], tuple(dict.fromkeys(answers + aliases)))


def _as_list(place: str, value: Any) -> Any:
    """A cell holds several aliases as a JSON list, or with | between them."""
    if not isinstance(value, str):
        return value
    if not value.startswith("["):
        return value.split("|")
    try:
        return json.loads(value, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        raise ToolError(f'{place} has aliases that are no JSON list. Write ["a", "b"] or a|b.') from None


def _texts(place: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise ToolError(f"{place} has a nested value where text belongs. Give text, or a list of texts.")
    texts = (scrub(str(item)).replace("\0", "").replace("\xa0", " ").strip() for item in items if item is not None)
    return list(filter(None, texts))


def _is_header(row: Sequence[str]) -> bool:
    keys = set(map(_key, row))
    return not keys.isdisjoint(QUESTION) and not keys.isdisjoint(ANSWER)


def _key(name: str) -> str:
    """A column's name in snake case, so that "True Answer" and "trueAnswer" are both true_answer."""
    words_apart = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:100])
    return re.sub(r"[\W_]+", "_", words_apart).strip("_").lower()


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN_VALUES.match(text, at)
    return gap.end() if gap else at
