"""The check verifies the merged tree. If it fails, its output goes to the leaves whose files it names."""

from collections import defaultdict
from functools import partial

from roma_engine.calls.check import baseline, check_step
from roma_engine.errors import Failure
from roma_engine.loop.node import Node
from roma_engine.loop.repository import blame
from roma_engine.loop.repository.merge import CONFLICT, Merged, ask_again, merge
from roma_engine.roles.sections import instructions
from roma_engine.runtime.run import Place
from roma_engine.text.strings import tagged
from roma_engine.tools.repository import changes_between
from roma_engine.values.patches import CheckOutcome
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Gap, Patch, Result, Subtask

CHECK_FAILED = "check_failed"
FAILED_BEFORE = "check_failed_before"
UNCHECKED = "unchecked"
NOT_PASSED = (CHECK_FAILED, FAILED_BEFORE, UNCHECKED)
OUTPUT_IN_PROMPT = 12_000  # Characters.
OUTPUT_IN_GAP = 1_000
DIFF_FOR_VERIFIER = 30_000


def is_about_the_patch(gap: Gap) -> bool:
    """Such a gap stands whatever a person makes of the answer's words."""
    return gap.code in (*NOT_PASSED, CONFLICT)


async def check_and_repair(node: Node, result: Result) -> str:
    """Note the repairs and the check's verdict on the root's result. Returns what the verifier is to know."""
    run = node.run
    snapshot = run.spec.repository
    if not snapshot or not node.is_root:
        return ""
    tree = await merge(node.at("merge"), node, {}, result.patches)
    verdict = "There is no check."
    before = run.cached(baseline).outcome
    if before:
        try:
            verdict = await _check_until_it_passes(node, tree, before)
        except Failure as failure:
            verdict = "The changes are not checked, because the check did not finish."
            tree.gaps += [node.task.gap(failure.code, str(failure)), node.task.gap(UNCHECKED, verdict)]
    elif snapshot.check:
        verdict = "The changes are not checked, because a person refused the check."
        tree.gaps.append(node.task.gap(UNCHECKED, verdict))
    result.patches = tree.patches
    result.gaps = result.gaps + tree.gaps

    diff = await run.repository.diff(await changes_between(run.repository, {}, tree.view))
    diffs = "".join(patch.diff for patch in tree.patches)
    return f"{verdict}\n{diff.summary}\n{_ends_of(diffs, DIFF_FOR_VERIFIER)}"


async def _check_until_it_passes(node: Node, tree: Merged, before: CheckOutcome) -> str:
    """Add repairs to the tree, and a gap if the check fails in the end. Returns the verdict."""
    outcome = await check_step(node.at("check1"), tree.view) if tree.view else before
    idle: set[str] = set()  # The leaves that saw nothing to mend in this very output.
    for number in range(1, node.run.limits.max_repairs + 1):
        changed = _files_of(tree.patches)
        if outcome.passed:
            break
        if blame.is_as_before(before, outcome, changed) and not blame.may_be_the_job(
            outcome, node.task.goal, tree.view
        ):
            break
        at_fault = blame.files_at_fault(before, outcome, changed, with_callers=number > 1)
        concerned = _leaves_concerned(node, tree.patches, at_fault)
        leaves = {node_id: patches for node_id, patches in concerned.items() if node_id not in idle}
        view = dict(tree.view)
        await _repair(node.at(f"repair{number}"), node, tree, leaves, _objection(node, before, outcome))
        if tree.view == view:
            idle.update(leaves)
        else:
            idle.clear()
            outcome = await check_step(node.at(f"check{number + 1}"), tree.view)

    if outcome.passed:
        return "The check passes."
    if blame.is_as_before(before, outcome, _files_of(tree.patches)):
        code = FAILED_BEFORE
        verdict = (
            f"The check fails as it did on the untouched tree, and shows nothing new: it {outcome.ending}. "
            "If the job was to make it pass, the job is not done."
        )
    else:
        code = CHECK_FAILED
        verdict = f"The check fails with these changes: it {outcome.ending}."
    if outcome.output.strip():
        verdict += f" Its output ends:\n{outcome.output[-OUTPUT_IN_GAP:]}"
    else:
        verdict += " It printed nothing, so the cause is not known."
    tree.gaps.append(node.task.gap(code, verdict))
    return verdict


def _files_of(patches: list[Patch]) -> set[str]:
    return {path for patch in patches for path in (*patch.files, patch.item) if path}


def _objection(node: Node, before: CheckOutcome, outcome: CheckOutcome) -> str:
    lines = [instructions(node.run, "check_failed"), f"The check {outcome.ending}."]
    if not before.passed:
        lines.append("It failed on the untouched tree too. Mend only those failures that are part of the job.")
    return "\n".join([*lines, tagged("tool_output", _ends_of(outcome.output, OUTPUT_IN_PROMPT))])


async def _repair(at: Place, node: Node, tree: Merged, leaves: dict[str, list[Patch]], objection: str) -> None:
    results: dict[str, Result] = {}

    async def repair(node_id: str) -> None:
        *earlier, last = leaves[node_id]
        patches = [*earlier, last.model_copy(update={"subtask": _for_a_model(last.subtask)})]
        results[node_id] = await ask_again(at / f"leaf-{node_id}", node, tree.view, patches, objection)

    async with at.run.activity.branches() as start:
        for node_id in leaves:
            start(partial(repair, node_id))

    repairs = [patch for node_id in leaves for patch in results[node_id].patches if patch.files]
    merged = await merge(at, node, tree.view, repairs)
    tree.view = merged.view
    tree.patches += merged.patches
    tree.gaps += merged.gaps + _limits_met([results[node_id] for node_id in leaves])


def _leaves_concerned(node: Node, patches: list[Patch], at_fault: set[str]) -> dict[str, list[Patch]]:
    """Their patches, by node. If the output points to nobody, one leaf with the whole job looks into it."""
    by_leaf: dict[str, list[Patch]] = defaultdict(list)
    for patch in patches:
        by_leaf[patch.node_id].append(patch)
    if len(by_leaf) == 1:
        return by_leaf
    concerned = {node_id: own for node_id, own in by_leaf.items() if _files_of(own) & at_fault}
    if concerned:
        return concerned
    whole_job = Subtask(id="repair", goal=node.task.goal, executors=["repo"])
    return {
        node.task.id: [Patch(id="", node_id=node.task.id, subtask=whole_job, diff="".join(p.diff for p in patches))]
    }


def _for_a_model(subtask: Subtask) -> Subtask:
    """A tool call from the plan would only do the same again."""
    if subtask.uses_model:
        return subtask
    return Subtask(id=subtask.id, goal=subtask.goal, executors=["repo"])


def _limits_met(results: list[Result]) -> list[Gap]:
    """Other failures of a repair need no gap of their own, since the check then has the last word."""
    return [gap for result in results for gap in result.gaps if gap.code in LIMIT_CODES][:1]


def _ends_of(text: str, length: int) -> str:
    """Test runners sum up at the end, and compilers start with the cause."""
    if len(text) <= length:
        return text
    head = length // 3
    return f"{text[:head]}\n[{len(text) - length:,} characters left out]\n{text[head - length :]}"
