"""Guidance for a live run reaches every later request that it concerns, and outlasts a resume and a rerun."""

import anyio
import pytest

from roma_engine import Call, Reply, Traits
from roma_engine.models.faults import Fault
from roma_engine.models.health import Health
from roma_engine.models.retries import Rates, Remote, Setback
from roma_engine.models.throttle import Throttle
from roma_server.app import open_runs
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from tests.harness import Refused, cli, inside
from tests.items import each, item_calls, listing, reading, write_contracts
from tests.provider import plan

pytestmark = pytest.mark.anyio
EUROS = "Give amounts in euros."
CHAIN = plan("first", {"id": "second", "depends_on": ["first"]}, {"id": "third", "depends_on": ["second"]})["subtasks"]


class Pause:
    """Holds the model's first call that `where` picks, until `go` is set."""

    def __init__(self, where, then=lambda call: None):
        self.reached = anyio.Event()
        self.go = anyio.Event()
        self._where = where
        self._then = then

    async def __call__(self, call):
        if self._where(call) and not self.reached.is_set():
            self.reached.set()
            await self.go.wait()
        return self._then(call)


def told(calls, words=EUROS):
    return [(call.role, call.task) for call in calls if words in call.text]


async def test_later_requests_have_it_and_a_rerun_redoes_only_what_missed_it(home):
    pause = Pause(lambda call: call.task == "second")
    subtasks = [*CHAIN[:2], {"id": "aside", "goal": "aside", "atomic": True, "depends_on": ["second"]}]
    async with inside(pause) as host, inside(lambda call: None) as other:
        run_id = (await host.solve(goal="root", subtasks=subtasks, wait_seconds=0))["run_id"]
        await pause.reached.wait()
        steered = await other.steer(run_id=run_id, feedback=EUROS)
        await other.steer(run_id=run_id, feedback=EUROS)
        pause.go.set()
        result = await host.solve(run_id=run_id)

        assert told(host.calls) == [("executor", "aside"), ("aggregator", "root"), ("verifier", "root")]
        assert host.calls[-1].text.count(EUROS) == 1
        [warning] = steered["warnings"]
        assert "1 task(s) had finished" in warning
        assert warning in result["warnings"]

        host.calls.clear()
        again = await host.rerun(run_id=run_id, unsteered=True)
    assert again["status"] == "completed"
    assert "guidance" not in str(again["warnings"])
    assert len(told(host.calls)) == len(host.calls) == 5


async def test_only_the_items_that_missed_it_are_paid_for_again(home):
    folder = write_contracts(home, 6, "[limits]\nmax_concurrency = 1\n")
    pause = Pause(lambda call: "V3" in call.text, reading())
    async with inside(pause) as host:
        started = await host.solve(goal="root", subtasks=[listing(folder), each(batch=2)], wait_seconds=0)
        await pause.reached.wait()
        await host.steer(run_id=started["run_id"], feedback=EUROS, node_id="0.2")
        pause.go.set()
        await host.solve(run_id=started["run_id"])
        missed = item_calls(call for call in host.calls if EUROS not in call.text)
        host.calls.clear()
        again = await host.rerun(run_id=started["run_id"], unsteered=True)
    assert again["status"] == "completed"
    assert len(missed) == 2
    assert sorted(item_calls(host.calls)) == sorted(missed)


async def test_guidance_for_a_subtree_reaches_those_above_it_and_no_sibling(home):
    async with inside(lambda call: None) as host:
        waiting = await host.plan(goal="root", subtasks=CHAIN)
        await host.decide(waiting, subtasks=[{**CHAIN[0], "review": True}, *CHAIN[1:]])
        waiting = await host.solve(run_id=waiting["run_id"])
        await host.steer(run_id=waiting["run_id"], feedback=EUROS, node_id="0.2")
    async with inside(lambda call: None) as host:
        result = await host.decide(waiting)
        assert told(host.calls) == [("executor", "second"), ("aggregator", "root"), ("verifier", "root")]
        assert "only for the part: second" in host.calls[-1].text

        host.calls.clear()
        await host.rerun(run_id=result["run_id"], node_id="0.2")
        assert told(host.calls) == [("executor", "second"), ("aggregator", "root"), ("verifier", "root")]


async def test_a_request_that_is_sent_again_after_a_setback_has_it(home):
    prompts = []

    class FailsOnce(Remote):
        async def traits(self):
            return Traits()

        def rates(self, request, prompt_tokens):
            return Rates(0, 0)

        async def send(self, request):
            prompts.append(request.messages[1].content)
            if len(prompts) > 1:
                return Reply(text="done")
            [run] = await runs.recent(Caller(), 1)
            await runs.steer(Caller(), arguments.Steer(run_id=run.id, feedback=EUROS))
            raise Setback(Fault("provider_error", "Overloaded."))

    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []')
    async with open_runs(model=FailsOnce("model", Throttle(), Health("model"))) as runs:
        run_id = await runs.solve(Caller(), arguments.Solve(goal="root", max_depth=0))
        assert (await runs.wait(Caller(), run_id, 60))["status"] == "completed"
    assert [prompt.count(EUROS) for prompt in prompts] == [0, 1]


async def test_a_conversation_gets_it_at_its_end(home):
    def script(call):
        if call.role == "executor" and len(call.request.messages) == 2:
            return Reply(calls=[Call(name="calculator__calculate", arguments={"expression": "1+1"})])
        return None

    pause = Pause(lambda call: call.role == "executor", script)
    async with inside(pause) as host:
        run_id = (await host.solve(goal="root", wait_seconds=0))["run_id"]
        await pause.reached.wait()
        await host.steer(run_id=run_id, feedback=EUROS)
        pause.go.set()
        await host.solve(run_id=run_id)
    first, second = [call.request.messages for call in host.calls if call.role == "executor"]
    assert second[:2] == first
    assert EUROS in second[-1].content


async def test_requests_that_wait_for_the_host_get_it_too(home):
    async with inside() as host:
        waiting = await host.solve(goal="root", subtasks=plan("a", "b")["subtasks"])
        assert cli(home, "steer", waiting["run_id"], EUROS, "--node", "0.2").returncode == 0
        steered = await host.solve(run_id=waiting["run_id"])
        assert [EUROS in request["prompt"] for request in steered["requests"]] == [False, True]
        assert (await host.play(steered))["status"] == "completed"


@pytest.mark.parametrize("change", [{"feedback": EUROS}, {"goal": EUROS}, {"result": "41", "feedback": EUROS}])
async def test_a_correction_by_rerun_reaches_the_aggregator_and_the_verifier(home, change):
    async with inside(lambda call: None) as host:
        result = await host.solve(goal="root", subtasks=plan("a", "b")["subtasks"])
        host.calls.clear()
        await host.rerun(run_id=result["run_id"], node_id="0.1", **change)
    for call in host.calls[-2:]:
        assert EUROS in call.text.partition('<feedback of="the user, on parts')[2]


async def test_what_cannot_be_steered_is_refused_with_the_remedy(home):
    async with inside(lambda call: None) as host:
        waiting = await host.plan(goal="root")
        with pytest.raises(Refused, match="get_trace"):
            await host.steer(run_id=waiting["run_id"], feedback=EUROS, node_id="0.9")
        with pytest.raises(Refused, match="empty"):
            await host.steer(run_id=waiting["run_id"], feedback=" ")
        await host.decide(waiting)
        with pytest.raises(Refused, match="rerun"):
            await host.steer(run_id=waiting["run_id"], feedback=EUROS)
