"""A real model, through LiteLLM and llama.cpp. It is too small to be right, so these tests ask only for honesty."""

import json
import re
import subprocess
import threading

import pytest

from tests.harness import cli, inside
from tests.outside import program

LIMITS = {"max_depth": 1, "max_subtasks": 2, "max_nodes": 3, "max_repairs": 0, "max_turns": 2, "max_tokens": 20_000}
REPLY_TOKENS = 32
FINAL = {"completed", "partial", "failed"}

pytestmark = pytest.mark.timeout(400)  # One thread of a busy machine reads a prompt slowly.


@pytest.fixture(scope="module")
def url():
    options = ["--host", "127.0.0.1", "--port", "0", "--threads", "1", "--parallel", "2", "--ctx-size", "8192"]
    command = [program("smollm2-server"), *options, "--cache-ram", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as server:
        try:
            log = ""
            while not (address := re.search(r"listening on (http://\S+)", log)):
                line = server.stdout.readline()
                assert line, log
                log += line
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield f"{address[1]}/v1"
        finally:
            server.kill()


@pytest.fixture
def home(home, url):
    model = f'model = "openai/smollm2"\napi_base = "{url}"\ntemperature = 0\nmax_tokens = {REPLY_TOKENS}'
    limits = "\n".join(f"{name} = {value}" for name, value in LIMITS.items())
    (home / "roma.toml").write_text(
        f"toolkits = []\n[models.default]\n{model}\ncontext_tokens = 4096\n[limits]\n{limits}\nmax_seconds = 300\n"
    )
    return home


async def assert_honest(host, result):
    assert result["status"] in FINAL, result
    if result["status"] == "completed":
        assert result["answer"] and not result["gaps"] and result["verified"] is not False
    else:
        assert result["gaps"] or result["error"] or result["verified"] is False
    usage = result["usage"]
    assert usage["cost_usd"] is None
    assert 0 < usage["input_tokens"] + usage["output_tokens"] <= LIMITS["max_tokens"]

    nodes = await host.nodes(result)
    assert len(nodes) == result["progress"]["total"] <= LIMITS["max_nodes"]
    assert {node["status"] for node in nodes.values()} <= FINAL | {"skipped"}
    pages = [page for node_id in nodes for page in await host.pages(run_id=result["run_id"], node_id=node_id)]
    calls = [step for page in pages for step in page["steps"] if step["usage"]["model_calls"]]
    for name in ("model_calls", "input_tokens", "output_tokens"):
        assert sum(step["usage"][name] for step in calls) == usage[name]
    for step in calls:
        assert step["model"] == "openai/smollm2"
        assert step["inputs"] and step["output"] and step["ended_at"]
    return calls


async def test_a_goal_that_the_model_must_plan_ends_honestly(home):
    async with inside() as host:
        result = await host.plan(goal="Compare the climates of Los Angeles and New York.", wait_seconds=330)
        if result["status"] == "needs_approval":
            result = await host.approve(run_id=result["run_id"], wait_seconds=330)
        calls = await assert_honest(host, result)
    assert {"planner", "executor"} <= {step["role"] for step in calls}


async def test_the_callers_own_plan_ends_honestly(home):
    subtasks = [
        {"id": country, "goal": f"What is the capital of {country}?", "atomic": True} for country in ("France", "Japan")
    ]
    async with inside() as host:
        result = await host.solve(goal="Name two capitals.", subtasks=subtasks, wait_seconds=330)
        calls = await assert_honest(host, result)
    assert sum(step["role"] == "executor" for step in calls) >= 2


def test_the_doctor_hears_from_it(home):
    report = json.loads(cli(home, "doctor", "--json").stdout)
    assert report["ok"], report
    assert any("openai/smollm2 answered" in check["detail"] for check in report["checks"])
