"""The one mechanism: whatever costs money, touches the world or waits for someone is a step, and happens once."""

import json
import time
from collections.abc import Awaitable, Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

import anyio
from pydantic import BaseModel
from pydantic_core import to_json

from roma_engine.errors import Failure, Interruption
from roma_engine.runtime.activity import Activity
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.values.tasks import Usage

Output = TypeVar("Output", bound=BaseModel)


def dump(value: object) -> str:
    return to_json(value, exclude_none=True, inf_nan_mode="null").decode()


@dataclass
class Wait:
    keeps_run: bool
    """A call to the outside is in flight behind this wait, so the run cannot be put down."""
    answered: anyio.Event = field(default_factory=anyio.Event)


class Journal:
    """One owner's view of a run's steps."""

    def __init__(
        self, store: Store, run: RunRecord, steps: Iterable[Step], activity: Activity, observe: Callable[[Step], None]
    ) -> None:
        self.store, self.run, self.activity = store, run, activity
        self.recorded = {step.id: step for step in steps}
        """The steps that earlier owners left, and those that others have answered since."""
        self.waits: dict[str, Wait] = {}
        self.halted: Interruption | None = None
        self.usage = Usage()
        self.nodes = 1
        self.unanswered = sum(step.state == "waiting" and step.model == "host" for step in self.recorded.values())
        self._observe = observe
        for step in self.recorded.values():
            if step.state == "done":
                self.nodes += step.nodes
                if step.usage:
                    self.usage.add(step.usage)

    def done(self, step_id: str) -> Step | None:
        step = self.recorded.get(step_id)
        return step if step and step.state == "done" else None

    async def step(self, step: Step, kind: type[Output], action: Callable[[Step], Awaitable[Output]]) -> Output:
        """The recorded output, or else the action's, stored before anything can use it.

        The action notes its inputs, model, usage and files on the step. A Failure is recorded and raised again on
        replay. An Interruption is not recorded: this branch stops, and calls in flight elsewhere still finish.
        """
        if recorded := self.done(step.id):
            return replay(recorded, kind)
        step.started = time.time()
        try:
            output = await action(step)
        except Failure as failure:
            await self._fail(step, failure)
        except Interruption as interruption:
            self.halt(interruption)
            self.activity.park()
            await anyio.sleep_forever()
        await self._finish(step, output.model_dump_json(exclude_defaults=True))
        return output

    def halt(self, interruption: Interruption) -> None:
        """Start no more calls. Once those in flight are recorded, the run is idle and its owner puts it down."""
        self.halted = self.halted or interruption

    def check(self) -> None:
        """Refuse to start a call in a run that is stopping."""
        if self.halted:
            raise Interruption(self.halted.code, str(self.halted))

    async def begin(self, step: Step, *, durably: bool = False) -> None:
        """Show that the step's call is going out. If `durably`, a crash from here on cannot hide that."""
        self.check()
        step.started = time.time()
        if durably:
            await self.store.writer.record(self.run, step)
        else:
            self.store.writer.queue(self.run, copy(step))  # The step itself may end before this is committed.

    async def ask(
        self, step: Step, kind: type[Output], prepare: Callable[[Step], Awaitable[None]], *, keeps_run: bool = False
    ) -> Output:
        """A step whose output someone else supplies. `prepare` notes the question on it, the first time only."""
        if step.id not in self.recorded or self.recorded[step.id].state in ("started", "void"):
            step.state, step.started = "waiting", time.time()
            try:
                await prepare(step)
            except Failure as failure:
                await self._fail(step, failure)
            await self.store.writer.record(self.run, step)
        if not self.done(step.id):
            wait = self.waits[step.id] = Wait(keeps_run)
            self.activity.park()
            try:
                await wait.answered.wait()
            finally:
                if self.waits.pop(step.id, None):
                    self.activity.wake()
        return replay(self.recorded[step.id], kind)

    def deliver(self, step: Step) -> None:
        """Take in a step that someone has answered."""
        if self.done(step.id):
            return
        self.recorded[step.id] = step
        self.unanswered -= step.model == "host"
        if step.usage:
            self.usage.add(step.usage)
        if wait := self.waits.pop(step.id, None):
            self.activity.wake()
            wait.answered.set()

    async def _finish(self, step: Step, output: str) -> None:
        step.state, step.output, step.ended = "done", output, time.time()
        await self.store.writer.record(self.run, step)
        self._observe(step)

    async def _fail(self, step: Step, failure: Failure) -> NoReturn:
        step.outcome = "error"
        await self._finish(step, dump({"code": failure.code, "message": str(failure)}))
        raise failure


def replay(step: Step, kind: type[Output]) -> Output:
    if step.outcome == "error":
        raise Failure(**json.loads(step.output))
    return kind.model_validate_json(step.output)
