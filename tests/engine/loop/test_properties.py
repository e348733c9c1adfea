"""Seeded properties of the scheduler and the journal, over random trees and dependency graphs."""

import random
import re
from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256

import anyio
import pytest

from tests.harness import inside

SEEDS = range(12)


@dataclass
class World:
    """A random tree whose goals are its node ids, and a model whose results are digests of what it was shown."""

    name: str
    rng: random.Random
    children: dict = field(default_factory=dict)
    needs: dict = field(default_factory=dict)
    rejects: set = field(default_factory=set)
    finished: set = field(default_factory=set)
    flying: int = 0
    most_flying: int = 0

    def __post_init__(self):
        self.grow("0")

    def grow(self, node):
        self.needs.setdefault(node, [])
        if node == "0" or (node.count(".") < 3 and self.rng.random() < 0.35):
            self.children[node] = [f"{node}.{n}" for n in range(1, self.rng.randint(2, 5))]
            order = self.rng.sample(self.children[node], len(self.children[node]))
            for index, child in enumerate(order):
                self.needs[child] = [other for other in order[:index] if self.rng.random() < 0.4]
                self.grow(child)

    def lineage(self, node):
        return [node.rsplit(".", up)[0] for up in range(node.count(".") + 1)]

    def visible(self, node):
        return {needed for above in self.lineage(node) for needed in self.needs.get(above, ())}

    def affected(self, node):
        """What must be executed again, and what only aggregated again, when a node changes."""
        redone, above = {node}, set()
        while True:
            above = {parent for changed in redone for parent in self.lineage(changed)[1:]}
            more = {
                n
                for n in self.needs
                if n not in redone and (self.visible(n) & (redone | above) or set(self.lineage(n)) & redone)
            }
            if not more:
                return redone, above - redone
            redone |= more

    async def __call__(self, call):
        node = call.task.removeprefix(self.name)
        shown = re.findall(r"=(\w+) of ([\d.]+):(\w+)=", call.text)
        own = (
            set(self.children.get(node, ()))
            if call.role in ("aggregator", "verifier") or "<objection>" in call.text
            else set()
        )
        assert {name for name, _, _ in shown} <= {self.name}, "a run saw another's result"
        assert {seen for _, seen, _ in shown} - {node, f"{node}.9"} == self.visible(node) | own
        assert self.visible(node) <= self.finished
        self.flying += 1
        self.most_flying = max(self.most_flying, self.flying)
        try:
            for _ in range(self.rng.randint(0, 30)):
                await anyio.lowlevel.checkpoint()
        finally:
            self.flying -= 1
        if call.role == "atomizer":
            return {"atomic": node not in self.children}
        if call.role == "planner":
            return {"subtasks": [] if "<objection>" in call.text else [self.subtask(c) for c in self.children[node]]}
        if call.role == "verifier":
            return {"ok": node not in self.rejects or "mended" in call.text, "feedback": "again"}
        self.finished.add(node)
        digest = sha256(repr((node, shown, "<feedback>" in call.text)).encode()).hexdigest()[:8]
        return f"={self.name} of {node}:{digest}=" + " mended" * ("<objection>" in call.text)

    def subtask(self, node):
        atomic = node not in self.children and node.endswith("1")
        return {"id": node, "goal": self.name + node, "depends_on": self.needs[node], "atomic": atomic}


def shape(nodes):
    return [(node["id"], node["goal"], node["status"], node["depends_on"]) for node in nodes.values()]


@pytest.mark.parametrize("seed", SEEDS)
async def test_concurrent_runs_keep_order_apart_and_within_limits(home, seed):
    concurrency = (1, 2, 16)[seed % 3]
    (home / "roma.toml").write_text(f"[limits]\nmax_concurrency = {concurrency}")
    worlds = {name: World(name, random.Random(f"{seed}{name}")) for name in "xyz"}
    most = 0

    async def script(call):
        nonlocal most
        most = max(most, 1 + sum(world.flying for world in worlds.values()))
        return await worlds[call.task[0]](call)

    async def solve(world):
        result = await host.solve(goal=f"{world.name}0")
        assert result["status"] == "completed", result["error"]
        assert {n["id"]: n["depends_on"] for n in (await host.nodes(result)).values()} == world.needs
        assert result["progress"] == {"done": len(world.needs), "total": len(world.needs)}

    async with inside(script) as host, anyio.create_task_group() as tasks:
        for world in worlds.values():
            tasks.start_soon(solve, world)
    assert most <= concurrency
    assert set(Counter((call.role, call.task) for call in host.calls).values()) == {1}


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_run_stopped_at_any_steps_ends_as_an_unbroken_one(home, seed):
    (home / "roma.toml").write_text('verify = "all"\ntoolkits = []')
    rng = random.Random(seed)
    world = World("x", random.Random(seed))
    world.rejects = {node for node in world.needs if rng.random() < 0.2}
    async with inside(world) as host:
        unbroken = await host.solve(goal="x0")
        tree, calls = shape(await host.nodes(unbroken)), len(host.calls)

    finished = set()

    def stop_at_random(run, spec, step):
        assert step.id not in finished, "a finished step ran again"
        finished.add(step.id)
        if rng.random() < 0.15:
            stop.cancel()

    result = None
    while result is None:
        async with inside(world) as host:
            host.runs.wiring.observers.append(stop_at_random)
            with anyio.CancelScope() as stop:
                result = await host.solve(goal="x0", request_id="broken")
                nodes = await host.nodes(result)
    assert (result["status"], result["answer"], shape(nodes)) == ("completed", unbroken["answer"], tree)
    assert result["usage"]["model_calls"] == calls


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_rerun_recomputes_exactly_the_affected_nodes(home, seed):
    (home / "roma.toml").write_text('verify = "off"')
    rng = random.Random(seed)
    world = World("x", rng)
    async with inside(world) as host:
        first = await host.solve(goal="x0")
        before = await host.nodes(first)
        for node in rng.sample(sorted(world.needs), min(3, len(world.needs))):
            host.calls.clear()
            again = await host.rerun(run_id=first["run_id"], node_id=node, feedback="differently")
            redone, reopened = world.affected(node)
            asked = lambda *roles: sorted(call.task[1:] for call in host.calls if call.role in roles)  # noqa: E731
            assert asked("executor", "aggregator") == sorted(redone | reopened)
            assert asked("planner") == sorted(redone & set(world.children))
            assert again["usage"]["model_calls"] == len(host.calls)
            assert again["answer"] != first["answer"]
            assert again["progress"] == first["progress"]
        assert await host.nodes(first) == before
