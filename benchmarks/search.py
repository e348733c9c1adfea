"""What a search costs as the history grows."""

import os
import random
import statistics
import string
import time
from contextlib import AsyncExitStack
from unittest.mock import patch

from benchmarks.rig import fresh_home
from roma_engine.storage.tables.search import index_goal
from tests.harness import inside
from tests.team import postgres_server

SIZES = (1_000, 10_000)
WORDS_A_RUN = 60
ROUNDS = 40
RARE = "zeppelin 飛行船"  # In five of the oldest runs.
QUERIES = {
    "a word in every run": "report",
    "a rare word": "zeppelin",
    "part of a rare word": "ppeli",
    "a rare word and a common one": "report zeppelin",
    "two characters of Japanese": "飛行",
    "a word in no run": "xylophone",
}


def goals(count):
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 10))) for _ in range(20_000)]
    for number in range(count):
        text = " ".join(chance.choices(words, k=WORDS_A_RUN))
        yield f"Report 東京の報告 {text} {RARE if number < 5 else ''}"


async def fill(database, count):
    """Only the rows that a search reads, in one transaction, which is far quicker than making each run."""
    sql = "INSERT INTO runs (id, caller, goal, status, started, ended) VALUES (?, '', ?, 'completed', ?, ?)"
    async with database.transaction() as transaction:
        for number, goal in enumerate(goals(count), 1):
            await transaction.execute(sql, (f"r{number}", goal, float(number), float(number)))
            await index_goal(transaction, f"r{number}", goal)
    if database.dialect == "postgres":
        await database.read("VACUUM ANALYZE")  # As its autovacuum would have by now.


async def compare(clock, variables):
    """The two histories are open at once and searched in turn, so that other programs slow both alike."""
    figures = {}
    async with AsyncExitStack() as stack:
        hosts = []
        for size in SIZES:
            stack.enter_context(fresh_home())
            with patch.dict(os.environ, variables()):
                hosts.append(await stack.enter_async_context(inside()))
            await fill(hosts[-1].runs.store.database, size)
        for name, query in QUERIES.items():
            rounds = [[await seconds(clock, host, query) for host in hosts] for _ in range(ROUNDS)]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            figures[f"{name}: ms in 1,000"] = few * 1000
            figures[f"{name}: ratio"] = many / few
    return figures


async def seconds(clock, host, query):
    started = clock()
    await host.get_trace(query=query)
    return clock() - started


async def search():
    """get_trace's query in 1,000 runs and in 10,000, in SQLite, by CPU time. Each ratio should be 2 at most."""
    return await compare(time.process_time, dict)


async def search_postgres():
    """The same in PostgreSQL, by the clock, since the work is another process's."""
    with postgres_server() as server:
        return await compare(time.perf_counter, lambda: {"ROMA_DATABASE_URL": server.new_database()})
