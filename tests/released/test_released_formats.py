"""What each release stored must open whole in every later one. The fixtures are never made again.

format-1 holds four runs, by their goals: `finished` (a repair, a tool call that wrote a file, an input file), `review`
(a plan that waits), `host` (one of two requests answered) and `consent` (a tool call that waits).
"""

import shutil
from pathlib import Path

import pytest

from roma_engine import Tool, Toolkit
from tests.harness import inside

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(home, request):
    shutil.copytree(request.param, home, dirs_exist_ok=True)


async def run_ids(host):
    return {run["goal"]: run["run_id"] for run in (await host.get_trace())["runs"]}


async def test_a_finished_run_reads_whole_and_can_be_rerun(stored):
    async with inside(lambda call: None) as host:
        run_id = (await run_ids(host))["finished"]
        result = await host.solve(run_id=run_id)
        assert (result["status"], result["answer"], result["usage"]["model_calls"]) == (
            "completed",
            "result of finished",
            11,
        )
        assert [Path(artifact["path"]).read_text() for artifact in result["artifacts"]] == [
            "result of finished",
            "draft",
        ]
        assert [node["key"] for node in (await host.nodes(result)).values()] == ["root", "a", "b", "c"]
        [step, _] = (await host.get_trace(run_id=run_id, node_id="0.2"))["steps"]
        assert "result of a" in step["inputs"]["messages"][1]["content"]
        assert (await host.rerun(run_id=run_id, node_id="0.3"))["status"] == "completed"
    assert [(call.role, call.task) for call in host.calls][:-2] == [("executor", "c")]


async def test_waiting_runs_go_on_from_where_they_were(stored):
    sent = []

    async def send(to: str) -> str:
        """Send a letter."""
        sent.append(to)
        return "sent"

    async with inside(
        toolkits=[Toolkit("kit", "Tools.", [Tool.of(send, effects="outside", needs_approval=True)])]
    ) as host:
        ids = await run_ids(host)
        approved = await host.approve(run_id=ids["review"])
        assert [request["node_id"] for request in approved["requests"]] == ["0.1", "0.2"]
        waiting = await host.solve(run_id=ids["host"])
        assert [request["node_id"] for request in waiting["requests"]] == ["0.2"]
        [consent] = (await host.solve(run_id=ids["consent"]))["approvals"]
        consented = await host.approve(run_id=ids["consent"], approval_ids=[consent["id"]])
        for state in (approved, waiting, consented):
            assert (await host.play(state))["status"] == "completed"
    assert sent == ["them"]
