"""Asking whether a task can be done in one piece."""

from roma_engine.errors import Failure
from roma_engine.loop.node import Node
from roma_engine.values.spec import LIMIT_CODES


async def atomize(node: Node) -> bool:
    """True if the atomizer says that no plan is needed. False leaves the question to the plan's source."""
    if not _needs_atomizer(node):
        return False
    try:
        return await node.run.roles.atomize(node.at("plan/atomize"), node.brief())
    except Failure as failure:
        if failure.code in LIMIT_CODES:
            raise
        node.atomizer_fault = str(failure)
        return True


def is_marked_atomic(node: Node) -> bool:
    """Whether the parent's planner has already said so, and the settings trust it."""
    return node.task.subtask.atomic and node.run.spec.atomizer == "auto"


def _needs_atomizer(node: Node) -> bool:
    run = node.run
    if node.retry or is_marked_atomic(node) or not run.may_split(node.task) or run.nodes_left <= 0:
        return False
    if node.is_root and (run.spec.must_plan or run.spec.subtasks is not None):
        return False
    if node.at("plan").is_done or node.at("plan/draft").is_done:
        return False  # It was decided before a resume.
    # Each request to a host is a round trip, so there the planner's reply doubles as the atomizer's.
    return not (run.is_hosted("atomizer") and run.is_hosted("planner"))
