"""What seldom changes about a run: its cost limit, the run that it stems from, and how it differs from that one."""

from difflib import unified_diff
from itertools import islice

from anyio import to_thread

from roma_engine.errors import NotFound
from roma_engine.history.reuse import Provenance
from roma_engine.storage.records import RunRecord
from roma_engine.text.strings import shorten
from roma_engine.values.spec import ROOT, Spec
from roma_engine.values.tasks import Result
from roma_server.config import profiles, settings
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs, State

LONGEST_GOAL = 200
MOST_LINES_COMPARED = 5000  # Comparing takes up to the square of this.
MOST_CHANGED_LINES = 400
LONGEST_LINE = 2000
_DIFF_HEADER_LINES = 2


async def about(runs: Runs, caller: Caller, run: RunRecord) -> State:
    spec = await runs.store.spec(run.id)
    view: State = {"cost_limit": spec.limits.max_cost_usd, "most_cost": _most_cost(spec), "reused": []}
    if spec.derivation is None:
        return view

    view["source"] = spec.derivation.model_dump()
    view["earlier_results"] = len(spec.earlier)
    is_rerun = spec.derivation.kind == "rerun"
    if is_rerun:
        view["reused"] = await _reused_nodes(runs, run)
    try:
        source = await runs.get(caller, spec.derivation.run_id)
    except NotFound:
        return view
    view["source_goal"] = shorten(source.goal, LONGEST_GOAL)
    if is_rerun and run.final:
        before = await _answer(runs, source)
        after = await _answer(runs, run)
        if before and after:
            view["answer_changes"] = await to_thread.run_sync(_changed_lines, before, after)
    return view


def _most_cost(spec: Spec) -> float:
    """The operator's limit, as a rerun would have it."""
    current = settings.load()
    profile = spec.profile if spec.profile in profiles.descriptions(current) else None
    return profiles.apply(current, profile).limits.max_cost_usd


async def _reused_nodes(runs: Runs, run: RunRecord) -> list[str]:
    """Those whose result was copied as the run was made, or found later by its fingerprint."""
    reused = []
    for step in await runs.store.finished_steps(run.id, "result", inputs=True):
        was_copied = step.ended is not None and step.ended < run.started
        if was_copied or Provenance.model_validate_json(step.inputs or "{}").reused_from:
            reused.append(step.node_id)
    return reused


async def _answer(runs: Runs, run: RunRecord) -> str:
    step = await runs.store.step(run.id, ROOT, "result")
    return Result.model_validate_json(step.output).text if step else ""


def _changed_lines(before: str, after: str) -> list[str]:
    """Each line starts with +, - or a space. There are none if the answers are the same."""
    old = before.splitlines()
    new = after.splitlines()
    if old == new:
        return []
    if max(len(old), len(new)) > MOST_LINES_COMPARED:
        return [" The answers differ, and are too long to compare here."]
    diff = islice(unified_diff(old, new, n=1, lineterm=""), _DIFF_HEADER_LINES + 1, None)
    lines = [" …" if line.startswith("@@") else shorten(line, LONGEST_LINE) for line in diff]
    if len(lines) > MOST_CHANGED_LINES:
        return [*lines[:MOST_CHANGED_LINES], f" … and {len(lines) - MOST_CHANGED_LINES:,} more lines"]
    return lines
