"""An agent's attempt is one step, whose output is its answer and its changes. So a finished one is never repeated.

An attempt that was cut short has lost its copy, and another takes its place: unasked, unless it may have acted outside.
"""

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count

from pydantic import BaseModel, Field

from roma_engine.calls.agent.supervisor import OUTSIDE, Guidance, Supervisor
from roma_engine.calls.consent import ask_to_repeat
from roma_engine.calls.file_writers import name_to_write
from roma_engine.errors import Failure, Interruption, RomaError, ToolError
from roma_engine.models.command.nesting import mark_agents_folder, refuse_nesting
from roma_engine.runtime.activity import Gate
from roma_engine.runtime.drafts import draft_at
from roma_engine.runtime.limits.budget import Claim
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.text.strings import scrub, shorten
from roma_engine.tools.agent import AGENT_PREFIX, Agent, FileChanges, FilesCopy
from roma_engine.tools.repository import WorkingCopy
from roma_engine.values.patches import View
from roma_engine.values.tasks import Approval

MOST_FILES_NAMED = 10


class Work(BaseModel):
    """The output of an attempt's step."""

    text: str = ""
    edited: View = Field(default_factory=dict, description="In a run with a repository.")
    left_out: str = Field(default="", description="Which of the files that it made could not be kept.")
    is_lost: bool = Field(default=False, description="The run stopped before the agent had finished.")


async def have_agent_work(at: Place, name: str, write_prompt: Callable[[], str], guidance: Guidance) -> Work:
    for number in count(1):
        place = at / ("agent" if number == 1 else f"agent{number}")
        attempt = _Attempt(place, name, write_prompt, guidance)
        work = await place.step("executor", Work, attempt.make)
        if not work.is_lost:
            return work
        if (place / OUTSIDE).is_known:
            request = Approval(kind="retry", goal=at.task.goal, tool=name, arguments={"task": at.task.goal})
            reason = f"The run stopped while the agent {name} was at work, and it may have acted outside its copy."
            if refused := await ask_to_repeat(place / "retry", request, reason):
                raise Failure("rejected", f"{reason} {refused.text}")
    raise AssertionError("count() never ends")


class _Attempt:
    def __init__(self, at: Place, name: str, write_prompt: Callable[[], str], guidance: Guidance) -> None:
        self._at = at
        self._run = at.run
        self._name = name
        self._write_prompt = write_prompt
        self._guidance = guidance

    async def make(self, step: Step) -> Work:
        run = self._run
        step.model = f"{AGENT_PREFIX}{self._name}"
        if self._at.paths_below():  # Its recorded approvals were for that session, and must not answer another's.
            step.inputs = await self._earlier_inputs(step)
            return Work(is_lost=True)
        agent = self._agent()
        try:
            async with run.cached(_queues)[self._name].turn(run, min(agent.most_at_once, run.limits.max_concurrency)):
                with run.clock.limit():
                    async with run.budget.reserve(Claim(1, 0, is_priced=False)):
                        pass  # An agent cannot be told a limit. This only shows that some of the budget is left.
                    run.journal.raise_if_halted()
                    work = await self._work(agent, step)
        except ToolError as error:
            raise Failure("agent_error", f"The changes of {self._name} cannot be kept. {error}") from None
        except (Failure, Interruption) as error:
            raise type(error)(error.code, scrub(str(error), run.secrets)) from None
        work.text = scrub(work.text, run.secrets)
        return work

    async def _earlier_inputs(self, step: Step) -> str:
        earlier = await self._run.store.step(self._run.id, step.node_id, step.path, inputs=True)
        return earlier.inputs if earlier else ""

    def _agent(self) -> Agent:
        try:
            refuse_nesting()  # The server starts no run beneath an agent, but it could be asked to resume one.
        except RomaError as error:
            raise Interruption("agent_unavailable", str(error)) from None
        agent = self._run.toolbox.toolkits.get(self._name)
        if not isinstance(agent, Agent):
            raise Interruption("settings", f"This run needs [agents.{self._name}] in roma.toml. Put it back.")
        return agent

    async def _work(self, agent: Agent, step: Step) -> Work:
        if draft := draft_at(self._at):
            async with draft.repository.working_copy(draft.view) as copy:
                work = Work(text=await self._converse(agent, step, copy))
                work.edited = await copy.changes()
            has_changed = bool(work.edited)
        else:
            async with agent.copy_of(self._run.workspace.folder) as files:
                work = Work(text=await self._converse(agent, step, files))
                changes = await files.changes()
            work.left_out = await self._keep_files(step, changes)
            has_changed = bool(step.files)
        if not work.text and not has_changed:
            raise Failure("no_answer", f"The agent {self._name} ended with no answer and no change.")
        return work

    async def _converse(self, agent: Agent, step: Step, copy: WorkingCopy | FilesCopy) -> str:
        environment = {**copy.environment, **mark_agents_folder(copy.folder)}
        async with agent.session(copy.folder, environment) as session:
            return await Supervisor(self._at, step, agent, session).converse(self._write_prompt(), self._guidance)

    async def _keep_files(self, step: Step, changes: FileChanges) -> str:
        """Make them the run's artifacts. Returns what could not be kept."""
        workspace = self._run.workspace
        left_out = changes.left_out
        for name in changes.deleted:
            await workspace.delete(step, name)
        for name, content in changes.written.items():
            try:
                await workspace.write(step, await name_to_write(self._at, name, content), content)
            except ToolError:
                left_out.append(f"{name} (no artifact can have that name)")
        named = ", ".join(shorten(entry, 300) for entry in left_out[:MOST_FILES_NAMED])
        if len(left_out) > MOST_FILES_NAMED:
            named += f", and {len(left_out) - MOST_FILES_NAMED:,} more"
        return named


class _Queue:
    """Bounds one agent's sessions in a run.

    A session lives on while it waits for a person. So those that queue behind it must not count as busy, as they would
    in waiting for a slot: the run would never be seen to wait.
    """

    def __init__(self) -> None:
        self._working = 0
        self._waiting: deque[Gate] = deque()

    @asynccontextmanager
    async def turn(self, run: Run, most: int) -> AsyncIterator[None]:
        while self._working >= most:
            gate = Gate()
            self._waiting.append(gate)
            await gate.wait(run.activity)
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1
            if self._waiting:
                self._waiting.popleft().open()


def _queues(run: Run) -> dict[str, _Queue]:
    return defaultdict(_Queue)
