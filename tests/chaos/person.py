"""The caller: follows runs through both servers, decides, steers, cancels and reruns, and notes each result."""

import asyncio
import time
from dataclasses import dataclass
from itertools import count

from roma_engine.storage.records import FINAL
from tests.chaos import wire
from tests.chaos.job import GOAL
from tests.chaos.standins import SECRETS

WAIT_SECONDS = 3
PAUSE_SECONDS = 0.7  # Before trying again what has just failed.


@dataclass
class Decided:
    run_id: str
    approval: dict
    decision: dict
    was_applied: bool | None = None
    """What the result said. None if none came."""


@dataclass
class Steered:
    run_id: str
    mark: str
    confirmed: float


class Person:
    def __init__(self, job, rng, machine, stand_ins, tasks):
        self.results = {}
        """The latest of each run, by its id."""
        self.errors = []
        self.decisions = []
        self.steers = []
        self.cancelled = set()
        self.reruns = {}
        """For each, the run that it redoes and when it was asked for."""
        self._job = job
        self._rng = rng
        self._machine = machine
        self._stand_ins = stand_ins
        self._tasks = tasks
        self._numbers = count(1)
        self._deciding = set()
        self._reruns_left = rng.randint(0, 1)

    async def start(self):
        job = self._job
        await self._start_run("solve", goal=GOAL, review=job.review, max_cost_usd=job.budget)

    @property
    def live_runs(self):
        return [run_id for run_id, result in self.results.items() if result["status"] not in FINAL]

    async def steer(self):
        for run_id in self.live_runs:
            mark = f"rule-{next(self._numbers)}."
            feedback = f"Follow {mark} My key is {SECRETS['PROVIDER_KEY']}"
            if await self._call(self._any_server(), "steer", run_id=run_id, feedback=feedback):
                self.steers.append(Steered(run_id, mark, time.monotonic()))

    async def cancel(self):
        for run_id in self.live_runs[-1:]:
            self.cancelled.add(run_id)
            await self._call(self._any_server(), "cancel", run_id=run_id)

    def _any_server(self):
        return self._rng.choice(self._machine.outer)

    async def _call(self, server, tool, **arguments):
        """None if the call was refused, or its server died."""
        try:
            result = await wire.call_tool(server.port, tool, **arguments)
        except wire.Refused as error:
            self.errors.append(str(error))
            return None
        except OSError:
            return None
        if result["error"]:
            self.errors.append(result["error"]["message"])
        return result

    async def _start_run(self, tool, **arguments):
        request_id = f"request-{next(self._numbers)}"
        for _ in range(10):
            if result := await self._call(self._any_server(), tool, request_id=request_id, wait_seconds=0, **arguments):
                self.results[result["run_id"]] = result
                for server in self._machine.outer:
                    self._tasks.create_task(self._follow(server, result["run_id"]))
                return result["run_id"]
            await asyncio.sleep(PAUSE_SECONDS)
        return None

    async def _follow(self, server, run_id):
        while self.results[run_id]["status"] not in FINAL:
            result = await self._call(server, "solve", run_id=run_id, wait_seconds=WAIT_SECONDS)
            if self.results[run_id]["status"] in FINAL:
                return
            if result:
                self.results[run_id] = result
            if result and result["status"] in FINAL:
                await self._rerun_maybe(result)
            elif not (result and (await self._decide_all(result) or result["status"] == "running")):
                await asyncio.sleep(PAUSE_SECONDS)

    async def _decide_all(self, result):
        """False if there was nothing that the other follower has not taken up."""
        keys = {(result["run_id"], approval["id"]): approval for approval in result["approvals"]}
        approvals = {key: approval for key, approval in keys.items() if key not in self._deciding}
        self._deciding.update(approvals)
        if approvals and result["status"] == "needs_approval" and self._rng.random() < 0.3:
            await self._rerun_maybe(result)  # So that two runs of a family want the same writes.
        await asyncio.gather(*(self._decide(result["run_id"], approval) for approval in approvals.values()))
        self._deciding.difference_update(approvals)
        return bool(approvals)

    async def _decide(self, run_id, approval):
        """Half of the approvals get two different decisions at once, through different servers."""
        servers = self._rng.sample(self._machine.outer, self._rng.randint(1, 2))
        sent = [Decided(run_id, approval, self._decision(approval)) for _ in servers]
        self.decisions += sent
        await asyncio.gather(*map(self._send, servers, sent))

    async def _send(self, server, decided):
        arguments = {"run_id": decided.run_id, "approval_ids": [decided.approval["id"]], "wait_seconds": 0}
        if result := await self._call(server, "approve", **arguments, **decided.decision):
            decided.was_applied = not result.get("not_applied")
        else:
            await asyncio.sleep(PAUSE_SECONDS)

    def _decision(self, approval):
        decision = {"decision": "approve", "feedback": f"Word {next(self._numbers)}."}
        is_contrary = self._rng.random() < 0.15
        match approval["kind"]:
            case "question":
                decision["result"] = "Yes."
            case "plan" | "result" if is_contrary:
                decision["decision"] = "revise"
            case "tool" if is_contrary:
                decision["decision"] = "reject"
            case "retry" if not is_contrary:
                account = account_of(approval)
                if any(payment.account == account for payment in self._stand_ins.payments):
                    decision["decision"] = "reject"
        return decision

    async def _rerun_maybe(self, result):
        if not self._reruns_left:
            return
        self._reruns_left -= 1
        changes = [{"node_id": "0"}]
        if result["progress"]["total"] > len(self._job.subtasks):
            number = self._rng.randint(1, len(self._job.subtasks))
            changes += [{"node_id": f"0.{number}", "feedback": "Once more."}] * 2
        if result["status"] in FINAL:
            changes += [{"unsteered": True}] * 2  # It also redoes the gaps.
        asked = time.monotonic()
        if run_id := await self._start_run("rerun", run_id=result["run_id"], **self._rng.choice(changes)):
            self.reruns[run_id] = (result["run_id"], asked)


def account_of(approval):
    """The account that a payment, or a chained run, would pay."""
    arguments = approval.get("arguments") or {}
    return arguments.get("to") or arguments.get("goal")
