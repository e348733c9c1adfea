"""An outside agent that waits for a person is a live process, and would end with the command that started it."""

import sys

from roma_engine.storage.records import RunRecord, Step
from roma_engine.values.spec import Spec
from roma_server.service.runs import Runs
from roma_server.terminal import describe_approval, say

LOOK_SECONDS = 1


class WaitingAgents:
    def __init__(self, runs: Runs, run_id: str) -> None:
        self._runs = runs
        self._run_id = run_id
        self._has_started_one = False
        runs.wiring.observers.append(self._observe)

    def _observe(self, run: RunRecord, spec: Spec, step: Step) -> None:
        self._has_started_one |= run.id == self._run_id and step.role == "usage"

    async def stay_for_decision(self, *, may_stay: bool) -> bool:
        """If one of this process's waits, show its request until that is decided. False if the command is to end."""
        store = self._runs.store
        run = await store.run(self._run_id)
        if not (self._has_started_one and _holds_a_question(run)):
            return False
        if not (may_stay and sys.stderr.isatty()):
            say("An agent is stopped as this command ends, and will ask anew. To keep it, use --detach.", aside=True)
            return False
        for approval in (await self._runs.state(run))["approvals"]:
            say(describe_approval(approval), aside=True)
            say(f"In another terminal: roma-mcp approve {run.id} {approval['id']}", aside=True)
        say("This command stays, to keep the agent alive.", aside=True)
        answers = run.answers
        while run.answers == answers and _holds_a_question(run):
            await store.signal(run.id).wait(LOOK_SECONDS)
            run = await store.run(run.id)
        return True


def _holds_a_question(run: RunRecord) -> bool:
    """A run that only waits keeps its lease if a call is in flight behind the question."""
    return run.status == "running" and run.idle and run.owned
