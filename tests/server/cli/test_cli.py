import json
import os
import subprocess
from importlib.metadata import version

import anyio
import pytest

from tests.harness import COMMAND, cli, environment, inside
from tests.provider import plan, splitting

ESCAPE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold]"


def state_of(done, code):
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def test_version_and_wrong_use(home):
    assert cli(home, "--version").stdout == f"roma-mcp {version('roma-mcp')}\n"
    assert cli(home, "solve", "x", "--review", "plans").returncode == 2
    assert [cli(home, "solve", *rest).returncode for rest in ((), ("x", "--wait-seconds", "nan"))] == [2, 2]
    missing = cli(home, "trace", "nope")
    assert (missing.returncode, missing.stdout, missing.stderr.count("\n")) == (1, "", 1)


def test_a_run_from_plan_to_answer_to_rerun(home, tmp_path):
    (home / "roma.toml").write_text('verify = "off"')
    (tmp_path / "plan.json").write_text(json.dumps(plan("a")["subtasks"]), encoding="utf-16")
    (tmp_path / "any.txt").write_text("outside the roots")
    options = "--subtasks", f"@{tmp_path / 'plan.json'}", "--file", tmp_path / "any.txt"
    run_id = state_of(cli(home, "plan", "-", *options, "--json", stdin="root"), 0)["run_id"]
    [request] = state_of(cli(home, "approve", run_id, "--json"), 4)["requests"]
    assert "any.txt" in request["prompt"]
    asked = cli(home, "respond", run_id, request["id"], "a is done")
    assert (asked.returncode, "a is done" in asked.stdout, "roma-mcp respond" in asked.stderr) == (4, True, True)
    done = cli(home, "respond", run_id, "--answers", json.dumps([{"id": "0/round1/aggregate/turn1", "text": "all"}]))
    assert (done.returncode, done.stdout) == (0, "all\n")
    again = state_of(cli(home, "rerun", run_id, "0.1", "--result", "corrected", "--json"), 4)
    assert "corrected" in again["requests"][0]["prompt"]
    assert state_of(cli(home, "cancel", again["run_id"], "--json"), 0)["status"] == "cancelled"


@pytest.fixture
def finished(home):
    return anyio.run(solve_with_escapes)


async def solve_with_escapes():
    async with inside(
        splitting("root", f"a {ESCAPE}", then=lambda call: ESCAPE if call.role == "aggregator" else None)
    ) as host:
        return (await host.solve(goal="root"))["run_id"]


def test_escapes_are_inert_in_every_output(home, finished):
    for arguments in (
        ["solve", "--run-id", finished],
        ["trace", finished],
        ["trace", finished, "0"],
        ["export", finished, "--format", "md"],
    ):
        printed = cli(home, *arguments).stdout
        assert "[bold]" in printed
        assert not {"\x1b", "\x07", "\x9b"} & set(printed)


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_shows_the_tree(home, finished):
    ours, theirs = os.openpty()
    command = [*COMMAND, "solve", "--run-id", finished]
    subprocess.run(command, env=environment(home, TERM="xterm"), stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    screen = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert all(part in screen for part in ("✓", "0.1", "[bold]", "2 of 2 nodes done", " left"))
    assert "\x1b[2J" not in screen


def test_export_prune_and_delete(home, finished):
    whole = state_of(cli(home, "export", finished), 0)
    assert (whole["answer"], whole["nodes"][1]["steps"][0]["role"]) == (ESCAPE, "executor")
    waiting = state_of(cli(home, "solve", "waits", "--json"), 4)["run_id"]
    assert cli(home, "prune", "--older-than", "1d").stdout == "Deleted 0 runs.\n"
    assert cli(home, "prune", "--older-than", "0s", "--dry-run").stdout == f"{finished}\nWould delete 1 run.\n"
    assert cli(home, "prune", "--older-than", "0s").stdout == "Deleted 1 run.\n"
    assert [path.name for path in (home / "runs").iterdir()] == [waiting]
    assert cli(home, "delete", waiting).returncode == 0
    assert state_of(cli(home, "trace", "--json"), 0)["runs"] == []
