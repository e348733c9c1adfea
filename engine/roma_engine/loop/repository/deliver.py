"""The end of a run on a repository: the artifact `changes.patch`, and one approval that applies it."""

from collections.abc import Mapping

from roma_engine.calls.check import root_place
from roma_engine.errors import Failure, ToolError
from roma_engine.loop.node import Node
from roma_engine.loop.repository.merge import merge
from roma_engine.loop.repository.repair import CHECK_FAILED, NOT_PASSED
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.text.strings import shorten
from roma_engine.tools.repository import changes_between
from roma_engine.values.patches import APPLY_PATH, NOT_APPLIED, Change
from roma_engine.values.tasks import Approval, Notice, Result

PATCH_FILE = "changes.patch"
APPLY_TOOL = "repo__apply"
MOST_GAPS_NOTED = 5
LONGEST_GAP_NOTED = 300  # Characters.


async def deliver(node: Node, result: Result) -> Result:
    run = node.run
    if not run.spec.repository or result.failed:
        return result
    at = root_place(run)
    tree = await merge(at / "merge", node, {}, result.patches)
    changes = await changes_between(run.repository, {}, tree.view)
    result = result.model_copy(update={"gaps": result.gaps + tree.gaps})

    async def save(step: Step) -> Notice:
        diff = await run.repository.diff(changes, from_top=True)
        await run.workspace.write(step, PATCH_FILE, diff.patch)
        return Notice(text=diff.summary)

    summary = (await (at / "patch").step("patch", Notice, save)).text
    totals = summary.partition("\n")[0]
    if not changes:
        ending = "No file of the repository was changed."
    elif any(gap.code == CHECK_FAILED for gap in result.gaps):
        ending = f"{totals} The check fails, so nothing was applied. The changes are in {PATCH_FILE}."
    else:
        ending = f"{totals} {await _offer(Place(run, at.task, APPLY_PATH), result, changes, summary)}"
    if result.data is None:
        result.text = f"{result.text}\n\n{ending}".strip()
    return result


async def _offer(at: Place, result: Result, changes: Mapping[str, Change], summary: str) -> str:
    """Apply the changes if a person agrees, and say what became of them. A refusal to overwrite is a gap."""
    run = at.run
    assert run.spec.repository
    arguments = {"repository": run.spec.repository.folder, "patch": PATCH_FILE}
    note = "\n".join([summary, *_caveats(at, result), "Approve to put this into your working tree, uncommitted."])
    request = Approval(kind="tool", goal=run.spec.goal, tool=APPLY_TOOL, arguments=arguments, note=note)
    decision = await (at / "consent").ask(request)
    if decision.decision != "approve":
        return f"The changes were not applied, and are in {PATCH_FILE}."

    async def apply(step: Step) -> Notice:
        step.inputs = dump(arguments)
        try:
            await run.repository.apply(changes)
        except ToolError as error:
            raise Failure(NOT_APPLIED, f"{error} The changes are in {PATCH_FILE}.") from None
        return Notice(text="The changes were applied to the working tree.")

    try:
        return (await at.step("apply", Notice, apply)).text
    except Failure as failure:
        result.gaps.append(at.task.gap(failure.code, str(failure)))
        return str(failure)


def _caveats(at: Place, result: Result) -> list[str]:
    """What a person should know before they decide."""
    assert at.run.spec.repository
    command = at.run.spec.repository.check
    lines = []
    if not command:
        lines.append("No check was given, so the changes are untested.")
    elif not any(gap.code in NOT_PASSED for gap in result.gaps):
        lines.append(f"The check passes: {command}")
    lines += [f"Gap: {shorten(gap.reason, LONGEST_GAP_NOTED)}" for gap in result.gaps[:MOST_GAPS_NOTED]]
    if len(result.gaps) > MOST_GAPS_NOTED:
        lines.append(f"There are {len(result.gaps) - MOST_GAPS_NOTED} more gaps.")
    return lines
