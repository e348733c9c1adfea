"""No write happens twice unasked: not on a re-route, a repair or a rerun, nor when two runs of a family want it."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from roma_engine import Call, Failure, Reply, Tool, ToolContext, Toolkit
from roma_engine.errors import ToolError
from roma_engine.storage.databases.schema import MIGRATIONS
from roma_engine.storage.databases.sqlite import open_sqlite
from roma_server.contract.caller import Caller
from tests.harness import inside
from tests.provider import plan

pytestmark = pytest.mark.anyio
PAY = Call(name="bank__pay", arguments={"invoice": 17})
DIRECT = [{"id": "pay", "goal": "pay", "executors": ["bank__pay"], "arguments": {"invoice": 17}}]


class Bank(Toolkit):
    def __init__(self, needs_approval=False, refusals=0):
        self.paid = []
        self.refusals = refusals

        async def pay(invoice: int) -> str:
            """Pay an invoice."""
            if self.refusals:
                self.refusals -= 1
                raise ToolError("The bank is closed.")
            self.paid.append(invoice)
            return f"receipt {len(self.paid)}"

        super().__init__("bank", "A bank.", [Tool.of(pay, effects="outside", needs_approval=needs_approval)])


def paying(then=lambda call: None):
    def script(call):
        if call.role == "executor" and len(call.request.messages) == 2:
            return Reply(calls=[PAY])
        return then(call)

    return script


def is_repeat(result):
    [approval] = result["approvals"]
    return approval["kind"] == "retry" and "This is a repeat" in approval["note"]


def insisting(then):
    return lambda call: Reply(calls=[PAY]) if "NOT made again" in call.request.messages[-1].content else then(call)


def rerouted(call):
    if call.role == "executor" and call.task == "root":
        raise Failure("provider_error", "It broke.")
    return plan("another way") if call.role == "planner" else None


def repaired(call):
    if call.role == "verifier" and "second try" not in call.text:
        return {"ok": False, "feedback": "Not enough."}
    return "second try" if call.role == "executor" and "Not enough" in call.text else None


@pytest.mark.parametrize("then", [rerouted, repaired])
@pytest.mark.parametrize(("decision", "paid"), [("reject", [17]), ("approve", [17, 17])])
async def test_a_later_round_is_told_and_must_ask(home, then, decision, paid):
    bank = Bank()
    async with inside(paying(insisting(then)), toolkits=[bank]) as host:
        waiting = await host.solve(goal="root")
        assert is_repeat(waiting)
        assert bank.paid == [17]
        for call in host.calls[-2:]:
            assert 'bank__pay {"invoice": 17}' in call.text.partition("<already_done>")[2]
        result = await host.decide(waiting, decision=decision)
    assert result["status"] == "completed"
    assert bank.paid == paid


@pytest.mark.parametrize("then", [rerouted, repaired])
async def test_a_model_that_does_not_insist_goes_on_with_the_earlier_result(home, then):
    bank = Bank()
    async with inside(paying(then), toolkits=[bank]) as host:
        result = await host.solve(goal="root")
    assert (result["status"], bank.paid) == ("completed", [17])
    assert any("NOT made again" in call.text and "receipt 1" in call.text for call in host.calls)


@pytest.mark.parametrize("needs_approval", [False, True])
async def test_a_rerun_asks_once_and_a_refusal_gives_the_earlier_result(home, needs_approval):
    bank = Bank(needs_approval)
    async with inside(lambda call: None, toolkits=[bank]) as host:
        first = await host.solve(goal="root", subtasks=DIRECT, combine="last")
        if needs_approval:
            await host.decide(first)
        second = await host.rerun(run_id=first["run_id"], node_id="0.1")
        assert is_repeat(second)
        await host.runs.delete(Caller(), first["run_id"])
        result = await host.decide(second, decision="reject")
        assert result["status"] == "completed"
        assert "receipt 1" in result["answer"]

        third = await host.rerun(run_id=second["run_id"], node_id="0.1")
        assert is_repeat(third)
        assert (await host.decide(third))["answer"] == "receipt 2"


async def test_a_waiting_run_and_its_rerun_approved_at_once_do_not_both_write(home):
    bank = Bank(needs_approval=True)
    async with inside(lambda call: None, toolkits=[bank]) as host:
        first = await host.solve(goal="root", subtasks=DIRECT)
        second = await host.rerun(run_id=first["run_id"], node_id="0.1")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(host.decide, first)
            tasks.start_soon(host.decide, second)
        results = [await host.solve(run_id=run["run_id"]) for run in (first, second)]
    waiting = [result for result in results if result["status"] != "completed"]
    assert len(bank.paid) == 2 - len(waiting) <= 1
    assert all(map(is_repeat, waiting))


async def test_each_vote_is_no_licence_to_write(home):
    bank = Bank()
    subtasks = [{"id": "a", "goal": "a", "atomic": True, "votes": 3, "executors": ["bank"]}]
    async with inside(paying(), toolkits=[bank]) as host:
        result = await host.solve(goal="root", subtasks=subtasks)
    assert len(bank.paid) == 1 or is_repeat({"approvals": result["approvals"][:1]})
    assert len(bank.paid) <= 1


async def test_what_is_meant_twice_or_had_no_effect_needs_no_consent(home):
    def twice(call):
        return Reply(calls=[PAY]) if call.role == "executor" and len(call.request.messages) == 4 else None

    bank = Bank(refusals=1)
    async with inside(paying(twice), toolkits=[bank]) as host:
        failed = await host.solve(goal="root", subtasks=DIRECT)
        assert (await host.rerun(run_id=failed["run_id"]))["status"] == "completed"
        siblings = await host.solve(goal="root", subtasks=plan("a", "b")["subtasks"])
    assert siblings["status"] == "completed"
    assert len(bank.paid) == 5


async def test_a_nested_run_that_failed_may_have_written_and_its_failure_stands(home):
    started = []

    async def delegate(context: ToolContext) -> str:
        """Have a job done elsewhere."""
        started.append(context.id)
        await context.save_handle("job 1")
        raise ToolError("The job stopped half way.")

    subtasks = [{"id": "job", "goal": "job", "executors": ["kit__delegate"], "arguments": {}}]
    kit = Toolkit("kit", "Tools.", [Tool.of(delegate, effects="outside")])
    async with inside(lambda call: None, toolkits=[kit]) as host:
        first = await host.solve(goal="root", subtasks=subtasks)
        again = await host.rerun(run_id=first["run_id"], node_id="0.1")
        assert is_repeat(again)
        declined = await host.decide(again, decision="reject")
    assert "half way" in declined["gaps"][0]["reason"]
    assert len(started) == 1


async def store_in_format_1(path):
    """Put a database's runs into the tables of the first release, which kept no list of writes."""
    today = path.rename(path.with_name("today.db"))
    async with open_sqlite(path, MIGRATIONS[:1]):
        pass
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("ATTACH ? AS today", (str(today),))
        for table in ("runs", "specs", "steps", "texts"):
            columns = ", ".join(name for _, name, *_ in database.execute(f"PRAGMA main.table_info({table})"))
            database.execute(f"INSERT INTO main.{table} SELECT {columns} FROM today.{table}")


