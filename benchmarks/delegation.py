"""What a keyless job puts into the host's conversation and its subagents', and what a `work` call costs."""

import anyio

from benchmarks.rig import fresh_home, leaves, warm_server
from tests.workers import Worker, characters

LEAVES = 54
WORKERS = 4
CONTEXT = "".join(f"Rule {number:03}: report the figure with its year and its source. " for number in range(200))[:6000]
GOAL = "Compare the towns"
CALLS_TIMED = 40


def _script(call):
    return f"RESULT[{call.task}] ".ljust(200, "x") if call.role in ("executor", "aggregator") else None


async def _delegated(host):
    started = await host.solve(goal=GOAL, context=CONTEXT, subtasks=leaves(LEAVES), delegate=True)
    workers = [Worker(host, started["run_id"], _script) for _ in range(WORKERS)]
    async with anyio.create_task_group() as tasks:
        for worker in workers:
            tasks.start_soon(worker.until_told_to_stop)
    ended = await host.solve(run_id=started["run_id"])
    assert (ended["status"], ended["verified"]) == ("completed", True), ended
    return characters(started) + characters(ended), sum(characters(r) for worker in workers for r in worker.results)


async def _undelegated(host):
    results = [await host.solve(goal=GOAL, context=CONTEXT, subtasks=leaves(LEAVES))]
    while requests := results[-1]["requests"]:
        reader = Worker(host, None, _script)
        reader.requests = requests
        results.append(await host.respond(run_id=results[0]["run_id"], answers=reader.answers()))
    assert results[-1]["status"] == "completed", results[-1]
    return sum(map(characters, results))


async def host_context():
    """Characters of results for 54 leaves with a 6,000-character context, verified, with the default toolkits."""
    with fresh_home() as home:
        (home / "roma.toml").write_text("")
        async with warm_server(home) as host:
            in_host, in_workers = await _delegated(host)
            return {
                "delegated: the host's conversation": in_host,
                "delegated: four workers, answering singly": in_workers,
                "not delegated, answering all at once": await _undelegated(host),
            }


async def _seconds_a_call(host, count):
    started = await host.solve(goal=GOAL, context=CONTEXT, subtasks=leaves(count), delegate=True)
    worker = Worker(host, started["run_id"], _script)
    await worker.call()
    before = sum(host.process.cpu_times()[:2])
    for _ in range(CALLS_TIMED):
        await worker.call()
    return (sum(host.process.cpu_times()[:2]) - before) / CALLS_TIMED


async def work_call():
    """The server's CPU time for a `work` call that hands in one answer and claims one request."""
    with fresh_home() as home:
        async with warm_server(home) as host:
            small = await _seconds_a_call(host, 48)
            large = await _seconds_a_call(host, 480)
    return {"48 leaves, ms": small * 1000, "480 leaves, ms": large * 1000, "480 / 48": large / small}
