"""What real hosts do to a server."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import anyio
import pytest

from roma_server.contract.verbs import VERBS
from tests.harness import COMMAND, Refused, environment, inside, stdio
from tests.provider import error, plan, provider, splitting


@contextmanager
def raw_server(home, *, python=(), **variables):
    """A server spoken to in bare JSON-RPC. Reading a line that is not JSON fails the test."""
    command, pipes = [COMMAND[0], *python, *COMMAND[1:]], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (home / "stderr").open("wb") as log,
        subprocess.Popen(command, env=environment(home, **variables), cwd="/", stderr=log, **pipes) as process,
    ):

        def send(message):
            process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode() + b"\n")
            process.stdin.flush()

        def ask(method, **params):
            send({"id": 1, "method": method, "params": params})
            return json.loads(process.stdout.readline())["result"]

        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "raw", "version": "1"})
        send({"method": "notifications/initialized"})
        process.ask = ask
        try:
            yield process
        finally:
            process.kill()


def test_tools_are_listed_before_anything_heavy_loads(home):
    with raw_server(home, python=["-X", "importtime"]) as server:
        assert len(server.ask("tools/list")["tools"]) == len(VERBS)
        server.ask("tools/call", name="solve", arguments={"goal": "root"})
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in (home / "stderr").read_text().splitlines()}
    heavy = "litellm openai duckdb pypdf trafilatura ddgs pydantic_monty openpyxl e2b simpleeval"
    heavy += " fastapi typer textual psycopg dbos obstore"
    assert "roma_engine" in loaded
    assert loaded.isdisjoint(heavy.split())


def test_stdout_is_only_json_rpc_and_text_round_trips_in_a_bare_environment(home):
    goal = "naïve 日本語 🙂"
    with provider(lambda call: error(400, "no") if call.task == "fail" else None) as model:
        (home / "café").mkdir()
        (home / "café" / "日本.txt").touch()
        (home / "roma.toml").write_text('roots = ["café"]\n' + model.settings(), encoding="utf-8")
        with raw_server(home, PATH="/nowhere", LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0") as server:
            failed = server.ask("tools/call", name="solve", arguments={"goal": "fail", "wait_seconds": 120})
            done = server.ask("tools/call", name="solve", arguments={"goal": goal, "files": ["日本.txt"]})[
                "structuredContent"
            ]
            server.stdin.close()
            assert (server.stdout.read(), server.wait()) == (b"", 0)
    assert failed["structuredContent"]["status"] == "failed"
    assert done["answer"] == f"result of {goal}"
    with open(done["artifacts"][0]["path"], encoding="utf-8") as answer:
        assert answer.read() == done["answer"]


FAMILY = """
import socket, subprocess, sys, time
if len(sys.argv) == 2:
    subprocess.Popen([sys.executable, *sys.argv, "grandchild"])
