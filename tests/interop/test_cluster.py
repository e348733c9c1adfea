"""Servers and workers as real processes, each with a home of its own, on a real PostgreSQL and a real S3 server."""

import json
import signal
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest
from anyio.to_thread import run_sync

from tests.harness import connect, http_server, inside
from tests.items import item_calls, reading, table_of, write_contracts
from tests.provider import Raw, calling, error, plan, provider, splitting
from tests.team import ENCODED_PASSWORD, PASSWORD, SECRET_KEY, postgres_server, query, s3_server, until, workers

SLOTS = 4
TOOL_SERVER = Path(__file__).parents[1] / "toolkits" / "scripted" / "legacy.py"
pytestmark = pytest.mark.timeout(400)


class Team:
    def __init__(self, stack, folders):
        pytest.importorskip("dbos")
        self._stack, self._folders, self.workers = stack, folders, []
        self.postgres, self.s3 = stack.enter_context(postgres_server()), stack.enter_context(s3_server())
        self.model = stack.enter_context(provider())
        self.url, self.bucket = self.postgres.new_database(), self.s3.new_prefix()

    def home(self, folder=None):
        """Each machine has an API key of its own, by which the provider tells who is calling."""
        folder = folder or self._folders.mktemp("machine")
        models = self.model.settings("max_tokens = 1000\ninput_usd_per_million = 1\noutput_usd_per_million = 10")
        (folder / "roma.toml").write_text(
            f'cluster = true\ndatabase_url = "{self.url}"\nstorage_url = "{self.bucket}"\nverify = "off"\n'
            f'toolkits = ["files"]\n[limits]\nmax_concurrency = {SLOTS}\n'
            + models.replace("sk-scripted-key", f"key-of-{folder.name}")
        )
        server = {"command": sys.executable, "args": [str(TOOL_SERVER)]}
        (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"outside": server}}))
        return folder

    def staff(self, count):
        """Exactly this many workers. They are slow to start, so tests share those that are left."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) > count:
            (leaving := self.workers.pop()).terminate()
            assert leaving.wait(60) == 0
        homes = [self.home() for _ in range(count - len(self.workers))]
        for home, worker in zip(homes, self._stack.enter_context(workers(*homes)), strict=True):
            worker.key = f"Bearer key-of-{home.name}"
            self.workers.append(worker)

    def maker(self, call):
        return next(worker for worker in self.workers if worker.key == call.headers["authorization"])

    def calls(self, role="executor"):
        return [call for call in self.model.calls if call.role == role]

    async def reaches(self, calls):
        await run_sync(until, lambda: len(self.calls()) >= calls, f"{calls} calls")

    async def shows(self, sql):
        await run_sync(until, lambda: query(self.url, f"SELECT {sql}")[0][0], sql)

    async def is_quiet(self):
        await self.shows("NOT EXISTS (SELECT FROM dbos.workflow_status WHERE status <> 'SUCCESS')")
        await self.shows("NOT EXISTS (SELECT FROM roma.claims)")


@pytest.fixture(scope="module")
def shared_team(tmp_path_factory):
    with ExitStack() as stack:
        yield Team(stack, tmp_path_factory)


@pytest.fixture
def team(shared_team, home):
    """This process is one of the servers."""
    shared_team.home(home)
    shared_team.model.calls.clear()
    shared_team.model.script = lambda call: None
    return shared_team


@pytest.fixture
def gate():
    """A script that holds each executor's call until `gate.set()`."""
    event = threading.Event()
    event.script = lambda call: None if call.role != "executor" or event.wait(200) else "never let through"
    yield event
    event.set()


def leaves(count):
    return [f"leaf {number}" for number in range(count)]


def direct(key, tool, *depends_on, **arguments):
    return {"id": key, "goal": key, "executors": [tool], "arguments": arguments, "depends_on": depends_on}


async def finish(host, result):
    with anyio.fail_after(200):
        while (result := await host.solve(run_id=result["run_id"]))["status"] == "running":
            pass
    return result


async def test_a_server_only_enqueues_and_a_run_waits_for_a_worker(team):
    team.staff(0)
    async with inside() as host:
        queued = await host.solve(goal="root", wait_seconds=0)
    async with inside() as host:
        assert (await host.get_trace(run_id=queued["run_id"]))["status"] == queued["status"] == "running"
        assert team.model.calls == []
        await run_sync(team.staff, 3)
        result = await finish(host, queued)
    assert (result["status"], result["answer"]) == ("completed", "result of root")
    assert Path(result["artifacts"][0]["path"]).read_text() == "result of root"


