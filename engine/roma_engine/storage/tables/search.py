"""Finding runs by any part of their goal or answer, in any script.

Each run has a row with its text, folded, and with the short pieces of its words as `terms`. The database's own inverted
index over the terms gives the runs that may match, and LIKE on the text decides. Pieces are indexed, and not words,
because Japanese has no spaces and people search for parts of words.
"""

import json
import re
import unicodedata

from roma_engine.storage.database import Dialect, Transaction
from roma_engine.values.spec import ROOT

TERM_LENGTHS = (5, 3, 2, 1)  # In characters, longest first.
LONGEST_TERM_BYTES = 10  # Three characters of Japanese say as much as five letters.
MOST_TERMS = 50_000  # Of one run. With more, it has only the term UNINDEXED, and every search reads its text.
MOST_QUERY_TERMS = 20
UNINDEXED = "unindexed"

TABLE = (
    "CREATE TABLE search_texts (run_id TEXT PRIMARY KEY, number BIGINT NOT NULL, terms TEXT NOT NULL,"
    " body TEXT NOT NULL)",
    "CREATE INDEX search_texts_by_number ON search_texts (number)",  # In the order in which the runs were made.
)
SQLITE_INDEX = "search_index"  # FTS5 keeps it in several tables whose names begin with this.
_ADD = "INSERT INTO search_index (rowid, terms) VALUES (new.number, new.terms);"
_REMOVE = "INSERT INTO search_index (search_index, rowid, terms) VALUES ('delete', old.number, old.terms);"
INDEXES: dict[Dialect, tuple[str, ...]] = {
    "sqlite": (
        "CREATE VIRTUAL TABLE search_index USING fts5"
        "(terms, content=search_texts, content_rowid=number, tokenize=ascii, detail=none, columnsize=0)",
        f"CREATE TRIGGER search_added AFTER INSERT ON search_texts BEGIN {_ADD} END",
        f"CREATE TRIGGER search_changed AFTER UPDATE ON search_texts BEGIN {_REMOVE} {_ADD} END",
        f"CREATE TRIGGER search_removed AFTER DELETE ON search_texts BEGIN {_REMOVE} END",
    ),
    "postgres": ("CREATE INDEX search_index ON search_texts USING gin (string_to_array(terms, ' '))",),
}
MERGE_SQLITE_INDEX = "INSERT INTO search_index (search_index) VALUES ('optimize')"
"""Until this is run, FTS5 has only marked a deleted run's terms as gone."""

_WORD = re.compile(r"[^\W_]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_PHRASE_OR_WORD = re.compile(r'"([^"]+)"|(\S+)')
_NEWEST_FIRST = "runs.started DESC, runs.id DESC"
_TEXTS_AND_RUNS = "search_texts JOIN runs ON runs.id = search_texts.run_id"


class Search:
    """A query as parts of SQL. Every word or "quoted phrase" must occur, in any case and with or without accents."""

    def __init__(self, query: str, dialect: Dialect) -> None:
        pieces = [phrase or word for phrase, word in _PHRASE_OR_WORD.findall(_folded(query))]
        self.tables = _TEXTS_AND_RUNS
        self.order = _NEWEST_FIRST
        self.conditions = ["body LIKE ? ESCAPE '!'" for _ in pieces]
        self.parameters: list[object] = ["%" + re.sub(r"[%_!]", r"!\g<0>", piece) + "%" for piece in pieces]

        terms = _query_terms(" ".join(pieces))
        if terms and dialect == "sqlite":
            self._use_fts5(terms)
        elif terms:
            self._use_gin(terms)

    def _use_fts5(self, terms: list[str]) -> None:
        # CROSS JOIN keeps the index outermost. It yields the newest first, so reading stops when a page is full.
        self.tables = (
            "search_index CROSS JOIN search_texts ON number = search_index.rowid"
            " CROSS JOIN runs ON runs.id = search_texts.run_id"
        )
        self.order = "search_index.rowid DESC"
        all_of = " AND ".join(f'"{term}"' for term in terms)
        self.conditions.append("search_index MATCH ?")
        self.parameters.append(f"({all_of}) OR {UNINDEXED}")

    def _use_gin(self, terms: list[str]) -> None:
        has_all = "string_to_array(terms, ' ') @> string_to_array(?, ' ')"
        self.conditions.append(f"({has_all} OR {has_all})")
        self.parameters += [" ".join(terms), UNINDEXED]


async def index_goal(transaction: Transaction, run_id: str, goal: str) -> None:
    """Make a new run findable."""
    await _insert(transaction, run_id, _folded(goal))


async def index_answer(transaction: Transaction, run_id: str) -> None:
    """Add the answer of a run that has just ended."""
    answer = await _stored_answer(transaction, run_id)
    if not answer:
        return
    for (goal,) in await transaction.execute("SELECT body FROM search_texts WHERE run_id = ?", (run_id,)):
        body = f"{goal}\n{_folded(answer)}"
        sql = "UPDATE search_texts SET terms = ?, body = ? WHERE run_id = ?"
        await transaction.execute(sql, (_terms(body), body, run_id))


async def index_format_1_runs(transaction: Transaction) -> None:
    for run_id, ended in await transaction.execute("SELECT id, ended FROM runs ORDER BY started, id"):
        for (spec,) in await transaction.execute("SELECT spec FROM specs WHERE run_id = ?", (run_id,)):
            answer = await _stored_answer(transaction, run_id) if ended else ""
            goal = json.loads(spec)["goal"]
            await _insert(transaction, run_id, f"{_folded(goal)}\n{_folded(answer)}")


async def _insert(transaction: Transaction, run_id: str, body: str) -> None:
    sql = "INSERT INTO search_texts VALUES (?, (SELECT coalesce(max(number), 0) + 1 FROM search_texts), ?, ?)"
    await transaction.execute(sql, (run_id, _terms(body), body))


async def _stored_answer(transaction: Transaction, run_id: str) -> str:
    sql = "SELECT output FROM steps WHERE run_id = ? AND node_id = ? AND path = 'result' AND state = 'done'"
    for (output,) in await transaction.execute(sql, (run_id, ROOT)):
        return str(json.loads(output).get("text", ""))
    return ""


def _folded(text: str) -> str:
    """Without the differences of case, accents, character width and white space."""
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return " ".join(unicodedata.normalize("NFC", bare).replace("\0", " ").split())


def _terms(body: str) -> str:
    terms: set[str] = set()
    for word in set(_WORD.findall(body)):
        if len(word) > MOST_TERMS:
            return UNINDEXED
        for length in TERM_LENGTHS:
            terms.update(_pieces_of(word, length))
        if len(terms) > MOST_TERMS:
            return UNINDEXED
    return " ".join(sorted(terms))


def _query_terms(query: str) -> list[str]:
    """Each word's longest pieces, which are the rarest."""
    terms = []
    for word in _WORD.findall(query):
        terms += next(filter(None, (_pieces_of(word, length) for length in TERM_LENGTHS)))
    return list(dict.fromkeys(terms))[:MOST_QUERY_TERMS]


def _pieces_of(word: str, length: int) -> list[str]:
    pieces = [word[start : start + length] for start in range(len(word) - length + 1)]
    if word.isascii():
        return pieces
    return [piece for piece in pieces if len(piece.encode()) <= LONGEST_TERM_BYTES]