alive = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
time.sleep(300)
"""


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["quit", "SIGTERM", "SIGKILL"])
def test_a_host_that_quits_or_kills_leaves_no_process_behind(home, ending):
    (home / "family.py").write_text(FAMILY)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, str(home / "family.py"), str(listener.getsockname()[1])]
        (home / "roma.toml").write_text(f"[models.default]\ncommand = {json.dumps(command)}")
        with raw_server(home) as server:
            server.ask("tools/call", name="solve", arguments={"goal": "root", "wait_seconds": 0})
            family = [listener.accept()[0] for _ in range(2)]
            server.stdin.close() if ending == "quit" else server.send_signal(getattr(signal, ending))
            assert server.wait(60) == (-9 if ending == "SIGKILL" else 0)
        for member in family:
            with member:
                member.settimeout(60)
                assert member.recv(1) == b""


async def test_a_dropped_call_does_not_stop_the_run(home):
    started, release = anyio.Event(), anyio.Event()

    async def script(call):
        if call.role == "executor":
            started.set()
            await release.wait()

    async with inside(script) as host:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: host.solve(goal="root", request_id="mine"))
            await started.wait()
            tasks.cancel_scope.cancel()
        state = await host.solve(goal="root", request_id="mine", wait_seconds=0)
        assert state["status"] == "running"
        release.set()
        assert (await host.solve(run_id=state["run_id"]))["answer"] == "result of root"
    assert len(host.calls) == 3


async def test_each_argument_arrives_as_the_type_declared(home):
    def script(call):
        return {"executor": "[1]", "aggregator": "[1]"}.get(call.role)

    async with inside() as host:
        state = await host.solve(
            goal='{"looks": "like JSON"}',
            context="[1, 2]",
            subtasks=json.dumps([{"id": 1, "goal": "null", "depends_on": None, "executors": "[]"}]),
            output_schema='{"type": "array"}',
            review="answer",
            max_depth="1",
            profile=None,
            files="",
        )
        [request] = state["requests"]
        assert all(part in request["prompt"] for part in ('{"looks": "like JSON"}', "[1, 2]", "<task>null</task>"))
        state = await host.respond(
            run_id=state["run_id"], answers=json.dumps([{"id": request["id"], "text": {"a": 1}}])
        )
        assert '{"a": 1}' in state["requests"][0]["prompt"]
        assert (await host.approve(run_id=(await host.play(state, script))["run_id"]))["data"] == [1]


@pytest.mark.parametrize(
    ("tool", "arguments", "remedy"),
    [
        ("solve", {"gaol": "x"}, "Did you mean 'goal'"),
        ("solve", {}, "Give a goal"),
        ("solve", {"goal": " "}, "must not be empty"),
        ("solve", {"goal": "x" * 200_001}, "at most 200000"),
        ("solve", {"goal": "x", "review": ["plans"]}, "'plan', 'all_plans'"),
        ("solve", {"goal": "x", "profile": "serch"}, "Did you mean 'search'"),
        ("solve", {"goal": "x", "output_schema": {"type": "thing"}}, "not a usable JSON Schema"),
        ("solve", {"goal": "x", "output_schema": {"$ref": "other.json"}}, "inside the schema"),
        ("solve", {"run_id": "nope"}, "not found. get_trace"),
        ("get_trace", {"cursor": "junk"}, "next_cursor"),
        ("slove", {}, "Did you mean 'solve'"),
    ],
)
async def test_a_wrong_call_says_what_would_be_right(home, tool, arguments, remedy):
    async with inside() as host:
        with pytest.raises(Refused, match=remedy):
            await getattr(host, tool)(**arguments)


async def test_a_wrong_answer_uses_nothing_up_and_a_repeat_changes_nothing(home):
    async with inside() as host:
        state = await host.solve(goal="root", max_depth=0)
        run_id, good = (
            state["run_id"],
            {"id": state["requests"][0]["id"], "text": "first", "sources": ["https://a.example"]},
        )
        with pytest.raises(Refused, match="Unknown request id"):
            await host.respond(run_id=run_id, answers=[good, {"id": "0/other", "text": "x"}])
        await host.respond(run_id=run_id, answers=[good])
        result = await host.play(await host.respond(run_id=run_id, answers=[{**good, "text": "second"}]))
    assert (result["answer"], result["usage"]["model_calls"]) == ("first", 2)
    source = {"uri": "https://a.example", "title": "", "node_id": "0", "origin": "host", "cited": False}
    assert result["sources"] == [source]


async def test_a_large_run_pages_and_its_requests_stay_whole(home):
    subtasks = plan(*(f"task {number} " + "x" * 150 for number in range(499)))["subtasks"]
    async with inside() as host:
        pending = await host.plan(goal="root", subtasks=subtasks)
        assert "get_trace" in pending["approvals"][0]["cut"]
        state = await host.approve(run_id=pending["run_id"])
        assert len(state["requests"]) + state["omitted"] == 499
        assert all(request["prompt"].endswith("</task>") for request in state["requests"])
        assert len(await host.nodes(state)) == 500
        for form in ("text", "mermaid"):
            text = "\n".join(page["text"] for page in await host.pages(run_id=state["run_id"], format=form))
            assert all(f"0.{number} " in text for number in range(1, 500))


async def test_a_long_answer_is_cut_and_whole_in_its_artifact_and_the_trace(home):
    answer = "".join(f'line "{number}" é\n' for number in range(6000)) + "end"
    async with inside(lambda call: answer if call.role == "executor" else None) as host:
        result = await host.solve(goal="root")
        pages = await host.pages(run_id=result["run_id"], node_id="0")
        await host.pages(run_id=result["run_id"], node_id="0", format="text")
    assert "Cut here" in result["answer"]
    assert await anyio.Path(result["artifacts"][0]["path"]).read_text("utf-8") == answer
    assert "".join(page["result"] or "" for page in pages) == answer
    pieces = [step["output"] for page in pages for step in page["steps"] if step["role"] == "executor"]
    assert json.loads("".join(pieces))["text"] == answer


async def test_runs_are_listed_newest_first_in_pages(home):
    async with inside() as host:
        for number in range(35):
            await host.solve(goal=str(number))
        runs = [run for page in await host.pages() for run in page["runs"]]
    assert [(run["goal"], run["status"]) for run in runs] == [(str(n), "needs_input") for n in reversed(range(35))]


async def test_three_copies_share_a_new_database_and_a_run_happens_once(home):
    hosts, ready, done = [], anyio.Event(), anyio.Event()

    async def start():
        async with stdio(home) as host:
            hosts.append(host)
            if len(hosts) == 3:
                ready.set()
            await done.wait()

    async with anyio.create_task_group() as servers:
        for _ in range(3):
            servers.start_soon(start)
        await ready.wait()
        state = await hosts[0].play(await hosts[0].plan(goal="root"), splitting("root", "a", "b"))
        with closing(sqlite3.connect(home / "roma.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as approvals:
                for host in hosts[1:]:
                    approvals.start_soon(lambda host=host: host.approve(run_id=state["run_id"]))
                assert (await hosts[1].get_trace())["runs"][0]["status"] == "needs_approval"
                assert (await hosts[2].get_trace())["runs"][0]["status"] == "needs_approval"
                other.execute("COMMIT")
        result = await hosts[2].play(await hosts[2].solve(run_id=state["run_id"]))
        done.set()
    assert (result["status"], result["usage"]["model_calls"]) == ("completed", 5)


async def test_a_locked_database_is_waited_for_longer_than_sqlites_usual_five_seconds(home):
    async with inside() as host:
        [(milliseconds,)] = await host.runs.store.database.read("PRAGMA busy_timeout")
    assert milliseconds >= 30_000


def test_litellm_is_warmed_unasked_where_a_provider_is_set(home):
    command, pipes = (
        [COMMAND[0], "-X", "importtime", *COMMAND[1:]],
        {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE},
    )
    with subprocess.Popen(command, env=environment(home, ROMA_MODEL="openai/x"), **pipes) as server:
        assert any(b"litellm" in line for line in server.stderr)
        server.kill()