async def test_one_run_fills_every_workers_slots_and_parents_hold_none(team, gate):
    team.staff(3)
    parents = [{"id": f"parent {number}", "atomic": False} for number in range(5 * SLOTS)]

    def script(call):
        return (
            splitting(call.task, f"leaf of {call.task}")(call) if call.task.startswith("parent") else gate.script(call)
        )

    team.model.script = script
    async with inside() as host:
        result = await host.solve(goal="root", subtasks=plan(*parents)["subtasks"], wait_seconds=0)
        await team.reaches(3 * SLOTS)
        assert Counter(map(team.maker, team.calls())) == dict.fromkeys(team.workers, SLOTS)
        gate.set()
        result = await finish(host, result)
        trace = await host.get_trace(run_id=result["run_id"], node_id="0.1.1")
    assert (result["status"], result["usage"]["model_calls"]) == ("completed", len(team.model.calls))
    assert len(team.calls()) == len(parents)
    assert [step["role"] for step in trace["steps"]] == ["executor", "result"]  # As on one machine.
    await team.is_quiet()


async def test_the_budget_is_exact_across_workers(team):
    team.staff(3)

    def dearest(call):
        usage = {"prompt_tokens": len(call.text), "completion_tokens": call.body["max_tokens"]}
        charged.append(usage["prompt_tokens"] * 1e-6 + usage["completion_tokens"] * 1e-5)
        return Raw({"content": "done"}, usage=usage)

    charged, team.model.script = [], dearest
    async with inside() as host:
        result = await finish(host, await host.solve(goal="root", **plan_of(*leaves(40)), max_cost_usd=0.2))
    assert (result["status"], result["error"]["code"], result["answer"]) == ("partial", "max_cost_usd", "done")
    assert 0.16 < sum(charged) <= 0.2
    assert result["usage"]["cost_usd"] == pytest.approx(sum(charged))


def plan_of(*goals):
    return {"subtasks": plan(*goals)["subtasks"]}


async def test_files_reach_leaves_on_other_machines(team):
    team.staff(3)
    readers = [direct(f"read {number}", "files__read", "write", path="note.txt") for number in range(3 * SLOTS)]
    async with inside() as host:
        subtasks = [direct("write", "files__write", path="note.txt", content="left for all"), *readers]
        result = await finish(host, await host.solve(goal="root", subtasks=subtasks))
        assert result["status"] == "completed"
        assert team.calls("aggregator")[0].text.count("left for all") == len(readers)
        assert len([key for key in team.s3.keys(team.bucket) if key.startswith(result["run_id"])]) == 2
        assert Path(result["artifacts"][1]["path"]).read_text() == "left for all"


async def test_leaves_that_wait_for_a_person_hold_no_slot(team, tmp_path):
    team.staff(3)
    log, count = tmp_path / "log", 3 * SLOTS + 1

    def script(call):
        if call.task.startswith("leaf") and not call.tool_outputs:
            return calling(*(("outside__append", {"path": str(log), "text": f"{call.task}{n}"}) for n in "ab"))
        return None

    team.model.script = script
    async with inside() as host:
        asking = [{"id": goal, "executors": ["outside"]} for goal in leaves(count)]
        result = await finish(host, await host.solve(goal="root", **plan_of(*asking)))
        first, *others = [approval["id"] for approval in result["approvals"]]
        assert (result["status"], len(others), log.exists()) == ("needs_approval", 2 * count - 1, False)
        await team.is_quiet()
        result = await finish(host, await host.approve(run_id=result["run_id"], approval_ids=[first]))
        assert [approval["id"] for approval in result["approvals"]] == others
        assert len(log.read_text().splitlines()) == 1
        result = await finish(host, await host.approve(run_id=result["run_id"], approval_ids=others))
    assert result["status"] == "completed"
    assert sorted(log.read_text().splitlines()) == sorted(goal + n for goal in leaves(count) for n in "ab")
    assert len(team.calls()) == 2 * count


