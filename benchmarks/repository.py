"""Editing a repository must cost by the edits, and not by the repository's size."""

import resource
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.rig import fresh_home
from tests.harness import inside
from tests.repositories import approve_all, each_file, edit, editing, git, write

LEAVES = 200
REPEATS = 3
BODY = "".join(f"def function_{number}(argument):\n    return argument + {number}\n\n\n" for number in range(20))


def _make(folder, count):
    names = [f"src/m{number}.py" for number in range(LEAVES)]
    names += [f"other/p{number // 100}/m{number}.py" for number in range(count - LEAVES)]
    write(folder, {name: f"# {name}\nvalue = old()\n{BODY}" for name in names})
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "-c", "gc.auto=0", "commit", "--quiet", "--message", "Start")


def _now():
    """Wall time, and the CPU time of this process with the children that it has waited for."""
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _since(start):
    return [now - then for now, then in zip(_now(), start, strict=True)]


async def _run(folder):
    script = editing(lambda asked: [edit(asked.task.removeprefix("Change "), "old", "new")])
    with fresh_home() as home:
        (home / "roma.toml").write_text(f'roots = ["{folder}"]\nverify = "off"\n')
        start = _now()
        async with inside(script) as host:
            arguments = {"subtasks": each_file("src/*.py"), "combine": "last", "check": "! grep -q old src/m7.py"}
            result = await host.solve(goal="Go", repository=str(folder), wait_seconds=600, **arguments)
            result, _ = await approve_all(host, result, wait_seconds=600)
        taken = _since(start)
    assert result["status"] == "completed", result
    assert len(git(folder, "status", "--porcelain").splitlines()) == LEAVES
    git(folder, "checkout", "--quiet", ".")
    return taken


def _checkout(folder):
    """Git's own checkout of the tree, and removing it again."""
    start = _now()
    with tempfile.TemporaryDirectory() as target:
        git(folder, "checkout-index", "--all", f"--prefix={target}/")
    return _since(start)


async def editing_leaves():
    """200 editing leaves, a check and the apply, on 200 files and on 20,000. The ratio's target is 1.5."""
    with tempfile.TemporaryDirectory() as parent:
        small = Path(parent, "small")
        large = Path(parent, "large")
        _make(small, LEAVES)
        _make(large, 20_000)
        await _run(small)  # Loads what the first run would otherwise pay for.
        rounds = [(await _run(small), await _run(large), _checkout(large)) for _ in range(REPEATS)]
    figures = {}
    for index, clock in enumerate(("wall", "CPU")):
        on_small, on_large, checkout = (statistics.median(each[part][index] for each in rounds) for part in range(3))
        figures[f"200 files, {clock} s"] = on_small
        figures[f"20,000 files, {clock} s"] = on_large
        figures[f"one checkout, {clock} s"] = checkout
        figures[f"ratio beyond one checkout, {clock}"] = (on_large - checkout) / on_small
    return figures
