"""Tokens, dollars and time."""

import asyncio

import anyio

from roma_engine import Approval, Reply, Tool, ToolContext, Toolkit, Traits, Usage
from tests.harness import inside
from tests.provider import plan

THREE_DAYS = 3 * 86_400
PRICED = Traits(max_tokens=1000, input_price=1e-6, output_price=1e-5)


def spending(call, price=True):
    """As much as a provider could charge for the call: a token for each character, and the longest reply."""
    tokens = {"input_tokens": len(call.text), "output_tokens": call.request.max_tokens}
    cost = {"cost_usd": len(call.text) * 1e-6 + call.request.max_tokens * 1e-5} if price else {"unpriced_calls": 1}
    text = '{"ok": true}' if call.role == "verifier" else f"result of {call.task}"
    return Reply(text=text, usage=Usage(model_calls=1, **tokens, **cost))


async def test_sixty_four_calls_in_flight_never_pass_the_cost_limit(home):
    (home / "roma.toml").write_text("toolkits = []\n[limits]\nmax_concurrency = 64")
    full, flying = anyio.Event(), []

    async def script(call):
        flying.append(call)
        if len(flying) == 64:
            full.set()
        await full.wait()
        return spending(call)

    async with inside(script, traits=PRICED) as host:
        first = await host.solve(goal="root", subtasks=plan(*map(str, range(100)))["subtasks"], max_cost_usd=1)
        assert (first["status"], first["error"]["code"], first["answer"]) == (
            "partial",
            "max_cost_usd",
            "result of root",
        )
        assert 0.8 < first["usage"]["cost_usd"] <= 1
        gaps = len(first["gaps"]) + first["omitted"]
        host.calls.clear()
        second = await host.rerun(run_id=first["run_id"])
    assert (second["status"], second["progress"]) == ("completed", {"done": 101, "total": 101})
    assert len([call for call in host.calls if call.role == "executor"]) == gaps


async def test_a_caller_cannot_raise_the_operators_limit(home):
    (home / "roma.toml").write_text("[limits]\nmax_cost_usd = 0.001")
    async with inside(spending, traits=PRICED) as host:
        result = await host.solve(goal="root", max_cost_usd=100)
    assert (result["status"], result["error"]["code"], host.calls) == ("partial", "max_cost_usd", [])


async def test_without_a_price_cost_is_null_and_tokens_still_bind(home):
    (home / "roma.toml").write_text("toolkits = []\n[limits]\nmax_tokens = 20000")
    async with inside(lambda call: spending(call, price=False), traits=Traits(max_tokens=1000)) as host:
        result = await host.solve(goal="root", subtasks=plan(*map(str, range(20)))["subtasks"])
    usage = result["usage"]
    assert (result["status"], result["error"]["code"], usage["cost_usd"]) == ("partial", "max_tokens", None)
    assert usage["input_tokens"] + usage["output_tokens"] <= 20_000
    assert "max_cost_usd cannot bind" in result["warnings"][0]


async def test_spending_before_a_resume_still_counts(home):
    (home / "roma.toml").write_text("toolkits = []")
    subtasks = plan({"id": "a", "review": True}, {"id": "b", "depends_on": ["a"]})["subtasks"]
    async with inside(spending, traits=PRICED) as host:
        pending = await host.solve(goal="root", subtasks=subtasks, max_cost_usd=0.015)
    async with inside(spending, traits=PRICED) as host:
        result = await host.approve(run_id=pending["run_id"])
    assert result["gaps"][0]["node_id"] == "0.2"
    assert result["usage"]["cost_usd"] <= 0.015


async def test_time_runs_out_and_the_run_answers_with_what_it_has(home):
    (home / "roma.toml").write_text("toolkits = []\n[limits]\nmax_seconds = 3")

    async def script(call):
        if call.task == "endless":
            await anyio.sleep_forever()
        return "result of quick" if call.role == "aggregator" and "result of quick" in call.text else None

    async with inside(script) as host:
        result = await host.solve(goal="root", subtasks=plan("quick", "endless")["subtasks"])
    assert (result["status"], result["error"]["code"]) == ("partial", "max_seconds")
    assert "result of quick" in result["answer"]


async def test_the_clock_stands_still_while_the_run_waits(home, monkeypatch):
    async def confirm(context: ToolContext) -> str:
        """Ask a person, in a call that stays in flight meanwhile."""
        return (await context.ask("sure", Approval(kind="question", goal="Sure?"))).result

    kit = Toolkit("kit", "Tools.", [Tool.of(confirm)])
    subtasks = [{"id": "a", "goal": "a", "executors": ["kit__confirm"], "arguments": {}}]
    async with inside(lambda call: None, toolkits=[kit]) as host:
        pending = await host.solve(goal="root", subtasks=subtasks)
        assert pending["status"] == "needs_approval"
        loop = asyncio.get_running_loop()
        now = loop.time
        monkeypatch.setattr(loop, "time", lambda: now() + THREE_DAYS)
        result = await host.decide(pending, result="yes")
    assert (result["status"], result["gaps"]) == ("completed", [])
    assert result["usage"]["seconds"] < THREE_DAYS


async def test_a_pending_plan_is_priced(home):
    async with inside(lambda call: None, traits=PRICED) as host:
        pending = await host.plan(goal="root", subtasks=plan("a", "b")["subtasks"])
    estimate = pending["approvals"][0]["estimate"]
    assert (estimate["model_calls"], estimate["cost_usd"]) == (4, 0.036)


async def test_an_estimate_counts_the_atomizer_where_it_is_always_asked(home):
    (home / "roma.toml").write_text('atomizer = "always"')
    async with inside(lambda call: None) as host:
        pending = await host.plan(goal="root", subtasks=plan("a", "b")["subtasks"])
        await host.decide(pending)
    assert pending["approvals"][0]["estimate"]["model_calls"] == len(host.calls) == 6


async def test_a_callers_cap_binds_reruns_until_they_give_another(home):
    async with inside(spending, traits=PRICED) as host:
        first = await host.solve(goal="root", max_cost_usd=0.001)
        assert (await host.rerun(run_id=first["run_id"]))["error"]["code"] == "max_cost_usd"
        assert (await host.rerun(run_id=first["run_id"], max_cost_usd=1))["status"] == "completed"


async def test_tokens_bind_requests_to_the_host(home):
    (home / "roma.toml").write_text("[limits]\nmax_tokens = 5000")
    async with inside() as host:
        result = await host.play(await host.solve(goal="root", subtasks=plan(*map(str, range(40)))["subtasks"]))
    assert (result["status"], result["error"]["code"]) == ("partial", "max_tokens")
    assert result["usage"]["input_tokens"] <= 5000
