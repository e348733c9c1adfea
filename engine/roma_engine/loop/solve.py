"""ROMA's loop: atomize, plan, execute, aggregate and verify, recursively."""

from roma_engine.errors import Failure
from roma_engine.history import reuse
from roma_engine.loop.aggregate import aggregate
from roma_engine.loop.execute import execute
from roma_engine.loop.node import Node, settle
from roma_engine.loop.plan import atomize, make_plan
from roma_engine.loop.repository.deliver import deliver
from roma_engine.loop.repository.views import merge_patches, open_view
from roma_engine.loop.review import review
from roma_engine.loop.schedule import solve_subtasks
from roma_engine.loop.verify.judge import verify
from roma_engine.runtime.run import Run
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Result, Subtask, Task


async def solve(node: Node) -> Result:
    """A node's result. A failure is a result too, so it never costs a sibling its work."""
    while True:
        try:
            atomic = await atomize(node)
            plan = await make_plan(node, atomic=atomic)
            await open_view(node)  # Of the repository, if the run has one.
            await solve_subtasks(node, plan, solve)
            if node.is_split:
                result = await aggregate(node)
            else:
                result = await execute(node)
            result = await merge_patches(node, result)
        except Failure as failure:
            result = node.task.failure(failure.code, str(failure))

        judgement = await verify(node, result)
        judgement = await review(node, judgement)  # By a person, where the caller asked for that.
        if judgement.retry is None:
            return judgement.result
        node.start_round(judgement.retry)  # Finished subtasks are kept, and only what is missing is added.


async def solve_root(run: Run) -> Result:
    spec = run.spec
    task = Task(
        id=ROOT,
        subtask=Subtask(id="root", goal=spec.goal),
        inputs=tuple(spec.earlier),
        output_schema=spec.output_schema,
        basis=reuse.digest(spec.context, [reuse.digest_of_result(found.result) for found in spec.earlier]),
    )
    finding = await settle(Node(run, task), _solve_and_deliver)
    return finding.result


async def _solve_and_deliver(root: Node) -> Result:
    return await deliver(root, await solve(root))
