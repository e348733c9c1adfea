"""The one service behind every face: MCP, the command line, REST and the viewer."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import anyio

from roma_engine import RomaError, ToolError
from roma_engine.errors import NotFound
from roma_engine.history.tree import Node, read_tree
from roma_engine.models.protocol import Host
from roma_engine.storage.queries import no_such_run
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.workspace import history
from roma_engine.text.strings import scrub
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.spec import ROOT
from roma_server.config import settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.runner import Runner
from roma_server.service import answers as answering
from roma_server.service import create as starting
from roma_server.service import describe as describing
from roma_server.service import state as results
from roma_server.service import traces
from roma_server.wiring.services import Wiring

PROGRESS_SECONDS = 0.5
ABANDON_SECONDS = 10
Progress = Callable[[RunRecord], Awaitable[None]]
State = dict[str, Any]
Given = TypeVar("Given", bound=arguments.Arguments)


class Runs:
    """The verbs that change a run return its id. `wait` and `state` then give its result."""

    def __init__(self, wiring: Wiring, runner: Runner) -> None:
        self.wiring, self.store, self.runner = wiring, wiring.store, runner

    async def get(self, caller: Caller, run_id: str) -> RunRecord:
        """The one way to a run, so that another's is as good as absent."""
        run = await self.store.run(run_id.strip())
        if not caller.admin and run.caller != caller.name:
            raise no_such_run(run_id)
        return run

    async def solve(self, caller: Caller, given: arguments.Plan) -> str:
        """Start a run, or resume the one that `run_id` or `request_id` names. `plan` is this with other arguments."""
        if given.run_id:
            run = await self.get(caller, given.run_id)
            if extra := ", ".join(sorted(name for name in given.model_fields_set if _is_new(given, name, run))):
                raise RomaError(f"With run_id, leave out {extra}. To build on that run, use from_run.")
            return await self._resume(run)
        if not given.goal:
            raise RomaError("Give a goal to start a run, or a run_id to wait for one.")
        if not (run_id := await self.store.requested(caller.name, given.request_id)):
            earlier = await self.get(caller, given.from_run) if given.from_run else None
            run_id = await starting.start(self.wiring, settings.load(), caller, _clean(given), earlier)
        return await self._resume(await self.store.run(run_id))

    async def rerun(self, caller: Caller, given: arguments.Rerun) -> str:
        first = await self.get(caller, given.run_id)
        run_id = await self.store.requested(caller.name, given.request_id)
        run_id = run_id or await starting.rerun(self.wiring, settings.load(), caller, _clean(given), first)
        return await self._resume(await self.store.run(run_id))

    async def approve(self, caller: Caller, given: arguments.Approve) -> str:
        run = await self.get(caller, given.run_id)
        return await self._answer(run, await answering.decide(self.wiring, settings.load(), run, _clean(given)))

    async def respond(self, caller: Caller, given: arguments.Respond) -> str:
        run = await self.get(caller, given.run_id)
        return await self._answer(run, await answering.reply(self.store, run, _clean(given)))

    async def cancel(self, caller: Caller, given: arguments.Cancel) -> str:
        run = await self.get(caller, given.run_id)
        if await self.store.cancel(run.id):
            self.wiring.observe(run, await self.store.spec(run.id), Step(ROOT, "cancel", "cancel"))  # Never stored.
            with anyio.move_on_after(ABANDON_SECONDS, shield=True):
                await self._abandon(run)
        return run.id

    async def delete(self, caller: Caller, run_id: str) -> None:
        """Remove a run with its files, cancelling it first."""
        run_id = await self.cancel(caller, arguments.Cancel(run_id=run_id))
        await self.store.delete(run_id)
        await self.wiring.workspace(run_id).remove()

    async def wait(self, caller: Caller, run_id: str, seconds: float, progress: Progress | None = None) -> State:
        """The result, once the run has ended or needs its caller, or when the time is up."""
        deadline = anyio.current_time() + seconds
        while True:
            signal = self.store.signal(run_id)
            run = await self.get(caller, run_id)
            if progress:
                await progress(run)
            if run.settled or run.id in self.runner.faults or (left := deadline - anyio.current_time()) <= 0:
                return results.fitted(await self.state(run))
            await signal.wait(min(left, PROGRESS_SECONDS))

    async def recent(self, caller: Caller, limit: int) -> list[RunRecord]:
        """The caller's runs, newest first. An admin sees everyone's."""
        return await self.store.recent_runs(caller=None if caller.admin else caller.name, limit=limit)

    async def summary(self, run: RunRecord) -> State:
        """The run's id, status, progress and usage."""
        return await results.summary(self.store, run, kept=self.runner.is_attended(run))

    async def tree(self, run: RunRecord) -> dict[str, Node]:
        """Every node by id, each before its children."""
        return await read_tree(self.store, run)

    async def edition(self, run: RunRecord) -> object:
        """A value that differs whenever the run's state or trace does, and is much cheaper to read than either."""
        steps = await self.store.count_steps(run.id)
        steady = replace(run, seconds=0, token=0, owned=not run.settled and self.runner.is_attended(run))
        return steady, steps, await results.count_pending(self.store, run), self.runner.faults.get(run.id)

    async def changes(self, caller: Caller, run_id: str) -> AsyncIterator[RunRecord]:
        """The run now, and again after each change, until it is final. This never resumes it."""
        seen = None
        while True:
            signal = self.store.signal(run_id)
            run = await self.get(caller, run_id)
            edition = await self.edition(run)
            if edition != seen:
                seen = edition
                yield run
            if run.final:
                return
            await signal.wait(PROGRESS_SECONDS)

    async def state(self, run: RunRecord) -> State:
        """The result as it stands, with nothing cut."""
        workspace, fault = self.wiring.workspace(run.id), self.runner.faults.get(run.id)
        return await results.whole_result(self.store, workspace, run, kept=self.runner.is_attended(run), fault=fault)

    async def trace(self, caller: Caller, given: arguments.GetTrace) -> State:
        if not given.run_id:
            if given.node_id or given.format == "mermaid":
                raise RomaError("node_id and the format mermaid need a run_id.")
            page = await traces.runs_page(self.store, caller, given.cursor, self.runner.is_attended)
            return (
                page if given.format == "json" else {"text": traces.runs_text(page), "next_cursor": page["next_cursor"]}
            )
        run = await self.get(caller, given.run_id)
        summary = await results.summary(self.store, run, kept=self.runner.is_attended(run))
        if not given.node_id:
            return summary | await traces.nodes_page(self.store, run, given.format, given.cursor)
        if given.format == "mermaid":
            raise RomaError("The format mermaid draws a whole run, so leave out node_id.")
        page = await traces.node_page(self.store, run, given.node_id, given.cursor)
        if given.format == "text":
            page = {"text": traces.node_text(page), "next_cursor": page["next_cursor"]}
        return summary | page

    async def file(self, caller: Caller, run_id: str, name: str) -> bytes:
        """A file of the run, as its steps last wrote it."""
        run = await self.get(caller, run_id)
        versions = history(await self.store.file_steps(run.id)).get(name)
        if not (versions and versions[-1]):
            raise NotFound(f"The file {name[:200]!r} was not found in this run. Its result lists the artifacts.")
        return await self.wiring.workspace(run.id).blobs.get(run.id, versions[-1])

    async def describe(self, caller: Caller | None = None) -> State:
        return await describing.describe(self.wiring, caller or Caller())

    async def _answer(self, run: RunRecord, steps: list[Step]) -> str:
        with anyio.CancelScope(shield=True):  # An answer that is stored is also acted on.
            if steps:
                await self.store.answer(run.id, steps)
            await self._resume(await self.store.run(run.id))
        return run.id

    async def _resume(self, run: RunRecord) -> str:
        if not run.final:
            if run.status == "interrupted" or (run.idle and await self._host_was_replaced(run)):
                await self.store.reopen(run.id)
            await self.runner.resume(run.id)
        return run.id

    async def _host_was_replaced(self, run: RunRecord) -> bool:
        """Whether requests wait for a host although models have been set since."""
        if not await self.store.waiting_steps(run.id, "own_model", limit=1):
            return False
        services = self.wiring.services(settings.load(), await self.store.spec(run.id))
        return not any(isinstance(model, Host) for name, model in services.models.items() if name != "default")

    async def _abandon(self, run: RunRecord) -> None:
        """Pass a cancellation down to the nested runs that have not ended."""
        for step in await self.store.finished_steps(run.id, "handle", inputs=True):
            call = await self.store.step(run.id, step.node_id, step.path.rpartition("/")[0])
            if not (call and call.state == "done"):
                toolkits = self.wiring.services(settings.load(), await self.store.spec(run.id)).toolkits
                for owner in Toolbox(toolkits).owners(json.loads(step.inputs)["tool"]):
                    with suppress(ToolError):  # A server that cannot be reached does not undo the cancellation.
                        await toolkits[owner].abandon(json.loads(step.output))


def _clean(given: Given) -> Given:
    """The arguments without any secret that was pasted into them."""
    values = given.model_dump(exclude_unset=True)
    return given if (clean := scrub(values, settings.load().secrets())) == values else given.model_validate(clean)


def _is_new(given: arguments.Plan, name: str, run: RunRecord) -> bool:
    """Whether an argument asks for something. Models tend to repeat the goal along with the id."""
    repeated = name == "goal" and run.goal == (given.goal or "")[:1000]
    return bool(getattr(given, name)) and not repeated and name not in ("run_id", "wait_seconds", "request_id")
