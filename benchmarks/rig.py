"""What the benchmarks share: the scripted provider, a fresh home, and our server behind a real client."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import psutil

from tests.harness import stdio
from tests.provider import ROLES


class Scripted:
    def __init__(self, url):
        self.url = url

    def set(self, plans=None, **options):
        httpx.put(f"{self.url}/script", json={"plans": plans or {}, **options}, timeout=60)

    def calls(self):
        return httpx.get(f"{self.url}/calls", timeout=60).json()


@contextmanager
def scripted():
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("scripted.py")], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Scripted(process.stdout.readline().strip())
        finally:
            process.terminate()


def model_settings(model):
    default = f'[models.default]\napi_base = "{model.url}/v1"\napi_key = "none"\n'
    return default + "".join(f'[models.{role}]\nmodel = "openai/{role}"\n' for role in ROLES)


@contextmanager
def fresh_home(model=None, slots=16, plain='verify = "off"'):
    """A ROMA_HOME with the journal on, no toolkits, and room for large trees. It is this process's ROMA_HOME too."""
    limits = f"max_concurrency = {slots}\nmax_nodes = 20000\nmax_subtasks = 1000\nmax_tokens = 1_000_000_000"
    text = f"{plain}\ntoolkits = []\n[limits]\n{limits}\n"
    if model:
        text += model_settings(model)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "roma.toml").write_text(text)
        os.environ["ROMA_HOME"] = folder
        yield Path(folder)


@asynccontextmanager
async def warm_server(home):
    """Our server on stdio, after one small run. `host.process` is its process."""
    before = set(psutil.Process().children())
    async with stdio(home) as host:
        [host.process] = set(psutil.Process().children()) - before
        await host.solve(goal="warm up")
        yield host


async def timed(action):
    started = time.perf_counter()
    await action
    return time.perf_counter() - started


async def completed(host, goal, **arguments):
    result = await host.solve(goal=goal, wait_seconds=3000, **arguments)
    assert result["status"] == "completed", result
    return result


def leaves(count, milliseconds=0):
    goal = "Find the population, area and main industry of town number {} @" + str(milliseconds)
    return [{"id": str(number), "goal": goal.format(number), "atomic": True} for number in range(count)]


def for_each(count):
    each = {"id": "each", "goal": "Describe item {item}", "for_each": "list", "atomic": True}
    return [{"id": "list", "goal": f"list {count}", "atomic": True}, each]


def megabytes(process):
    return process.memory_info().rss / 1e6
