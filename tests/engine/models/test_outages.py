"""A provider that fails for everyone pauses its calls. That costs no leaf, and holds up no other provider."""

import threading
from contextlib import nullcontext
from unittest.mock import AsyncMock

import pytest

from roma_engine.errors import Failure, Interruption
from roma_engine.models.faults import Fault
from roma_engine.models.health import Health
from roma_engine.models.protocol import Reply
from roma_engine.models.provider import ProviderModel
from roma_engine.models.retries import PROBE, Setback, get_reply
from roma_engine.models.settings import ModelSettings
from tests.engine.models.canned import Error, canned
from tests.harness import inside
from tests.provider import error, plan, provider

OFF = 'verify = "off"\ntoolkits = []\n'
LEAVES = plan(*(f"part{number}" for number in range(12)))["subtasks"]


class Outage:
    """A script that answers two calls, and then fails until `end` is called or `probes` probes have failed."""

    def __init__(self, status=503, probes=None):
        self.probed = threading.Event()
        self._status = status
        self._probes_left = probes
        self._answers_left = 2
        self._is_over = False

    def end(self):
        self._is_over = True

    def __call__(self, call):
        self._answers_left -= 1
        if self._is_over or self._answers_left >= 0:
            return None
        if call.task == "Say OK.":
            self.probed.set()
            if self._probes_left is not None:
                self._probes_left -= 1
                self._is_over = self._probes_left == 0
        return error(self._status, "Overloaded")


@pytest.mark.parametrize("status", [503, 529])
async def test_no_leaf_is_lost_and_few_requests_are_wasted(home, status):
    with provider(Outage(status, probes=4)) as model:
        (home / "roma.toml").write_text(f"{OFF}limits.max_concurrency = 2\n{model.settings()}")
        async with inside() as host:
            result = await host.solve(goal="root", subtasks=LEAVES, wait_seconds=120)
    assert (result["status"], result["gaps"]) == ("completed", [])
    assert len([call for call in model.calls if call.task.startswith("part")]) <= 1.5 * len(LEAVES)


async def test_a_long_outage_interrupts_and_the_run_resumes_whole(home):
    outage = Outage()
    with provider(outage) as model:
        (home / "roma.toml").write_text(f"{OFF}limits.outage_seconds = 0.1\n{model.settings()}")
        async with inside() as host:
            stopped = await host.solve(goal="root", subtasks=LEAVES, wait_seconds=120)
            assert (stopped["status"], stopped["error"]["code"], stopped["gaps"]) == ("interrupted", "outage", [])
            outage.end()
            model.calls.clear()
            result = await host.solve(run_id=stopped["run_id"], wait_seconds=120)
    assert (result["status"], result["gaps"]) == ("completed", [])
    assert len([call for call in model.calls if call.task.startswith("part")]) == len(LEAVES) - 2


async def test_another_providers_run_does_not_wait(home):
    outage = Outage()
    with provider(outage) as down, provider() as healthy:
        other = f'[profiles.other.models.default]\napi_base = "{healthy.url}"\n'
        (home / "roma.toml").write_text(f"{OFF}limits.max_concurrency = 2\n{down.settings()}{other}")
        async with inside() as host:
            large = await host.solve(goal="large", subtasks=LEAVES, wait_seconds=0)
            while not outage.probed.is_set():
                await host.solve(run_id=large["run_id"], wait_seconds=0.05)
            small = await host.solve(goal="small", profile="other", max_depth=0)
            outage.end()
            large = await host.solve(run_id=large["run_id"], wait_seconds=120)
    assert (small["status"], large["status"]) == ("completed", "completed")


class Impatient:
    """A caller that meets these faults in turn, and notes its waits without waiting."""

    outage_seconds = 0

    def __init__(self, *faults):
        self.faults = list(faults)
        self.waits = []

    async def attempt(self, model, *, is_repeat):
        if self.faults:
            raise Setback(self.faults.pop(0))
        return Reply(text="done")

    async def back_off(self, seconds):
        self.waits.append(seconds)

    def paused(self, health: Health):
        return nullcontext()

    def raise_if_stopped(self):
        pass