async def test_a_tool_that_asks_in_mid_call_stays_alive_on_its_worker(team):
    team.staff(3)
    schema = {"type": "object", "properties": {"colour": {"type": "string"}}, "required": ["colour"]}
    question = {"message": "Which colour?", "requestedSchema": schema}
    async with inside() as host:
        result = await finish(host, await host.solve(goal="root", subtasks=[direct("ask", "outside__ask", **question)]))
        assert (result["status"], result["approvals"][0]["kind"]) == ("needs_approval", "question")
        await team.shows(
            "NOT EXISTS (SELECT FROM dbos.workflow_status WHERE name = 'roma_leaves' AND status <> 'SUCCESS')"
        )
        result = await finish(host, await host.approve(run_id=result["run_id"], result="teal"))
    assert result["status"] == "completed"
    assert "teal" in team.calls("aggregator")[0].text


async def test_cancel_stops_leaves_on_every_worker(team, gate):
    team.staff(3)
    team.model.script = gate.script
    async with inside() as one, inside() as another:
        result = await one.solve(goal="root", **plan_of(*leaves(30)), wait_seconds=0)
        await team.reaches(3 * SLOTS)
        assert (await another.cancel(run_id=result["run_id"]))["status"] == "cancelled"
        await team.is_quiet()  # With the gate still shut.
    assert len(team.model.calls) == 3 * SLOTS


async def test_a_providers_fault_on_a_worker_interrupts_the_run_until_it_is_mended(team):
    team.staff(3)
    team.model.script = lambda call: error(401, "Incorrect API key") if call.task == "leaf 2" else None
    async with inside() as host:
        result = await host.solve(goal="root", **plan_of(*leaves(6)), wait_seconds=100)
        assert (result["status"], result["error"]["code"]) == ("interrupted", "bad_key")
        await team.is_quiet()
        team.model.script = lambda call: None
        assert (await finish(host, result))["status"] == "completed"
    assert sorted(call.task for call in team.calls()) == sorted([*leaves(6), "leaf 2"])


async def test_a_run_outlives_kill_9_of_its_owner_and_a_restart_of_postgres(team, gate):
    team.staff(3)
    goals = leaves(6 * SLOTS)
    quick = goals[:SLOTS]
    team.model.script = splitting(
        "root", *goals[:20], then=lambda call: None if call.task in quick else gate.script(call)
    )
    with http_server(team.home()) as one, http_server(team.home()) as another:
        async with connect(f"{one.url}/mcp") as host:
            result = await host.solve(goal="root", wait_seconds=0)
        await team.reaches(len(quick) + 3 * SLOTS)
        owner = team.maker(team.calls("planner")[0])
        lost = [call.task for call in team.calls() if team.maker(call) is owner and call.task not in quick]
        owner.kill()
        await run_sync(team.postgres.stop)
        gate.set()  # The other workers' calls end while there is nowhere to record them.
        await run_sync(team.postgres.start)
        await team.shows(f"status = 'completed' FROM roma.runs WHERE id = '{result['run_id']}'")  # Nobody asks for it.
        for server in (one, another):
            async with connect(f"{server.url}/mcp") as host:
                result = await host.solve(run_id=result["run_id"])
            assert (result["status"], result["answer"]) == ("completed", "result of root")
    assert len(lost) == SLOTS
    assert sorted(call.task for call in team.calls()) == sorted(goals[:20] + lost)
    assert len(team.model.calls) - len(lost) == result["usage"]["model_calls"] == 23
    stored = str([query(team.url, f"SELECT * FROM {table}") for table in ("roma.steps", "roma.texts", "roma.runs")])
    said = "".join(line for worker in team.workers for line in worker.lines)
    assert not [secret for secret in (PASSWORD, ENCODED_PASSWORD, SECRET_KEY) if secret in stored + said]
    await team.is_quiet()


async def test_a_frozen_worker_is_replaced_and_can_do_no_harm_when_it_wakes(team, gate, tmp_path):
    team.staff(2)
    write = calling(("files__write", {"path": "late.txt", "content": "from a worker taken for dead"}))
    team.model.script = lambda call: (gate.script(call) or write) if team.calls() == [call] else None
    async with inside() as host:
        result = await host.solve(
            goal="root", **plan_of({"id": "a", "executors": ["files"]}), review=["answer"], wait_seconds=0
        )
        await team.reaches(1)
        (frozen := team.maker(team.calls()[0])).send_signal(signal.SIGSTOP)
        gate.set()
        try:
            result = await finish(host, result)
        finally:
            frozen.send_signal(signal.SIGCONT)
        await team.shows(f"count(*) FROM roma.workers WHERE id = '{frozen.id}'")
        result = await finish(host, await host.approve(run_id=result["run_id"]))
    assert (result["status"], [artifact["name"] for artifact in result["artifacts"]]) == ("completed", ["answer.md"])
    assert (len(team.calls()), result["usage"]["model_calls"]) == (2, 2)


