"""Jobs over every item of a collection: what they cost in calls, characters, time and memory."""

import asyncio
import json
import random
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import anyio

from benchmarks.rig import completed, fresh_home, megabytes, model_settings, scripted, timed, warm_server
from tests.harness import inside
from tests.items import each, item_calls, listing, reading, table_of

BATCH_MILLISECONDS = 3000  # A quick hosted model takes about this long to write 50 short values.
SLOTS = 16
WORDS = ("the", "party", "shall", "renew", "each", "term", "unless", "notice", "is", "given", "in", "writing")


@contextmanager
def _home_and_folder(model=None):
    """A ROMA_HOME with the default limits and toolkits, and a folder that it may read."""
    with fresh_home() as home, tempfile.TemporaryDirectory() as root:
        folder = Path(root) / "files"
        folder.mkdir()
        settings = f"roots = [{json.dumps(root)}]\n"
        if model:
            settings += f'verify = "off"\n{model_settings(model)}'
        (home / "roma.toml").write_text(settings)
        yield home, folder


def _prose(rng, length):
    return " ".join(rng.choices(WORDS, k=length // 4))[:length]


def _write_contracts(folder, count):
    rng = random.Random(1)
    for number in range(count):
        (folder / f"c{number}.txt").write_text(f"Vendor: V{number}\nAmount: {number}.10\n{_prose(rng, 228)}\n")
    return sum(path.stat().st_size for path in folder.iterdir())


def _characters(calls):
    return sum(len(call.text) for call in calls)


async def contracts():
    """300 small contracts to a table, 20 to a call: in full, after a sample, and again after three have changed."""
    with _home_and_folder() as (_, folder):
        size = _write_contracts(folder, 300)
        job = {"subtasks": [listing("files"), each(batch=20)], "files": [str(folder)]}
        async with inside(reading()) as host:
            first = await completed(host, "Tabulate the contracts", **job)
            calls = host.calls.copy()

            host.calls.clear()
            sampled = await host.solve(goal="Tabulate the contracts", sample=20, **job)
            await host.decide(sampled)
            projected = sampled["approvals"][0]["estimate"]["model_calls"] / len(host.calls)

            for number in range(3):
                (folder / f"c{number}.txt").write_text("Vendor: New\nAmount: 1\n")
            host.calls.clear()
            await host.rerun(run_id=first["run_id"], refresh=True)
            return {
                "characters of documents": size,
                "rows": len(table_of(first)),
                "calls": len(calls),
                "prompts / documents": _characters(calls) / size,
                "calls projected from a sample / made": projected,
                "items asked about in the refresh": sum(map(len, item_calls(host.calls))),
            }


async def long_document():
    """One document of 2.4 million characters, by chunk, and as a single item that code must split."""
    rng = random.Random(1)
    text = "".join(f"Page {number}. {_prose(rng, 2988)}\n\n" for number in range(800))
    figures = {}
    for by in ("chunk", "file"):
        with _home_and_folder() as (_, folder):
            (folder / "book.txt").write_text(text)
            subtasks = [listing(folder, by=by), {"id": "rows", "goal": "List the dates", "for_each": "list"}]
            async with inside(lambda call: "None." if call.role == "executor" else None) as host:
                await completed(host, "Find every date", subtasks=subtasks)
        pages = [page for call in host.calls for page in re.findall(r"Page (\d+)\.", call.text)]
        figures[f"by {by}: calls"] = len(host.calls)
        figures[f"by {by}: prompts / document"] = _characters(host.calls) / len(text)
        figures[f"by {by}: pages read / pages"] = len(pages) / 800
    return figures


async def refresh():
    """10,000 unchanged files are refreshed, under the default limits."""
    with _home_and_folder() as (_, folder):
        _write_contracts(folder, 10_000)
        job = {"subtasks": [listing("files"), each(batch=50)], "files": [str(folder)]}
        async with inside(reading()) as host:
            started = anyio.current_time()
            first = await completed(host, "Tabulate the contracts", **job)
            seconds = anyio.current_time() - started
            host.calls.clear()
            again = await timed(host.rerun(run_id=first["run_id"], refresh=True, wait_seconds=3000))
    return {"first run, s": seconds, "refresh, s": again, "item calls in it": len(item_calls(host.calls))}


async def rows():
    """10,000 rows of a CSV file, 50 to a call of 3 s, beside bare asyncio with LiteLLM making the same calls."""
    seconds = {}
    with scripted() as model, _home_and_folder(model) as (home, folder):
        async with warm_server(home) as host:
            for count in (100, 1000, 10_000):
                path = folder / f"{count}.csv"
                path.write_text("id,message\n" + "".join(f"{n},Where is card number {n}?\n" for n in range(count)))
                label = each(goal=f"Label it @{BATCH_MILLISECONDS}", output_schema={"type": "string"}, batch=50)
                model.set(keep=True)
                before = sum(host.process.cpu_times()[:2])
                seconds[count] = await timed(completed(host, "Label", subtasks=[listing(path, by="row"), label]))
                seconds[count, "CPU"] = sum(host.process.cpu_times()[:2]) - before
                calls = model.calls()
            memory = megabytes(host.process)
            parser_memory = sum(map(megabytes, host.process.children()))
        model.set()
        floor = await _replayed(model, calls)
    return {
        "calls": len(calls),
        "ours, s": seconds[10_000],
        "floor, s": floor,
        "ours / floor": seconds[10_000] / floor,
        "CPU, s": seconds[10_000, "CPU"],
        "CPU / that of 1,000 rows": seconds[10_000, "CPU"] / seconds[1000, "CPU"],
        "the server's memory at the end, MB": memory,
        "that of the parser's process, MB": parser_memory,
    }


async def _replayed(model, calls):
    from benchmarks.peers import Replay

    replay = Replay(model.url, calls, [], SLOTS)
    await replay.call(replay.answer)  # LiteLLM's first call is slow.

    async def job():
        await asyncio.gather(*(replay.call(call) for call in calls if call["role"] == "executor"))
        await replay.aggregate()

    return await timed(job())