async def test_retry_after_is_honoured():
    caller = Impatient(Fault("rate_limited", "slow down", retry_after=7), Fault("provider_error", "busy"))
    await get_reply([ProviderModel(ModelSettings(model="openai/x"))], caller)
    assert caller.waits[0] >= 7 > caller.waits[1]


async def test_a_call_that_fails_in_changing_ways_costs_at_most_twelve_requests():
    codes = ["provider_error", "timeout"] * 2 + ["rate_limited"] * 20
    caller = Impatient(*(Fault(code, "no") for code in codes))
    caller.probe = AsyncMock()
    with pytest.raises(Failure):
        await get_reply([ProviderModel(ModelSettings(model="openai/x"))], caller)
    assert len(codes) - len(caller.faults) + caller.probe.await_count <= 12


@pytest.mark.parametrize("failures", range(1, 7))
async def test_an_outage_costs_no_call_wherever_it_ends(failures):
    """The provider fails this many requests, whether they are attempts or probes."""
    caller = Impatient(*[Fault("provider_error", "Overloaded")] * failures)
    caller.outage_seconds = 60
    caller.probe = lambda model: caller.attempt(model, is_repeat=True)
    model = ProviderModel(ModelSettings(model="openai/x"))
    model.health.address.was_reached = True
    reply = await get_reply([model], caller)
    assert reply.text == "done"


def quota(name):
    return {"message": "Quota exceeded.", "details": [{"violations": [{"quotaId": name}]}]}


def limited_by(source):
    return {"message": "Limit reached.", "metadata": {"limit_source": source}}


@pytest.mark.parametrize(
    ("model", "status", "body", "code"),
    [
        ("openai/x", 429, {"message": "No.", "code": "credit_balance_exhausted"}, "no_credit"),
        ("openai/x", 429, {"message": "No.", "code": "project_spend_limit_exceeded"}, "no_credit"),
        ("openai/x", 429, {"message": "No.", "code": "organization_usage_limit_exceeded"}, "no_credit"),
        ("openai/x", 429, {"message": "No.", "type": "insufficient_quota"}, "no_credit"),
        ("gemini/x", 429, {"message": "Your project has exceeded its monthly spending cap."}, "no_credit"),
        ("gemini/x", 429, quota("GenerateRequestsPerDayPerProjectPerModel"), "rate_limited"),
        ("openrouter/a/x", 403, limited_by("openrouter_key_limit"), "no_credit"),
        ("openrouter/a/x", 402, {"message": "Pay."}, "no_credit"),
        ("anthropic/x", 429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "no_credit"),
    ],
)
async def test_an_account_that_no_wait_will_mend_interrupts_at_once(model, status, body, code):
    with canned(lambda seen: Error(status, body)) as server, pytest.raises(Interruption) as raised:
        await ProviderModel(ModelSettings(model=model, api_base=server.url, api_key="sk-key")).complete(PROBE)
    assert (raised.value.code, len(server.seen)) == (code, 1)


async def test_credit_that_calls_in_flight_hold_is_waited_for():
    refusal = Error(402, limited_by("openrouter_in_flight_budget"), {"retry-after": "2"})
    with canned(lambda seen: refusal) as server, pytest.raises(Setback) as raised:
        await ProviderModel(ModelSettings(model="openrouter/a/x", api_base=server.url, api_key="sk-key")).send(PROBE)
    assert (raised.value.fault.code, raised.value.fault.retry_after) == ("rate_limited", 2)


async def test_a_runs_only_leaf_that_always_fails_is_no_outage(home):
    with provider(lambda call: error(500, "Cannot.") if call.task == "root" else None) as model:
        (home / "roma.toml").write_text(f"{OFF}{model.settings()}")
        async with inside() as host:
            result = await host.solve(goal="root", wait_seconds=120)
    assert (result["status"], result["error"]["code"]) == ("failed", "provider_error")
    assert len(model.calls) <= 12
