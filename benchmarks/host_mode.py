"""What it costs the server to take one answer from a host, in small trees and in large ones."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig import for_each, fresh_home, leaves, warm_server

ANSWERS = 40
CONTEXT = "Some background for every leaf. " * 375  # 12,000 characters.
RESULT = "A finding. " * 900
INPUT_FILES = 200


async def _answer_first(host, result, text):
    answers = [{"id": result["requests"][0]["id"], "text": text}]
    return await host.respond(run_id=result["run_id"], answers=answers, wait_seconds=600)


async def _milliseconds_each(host, result):
    """The server's CPU time for one `respond`, with the result that it returns."""
    before = sum(host.process.cpu_times()[:2])
    for _ in range(ANSWERS):
        result = await _answer_first(host, result, RESULT)
    after = sum(host.process.cpu_times()[:2])
    await host.cancel(run_id=result["run_id"])
    return (after - before) / ANSWERS * 1000


async def respond():
    """The server's CPU time for one answer, as the tree, the list of items and the input files grow."""
    with TemporaryDirectory() as inputs, fresh_home(plain=f'verify = "off"\nroots = [{json.dumps(inputs)}]') as home:
        files = _write_inputs(Path(inputs))
        async with warm_server(home) as host:

            async def cost(subtasks, items=0, **arguments):
                result = await host.solve(goal="Job", context=CONTEXT, subtasks=subtasks, wait_seconds=600, **arguments)
                if items:
                    result = await _answer_first(host, result, json.dumps([f"item {n}" for n in range(items)]))
                return await _milliseconds_each(host, result)

            await cost(leaves(48))  # The first run also pays for imports.
            small = await cost(leaves(48))
            return {
                "48 leaves, ms": small,
                "480 leaves / 48 leaves": await cost(leaves(480)) / small,
                "3,000 items / 48 leaves": await cost(for_each(3000), items=3000) / small,
                "200 MB of input files / none": await cost(leaves(48), files=files) / small,
            }


def _write_inputs(folder):
    """Files of a megabyte each."""
    paths = [folder / f"{number}.txt" for number in range(INPUT_FILES)]
    for path in paths:
        path.write_text(f"{path.name:>9}\n" * 100_000)
    return [str(path) for path in paths]