async def test_locks_that_a_frozen_worker_holds_are_taken_from_it(team):
    import psycopg

    team.staff(2)
    frozen = psycopg.connect(team.url, application_name="roma-mcp")
    frozen.execute("LOCK TABLE roma.claims")
    query(team.url, "INSERT INTO roma.workers VALUES ('frozen', 0) RETURNING id")
    await team.shows("NOT EXISTS (SELECT FROM roma.workers WHERE id = 'frozen')")
    with pytest.raises(psycopg.OperationalError):
        frozen.commit()


async def test_sigterm_drains_and_repeats_nothing(team, gate):
    team.staff(2)
    team.model.script = splitting("root", *leaves(20), then=gate.script)
    async with inside() as host:
        result = await host.solve(goal="root", wait_seconds=0)
        await team.reaches(2 * SLOTS)
        (owner := team.maker(team.calls("planner")[0])).terminate()
        await team.shows(f"token = 2 FROM roma.runs WHERE id = '{result['run_id']}'")  # The other has taken over.
        assert owner.poll() is None
        gate.set()
        result = await finish(host, result)
    assert (result["status"], owner.wait(60)) == ("completed", 0)
    assert sorted(call.task for call in team.calls()) == sorted(leaves(20))
    assert Counter(map(team.maker, team.calls()))[owner] == SLOTS


async def test_leaves_stop_when_the_runs_time_is_up_and_a_new_worker_tidies_up(team, gate, monkeypatch):
    team.staff(1)
    team.model.script = gate.script
    monkeypatch.setenv("ROMA_LIMITS__MAX_SECONDS", "2")
    async with inside() as host:
        result = await finish(host, await host.solve(goal="root", **plan_of(*leaves(2 * SLOTS))))
    assert (result["status"], result["error"]["code"]) == ("partial", "max_seconds")
    assert len(team.calls()) <= SLOTS
    await team.is_quiet()
    team.staff(2)
    await team.shows("NOT EXISTS (SELECT FROM dbos.workflow_status) AND NOT EXISTS (SELECT FROM roma.leaves)")


async def test_a_second_signal_ends_a_drain_and_the_work_goes_on_elsewhere(team, gate):
    team.staff(2)
    team.model.script = gate.script
    async with inside() as host:
        result = await host.solve(goal="root", **plan_of("a"), wait_seconds=0)
        await team.reaches(1)
        (leaving := team.maker(team.calls()[0])).terminate()
        await run_sync(until, lambda: any("Draining" in line for line in leaving.lines))
        leaving.terminate()
        await team.reaches(2)
        gate.set()
        assert ((await finish(host, result))["status"], leaving.wait(60)) == ("completed", 1)


async def test_workers_do_a_sample_the_rest_and_a_refresh_of_files_that_only_the_server_has(team, home):
    await run_sync(team.staff, max(len(team.workers), 1))
    folder = write_contracts(home, 12, settings=(home / "roma.toml").read_text())
    team.model.script = reading()
    async with inside() as host:
        parameters = {"columns": "vendor, amount", "batch": 5}
        started = await host.solve(recipe="extract", files=["contracts"], parameters=parameters, sample=2)
        first = await finish(host, await host.decide(await finish(host, started)))
        assert sorted(map(len, item_calls(team.calls()))) == [2, 5, 5]
        team.model.calls.clear()
        (folder / "c2.txt").write_text("Vendor: Changed\nAmount: 2\n")
        (folder / "c3.txt").unlink()
        second = await finish(host, await host.rerun(run_id=first["run_id"], refresh=True))
    assert item_calls(team.calls()) == [["Vendor: Changed\nAmount: 2\n"]]
    assert [row["vendor"] for row in table_of(second)] == ["V1", "Changed", *(f"V{n}" for n in range(4, 13))]
