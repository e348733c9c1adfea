"""One run's large input must not hold up the others. These tests count calls and bytes, and no seconds."""

import tracemalloc

import anyio

from tests.harness import inside
from tests.provider import plan

CONTEXT = "The quick brown fox jumps over it. " * 85_000
LEAVES = 200
SLOTS = 4


async def test_a_large_context_is_not_copied_for_each_leaf_and_a_small_run_passes_it(home):
    (home / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\n[limits]\nmax_concurrency = {SLOTS}')
    began = anyio.Event()
    turns = anyio.Semaphore(0)

    async def script(call):
        if call.task.startswith("part"):
            began.set()
            await turns.acquire()

    subtasks = plan(*(f"part {number}" for number in range(LEAVES)))["subtasks"]
    async with inside(script) as host:
        tracemalloc.start()
        try:
            large = await host.solve(goal="large", context=CONTEXT, subtasks=subtasks, wait_seconds=0)
            await began.wait()
            small = await host.solve(goal="small", max_depth=0, wait_seconds=0)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        while small["status"] == "running":
            turns.release()
            small = await host.solve(run_id=small["run_id"], wait_seconds=1)
        await host.cancel(run_id=large["run_id"])
    assert small["status"] == "completed"
    assert [call.task for call in host.calls].index("small") < LEAVES / 4
    assert peak < 20 * len(CONTEXT)
