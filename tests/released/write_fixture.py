"""Write the fixture of whichever roma-mcp is imported into a new folder. Run it through `record`."""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import anyio

import roma_engine
from tests.released.scenarios import CHAINED, NOTES, WAITING, finish, stage, start, step_paths, waiting_ids


def new_home(path):
    path.mkdir()
    os.environ["ROMA_HOME"] = str(path)
    return path


def keep(home, target):
    """Copy what the server stored, and none of the settings, which name this machine's paths."""
    target.mkdir(parents=True)
    with closing(sqlite3.connect(home / "roma.db")) as database:
        database.execute("VACUUM INTO ?", [str(target / "roma.db")])
    if (home / "runs").exists():
        shutil.copytree(home / "runs", target / "runs")


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n", newline="\n")


async def write_waiting_runs(scratch, target):
    home = new_home(scratch / "home")
    waiting = {}
    for scenario in (*WAITING, *CHAINED):
        async with stage(home, scenario, scratch / "inner" if scenario in CHAINED else None) as host:
            state = await start(host, scenario)
        assert waiting_ids(state), state
        waiting[scenario.goal] = {
            "run_id": state["run_id"],
            "ids": waiting_ids(state),
            "model_calls": state["usage"]["model_calls"],
        }
    keep(home, target / "home")
    keep(scratch / "inner", target / "inner")
    write_json(target / "waiting.json", waiting)


async def write_step_paths(scratch, target):
    home = new_home(scratch / "finished")
    paths = {}
    for scenario in (*WAITING, NOTES):
        async with stage(home, scenario) as host:
            state = await finish(host, await start(host, scenario))
            assert state["status"] == "completed", state
            paths[scenario.goal] = await step_paths(host, state)
    write_json(target / "step-paths.json", paths)


async def main(target):
    print(f"Recording {Path(roma_engine.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch:
        await write_waiting_runs(Path(scratch), target)
        await write_step_paths(Path(scratch), target)


if __name__ == "__main__":
    anyio.run(main, Path(sys.argv[1]))
