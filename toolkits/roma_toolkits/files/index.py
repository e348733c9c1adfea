"""A full-text index of documents in SQLite, shared by runs and processes. All of this runs in a worker process."""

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
from roma_toolkits.files.passages import JSON_LINES, character_pairs, passages, shown_form, split_words
from roma_toolkits.isolated import time_limit
from roma_toolkits.paths import AllowedPath, PathGuard

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".html", ".htm", ".xhtml", ".pdf", *JSON_LINES)
FILE_SECONDS = 120  # The time to read one file.
MAX_QUERY_WORDS = 100

_CANDIDATES = 100  # How many of SQLite's best passages at a time are ranked again with the title bonus.
_TITLE_BONUS = 1.5
_BUSY_SECONDS = 60  # How long to wait while another process writes.
_MAX_PROBLEM_CHARACTERS = 300

# A file's passages have the row ids from `first` to `last`. `visible` lists the files that this search may see.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files(path BLOB PRIMARY KEY, stamp TEXT, first INTEGER, last INTEGER, problem TEXT);
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(
    title, text, path UNINDEXED, line UNINDEXED, page UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2');
CREATE TEMP TABLE visible(path BLOB PRIMARY KEY);
"""


class Hit(NamedTuple):
    file: AllowedPath
    title: str
    passage: str
    line: int
    page: int
    """0 in a document of one page, as `line` is in a file of one document."""


class Found(NamedTuple):
    hits: list[Hit]
    total: int
    has_more: bool
    notes: list[str]


def search(database: Path, guard: PathGuard, query: str, wanted: range, seconds: float) -> Found:
    """Index what has changed, for about `seconds` at most, and return the passages of the `wanted` ranks."""
    words = split_words(query)[:MAX_QUERY_WORDS]
    if not words:
        raise ToolError("The query has no words. Give some that the passage would contain.")
    files = {os.fsencode(file.path): file for file in guard.walk() if file.suffix in SUFFIXES}
    if not files:
        return Found([], 0, False, ["There are no documents. The operator can add folders to `roots` in roma.toml"])
    with _open(database) as connection:
        notes = _refresh(connection, files, seconds)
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
            row = connection.execute("SELECT path, title, text, line, page FROM passages WHERE rowid = ?", [rowid])
            path, title, text, line, page = row.fetchone()
            if _query_has_title(words, title):
                score *= _TITLE_BONUS
            file = files[path]  # The text may have been indexed before a secret in it was known.
            scored.append((score, Hit(file, shown_form(title), file.mask(shown_form(text)), line, page)))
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


def _refresh(connection: sqlite3.Connection, files: dict[bytes, AllowedPath], seconds: float) -> list[str]:
    """Bring the index up to date, fill `visible`, and return notes on the files that cannot be searched."""
    deadline = time.monotonic() + seconds
    stamps = dict(connection.execute("SELECT path, stamp FROM files"))
    for path in stamps.keys() - files.keys():
        if not os.path.exists(path):  # One that still exists belongs to another run.
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                _drop(connection, path)

    visible = []
    waiting = 0
    is_late = False
    for path, file in files.items():
        with suppress(FileNotFoundError):
            stamp = file.stamp()
            if stamps.get(path) != stamp:
                if is_late:
                    waiting += 1
                    continue
                _add(connection, path, file, stamp)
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
    problems = connection.execute("SELECT problem FROM files WHERE problem > '' AND path IN visible").fetchall()
    if problems:
        (example,) = problems[0]
        notes.append(f"Unreadable files: {len(problems):,}. {example[:_MAX_PROBLEM_CHARACTERS].rstrip('.')}")
    return notes


def _add(connection: sqlite3.Connection, path: bytes, file: AllowedPath, stamp: str) -> None:
    """Index a file. One that cannot be read is recorded with its problem, so that it is not tried again."""
    found = []
    problem = ""
    try:
        with time_limit(FILE_SECONDS, file.name):
            found = list(passages(file))
    except ToolError as error:
        problem = str(error)
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        _drop(connection, path)
        [(first,)] = connection.execute("SELECT coalesce((SELECT rowid FROM passages ORDER BY rowid DESC), 0) + 1")
        connection.executemany(
            "INSERT INTO passages(rowid, path, title, text, line, page) VALUES (?, ?, ?, ?, ?, ?)",
            ((rowid, path, *passage) for rowid, passage in enumerate(found, first)),
        )
        last = first + len(found) - 1
        connection.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", [path, stamp, first, last, problem])


def _drop(connection: sqlite3.Connection, path: bytes) -> None:
    for span in connection.execute("DELETE FROM files WHERE path = ? RETURNING first, last", [path]).fetchall():
        connection.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", span)
