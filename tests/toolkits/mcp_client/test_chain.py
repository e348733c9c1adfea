"""One roma-mcp as a leaf of another. The inner copy is always the real command."""

import json
import os
import signal
from pathlib import Path

import pytest

from roma_engine import Traits
from roma_toolkits.mcp_client import nested_run
from tests.harness import COMMAND, ModelCall, connect, http_server, inside
from tests.provider import splitting
from tests.toolkits.scripted.support import direct, is_running, legacy, parent_of, set_up, until

TRUSTED = '[servers.inner]\napproval = "never"\n'


def copy(home):
    return {"command": COMMAND[0], "args": COMMAND[1:], "env": {"ROMA_HOME": str(home)}}


def delegating(then=lambda call: None, **arguments):
    """A script whose plan for "outer" is one call of the inner solve."""
    return splitting("outer", direct("nested", "inner__solve", **arguments), combine="last", then=then)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """An inner copy on HTTP whose model is its host. It reads its settings afresh for each run."""
    home = tmp_path_factory.mktemp("inner")
    set_up(home, it=legacy())
    with http_server(home) as server:
        yield {"url": f"{server.url}/mcp"}


async def latest_run(entry):
    async with connect(entry["url"]) as host:
        return (await host.get_trace())["runs"][0]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_an_inner_run_outlasts_every_wait_and_a_restart_of_the_outer(
    home, tmp_path, shared, monkeypatch, transport
):
    monkeypatch.setattr(nested_run, "POLL_SECONDS", 0.3)
    set_up(tmp_path / "inner", it=legacy())
    set_up(home, TRUSTED, inner=copy(tmp_path / "inner") if transport == "stdio" else shared)
    gate = tmp_path / "gate"
    script = delegating(goal="inner", subtasks=[direct("slow", "it__gate", path=str(gate))], wait_seconds=0.1)
    async with inside(script) as host:
        result = await host.solve(goal="outer", wait_seconds=0)
        await until(gate.exists)
        result = await host.solve(run_id=result["run_id"], wait_seconds=1)
        assert (result["status"], result["answer"]) == ("running", None)
    gate.with_suffix(".open").touch()
    async with inside(script) as host:
        result = await host.solve(run_id=result["run_id"])
        assert "opened" in result["requests"][0]["prompt"]
        result = await host.play(result)
        inner_runs = await host.solve(goal="outer runs", subtasks=[direct("runs", "inner__get_trace")])
        listed = json.loads((await host.get_trace(run_id=inner_runs["run_id"], node_id="0.1"))["result"])["runs"]
    assert (result["status"], result["answer"]) == ("completed", "result of inner")
    assert [run["goal"] for run in listed].count("inner") == 1


async def test_requests_go_up_together_and_a_long_answer_comes_back_whole(home, shared):
    set_up(home, TRUSTED, inner=shared)
    long = "word " * 12_000 + "end"
    script = splitting("essay", "a", "b", "c", then=lambda call: long if call.role == "aggregator" else None)
    async with inside(delegating(goal="essay")) as host:
        result = await host.solve(goal="outer")
        (planning,) = result["requests"]
        plan = json.dumps({"subtasks": [{"id": key, "goal": key, "atomic": True} for key in "abc"]})
        result = await host.respond(run_id=result["run_id"], answers=[{"id": planning["id"], "text": plan}])
        assert [request["role"] for request in result["requests"]] == ["executor"] * 3
        answer = {"id": result["requests"][0]["id"], "text": "found", "sources": ["https://a.example/x"]}
        result = await host.respond(run_id=result["run_id"], answers=[answer])
        assert len(result["requests"]) == 2
        result = await host.play(result, script)
    assert Path(result["artifacts"][0]["path"]).read_text() == long
    assert [(source["uri"], source["origin"]) for source in result["sources"]] == [("https://a.example/x", "host")]
    assert result["usage"]["model_calls"] == len(host.calls) + 5
    assert [call.role for call in host.calls] == ["atomizer", "planner"]


