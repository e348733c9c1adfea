"""Who may have a repository changed, and the ways to ask for it."""

import json
import os
import pty
import subprocess
from dataclasses import replace

import httpx
import pytest

from roma_engine import RomaError
from roma_server.contract.arguments import Rerun, Solve
from roma_server.contract.caller import Caller
from tests.harness import COMMAND, Refused, cli, environment, http_server, inside
from tests.repositories import approve_all, call, edit, editing, git, leaf, repository
from tests.workers import Worker


async def test_a_wrong_repository_is_refused_and_nothing_is_stored(home):
    folder = repository(home, {"a.txt": "a"})
    async with inside(lambda asked: None) as host:
        for arguments, message in [
            ({"repository": str(home.parent)}, "outside the folders"),
            ({"repository": str(folder / "a.txt")}, "not a folder"),
            ({"check": "true"}, "Give repository too"),
        ]:
            with pytest.raises(Refused, match=message):
                await host.solve(goal="Go", **arguments)
        assert (await host.get_trace())["runs"] == []


async def test_a_shared_server_needs_the_operators_setting_even_for_a_rerun(home):
    folder = repository(home, {"a.txt": "a"})
    roots_only = (home / "roma.toml").read_text()
    caller = replace(Caller(), on_shared_server=True)
    given = Solve(goal="Go", repository=str(folder))
    async with inside(lambda asked: None) as host:
        with pytest.raises(RomaError, match="repositories = "):
            await host.runs.solve(caller, given)
        (home / "roma.toml").write_text(f"repositories = [{json.dumps(str(folder))}]\n{roots_only}")
        run_id = await host.runs.solve(caller, given)
        assert (await host.solve(run_id=run_id))["status"] == "completed"
        (home / "roma.toml").write_text(roots_only)
        with pytest.raises(RomaError, match="repositories = "):
            await host.runs.rerun(caller, Rerun(run_id=run_id, node_id="0"))


async def test_the_recipe_migrate_edits_each_file_of_a_glob(home):
    folder = repository(home, {"a.html": "<b>old</b>\n", "docs/b.html": "<b>old</b>\n", "c.txt": "old\n"})

    def calls_for(asked):
        assert "<b>old</b>" in asked.text
        return [edit(asked.task.split()[4].rstrip(","), "old", "new")]

    parameters = {"glob": "**/*.html", "instruction": "Say new.", "check": "grep -q old c.txt && true"}
    async with inside(editing(calls_for)) as host:
        asked = await host.solve(recipe="migrate", repository=str(folder), parameters=parameters)
        result, approvals = await approve_all(host, asked)
    assert result["status"] == "completed"
    assert approvals[0]["arguments"]["command"] == parameters["check"]
    assert git(folder, "status", "--porcelain").splitlines() == [" M a.html", " M docs/b.html"]


async def test_files_edit_changes_a_workspace_file(home):
    def step(name, tool, *depends_on, **arguments):
        return call(name, tool, *depends_on, **arguments) | {"executors": [f"files__{tool}"]}

    subtasks = [
        step("w", "write", path="a.md", content="one\r\ntwo"),
        step("e", "edit", "w", path="a.md", old="one\ntwo", new="one\n2\n3"),
    ]
    async with inside(lambda asked: None) as host:
        result = await host.solve(goal="Go", subtasks=subtasks)
        assert (host.runs.wiring.workspace(result["run_id"]).folder / "a.md").read_bytes() == b"one\r\n2\r\n3"


def test_the_command_line_shows_the_diff_before_it_is_applied(home):
    folder = repository(home, {"a.txt": "old\n"})
    (home / "roma.toml").write_text('verify = "off"')
    subtasks = json.dumps([call("e", "edit", path="a.txt", old="old", new="new")])
    done = cli(home, "solve", "Go", "--repository", folder, "--subtasks", subtasks, "--combine", "last")
    assert "-old\n+new\n" in done.stdout
    assert "repo__apply" in done.stdout
    assert (folder / "a.txt").read_text() == "old\n"


def test_a_person_at_a_terminal_answers_both_approvals_in_one_command(home):
    folder = repository(home, {"a.txt": "old\n"})
    (home / "roma.toml").write_text('verify = "off"')
    subtasks = json.dumps([call("e", "edit", path="a.txt", old="old", new="new")])
    command = [*COMMAND, "solve", "Go", "--repository=.", "--check=true", "--subtasks", subtasks, "--combine=last"]
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, b"y\ny\n")
        streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
        subprocess.run(command, cwd=folder, env=environment(home), timeout=120, check=True, **streams)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (folder / "a.txt").read_text() == "new\n"


async def test_workers_edit_and_repair_a_repository(home):
    folder = repository(home, {"a.txt": "old\n", "b.txt": "old\n"})

    def script(asked):
        if asked.role != "executor":
            return None
        if "Edited" in asked.text:
            return "Done."
        old, new = ("bad", "new") if "<objection>" in asked.text else ("old", "bad" if asked.task == "a.txt" else "new")
        return {"tool": "repo__edit", "arguments": {"path": asked.task, "old": old, "new": new}}

    async with inside() as host:
        job = {"repository": str(folder), "check": "! grep bad *.txt", "subtasks": [leaf("a.txt"), leaf("b.txt")]}
        result = await host.decide(await host.solve(goal="Go", delegate=True, **job))
        await Worker(host, result["run_id"], script).until_told_to_stop()
        result, _ = await approve_all(host, await host.play(await host.solve(run_id=result["run_id"])))
    assert result["status"] == "completed"
    assert (folder / "a.txt").read_text() == (folder / "b.txt").read_text() == "new\n"


def test_a_token_makes_a_server_shared(home):
    folder = repository(home, {"a.txt": "a"})
    token = "t" * 32
    with http_server(home, ROMA_TOKEN=token) as server:
        body = {"goal": "Go", "repository": str(folder)}
        reply = httpx.post(
            f"{server.url}/api/v1/runs", json=body, headers={"Authorization": f"Bearer {token}"}, timeout=60
        )
    assert reply.is_client_error
    assert "This server is shared" in reply.text
