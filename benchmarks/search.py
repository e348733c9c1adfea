"""What a search costs as the history grows. With ROMA_DATABASE_URL set to an empty database, it measures that one."""

import random
import string
import time

from benchmarks.rig import fresh_home
from roma_engine.values.spec import Spec
from tests.harness import inside

SIZES = (1_000, 10_000)
WORDS_A_RUN = 60
REPEATS = 60
RARE = "zeppelin 飛行船"  # In five of the oldest runs.
QUERIES = {
    "a word in every run": "report",
    "a rare word": "zeppelin",
    "part of a rare word": "ppeli",
    "a rare word and a common one": "report zeppelin",
    "two characters of Japanese": "飛行",
    "a word in no run": "xylophone",
}


def goals():
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 10))) for _ in range(20_000)]
    for number in range(max(SIZES)):
        text = " ".join(chance.choices(words, k=WORDS_A_RUN))
        yield f"Report 東京の報告 {text} {RARE if number < 5 else ''}"


async def least_seconds(host, query):
    """The sizes are measured minutes apart, and the quickest call is the one least slowed by other programs."""
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        await host.get_trace(query=query)
        times.append(time.perf_counter() - started)
    return min(times)


async def search():
    """get_trace's query in 1,000 runs, and in 10,000. Each ratio should be 2 at most."""
    seconds = {}
    with fresh_home():
        async with inside() as host:
            store = host.runs.store
            for count, goal in enumerate(goals(), 1):
                await store.create(f"r{count}", Spec(goal=goal))
                if count in SIZES:
                    if store.database.dialect == "postgres":
                        await store.database.read("VACUUM ANALYZE")  # As its autovacuum would have by now.
                    seconds[count] = {name: await least_seconds(host, query) for name, query in QUERIES.items()}
    few, many = seconds.values()
    figures = {}
    for name in QUERIES:
        figures[f"{name}: ms in 1,000"] = few[name] * 1000
        figures[f"{name}: ratio"] = many[name] / few[name]
    return figures
