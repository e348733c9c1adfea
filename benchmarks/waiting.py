"""How long a run takes, beside its peers and beside the best that its dependencies allow."""

import random
from functools import cache
from itertools import product
from statistics import mean, median

from benchmarks.rig import completed, fresh_home, leaves, scripted, timed, warm_server

REPEATS = 5
GRAPHS = 6


async def _race(count, milliseconds, slots):
    from benchmarks import peers

    goal, subtasks = f"Compare the towns @{milliseconds}", leaves(count, milliseconds)
    with scripted() as model, fresh_home(model, slots) as home:
        async with warm_server(home) as host:
            model.set({goal: subtasks}, keep=True)
            await completed(host, goal)
            calls = model.calls()
            model.set({goal: subtasks})
            replay = peers.Replay(model.url, calls, subtasks, slots)
            runners = {
                "ours": lambda: completed(host, goal),
                "floor": lambda: peers.floor(replay),
                "LangGraph": lambda: peers.langgraph(replay),
            }
            rounds = [{name: await timed(run()) for name, run in runners.items()} for _ in range(REPEATS + 1)][1:]
    seconds = {name: median(times[name] for times in rounds) for name in runners}
    return {
        **{f"{name}, s": value for name, value in seconds.items()},
        "ours / floor": seconds["ours"] / seconds["floor"],
        "ours / LangGraph": seconds["ours"] / seconds["LangGraph"],
        "calls": len(calls),
        "prompt characters": sum(call["characters"] for call in calls),
    }


async def wide():
    """100 leaves at 200 ms a call, all in flight at once."""
    return await _race(100, 200, 100)


async def thousand():
    """1,000 leaves with no latency, 100 in flight."""
    return await _race(1000, 0, 100)


def _graph(seed, size=20):
    """Subtasks of 1 to 3 s, each depending on each earlier one by chance; their critical path; and their total work."""
    rng = random.Random(seed)
    costs = [rng.randint(1000, 3000) for _ in range(size)]
    needs = [[earlier for earlier in range(number) if rng.random() < 0.12] for number in range(size)]
    finish = cache(lambda number: costs[number] + max(map(finish, needs[number]), default=0))
    subtasks = [
        {
            "id": f"n{number}",
            "goal": f"step {number} @{costs[number]}",
            "atomic": True,
            "depends_on": [f"n{n}" for n in needs[number]],
        }
        for number in rng.sample(range(size), size)
    ]
    return subtasks, max(map(finish, range(size))) / 1000, sum(costs) / 1000


async def _graphs(slots):
    from benchmarks import peers

    ours, theirs = [], []
    with scripted() as model, fresh_home(model, slots) as home:
        async with warm_server(home) as host:
            for seed in range(GRAPHS):
                subtasks, path, work = _graph(seed)
                bound = max(path, work / slots)
                model.set({"graph": subtasks}, keep=True)
                ours.append(await timed(completed(host, "graph")) / bound)
                replay = peers.Replay(model.url, model.calls(), subtasks, slots)
                await replay.plan()  # Warms the peer's connection.
                theirs.append(await timed(peers.langgraph(replay)) / bound)
    return {"ours / bound, mean": mean(ours), "ours / bound, worst": max(ours), "LangGraph / bound, mean": mean(theirs)}


async def graphs():
    """Random graphs of 20 subtasks with slots to spare. The bound is the critical path."""
    return await _graphs(32)


async def four_slots():
    """The same graphs with 4 slots. The bound is the larger of the critical path and work / slots."""
    return await _graphs(4)


async def rate_limit():
    """600 leaves at 200 ms, with 16 slots and with 64, on a provider that accepts 20 calls in any second."""
    figures = {}
    for slots, headers in product((16, 64), (None, {"Retry-After": "1"})):
        name = f"{slots} slots{', Retry-After' * bool(headers)}"
        with scripted() as model, fresh_home(model, slots) as home:
            async with warm_server(home) as host:
                model.set({"towns": leaves(600, 200)}, per_second=20, headers=headers)
                await completed(host, "towns")  # A run is completed only if it has no gap.
            calls = model.calls()
        accepted = [call["at"] for call in calls if not call["refused"]]
        figures[f"{name}: share of the rate used"] = (len(accepted) - 20) / (accepted[-1] - accepted[0]) / 20
        figures[f"{name}: share rejected"] = 1 - len(accepted) / len(calls)
    return figures


async def outage():
    """100 leaves at 500 ms with 16 slots, on a provider that answers 503 for 60 s after the first 20 requests."""
    requests = []
    with scripted() as model, fresh_home(model) as home:
        async with warm_server(home) as host:
            for script in ({}, {"outage_after": 20, "outage_seconds": 60}):
                model.set({"towns": leaves(100, 500)}, **script)
                seconds = await timed(completed(host, "towns"))  # A run is completed only if it has no gap.
                requests.append(len(model.calls()))
    usual, through_outage = requests
    return {
        "requests without the outage": usual,
        "requests through it": through_outage,
        "ratio": through_outage / usual,
        "seconds through it": seconds,
    }