async def test_approvals_go_up_each_answer_goes_down_at_once_and_gaps_return(home, shared, tmp_path):
    set_up(home, inner=shared)
    log = tmp_path / "log"
    writes = [direct(text, "it__append", path=str(log), text=text) for text in "ab"]
    async with inside(delegating(goal="write", subtasks=writes)) as host:
        result = await host.solve(goal="outer")
        run_id, (consent,) = result["run_id"], result["approvals"]
        assert consent["tool"] == "inner__solve"
        result = await host.approve(run_id=run_id, approval_ids=[consent["id"]])
        while len(result["approvals"]) < 2:
            result = await host.solve(run_id=run_id)
        a, b = sorted(result["approvals"], key=lambda approval: approval["arguments"]["text"])
        assert (a["tool"], "chained server 'inner'" in a["note"], log.exists()) == ("it__append", True, False)
        result = await host.approve(run_id=run_id, approval_ids=[a["id"]])
        assert result["approvals"] == [b]
        await until(log.exists)
        result = await host.play(await host.approve(run_id=run_id, approval_ids=[b["id"]], decision="reject"))
        (inner,) = (await host.describe())["executors"]
    assert (result["status"], log.read_text()) == ("partial", "a\n")
    assert [(gap["node_id"], gap["goal"], gap["code"]) for gap in result["gaps"]] == [("0.1", "b", "rejected")]
    assert "inner__approve" not in inner["tools"]


async def test_the_inner_runs_files_are_copied(home, shared):
    set_up(home, TRUSTED, inner=shared)
    async with inside(delegating(goal="draw", subtasks=[direct("a", "it__picture")])) as host:
        result = await host.play(await host.solve(goal="outer"))
    assert Path(result["artifacts"][1]["path"]).read_bytes().startswith(b"\x89PNG")


async def test_a_decision_that_the_inner_copy_refuses_is_asked_again(home, shared):
    set_up(home, TRUSTED, inner=shared, only_here=legacy())
    async with inside(delegating(goal="edit", subtasks=[{"id": "a", "goal": "a"}], review=["plan"])) as host:
        result = await host.solve(goal="outer")
        result = await host.approve(run_id=result["run_id"], subtasks=[direct("a", "only_here__echo", text="x")])
        assert "only_here__echo" in result["approvals"][0]["note"]
        result = await host.play(await host.approve(run_id=result["run_id"]))
    assert result["status"] == "completed"


async def test_cancelling_the_outer_run_from_another_process_cancels_the_inner(home, shared):
    set_up(home, TRUSTED, inner=shared)
    async with inside(delegating(goal="doomed")) as host:
        result = await host.solve(goal="outer")
    assert (await latest_run(shared))["status"] == "needs_input"
    async with inside() as host:
        await host.cancel(run_id=result["run_id"])
    assert (await latest_run(shared)).items() >= {"goal": "doomed", "status": "cancelled"}.items()


async def test_the_remaining_budget_binds_the_inner_run(home, shared):
    set_up(home, f"{TRUSTED}[limits]\nmax_seconds = 2", inner=shared)
    async with inside(delegating(goal="slow", subtasks=[direct("a", "it__sleep", seconds=60)])) as host:
        assert (await host.solve(goal="outer"))["error"]["code"] == "max_seconds"
    async with connect(shared["url"]) as inner:
        result = await inner.solve(run_id=(await latest_run(shared))["run_id"], wait_seconds=20)
    assert result["error"]["code"] == "max_seconds"


async def test_a_rerun_finishes_an_inner_run_that_met_its_limit(home, tmp_path):
    set_up(tmp_path / "inner", "[limits]\nmax_tokens = 1")
    set_up(home, TRUSTED, inner=copy(tmp_path / "inner"))

    def script(call):
        if call.role == "executor":
            return f"heard {call.tool_outputs}" if call.tool_outputs else {"tool": "inner__solve", "arguments": inner}
        return None

    inner = {"goal": "inner"}
    async with inside(script, traits=Traits(native_tools=False)) as host:
        first = await host.solve(goal="outer")
        assert (first["status"], first["error"]["code"]) == ("partial", "max_tokens")
        set_up(tmp_path / "inner")
        second = await host.play(await host.rerun(run_id=first["run_id"]))
    assert (second["status"], second["answer"]) == ("completed", "heard ['result of inner']")


