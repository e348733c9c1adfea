"""A full-text index of documents in SQLite, shared by runs and processes. All of this runs in a worker process."""

import json
import os
import re
import signal
import sqlite3
import time
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from roma_engine import ToolError
from roma_toolkits.formats import text as reading
from roma_toolkits.paths import Place, Places

RECORDS = (".jsonl", ".ndjson")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".html", ".htm", ".xhtml", ".pdf", *RECORDS)
PASSAGE_CHARACTERS = 1_400
FILE_SECONDS = 120
CANDIDATES = 100

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files(path BLOB PRIMARY KEY, stamp TEXT, first INTEGER, last INTEGER, problem TEXT);
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(
    title, text, path UNINDEXED, line UNINDEXED, page UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2');
CREATE TEMP TABLE visible(path BLOB PRIMARY KEY);
"""
# These scripts put no spaces between words, so each character is indexed as a word and sought in pairs.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_GAP = "\u200b"


class Hit(NamedTuple):
    place: Place
    title: str
    passage: str
    line: int
    page: int
    """0 in a document of one page, as `line` is in a file of one document."""


class _TooSlow(BaseException):
    """Not an Exception, which PDF readers swallow."""


def search(database: Path, places: Places, query: str, limit: int, seconds: float) -> tuple[list[Hit], list[str]]:
    """Index what has changed, for about `seconds` at most, and return the best passages and some notes."""
    words = _words(query)[:100]
    if not words:
        raise ToolError("The query has no words. Give some that the passage would contain.")
    files = {os.fsencode(place.path): place for place in places.walk() if place.path.suffix.lower() in SUFFIXES}
    if not files:
        return [], ["There are no documents. The operator can add folders to `roots` in roma.toml"]
    with _open(database) as connection:
        notes = _refresh(connection, files, seconds)
        pairs = [f"{a} {b}" for a, b in pairwise(words) if _UNSPACED.match(a) and _UNSPACED.match(b)]
        rows = connection.execute(
            "SELECT path, title, text, line, page, -bm25(passages, 2, 1) AS score FROM passages "
            "WHERE passages MATCH ? AND +path IN visible ORDER BY score DESC LIMIT ?",
            [" OR ".join(f'"{term}"' for term in dict.fromkeys(words + pairs)), CANDIDATES],
        ).fetchall()
    # A document whose whole title is in the query is probably about the thing asked for.
    asked = f" {' '.join(words)} "
    rows.sort(key=lambda row: -row[5] * (1.5 if _is_named(row[1], asked) else 1))
    hits: dict[tuple[str, str], Hit] = {}
    for path, title, text, line, page, _ in rows:
        hit = Hit(files[path], title.replace(_GAP, ""), text.replace(_GAP, ""), line, page)
        hits.setdefault((title, text), hit)  # A run's input may be a copy of a file in a root.
    return list(hits.values())[:limit], notes


def forget(database: Path, folder: Path) -> None:
    """Drop a workspace's files from the index."""
    prefix = os.fsencode(folder.resolve()) + os.sep.encode()
    with _open(database) as connection, connection:
        connection.execute("BEGIN IMMEDIATE")
        for (path,) in connection.execute("SELECT path FROM files").fetchall():
            if path.startswith(prefix):
                _drop(connection, path)


def record(line: str) -> reading.Document:
    """One line of a JSON Lines file, as a document."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line, strict=False), dict):
            fields = {key.lower(): item for key, item in value.items()}
            text = fields["text"] if isinstance(fields.get("text"), str) else json.dumps(value, ensure_ascii=False)
            parts = (str(fields.get("title") or "")[:300], text)
            return reading.Document(*(part.encode(errors="replace").decode() for part in parts))
    return reading.Document("", line)


@contextmanager
def _open(database: Path) -> Iterator[sqlite3.Connection]:
    database.parent.mkdir(parents=True, exist_ok=True)
    database.touch(0o600)
    try:
        with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as connection:
            with suppress(sqlite3.OperationalError):  # Another process is making the same switch.
                connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(f"PRAGMA synchronous = NORMAL; {_SCHEMA}")
            yield connection
    except sqlite3.Error as error:
        raise ToolError(f"The document index failed: {error}. Deleting {database} rebuilds it.") from None


def _refresh(connection: sqlite3.Connection, files: dict[bytes, Place], seconds: float) -> list[str]:
    deadline, waiting = time.monotonic() + seconds, 0
    known = dict(connection.execute("SELECT path, stamp FROM files"))
    for path in known.keys() - files.keys():
        if not os.path.exists(path):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                _drop(connection, path)
    visible, late = [], False
    for path, place in files.items():
        with suppress(FileNotFoundError):
            if known.get(path) != (stamp := place.stamp()):
                if late:
                    waiting += 1
                    continue
                _add(connection, path, place, stamp)
                late = time.monotonic() > deadline
            visible.append((path,))
    with connection:
        connection.execute("BEGIN")
        connection.executemany("INSERT INTO visible VALUES (?)", visible)
    problems = [
        row[0] for row in connection.execute("SELECT problem FROM files WHERE problem > '' AND path IN visible")
    ]
    notes = [f"Files not indexed yet: {waiting:,}. Search again, in other words, to include more"] if waiting else []
    return notes + ([f"Unreadable files: {len(problems):,}. {problems[0][:300].rstrip('.')}"] if problems else [])


def _add(connection: sqlite3.Connection, path: bytes, place: Place, stamp: str) -> None:
    passages, problem = [], ""
    try:
        with _alarm(FILE_SECONDS):
            passages = list(_passages(place))
    except ToolError as error:
        problem = str(error)
    except (_TooSlow, MemoryError):
        problem = f"{place.name} takes too much time or memory to read."
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        _drop(connection, path)
        [(first,)] = connection.execute("SELECT coalesce((SELECT rowid FROM passages ORDER BY rowid DESC), 0) + 1")
        connection.executemany(
            "INSERT INTO passages(rowid, path, title, text, line, page) VALUES (?, ?, ?, ?, ?, ?)",
            ((first + offset, path, *passage) for offset, passage in enumerate(passages)),
        )
        last = first + len(passages) - 1
        connection.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", [path, stamp, first, last, problem])


def _drop(connection: sqlite3.Connection, path: bytes) -> None:
    for span in connection.execute("DELETE FROM files WHERE path = ? RETURNING first, last", [path]).fetchall():
        connection.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", span)


def _passages(place: Place) -> Iterator[tuple[str, str, int, int]]:
    whole = place.document()
    documents = [(0, whole)]
    if place.path.suffix.lower() in RECORDS:
        documents = [(number, record(line)) for number, line in enumerate(whole.text.split("\n"), 1) if line.strip()]
    for line, (title, text) in documents:
        pages = reading.pages(text)
        for number, page in enumerate(pages, 1):
            for passage in filter(str.strip, reading.pages(page, PASSAGE_CHARACTERS)):
                heading = title[:300] or Path(place.name).stem
                yield _spaced(heading), _spaced(passage.strip()), line, number if len(pages) > 1 else 0


@contextmanager
def _alarm(seconds: int) -> Iterator[None]:
    """Without this, one endless PDF would stop every search. Windows has no such signal."""

    def ring(*_: object) -> None:
        raise _TooSlow

    if not hasattr(signal, "SIGALRM"):
        yield
        return
    signal.signal(signal.SIGALRM, ring)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def _spaced(text: str) -> str:
    text = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    return _UNSPACED.sub(rf"{_GAP}\g<0>{_GAP}", unicodedata.normalize("NFC", text))


def _words(text: str) -> list[str]:
    spaced = _spaced(text).lower()
    return "".join(c if c.isalnum() or unicodedata.category(c)[0] == "M" else " " for c in spaced).split()


def _is_named(title: str, asked: str) -> bool:
    words = _words(re.sub(r"\(.*\)$", "", title))
    return bool(words) and f" {' '.join(words)} " in asked
