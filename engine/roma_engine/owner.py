"""Owning a run: working on it under a lease until it ends, is interrupted, or has nothing to do but wait."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from roma_engine.errors import StoreError, first_cause
from roma_engine.loop.solve import solve_root
from roma_engine.runtime.budget import LIMIT_CODES
from roma_engine.runtime.run import Run, Services
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.workspace import history, make_private
from roma_engine.storage.writer import Fenced
from roma_engine.text.strings import scrub
from roma_engine.values.spec import ROOT, Spec
from roma_engine.values.tasks import Result

RENEW_SECONDS = 2
CLEANUP_SECONDS = 10
Ending = tuple[str, tuple[str, str] | None]
log = logging.getLogger(__name__)


@asynccontextmanager
async def open_run(services: Services, record: RunRecord, spec: Spec, steps: list[Step]) -> AsyncIterator[Run]:
    """A run rebuilt from its steps, with its files in place. Leaving releases what its tools opened."""
    run = Run(services, record, spec, steps)
    try:
        make_private(run.workspace.folder)
    except OSError as error:
        raise StoreError(f"Cannot create {run.workspace.folder}: {error.strerror}. Free some disk space.") from error
    await run.workspace.restore(steps)
    try:
        yield run
    finally:
        for cleanup in reversed(run.cleanups):
            with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
                try:
                    await cleanup()
                except Exception as error:  # The other cleanups must still run.
                    log.warning("A toolkit's cleanup raised %s.", type(error).__name__)


async def own(run: Run) -> None:
    """Work on a claimed run. However this ends, the lease is free afterwards; a StoreError is passed on."""
    store, record = run.services.store, run.journal.run
    ending: Ending | None = ("running", None)

    async def work() -> None:
        nonlocal ending
        result = await solve_root(run)
        await _save_answer(run, result)
        ending = conclusion(result)
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            ending = await _attend(run)
            tasks.cancel_scope.cancel()
    except Exception as caught:  # The last resort: a bug interrupts the run, and loses nothing.
        error = first_cause(caught)
        if isinstance(error, StoreError):
            raise error from None
        if not isinstance(error, Fenced):
            message = scrub(f"{type(error).__name__}: {error}", run.secrets)
            log.error("Run %s met an internal error: %s", run.id, message)
            ending = "interrupted", ("internal", f"An internal error stopped the run; please report it. {message}")
    finally:
        if ending:
            with anyio.move_on_after(CLEANUP_SECONDS, shield=True), suppress(Fenced):
                await store.release(record, run.clock.seconds, *ending)


async def _attend(run: Run) -> Ending | None:
    """Keep the lease and take in answers, until no branch can advance. None means that the run is at rest."""
    store, journal, record = run.services.store, run.journal, run.journal.run
    renewed = anyio.current_time()
    while True:
        signal = store.signal(run.id)
        current = await store.run(run.id)
        if current.token != record.token:
            raise Fenced
        if current.answers != record.answers:
            for step in await store.answered_steps(run.id, after=record.answers):
                journal.deliver(step)
            record.answers = current.answers
        elif run.activity.idle and journal.halted:
            code = journal.halted.code
            return ("running", None) if code == "draining" else ("interrupted", (code, str(journal.halted)))
        elif run.activity.idle and not current.idle:
            keep = any(wait.keeps_run for wait in journal.waits.values())
            if await store.mark_idle(record, run.clock.seconds, awaited=journal.waits, keep_lease=keep) and not keep:
                return None
        elif current.idle and not run.activity.idle:
            await store.mark_busy(record)
        if anyio.current_time() - renewed >= RENEW_SECONDS:
            await store.renew(record, run.clock.seconds)
            renewed = anyio.current_time()
        if not (run.activity.idle and journal.halted):
            await signal.wait(RENEW_SECONDS - (anyio.current_time() - renewed))


def conclusion(result: Result) -> Ending:
    """A finished run's status, and its error."""
    limit = next((gap for gap in result.gaps if gap.code in LIMIT_CODES), None)
    if limit:
        return "partial", (limit.code, limit.reason)
    if not result.failed:
        return result.status, None
    cause = next((gap for gap in result.gaps if gap.code != "skipped"), result.gaps[0])
    return "cancelled" if (cause.code, cause.node_id) == ("rejected", ROOT) else "failed", (cause.code, cause.reason)


async def _save_answer(run: Run, result: Result) -> None:
    """Write the whole answer to the workspace, under a name that no other file has."""
    if not result.text:
        return

    async def save(step: Step) -> Result:
        taken = history(await run.services.store.file_steps(run.id))
        suffix, text = (
            ("md", result.text) if result.data is None else ("json", json.dumps(result.data, ensure_ascii=False))
        )
        if run.spec.citations and result.data is None:
            cited = [f"[{n}] {s.title} <{s.uri}>" for n, s in enumerate(result.sources, 1) if f"[{n}]" in result.text]
            text += "\n\n## Sources\n\n" + "\n\n".join(cited) + "\n" if cited else ""
        names = (f"answer{f'-{number}' if number > 1 else ''}.{suffix}" for number in range(1, len(taken) + 2))
        return Result(text=await run.workspace.write(step, next(n for n in names if n not in taken), text.encode()))

    await run.journal.step(Step(ROOT, "answer", "answer"), Result, save)
