"""Documents cut into passages, and text cut into words, as the full-text index needs them."""

import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from roma_toolkits.formats.pdfs import without_ligatures
from roma_toolkits.formats.text import Document, pages
from roma_toolkits.paths import AllowedPath

JSON_LINES = (".jsonl", ".ndjson")
PASSAGE_CHARACTERS = 1_400

_MAX_TITLE_CHARACTERS = 300
# Thai, Japanese, Chinese and Korean. Each character is indexed as a word, and they are also sought in pairs.
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_ZERO_WIDTH_SPACE = "\u200b"


class Passage(NamedTuple):
    title: str
    text: str
    line: int
    """The record's line in a JSON Lines file, and otherwise 0."""
    page: int
    """0 in a document of one page."""


def passages(file: AllowedPath) -> Iterator[Passage]:
    """A file's passages, with their title and text in indexed form."""
    for line, document in _documents(file):
        title = _indexed_form(document.title[:_MAX_TITLE_CHARACTERS] or Path(file.name).stem)
        all_pages = pages(document.text)
        for number, page in enumerate(all_pages, 1):
            page_number = number if len(all_pages) > 1 else 0
            for part in pages(page, PASSAGE_CHARACTERS):
                if part.strip():
                    yield Passage(title, _indexed_form(part.strip()), line, page_number)


def read_record(line: str) -> Document:
    """One line of a JSON Lines file, as a document."""
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        return Document("", line)
    fields = {key.lower(): value for key, value in record.items()}
    title = str(fields.get("title") or "")[:_MAX_TITLE_CHARACTERS]
    text = fields.get("text")
    if not isinstance(text, str):
        text = json.dumps(record, ensure_ascii=False)
    return Document(_without_surrogates(title), _without_surrogates(text))


def shown_form(indexed: str) -> str:
    return indexed.replace(_ZERO_WIDTH_SPACE, "")


def split_words(text: str) -> list[str]:
    lowered = _indexed_form(text).lower()
    return "".join(character if _is_in_word(character) else " " for character in lowered).split()


def character_pairs(words: list[str]) -> list[str]:
    """Phrases of two neighbouring characters, in scripts that put no spaces between words."""
    pairs = []
    for first, second in pairwise(words):
        if _UNSPACED_SCRIPT.match(first) and _UNSPACED_SCRIPT.match(second):
            pairs.append(f"{first} {second}")
    return pairs


def _documents(file: AllowedPath) -> Iterator[tuple[int, Document]]:
    whole = file.document()
    if file.suffix not in JSON_LINES:
        yield 0, whole
        return
    for number, line in enumerate(whole.text.split("\n"), 1):
        if line.strip():
            yield number, read_record(line)


def _indexed_form(text: str) -> str:
    text = unicodedata.normalize("NFC", without_ligatures(text))
    return _UNSPACED_SCRIPT.sub(rf"{_ZERO_WIDTH_SPACE}\g<0>{_ZERO_WIDTH_SPACE}", text)


def _is_in_word(character: str) -> bool:
    is_combining_mark = unicodedata.category(character).startswith("M")
    return character.isalnum() or is_combining_mark


def _without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which SQLite cannot store."""
    return text.encode(errors="replace").decode()
