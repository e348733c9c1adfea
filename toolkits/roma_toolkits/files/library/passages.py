"""Documents cut into passages, and text cut into words, as the full-text index needs them."""

import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from roma_toolkits.formats.pdfs import NOT_READ, without_ligatures
from roma_toolkits.formats.text import Document, pages
from roma_toolkits.paths import AllowedPath

JSON_LINES = (".jsonl", ".ndjson")
PASSAGE_CHARACTERS = 1_400

_MAX_TITLE_CHARACTERS = 300
# Thai, Japanese, Chinese and Korean. Each character is indexed as a word, and they are also sought in pairs.
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_ZERO_WIDTH_SPACE = "\u200b"


class Place(NamedTuple):
    """Where a passage is in its file. 0 stands for what does not apply."""

    line: int = 0
    """The record's line in a JSON Lines file."""
    own_page: int = 0
    """The page of a PDF, or the slide."""
    part: int = 0
    """The page of that text, as `read` gives it, if it has several."""

    @property
    def fragment(self) -> str:
        numbers = {"line": self.line, "page": self.own_page, "part": self.part}
        return "&".join(f"{name}={number}" for name, number in numbers.items() if number)


class Passage(NamedTuple):
    title: str
    text: str
    place: Place


def passages(file: AllowedPath, whole: Document) -> Iterator[Passage]:
    """A file's passages, with their title and text in indexed form."""
    for place, document in _documents(file, whole):
        title = _indexed_form(document.title[:_MAX_TITLE_CHARACTERS] or Path(file.name).stem)
        all_pages = pages(document.text)
        for number, page in enumerate(all_pages, 1):
            page_place = place._replace(part=number if len(all_pages) > 1 else 0)
            for part in pages(page, PASSAGE_CHARACTERS):
                if part.strip():
                    yield Passage(title, _indexed_form(part.strip()), page_place)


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


def _documents(file: AllowedPath, whole: Document) -> Iterator[tuple[Place, Document]]:
    if len(whole.page_lines) > 1:
        for number, page in enumerate(whole.own_pages(), 1):
            yield Place(own_page=number), Document(whole.title, page.partition("\n")[2].replace(NOT_READ, "").rstrip())
    elif file.suffix in JSON_LINES:
        for number, line in enumerate(whole.text.split("\n"), 1):
            if line.strip():
                yield Place(line=number), read_record(line)
    else:
        yield Place(), whole


def _indexed_form(text: str) -> str:
    text = unicodedata.normalize("NFC", without_ligatures(text))
    return _UNSPACED_SCRIPT.sub(rf"{_ZERO_WIDTH_SPACE}\g<0>{_ZERO_WIDTH_SPACE}", text)


def _is_in_word(character: str) -> bool:
    is_combining_mark = unicodedata.category(character).startswith("M")
    return character.isalnum() or is_combining_mark


def _without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which SQLite cannot store."""
    return text.encode(errors="replace").decode()