async def test_an_upgrade_lists_the_first_formats_calls_as_writes(home):
    sent = []

    async def send(text: str) -> str:
        """Send a letter."""
        sent.append(text)
        return "on its way"

    long_text = "Long arguments are stored apart from their step. " * 10
    subtasks = [
        {"id": "send", "goal": "send", "executors": ["post__send"], "arguments": {"text": long_text}},
        {"id": "look", "goal": "look", "executors": ["files__list"], "arguments": {}},
        *DIRECT,
    ]
    toolkits = [Toolkit("post", "Letters.", [Tool.of(send, effects="outside")]), Bank(refusals=1)]
    async with inside(lambda call: None, toolkits=toolkits) as host:
        first = await host.solve(goal="root", subtasks=subtasks)
    assert [gap["node_id"] for gap in first["gaps"]] == ["0.3"]
    await store_in_format_1(home / "roma.db")

    async with inside(lambda call: None, toolkits=toolkits) as host:
        listed = await host.runs.store.writes.nearest(first["run_id"], "0", 10)
        again = await host.rerun(run_id=first["run_id"], node_id="0.1")
    assert [write.node_id for write in listed] == ["0.1"]
    assert is_repeat(again)
    assert "on its way" in again["approvals"][0]["note"]
    assert sent == [long_text]
