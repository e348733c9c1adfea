"""What each node sees of the repository, and the patches that it hands up."""

from roma_engine.calls.check import check_untouched_tree
from roma_engine.loop.node import Node
from roma_engine.loop.repository.merge import merge, patches_of
from roma_engine.values.tasks import Result


async def open_view(node: Node) -> None:
    """Give the task its view for this round: its parent's, its dependencies' patches, and its own earlier rounds'."""
    if not node.run.spec.repository:
        return
    if node.is_root:
        await check_untouched_tree(node.run)
    if node.start_view is None:
        given = await merge(node.at("view"), node, node.task.view, patches_of(node.builds_on))
        node.start_view = given.view
        # What was made again here goes up with this node's result, in place of the patch that conflicted.
        known = {(patch.id, patch.redone) for patch in patches_of(node.builds_on)}
        node.patches = [patch for patch in given.patches if (patch.id, patch.redone) not in known]
        node.view_gaps = given.gaps
    earlier = await merge(node.at("earlier"), node, node.start_view, _earlier_rounds(node).patches)
    node.task = node.task.model_copy(update={"view": earlier.view})


async def merge_patches(node: Node, result: Result) -> Result:
    """The result with all that the node and those below it have changed."""
    if not node.run.spec.repository or result.failed:
        return result
    assert node.start_view is not None
    new = patches_of(node.findings.values()) if node.is_split else result.patches
    merged = await merge(node.at("merge"), node, node.start_view, [*_earlier_rounds(node).patches, *new])
    gaps = [*result.gaps, *node.view_gaps, *merged.gaps]
    return result.model_copy(update={"patches": [*node.patches, *merged.patches], "gaps": gaps})


def _earlier_rounds(node: Node) -> Result:
    """A later round builds on the one before. Only a for_each starts its items afresh."""
    if node.retry is None or node.task.subtask.for_each:
        return Result()
    return Result(patches=node.retry.attempt.patches[len(node.patches) :])
