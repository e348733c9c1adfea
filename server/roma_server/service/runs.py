"""The one service behind every face: MCP, the command line, REST and the viewer."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import anyio

from roma_engine import RomaError, ToolError
from roma_engine.errors import DiskFull, NotFound
from roma_engine.history.tree import Node, read_tree
from roma_engine.models.protocol import Host
from roma_engine.storage.queries import no_such_run
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.tables.claims import HostMode
from roma_engine.storage.workspace import history
from roma_engine.text.strings import scrub
from roma_engine.tools.toolbox import Toolbox
from roma_engine.values.spec import ROOT
from roma_server.config import settings
from roma_server.contract import arguments, results
from roma_server.contract.caller import Caller
from roma_server.detach import refuse_in_host_mode
from roma_server.recipes.filling import expand
from roma_server.runner import Runner
from roma_server.service import answers, steering
from roma_server.service.create import create_from_arguments
from roma_server.service.delegation import work
from roma_server.service.describe import describe
from roma_server.service.hosting.prompts import asks_for_whole
from roma_server.service.replies import changes, fitting, state, traces
from roma_server.service.replies.standing import Dropped, find_dropped
from roma_server.service.rerun import create_rerun
from roma_server.wiring.services import Wiring

PROGRESS_SECONDS = 0.5
REQUESTS_WRITTEN_SECONDS = 1  # For the host's requests that were being written as guidance came.
ABANDON_SECONDS = 10  # How long a cancellation tries to reach nested runs.
_STORED_GOAL_LENGTH = 1000  # A RunRecord holds only the start of its goal.

Progress = Callable[[RunRecord], Awaitable[None]]
State = results.Json
Given = TypeVar("Given", bound=arguments.Arguments)


class Runs:
    """The verbs that change a run, but for `approve`, return its id. `wait` and `state` then give its result.

    A method that takes a RunRecord does not check who asks: `get` did.
    """

    def __init__(self, wiring: Wiring, runner: Runner) -> None:
        self.wiring = wiring
        self.store = wiring.store
        self.runner = runner

    # Changing runs

    async def solve(self, caller: Caller, given: arguments.Plan) -> str:
        """Start a run, or resume the one that `run_id` or `request_id` names. `plan` is this with other arguments."""
        if given.run_id:
            run = await self.get(caller, given.run_id)
            _check_only_resumes(given, run)
            if given.detach and not run.final:
                await self._detach(run.id)
            await self.store.claims.turn_on(run.id, HostMode(delegated=given.delegate))
            return await self._resume(run)
        if not (given.goal or given.recipe):
            raise RomaError("Give a goal to start a run, or a run_id to wait for one. A recipe will do for a goal.")
        run_id = await self.store.requested(caller.name, given.request_id)
        if not run_id:
            given = expand(given, caller)
            if given.detach:
                refuse_in_host_mode(settings.load(), given.profile)
            earlier = await self.get(caller, given.from_run) if given.from_run else None
            run_id = await create_from_arguments(self.wiring, settings.load(), caller, _scrubbed(given), earlier)
        await self.store.claims.turn_on(run_id, HostMode(delegated=given.delegate))
        if given.detach:
            await self._detach(run_id)
        return await self._resume(await self.store.run(run_id))

    async def rerun(self, caller: Caller, given: arguments.Rerun) -> str:
        original = await self.get(caller, given.run_id)
        run_id = await self.store.requested(caller.name, given.request_id)
        if not run_id:
            run_id = await create_rerun(self.wiring, settings.load(), caller, _scrubbed(given), original)
        await self.store.claims.turn_on(run_id, await self.store.claims.mode(original.id))
        if original.detached:
            await self.runner.detach(run_id)
        return await self._resume(await self.store.run(run_id))

    async def approve(self, caller: Caller, given: arguments.Approve) -> Dropped | None:
        """Store a decision. If another stands in its place, pass what this returns on to `wait`."""
        run = await self.get(caller, given.run_id)
        given = _scrubbed(given)
        steps = await answers.decide(self.wiring, settings.load(), run, given)
        await self._answer(run, steps)
        meant = given.approval_ids or [step.id for step in steps]
        return await find_dropped(self.store, run, answers.decision_of(given), meant)

    async def respond(self, caller: Caller, given: arguments.Respond) -> str:
        run = await self.get(caller, given.run_id)
        steps = await answers.reply(self.store, run, _scrubbed(given).answers)
        if any(asks_for_whole(answer.text) for answer in given.answers):
            await self.store.claims.turn_on(run.id, HostMode(whole_prompts=True))
        return await self._answer(run, steps)

    async def work(self, caller: Caller, given: arguments.Work) -> State:
        """Store a worker's answers, and claim requests for it. Unlike the other verbs, this gives its own result."""
        run = await self.get(caller, given.run_id)
        steps = await answers.reply(self.store, run, _scrubbed(given).answers)
        worker = await work.check_in(self.store, run, given.worker, steps)
        await work.record_prompts_as_sent(self.store, worker, steps)
        if steps or not run.settled:
            await self._answer(run, steps)
        call = work.WorkCall(self.store, self.runner, settings.load(), worker, given)
        return (await call.reply(steps)).as_json()

    async def steer(self, caller: Caller, given: arguments.Steer) -> str:
        """It resumes nothing. An interrupted run has the guidance when it goes on."""
        run = await self.get(caller, given.run_id)
        await steering.add(self.store, run, _scrubbed(given))
        if self.is_working(run) and await self._asks_the_host(run):
            await self.wait(caller, run.id, REQUESTS_WRITTEN_SECONDS)
        await steering.amend_requests(self.store, run)
        return run.id

    async def cancel(self, caller: Caller, given: arguments.Cancel) -> str:
        run = await self.get(caller, given.run_id)
        if await self.store.cancel(run.id):
            notice = Step(ROOT, "cancel", "cancel")  # For telemetry only. It is never stored.
            self.wiring.observe(run, await self.store.spec(run.id), notice)
            with anyio.move_on_after(ABANDON_SECONDS, shield=True):
                await self._cancel_nested_runs(run)
        return run.id

    async def delete(self, caller: Caller, *run_ids: str) -> list[str]:
        """Remove runs with their files, cancelling them first. Returns warnings, if some of their text may remain."""
        await self.store.database.space.make_room_to_delete()
        deleted = []
        for given_id in run_ids:
            run = await self.get(caller, given_id)
            with suppress(DiskFull):  # Deleting the run stops its owner too.
                await self.cancel(caller, arguments.Cancel(run_id=run.id))
            await self.wiring.workspace(run.id).remove()
            await self.store.delete(run.id)
            deleted.append(run.id)
        return await self.store.erase(deleted)

    # Reading runs. None of these resumes one.

    async def get(self, caller: Caller, run_id: str) -> RunRecord:
        """The one way to a run. Another caller's run gives the same error as one that does not exist."""
        run = await self.store.run(run_id.strip())
        if not caller.admin and run.caller != caller.name:
            raise no_such_run(run_id)
        return run

    async def recent(self, caller: Caller, limit: int) -> list[RunRecord]:
        """The caller's runs, newest first. An admin sees everyone's."""
        return await self.store.recent_runs(caller=caller.only_runs_of, limit=limit)

    async def listing(self, caller: Caller, cursor: str | None = None, query: str = "") -> results.RunList:
        """A page of the caller's runs with their summaries, newest first."""
        return await traces.runs_page(self.store, self.runner, caller, cursor, query)

    async def summary(self, run: RunRecord) -> State:
        """The run's id, status, progress and usage."""
        return (await state.summary(self.store, self.runner, run)).as_json()

    async def state(self, run: RunRecord, dropped: Dropped | None = None) -> State:
        """The result as it stands, with nothing cut."""
        workspace = self.wiring.workspace(run.id)
        whole = (await state.whole_result(self.store, self.runner, workspace, run)).as_json()
        return dropped.added_to(whole) if dropped else whole

    async def result(self, run: RunRecord, caller: Caller | None = None, dropped: Dropped | None = None) -> State:
        """The result as it stands, cut to a size that the caller accepts."""
        reader = fitting.HOST if caller and caller.is_host else fitting.PROGRAM
        workspace = self.wiring.workspace(run.id)
        whole = await state.whole_result(self.store, self.runner, workspace, run, reader.most_requests)
        if len(whole.requests) > 1 and (await self.store.claims.mode(run.id)).whole_prompts:
            reader = replace(reader, sees_all_prompts=False)
        told = dropped.added_to(whole.as_json()) if dropped else whole.as_json()
        return fitting.fitted(told, reader)

    async def tree(self, run: RunRecord) -> dict[str, Node]:
        """Every node by id, each before its children."""
        return await read_tree(self.store, run)

    async def trace(self, caller: Caller, given: arguments.GetTrace) -> State:
        if not given.run_id:
            return await self._trace_of_runs(caller, given)
        if given.query:
            raise RomaError("query finds runs, so leave out run_id.")
        run = await self.get(caller, given.run_id)
        summary = await self.summary(run)
        if not given.node_id:
            return summary | await traces.nodes_page(self.store, run, given.format, given.cursor)
        if given.format == "mermaid":
            raise RomaError("The format mermaid draws a whole run, so leave out node_id.")
        page = await traces.node_page(self.store, run, given.node_id, given.cursor)
        if given.format == "text":
            page = results.TracePage(text=traces.node_text(page), next_cursor=page["next_cursor"]).as_json()
        return summary | page

    async def artifacts(self, run: RunRecord) -> list[results.Artifact]:
        """The files that the run made, the answer first."""
        return await state.artifacts(self.store, self.wiring.workspace(run.id))

    async def files_made(self, run_id: str) -> list[str]:
        """The names of the files that a listed run made. Unlike `artifacts`, this puts nothing on disk."""
        return state.existing_files(await self.store.output_file_steps(run_id))

    async def file(self, caller: Caller, run_id: str, name: str) -> bytes:
        """A file of the run, as its steps last wrote it."""
        run = await self.get(caller, run_id)
        versions = await self.file_versions(run, name)
        if not (versions and versions[-1]):
            raise NotFound(f"The file {name[:200]!r} was not found in this run. Its result lists the artifacts.")
        return await self.wiring.workspace(run.id).blobs.get(run.id, versions[-1])

    async def file_versions(self, run: RunRecord, name: str) -> list[str | None]:
        """The digest of each version of a file, oldest first. None is a deletion."""
        return list(history(await self.store.file_steps(run.id)).get(name, ()))

    async def approvals_meant(self, caller: Caller, given: arguments.Approve) -> list[Step]:
        """Check an `approve` call without acting on it, and return the approvals that it would decide."""
        run = await self.get(caller, given.run_id)
        return await answers.decide(self.wiring, settings.load(), run, given)

    async def has_pending(self, run: RunRecord) -> bool:
        """Whether an approval or a request waits."""
        return any(await state.count_pending(self.store, run))

    def is_working(self, run: RunRecord) -> bool:
        """Whether the run will advance without its caller."""
        return not run.settled and run.id not in self.runner.faults and self.runner.is_attended(run)

    async def describe(self, caller: Caller | None = None) -> State:
        return (await describe(self.wiring, caller or Caller())).as_json()

    # Following runs

    async def wait(
        self,
        caller: Caller,
        run_id: str,
        seconds: float,
        progress: Progress | None = None,
        *,
        dropped: Dropped | None = None,
    ) -> State:
        """The result, once the run has ended or needs its caller, or when the time is up."""
        deadline = anyio.current_time() + seconds
        while True:
            signal = self.store.signal(run_id)
            run = await self.get(caller, run_id)
            if progress:
                await progress(run)
            seconds_left = deadline - anyio.current_time()
            if run.settled or run.id in self.runner.faults or seconds_left <= 0:
                return await self.result(run, caller, dropped)
            await signal.wait(min(seconds_left, PROGRESS_SECONDS))

    async def changes(self, caller: Caller, run_id: str) -> AsyncIterator[RunRecord]:
        """The run now, and again after each change, until it is final. A slow reader is told less often."""
        run = await self.get(caller, run_id)
        async for latest in changes.follow(self.store, self.runner, run.id):
            yield latest

    async def edition(self, run: RunRecord) -> object:
        """For those who poll: a cheap value that differs when the run's state or tree does."""
        return await changes.edition(self.store, self.runner, run)

    async def listing_edition(self, caller: Caller) -> object:
        """A cheap value that differs when one of the caller's runs starts, ends or is deleted."""
        return await self.store.run_list_version(caller.only_runs_of)

    async def _trace_of_runs(self, caller: Caller, given: arguments.GetTrace) -> State:
        if given.node_id or given.format == "mermaid":
            raise RomaError("node_id and the format mermaid need a run_id.")
        page = await self.listing(caller, given.cursor, given.query or "")
        if given.format == "json":
            return page.as_json()
        text = traces.runs_text(page, is_search=bool(given.query))
        return results.TracePage(text=text, next_cursor=page.next_cursor).as_json()

    async def _answer(self, run: RunRecord, steps: list[Step]) -> str:
        # Shielded, so that a caller who hangs up cannot leave an answer stored and the run asleep.
        with anyio.CancelScope(shield=True):
            if steps:
                await self.store.answer(run.id, steps)
            await self._resume(await self.store.run(run.id))
        return run.id

    async def _detach(self, run_id: str) -> None:
        refuse_in_host_mode(settings.load(), (await self.store.spec(run_id)).profile)
        await self.runner.detach(run_id)

    async def _resume(self, run: RunRecord) -> str:
        if run.final:
            return run.id
        if run.status == "interrupted" or await self._host_was_replaced(run):
            await self.store.reopen(run.id)
        await self.runner.resume(run.id)
        return run.id

    async def _host_was_replaced(self, run: RunRecord) -> bool:
        """Whether the run waits for the host's replies, although models have been configured since."""
        if not run.idle or not await self.store.waiting_steps(run.id, "own_model", limit=1):
            return False
        return not await self._asks_the_host(run)

    async def _asks_the_host(self, run: RunRecord) -> bool:
        services = self.wiring.services(settings.load(), await self.store.spec(run.id))
        return any(isinstance(model, Host) for name, model in services.models.items() if name != "default")

    async def _cancel_nested_runs(self, run: RunRecord) -> None:
        """A tool call that starts a nested run stores a `handle` step below its own path."""
        for handle in await self.store.finished_steps(run.id, "handle", inputs=True):
            call_path = handle.path.rpartition("/")[0]
            call = await self.store.step(run.id, handle.node_id, call_path)
            if call and call.state == "done":
                continue
            toolkits = self.wiring.services(settings.load(), await self.store.spec(run.id)).toolkits
            for owner in Toolbox(toolkits).owners(json.loads(handle.inputs)["tool"]):
                with suppress(ToolError):  # A server that cannot be reached does not undo the cancellation.
                    await toolkits[owner].abandon(json.loads(handle.output))


def _scrubbed(given: Given) -> Given:
    """The arguments without any secret that was pasted into them."""
    values = given.model_dump(exclude_unset=True)
    clean = scrub(values, settings.load().secrets())
    if clean == values:
        return given
    return given.model_validate(clean)


def _check_only_resumes(given: arguments.Plan, run: RunRecord) -> None:
    """Refuse the arguments that an existing run would ignore."""
    harmless = {"run_id", "wait_seconds", "request_id", "delegate", "detach"}
    if given.goal and given.goal[:_STORED_GOAL_LENGTH] == run.goal:
        harmless.add("goal")  # Models tend to repeat the goal along with the id.
    extra = sorted(name for name in given.model_fields_set - harmless if getattr(given, name))
    if extra:
        raise RomaError(f"With run_id, leave out {', '.join(extra)}. To build on that run, use from_run.")