async def test_a_rerun_redoes_only_the_inner_runs_gaps(home, shared, tmp_path):
    set_up(home, TRUSTED, inner=shared)
    log = tmp_path / "log"
    subtasks = [
        direct("pay", "it__append", path=str(log), text="paid"),
        {"id": "ask", "goal": "?", "executors": ["human"], "depends_on": ["pay"]},
    ]
    async with inside(delegating(goal="job", subtasks=subtasks)) as host:
        first = await host.play(await host.decide(await host.decide(await host.solve(goal="outer")), decision="reject"))
        second = await host.rerun(run_id=first["run_id"])
        assert [approval["kind"] for approval in second["approvals"]] == ["question"]
        second = await host.play(await host.decide(second, result="yes"))
        inner = (await latest_run(shared))["run_id"]
        calls = len(host.calls)
        read = await host.solve(goal="read", subtasks=[direct("a", "inner__solve", run_id=inner)])
    assert (first["status"], second["status"], log.read_text()) == ("partial", "completed", "paid\n")
    assert read["usage"]["model_calls"] == len(host.calls) - calls


async def test_what_is_too_large_for_a_result_comes_up_whole_with_its_marks_renumbered(home, shared, tmp_path):
    set_up(home, TRUSTED, inner=shared)
    write = direct("w", "it__append", path=str(tmp_path / "log"), text="x" * 30_000 + "END")
    both = [direct(name, "inner__solve", goal=name, profile="search", max_depth=0) for name in "ab"]
    script = splitting("both", *both, combine="concat", then=delegating(goal="job", subtasks=[write]))
    async with inside(script) as host:
        pending = await host.solve(goal="outer")
        assert "xEND" in json.dumps(await host.pages(run_id=pending["run_id"], node_id="0.1"))
        state = await host.solve(goal="both", profile="search")
        while state["requests"]:
            request = state["requests"][0]
            name = ModelCall("", request["prompt"]).task
            sources = [f"https://{name}.example/{number}" for number in range(40)]
            text = '{"ok": true}' if request["role"] == "verifier" else f"{'word ' * 6000}{name} [40]"
            answer = {"id": request["id"], "text": text, "sources": sources}
            state = await host.respond(run_id=state["run_id"], answers=[answer])
    answer = Path(state["artifacts"][0]["path"]).read_text()
    assert all(
        f"{name} [{n}]" in answer and f"[{n}]  <https://{name}.example/39>" in answer for n, name in enumerate("ab", 1)
    )
    assert len(state["sources"]) + state["omitted"] == 80


async def test_the_wait_survives_the_end_of_the_inner_process(home, tmp_path):
    set_up(tmp_path / "inner", it=legacy())
    set_up(home, TRUSTED, inner=copy(tmp_path / "inner"))
    gate = tmp_path / "gate"
    async with inside(delegating(goal="inner", subtasks=[direct("slow", "it__gate", path=str(gate))])) as host:
        result = await host.solve(goal="outer", wait_seconds=0)
        await until(lambda: gate.exists() and gate.read_text())
        tether = int(gate.read_text())
        os.kill(parent_of(tether), signal.SIGTERM)
        await until(lambda: not is_running(tether))
        gate.with_suffix(".open").touch()
        result = await host.play(await host.solve(run_id=result["run_id"]))
    assert (result["status"], result["answer"]) == ("completed", "result of inner")


async def test_an_interrupted_inner_run_says_what_to_mend(home, tmp_path):
    set_up(tmp_path / "inner", '[models.default]\ncommand = ["no-such-agent"]')
    set_up(home, TRUSTED, inner=copy(tmp_path / "inner"))
    async with inside(delegating(goal="inner")) as host:
        result = await host.solve(goal="outer")
    assert result["status"] == "failed"
    assert "on 'inner' is interrupted" in result["error"]["message"]
    assert "no-such-agent" in result["error"]["message"]


async def test_listing_this_server_itself_starts_no_chain(home):
    set_up(home, roma=copy(home), it=legacy())
    async with inside(lambda call: None) as host:
        assert (await host.solve(goal="job"))["status"] == "completed"
        assert "is this roma-mcp itself" in (await host.describe())["executors"][0]["health"]


async def test_a_copy_that_calls_itself_over_http_is_stopped(home):
    with http_server(home) as server:
        set_up(home, TRUSTED, inner={"url": f"{server.url}/mcp"})
        arguments = {"goal": "bottom"}
        for _ in range(5):
            arguments = {"goal": "again", "subtasks": [direct("a", "inner__solve", **arguments)]}
        async with connect(f"{server.url}/mcp") as host:
            result = await host.solve(**arguments)
            runs = (await host.get_trace())["runs"]
    assert (result["status"], len(runs)) == ("failed", 4)
    assert "nested in more than 3" in result["error"]["message"]
