"""A full-text index of documents in SQLite, shared by runs and processes. All of this runs in a worker process."""

import json
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from roma_engine import ToolError
from roma_toolkits.archives import unpacked
from roma_toolkits.files.library.passages import JSON_LINES, Place, character_pairs, passages, shown_form, split_words
from roma_toolkits.files.reader import Reader, some_reasons
from roma_toolkits.formats.kinds import office
from roma_toolkits.formats.kinds.containers import CONTAINERS
from roma_toolkits.formats.sheets.workbooks import WORKBOOKS
from roma_toolkits.paths import AllowedPath, PathGuard

_TEXTS = (".txt", ".text", ".md", ".markdown", ".rst", ".html", ".htm", ".xhtml", *JSON_LINES)
SUFFIXES = (*_TEXTS, ".pdf", ".ipynb", *office.SUFFIXES, *WORKBOOKS, *CONTAINERS)
FILE_SECONDS = 120  # The time to read one file.
MAX_QUERY_WORDS = 100

_CANDIDATES = 100  # How many of SQLite's best passages at a time are ranked again with the title bonus.
_TITLE_BONUS = 1.5
_BUSY_SECONDS = 60  # How long to wait while another process writes.
_NAMES_SHOWN = 5
_COLUMNS = "path, title, text, member, page_count, line, own_page, part"

