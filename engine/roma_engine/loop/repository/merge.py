"""Patches are merged by git, one after another. One that conflicts is made again by its leaf, on the merged tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from roma_engine.errors import Failure
from roma_engine.loop.execute import attempt
from roma_engine.loop.node import Node
from roma_engine.roles.sections import instructions
from roma_engine.runtime.run import Place
from roma_engine.values.patches import View
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Brief, Finding, Gap, Item, Patch, Result, Task

CONFLICT = "conflict"
MOST_PATHS_NAMED = 10


@dataclass
class Merged:
    view: View
    patches: list[Patch] = field(default_factory=list)
    """Those that are in the view."""
    gaps: list[Gap] = field(default_factory=list)
    """One for each that is not, or that has undone another's edits."""


async def merge(at: Place, node: Node, view: View, patches: Iterable[Patch]) -> Merged:
    """The view with the patches. The same patches always merge alike, so only a leaf's second attempt has steps."""
    merged = Merged(dict(view))
    conflicting = [patch for patch in _latest(patches) if await _add(at, merged, patch)]
    for patch in conflicting:  # One at a time, or they would conflict with each other again.
        conflicts = await _add(at, merged, patch)  # It may have lacked only a patch that it builds on.
        if conflicts:
            await _redo(at / f"redo-{patch.id}", node, merged, patch, conflicts)
    return merged


def patches_of(findings: Iterable[Finding]) -> list[Patch]:
    """In an order in which each comes after those that it builds on."""
    ordered = sorted(findings, key=lambda finding: len(finding.follows))
    return [patch for finding in ordered for patch in finding.result.patches]


def _latest(patches: Iterable[Patch]) -> list[Patch]:
    """Each patch once. One that was made again takes the place of the one that conflicted."""
    latest: dict[str, Patch] = {}
    for patch in patches:
        if patch.id not in latest or patch.redone > latest[patch.id].redone:
            latest.pop(patch.id, None)
            latest[patch.id] = patch
    return list(latest.values())


async def _add(at: Place, merged: Merged, patch: Patch) -> list[str]:
    """Add the patch, or else return the paths at which it conflicts."""
    outcome = await at.run.repository.merge(merged.view, patch.files)
    if not outcome.conflicts:
        merged.view |= outcome.files
        merged.patches.append(patch)
    return outcome.conflicts


async def _redo(at: Place, node: Node, merged: Merged, patch: Patch, conflicts: list[str]) -> None:
    paths = ", ".join(conflicts[:MOST_PATHS_NAMED])
    objection = f"{instructions(at.run, 'conflict')}\nThe conflict is in: {paths}"
    result = await ask_again(at, node, merged.view, [patch], objection)
    redone = [new for new in result.patches if new.files]
    if redone:
        again = redone[0].model_copy(update={"id": patch.id, "redone": patch.redone + 1})
        await _add(at, merged, again)  # It was made on this very view, so it fits.
        merged.gaps += result.gaps
        if overwritten := _overwritten(patch, again, conflicts):
            reason = (
                f"The edits of other nodes to {', '.join(overwritten[:MOST_PATHS_NAMED])} are lost. They conflict with "
                f"those of node {patch.node_id}, whose second attempt kept nothing of them."
            )
            merged.gaps.append(Gap(node_id=node.task.id, goal=patch.subtask.goal, code=CONFLICT, reason=reason))
        return

    outcome = f"failed: {result.gaps[0].reason}" if result.gaps else f"changed nothing: {result.text}"
    reason = (
        f"The edits of node {patch.node_id} are left out, as they conflict with others in {paths}. "
        f"Its second attempt, on the merged tree, {outcome}"
    )
    code = next((gap.code for gap in result.gaps if gap.code in LIMIT_CODES), CONFLICT)
    merged.gaps.append(Gap(node_id=node.task.id, goal=patch.subtask.goal, code=code, reason=reason))


def _overwritten(first: Patch, second: Patch, conflicts: list[str]) -> list[str]:
    """The files that a second attempt has left just as the first did, although others had changed them."""
    first_files = {path: change.after for path, change in first.files.items()}
    second_files = {path: change.after for path, change in second.files.items()}
    overwritten = []
    for path in conflicts:
        change = second.files.get(path)
        if change is None or change.before == first.files[path].before or change.after != first_files[path]:
            continue
        if change.after or first_files == second_files:  # Or else it may have been moved, with their edits.
            overwritten.append(path)
    return overwritten


async def ask_again(at: Place, node: Node, view: View, earlier: Sequence[Patch], objection: str) -> Result:
    """Have the leaf that made these patches work on this view. Its steps are among those of `node`."""
    patch = earlier[-1]
    task = _task_again(node, patch, view)
    last_attempt = Result(text="".join(each.diff for each in earlier) or "(Nothing was changed.)")
    brief = Brief(task=task, attempt=last_attempt, objection=objection)
    try:
        result = await attempt(Place(at.run, task, at.path), brief)
    except Failure as failure:
        return task.failure(failure.code, str(failure))
    for new in result.patches:
        new.node_id = patch.node_id
    return result


def _task_again(node: Node, patch: Patch, view: View) -> Task:
    parent = node.task
    is_own = patch.node_id == parent.id
    inputs = list(parent.inputs)
    if parent.subtask.for_each:
        inputs.remove(parent.listed)
    for finding in node.findings.values():
        if finding.subtask and f"{patch.node_id}.".startswith(f"{finding.node_id}."):
            needs = [key for key in finding.subtask.depends_on if key != finding.subtask.for_each]
            inputs += [node.findings[key] for key in needs if key in node.findings]
    task = Task(
        id=parent.id,
        subtask=patch.subtask,
        depth=parent.depth if is_own else parent.depth + 1,
        ancestors=parent.ancestors if is_own or parent.subtask.for_each else (*parent.ancestors, parent.goal),
        feedback=tuple(dict.fromkeys([*parent.feedback, *patch.feedback])),
        inputs=tuple(inputs),
        is_repair=True,
        view=dict(view),
    )
    if patch.item:
        task.items = {"1": Item(name=patch.item, value=patch.item, fields={"path": patch.item})}
    return task
