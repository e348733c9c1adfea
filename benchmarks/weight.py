"""What the engine and server themselves cost: CPU, memory, start-up, and growth with size."""

import json
import os
import sys
import time
from statistics import median
from unittest.mock import patch

import anyio
import psutil
from mcp import StdioServerParameters

from benchmarks.rig import completed, for_each, fresh_home, leaves, megabytes, scripted, timed, warm_server
from roma_engine import FunctionModel, Limits, solve
from tests.harness import COMMAND, connect, environment, http_server, inside

EMPTY_SERVER = "from mcp.server.mcpserver import MCPServer; MCPServer('empty').run()"
SOAK_SECONDS = 600


async def engine():
    """1,000 leaves through the library, with the journal on disk and a model in the process. CPU counts all threads."""
    plan = json.dumps({"subtasks": leaves(1000)})

    async def reply(request):
        return {"atomizer": '{"atomic": false}', "planner": plan}.get(request.role, "result ".ljust(200, "."))

    limits, costs = Limits(max_nodes=2000, max_subtasks=1000, max_tokens=10**9), []
    for _ in range(6):
        started = time.process_time()
        assert (await solve("towns", FunctionModel(reply), limits=limits, verify="off")).status == "completed"
        costs.append(time.process_time() - started)
    return {"ms of CPU a node": median(costs[1:]) * 1000 / 1001}


async def ten_thousand():
    """for_each over 1,000 and 10,000 items with no latency; then 10,000 again, stopped near its end and resumed."""
    with scripted() as model, fresh_home(model) as home:
        async with warm_server(home) as host:
            small = await timed(completed(host, "all", subtasks=for_each(1000)))
            large = await timed(completed(host, "all", subtasks=for_each(10_000)))
            memory, traces = [], []

            async def watch(until):
                state = await host.solve(goal="all", subtasks=for_each(10_000), wait_seconds=0)
                while state["progress"]["done"] < until:
                    if state["progress"]["done"] < 9000:
                        traces.append(await timed(host.get_trace(run_id=state["run_id"])))
                    memory.append(megabytes(host.process))
                    state = await host.solve(
                        run_id=state["run_id"], wait_seconds=0.1 if state["progress"]["done"] > 9000 else 2
                    )
                return state["run_id"]

            cancel = await timed(host.cancel(run_id=await watch(500)))
            run_id = await watch(9760)
        async with warm_server(home) as host:
            stopped = (await host.get_trace(run_id=run_id))["progress"]["done"]
            resumed = await timed(host.solve(run_id=run_id, wait_seconds=600))
            assert (await host.solve(run_id=run_id))["status"] == "completed"
    return {
        "10,000 items, s": large,
        "time a node, 10,000 / 1,000": large / 10 / small,
        "most memory, MB": max(memory),
        "get_trace meanwhile, median s": median(traces),
        "get_trace meanwhile, worst s": max(traces),
        "cancel meanwhile, s": cancel,
        "stopped at, nodes": stopped,
        "resume / first time": resumed / large,
    }


async def _spawn(command, home):
    """Seconds from spawn to tools/list, and the memory then."""
    before, started = set(psutil.Process().children()), time.perf_counter()
    async with connect(StdioServerParameters(command=command[0], args=command[1:], env=environment(home))) as host:
        await host.client.list_tools()
        seconds = time.perf_counter() - started
        [process] = set(psutil.Process().children()) - before
        if command is COMMAND:
            await host.solve(goal="a run in host mode")
        return seconds, megabytes(process)


async def start_up():
    """Spawn to tools/list beside an empty server on the same SDK, 15 times each; memory after a call in host mode."""
    with fresh_home() as home:
        (home / "roma.toml").unlink()
        rounds = [
            (await _spawn(COMMAND, home), await _spawn([sys.executable, "-c", EMPTY_SERVER], home)) for _ in range(15)
        ]
    ours, empty = (median(pair[side][0] for pair in rounds) for side in (0, 1))
    return {"ours, s": ours, "ours / empty": ours / empty, "memory, MB": max(pair[0][1] for pair in rounds)}


async def history():
    """Listing, tracing and start-up with 10,000 runs of four nodes stored, beside 100."""
    with fresh_home() as small, fresh_home() as large:
        last = {}
        for home, count in ((large, 10_000), (small, 100)):
            with patch.dict(os.environ, ROMA_HOME=str(home)):
                async with inside(lambda call: None) as host:

                    async def fill(share, host=host, home=home):
                        for _ in range(share):
                            last[home] = (await completed(host, "towns", subtasks=leaves(3)))["run_id"]
                            host.calls.clear()

                    async with anyio.create_task_group() as tasks:
                        for _ in range(20):
                            tasks.start_soon(fill, count // 20)
        async with warm_server(small) as few, warm_server(large) as many:
            times = {(name, home): [] for name in ("listing", "tracing", "start-up") for home in (small, large)}
            for number in range(101):
                for home, host in ((small, few), (large, many)):
                    times["listing", home].append(await timed(host.get_trace()))
                    times["tracing", home].append(await timed(host.get_trace(run_id=last[home])))
                    if number < 7:
                        times["start-up", home].append((await _spawn(COMMAND, home))[0])
    return {
        f"{name}, 10,000 / 100": median(times[name, large]) / median(times[name, small])
        for name, home in times
        if home == small
    }


async def soak():
    """100 HTTP clients, each starting runs of four nodes one after another for ten minutes."""
    runs, samples = [], []
    with scripted() as model, fresh_home(model, 64) as home, http_server(home) as server:
        model.set({"towns @50": leaves(3, 50)})
        process, deadline = psutil.Process(server.pid), time.monotonic() + SOAK_SECONDS

        async def client(number):
            async with connect(f"{server.url}/mcp", mode=("auto", "legacy")[number % 2]) as host:
                while time.monotonic() < deadline:  # Any error ends the benchmark.
                    runs.append((await completed(host, "towns @50"))["run_id"])

        async with anyio.create_task_group() as tasks:
            for number in range(100):
                tasks.start_soon(client, number)
            while time.monotonic() < deadline:
                samples.append((megabytes(process), process.num_fds()))
                await anyio.sleep(SOAK_SECONDS / 100)
                model.calls()
    early, late = ([median(column) for column in zip(*part, strict=True)] for part in (samples[20:30], samples[-10:]))
    return {
        "runs": len(runs),
        "memory, MB": late[0],
        "memory, last minute / third": late[0] / early[0],
        "descriptors, last minute / third": late[1] / early[1],
    }
