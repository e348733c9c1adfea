"""The one mechanism: whatever costs money, touches the world or waits for someone is a step, and happens once."""

import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import anyio
from pydantic import BaseModel
from pydantic_core import to_json

from roma_engine.errors import DiskFull, Failure, Interruption
from roma_engine.runtime.activity import Activity
from roma_engine.runtime.timeline import Timeline
from roma_engine.storage.records import ITEMS, RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.values.tasks import Usage

SURE_SECONDS = 3  # How long after a commit an owner may assume that it has not been replaced.

Output = TypeVar("Output", bound=BaseModel)


def dump(value: object) -> str:
    return to_json(value, exclude_none=True, inf_nan_mode="null").decode()


@dataclass
class _Wait:
    """One branch, waiting for any of one or more steps."""

    woken: anyio.Event
    keeps_run: bool
    """A call to the outside is in flight behind this wait, so the run must keep its owner."""
    counts_as_busy: bool = False


class Journal:
    """One owner's view of a run's steps."""

    def __init__(
        self, store: Store, run: RunRecord, steps: Iterable[Step], activity: Activity, observe: Callable[[Step], None]
    ) -> None:
        self.recorded = {step.id: step for step in steps}
        """The steps that earlier owners left, and those that others have answered since."""
        self.halted: Interruption | None = None
        self.usage = Usage()
        self.nodes = 1
        self.items = 0
        """The nodes that max_items binds. They are not among `nodes`."""
        self.unanswered = 0
        """How many requests wait for the host."""
        self.may_have_abandoned = True
        """Whether the store may hold a question for which no branch waits any longer."""
        self.timeline = Timeline()
        self._store = store
        self._run = run
        self._activity = activity
        self._observe = observe
        self._waits: dict[str, _Wait] = {}
        self._waits_that_keep_run = 0
        self._paths: dict[str, list[str]] = defaultdict(list)
        for step in self.recorded.values():
            self._paths[step.node_id].append(step.path)
            self._count(step)
        self._last_commit = self.timeline.now()

    def _count(self, step: Step) -> None:
        self.timeline.follow(step)
        if step.state == "waiting" and step.model == "host":
            self.unanswered += 1
        if step.state == "done":
            self.count_nodes(step)
            if step.usage:
                self.usage.add(step.usage)

    def count_nodes(self, plan: Step) -> None:
        if plan.outcome == ITEMS:
            self.items += plan.nodes
        else:
            self.nodes += plan.nodes

    def paths(self, node_id: str) -> Sequence[str]:
        """Where earlier owners left steps of a node."""
        return self._paths.get(node_id, ())

    def done(self, step_id: str) -> Step | None:
        step = self.recorded.get(step_id)
        return step if step and step.state == "done" else None

    # Steps that this process performs

    async def step(self, step: Step, kind: type[Output], action: Callable[[Step], Awaitable[Output]]) -> Output:
        """The recorded output, or else the action's, stored before anything can use it.

        The action notes its inputs, model, usage and files on the step. A Failure is recorded and raised again on
        replay. An Interruption is not recorded: this branch stops, and calls in flight elsewhere still finish.
        """
        if recorded := self.done(step.id):
            return replay(recorded, kind)
        step.started = self.timeline.now()
        try:
            output = await action(step)
        except Failure as failure:
            await self._fail(step, failure)
        except Interruption as interruption:
            self.halt(interruption)
            await self.stop_branch()
        except DiskFull as error:
            await self.stop_for_room(error)
        await self._finish(step, output.model_dump_json(exclude_defaults=True))
        return output

    async def step_within_call(self, step: Step, action: Callable[[Step], Awaitable[Output]]) -> Output:
        """Record a fact about a call that is under way, such as what it has spent.

        DiskFull is passed on to the call's own step. Stopping here would keep the call's slot and its part of the
        budget, and the branches that wait for those would keep the run from ever coming to rest.
        """
        step.started = self.timeline.now()
        output = await action(step)
        await self._record(step, output.model_dump_json(exclude_defaults=True))
        return output

    async def begin(self, step: Step, *, durably: bool = False) -> None:
        """Show that the step's call is going out. If `durably`, a crash from here on cannot hide that."""
        self.raise_if_halted()
        step.started = self.timeline.now()
        # After a sleep the run may have another owner. A commit finds that out before any money is spent.
        if durably or step.started - self._last_commit > SURE_SECONDS:
            await self._commit(step)
        else:
            self._store.writer.queue(self._run, copy(step))  # The step itself may end before this is committed.

    async def _finish(self, step: Step, output: str) -> None:
        try:
            await self._record(step, output)
        except DiskFull as error:  # The writer keeps the step.
            await self.stop_for_room(error)

    async def _record(self, step: Step, output: str) -> None:
        step.state = "done"
        step.output = output
        step.ended = self.timeline.now()
        await self._commit(step)
        self._observe(step)

    async def _commit(self, step: Step) -> None:
        sent = self.timeline.now()
        await self._store.writer.record(self._run, step)
        self._last_commit = max(self._last_commit, sent)

    async def _fail(self, step: Step, failure: Failure) -> NoReturn:
        step.outcome = "error"
        await self._finish(step, dump({"code": failure.code, "message": str(failure)}))
        raise failure

    # Stopping

    def halt(self, interruption: Interruption) -> None:
        """Start no more calls. Once those in flight are recorded, the run is idle and its owner releases it."""
        self.halted = self.halted or interruption

    def halt_for_room(self, problem: str) -> None:
        self.halt(Interruption("storage", problem))

    async def stop_for_room(self, error: DiskFull) -> NoReturn:
        self.halt_for_room(str(error))
        await self.stop_branch()

    def raise_if_halted(self) -> None:
        if shortage := self._store.database.space.shortage:
            self.halt_for_room(shortage)
        if self.halted:
            raise Interruption(self.halted.code, str(self.halted))

    async def stop_branch(self) -> NoReturn:
        """In a halted run, wait to be cancelled. Raising would cancel the calls that other branches have in flight."""
        self._activity.park()
        try:
            await anyio.sleep_forever()
        finally:
            self._activity.wake()  # The call around this branch may go on, and stop in its turn.
        raise AssertionError("sleep_forever returned")

    # Steps whose output someone else supplies

    @property
    def awaited(self) -> list[str]:
        """The ids of the steps for which branches wait."""
        return list(self._waits)

    @property
    def must_keep_owner(self) -> bool:
        return self._waits_that_keep_run > 0

    async def ask(
        self, step: Step, kind: type[Output], prepare: Callable[[Step], Awaitable[None]], *, keeps_run: bool = False
    ) -> Output:
        """Record a question and wait for its answer. `prepare` notes the question on the step, the first time only."""
        earlier = self.recorded.get(step.id)
        if earlier is None or earlier.state in ("started", "void"):
            step.state = "waiting"
            step.started = self.timeline.now()
            try:
                await prepare(step)
            except Failure as failure:
                await self._fail(step, failure)
            except DiskFull as error:
                await self.stop_for_room(error)
            await self._record_question(step)
        await self.wait_for_any([step.id], anyio.Event(), keeps_run=keeps_run)
        return replay(self.recorded[step.id], kind)

    async def _record_question(self, step: Step) -> None:
        try:
            await self._commit(step)
        except DiskFull as error:
            await self.stop_for_room(error)
        except BaseException:  # The commit goes ahead, even if this branch is cancelled.
            self.may_have_abandoned = True
            raise

    async def wait_for_any(self, step_ids: Collection[str], woken: anyio.Event, *, keeps_run: bool) -> bool:
        """Count as waiting until one of these steps is answered, or `woken` is set. False if one already is."""
        if any(self.done(step_id) for step_id in step_ids):
            return False
        wait = _Wait(woken, keeps_run)
        for step_id in step_ids:
            self._waits[step_id] = wait
        if keeps_run:
            self._waits_that_keep_run += 1
        self._activity.park()
        try:
            await woken.wait()
        finally:
            for step_id in step_ids:
                if self._waits.pop(step_id, None):
                    self.may_have_abandoned = True
            self._end(wait)
        return True

    async def take_in_answers(self, current: RunRecord, node_id: str | None = None) -> bool:
        """Read what has been answered since the last time, for one node or all. False if nothing has."""
        if current.answers == self._run.answers:
            return False
        for step in await self._store.answered_steps(self._run.id, after=self._run.answers, node_id=node_id):
            self._deliver(step)
        self._run.answers = current.answers
        return True

    def _deliver(self, step: Step) -> None:
        if self.done(step.id):
            return
        self.recorded[step.id] = step
        self._count(step)
        if step.model == "host":
            self.unanswered -= 1
        if wait := self._waits.pop(step.id, None):
            self._end(wait)

    def _end(self, wait: _Wait) -> None:
        """The branch counts as busy from this moment, so the run is not taken for idle before it next runs."""
        if not wait.counts_as_busy:
            wait.counts_as_busy = True
            if wait.keeps_run:
                self._waits_that_keep_run -= 1
            self._activity.wake()
            wait.woken.set()


def replay(step: Step, kind: type[Output]) -> Output:
    if step.outcome == "error":
        raise Failure(**json.loads(step.output))
    return kind.model_validate_json(step.output)
