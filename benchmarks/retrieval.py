"""How often `documents.search` finds the paragraph that supports a step of a MuSiQue question.

Usage: python benchmarks/retrieval.py FOLDER

FOLDER holds corpus.jsonl (`title`, `text`) and questions.jsonl (`steps`, each with `question`, `answer` and the
supporting paragraph's `title`). `#n` in a step is filled with the gold answer of step n. A hit counts by its title.
"""

import argparse
import json
import re
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import anyio

from roma_engine import ToolkitConfig
from roma_toolkits.files.library import documents


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]


def read_steps(folder):
    for question in read_lines(folder / "questions.jsonl"):
        answers = [step["answer"] for step in question["steps"]]
        for step in question["steps"]:
            yield re.sub(r"#(\d+)", lambda n, known=answers: known[int(n[1]) - 1], step["question"]), step["title"]


def plain_fts5(folder, queries):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE corpus USING fts5(title, text, tokenize = porter)")
        database.executemany("INSERT INTO corpus VALUES (:title, :text)", read_lines(folder / "corpus.jsonl"))
        sql = "SELECT title FROM corpus WHERE corpus MATCH ? ORDER BY bm25(corpus, 2, 1) LIMIT 5"
        matches = (" OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) for query in queries)
        return [[title for (title,) in database.execute(sql, [match])] for match in matches]


async def toolkit(folder, queries):
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as workspace:
        shutil.copy(folder / "corpus.jsonl", workspace)  # Alone, because the questions must not be indexed.
        search, _ = await documents.toolkit(ToolkitConfig(Path(home))).tools()
        context = SimpleNamespace(folder=Path(workspace), project=[], mask=str, state={}, on_close=lambda cleanup: None)
        results = [await search.call({"query": query, "limit": 5}, context) for query in queries]
        return [[hit["title"] for hit in result.data] for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    queries, titles = zip(*read_steps(folder), strict=True)
    for name, rank in (("plain FTS5", plain_fts5), ("documents.search", lambda *given: anyio.run(toolkit, *given))):
        start = time.perf_counter()
        rankings = rank(folder, queries)
        found = {k: sum(title in hits[:k] for title, hits in zip(titles, rankings, strict=True)) for k in (1, 5)}
        scores = ", ".join(f"top {k}: {n}/{len(titles)} ({n / len(titles):.1%})" for k, n in found.items())
        print(f"{name}: {scores}, {time.perf_counter() - start:.1f} s with indexing")


if __name__ == "__main__":
    main()