# A file's passages have the row ids from `first` to `last`. `visible` lists the files that this search may see.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files(path BLOB PRIMARY KEY, stamp TEXT, first INTEGER, last INTEGER, problems TEXT);
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(
    title, text, path UNINDEXED, member UNINDEXED, page_count UNINDEXED,
    line UNINDEXED, own_page UNINDEXED, part UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2');
CREATE TEMP TABLE visible(path BLOB PRIMARY KEY);
"""


class Hit(NamedTuple):
    file: AllowedPath
    title: str
    passage: str
    place: Place
    page_count: int


class Found(NamedTuple):
    hits: list[Hit]
    total: int
    has_more: bool
    notes: list[str]


def search(database: Path, guard: PathGuard, reader: Reader, query: str, wanted: range, seconds: float) -> Found:
    """Index what has changed, for about `seconds` at most, and return the passages of the `wanted` ranks."""
    words = split_words(query)[:MAX_QUERY_WORDS]
    if not words:
        raise ToolError("The query has no words. Give some that the passage would contain.")
    everything = list(guard.walk())
    files = {os.fsencode(file.path): file for file in everything if file.suffix in SUFFIXES}
    skipped = _note_on_others([file.name for file in everything if file.suffix not in SUFFIXES])
    if not files:
        return Found(
            [], 0, False, ["There are no documents. The operator can add folders to `roots` in roma.toml", *skipped]
        )
    with _open(database) as connection:
        notes = _refresh(connection, reader, files, seconds) + skipped
        connection.execute("BEGIN")  # Another process may index between the ranking and the reading.
        scores = _scores(connection, words)
        hits = list(islice(_distinct_hits(connection, files, words, scores), wanted.start, wanted.stop + 1))
    return Found(hits[: len(wanted)], len(scores), len(hits) > len(wanted), notes)


def _scores(connection: sqlite3.Connection, words: list[str]) -> list[tuple[int, float]]:
    """The row id and score of every passage that matches, the best first."""
    terms = dict.fromkeys(words + character_pairs(words))
    # bm25 weighs the title twice. The + keeps SQLite from running the match once for each visible path.
    return connection.execute(
        "SELECT rowid, -bm25(passages, 2, 1) AS score FROM passages "
        "WHERE passages MATCH ? AND +path IN visible ORDER BY score DESC, rowid",
        [" OR ".join(f'"{term}"' for term in terms)],
    ).fetchall()


def _distinct_hits(
    connection: sqlite3.Connection, files: dict[bytes, AllowedPath], words: list[str], scores: list[tuple[int, float]]
) -> Iterator[Hit]:
    seen = set()
    for start in range(0, len(scores), _CANDIDATES):
        scored = []
        for rowid, score in scores[start : start + _CANDIDATES]:
            row = connection.execute(f"SELECT {_COLUMNS} FROM passages WHERE rowid = ?", [rowid])
            path, title, text, member, page_count, *place = row.fetchone()
            if _query_has_title(words, title):
                score *= _TITLE_BONUS
            file = files[path]
            passage = file.mask(shown_form(text))  # It may have been indexed before a secret in it was known.
            if member:
                file = AllowedPath(file.path / member, f"{file.name}/{member}")
            scored.append((score, Hit(file, shown_form(title), passage, Place(*place), page_count)))
        scored.sort(key=lambda pair: pair[0], reverse=True)
        for _, hit in scored:
            if (hit.title, hit.passage) not in seen:  # A run's input may be a copy of a file in a root.
                seen.add((hit.title, hit.passage))
                yield hit


def _query_has_title(query_words: list[str], title: str) -> bool:
    """Such a document is probably about the thing asked for. A closing remark, as in "Mercury (planet)", is ignored."""
    title_words = split_words(re.sub(r"\(.*\)$", "", title))
    return bool(title_words) and f" {' '.join(title_words)} " in f" {' '.join(query_words)} "


def forget(database: Path, folder: Path) -> None:
    """Drop a workspace's files from the index."""
    prefix = os.fsencode(folder.resolve()) + os.sep.encode()
    with _open(database) as connection, connection:
        connection.execute("BEGIN IMMEDIATE")
        for (path,) in connection.execute("SELECT path FROM files").fetchall():
            if path.startswith(prefix):
                _drop(connection, path)


@contextmanager
def _open(database: Path) -> Iterator[sqlite3.Connection]:
    database.parent.mkdir(parents=True, exist_ok=True)
    database.touch(0o600)
    try:
        with closing(sqlite3.connect(database, timeout=_BUSY_SECONDS, isolation_level=None)) as connection:
            with suppress(sqlite3.OperationalError):  # Another process is making the same switch.
                connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(f"PRAGMA synchronous = NORMAL; {_SCHEMA}")
            yield connection
    except sqlite3.Error as error:
        raise ToolError(f"The document index failed: {error}. Deleting {database} rebuilds it.") from None


def _refresh(
    connection: sqlite3.Connection, reader: Reader, files: dict[bytes, AllowedPath], seconds: float
) -> list[str]:
    """Bring the index up to date, fill `visible`, and return notes on the files that cannot be searched."""
    deadline = time.monotonic() + seconds
    stamps = dict(connection.execute("SELECT path, stamp FROM files"))
    for path in stamps.keys() - files.keys():
        if not os.path.exists(path):  # One that still exists belongs to another run.
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                _drop(connection, path)

    ocr_language = reader.ocr_language if reader.tessdata else ""  # Scans are read again once OCR is there.
    visible = []
    waiting = 0
    is_late = False
    for path, file in files.items():
        with suppress(FileNotFoundError):
            stamp = f"{file.stamp()} {ocr_language}"
            if stamps.get(path) != stamp:
                if is_late:
                    waiting += 1
                    continue
                _add(connection, reader, path, file, stamp)
                is_late = time.monotonic() > deadline
            visible.append((path,))
    with connection:
        connection.execute("BEGIN")
        connection.executemany("INSERT INTO visible VALUES (?)", visible)
    return _notes(connection, waiting)


def _notes(connection: sqlite3.Connection, waiting: int) -> list[str]:
    notes = []
    if waiting:
        notes.append(f"Files not indexed yet: {waiting:,}. Search again, in other words, to include more")
    rows = connection.execute("SELECT problems FROM files WHERE problems != '[]' AND path IN visible ORDER BY path")
    problems = [problem for (listed,) in rows for problem in json.loads(listed)]
    if problems:
        notes.append(f"Not searched, in whole or part ({len(problems):,}): {some_reasons(problems).rstrip('.')}")
    return notes


def _note_on_others(names: list[str]) -> list[str]:
    if not names:
        return []
    shown = ", ".join(names[:_NAMES_SHOWN]) + (" …" if len(names) > _NAMES_SHOWN else "")
    return [f"Skipped, as these kinds are not indexed ({len(names):,}): {shown}. files__search looks in any text"]


def _add(connection: sqlite3.Connection, reader: Reader, path: bytes, file: AllowedPath, stamp: str) -> None:
    """Index a file. What cannot be read is recorded with its problem, so that it is not tried again."""
    reader = reader.with_ocr_time(FILE_SECONDS / 2)
    rows = []
    problems = []
    for member in unpacked([file]):
        try:
            document = reader.read_even_scans(member)
            if any(gap.is_waiting for gap in document.unread):
                stamp = ""  # So the next search goes on with its scans.
            reader.check_legible(document, member)
        except ToolError as error:
            problems.append(str(error))
            continue
        problems += [gap.reason for gap in document.unread]
        inner_name = member.name.removeprefix(file.name).removeprefix("/")
        for title, text, place in passages(member, document):
            rows.append((title, text, inner_name, len(document.page_lines), *place))
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        _drop(connection, path)
        [(first,)] = connection.execute("SELECT coalesce((SELECT rowid FROM passages ORDER BY rowid DESC), 0) + 1")
        connection.executemany(
            f"INSERT INTO passages(rowid, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            ((rowid, path, *row) for rowid, row in enumerate(rows, first)),
        )
        last = first + len(rows) - 1
        connection.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", [path, stamp, first, last, json.dumps(problems)])


def _drop(connection: sqlite3.Connection, path: bytes) -> None:
    for span in connection.execute("DELETE FROM files WHERE path = ? RETURNING first, last", [path]).fetchall():
        connection.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", span)
