"""Doing a task in one piece: by a model with tools, by one tool call, by an outside agent, or by a person."""

from roma_engine.calls.tool import use_tool
from roma_engine.errors import Failure
from roma_engine.loop import votes
from roma_engine.loop.agent_leaf import AgentLeaf
from roma_engine.loop.node import Node
from roma_engine.loop.patches import with_patch
from roma_engine.roles.conform import conform
from roma_engine.runtime.run import Leaf, Place
from roma_engine.text.strings import shorten
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Approval, Brief, Result, Subtask

EXCERPT_CHARACTERS = 2000  # Of an input that a person is shown, and of a tool's error in a gap.


async def execute(node: Node) -> Result:
    if node.prepared and node.round == 1:
        return node.prepared
    task = node.task
    at = node.at("execute")
    if task.subtask.votes == 1:
        return await attempt(at, node.brief())

    async def one_vote(name: str) -> dict[str, Result]:
        try:
            return {task.id: await attempt(at / name, node.brief())}
        except Failure as failure:
            return {task.id: task.failure(failure.code, str(failure))}

    results = await votes.poll(node.run, {task.id: task}, task.subtask.votes, one_vote)
    return results[task.id]


async def attempt(at: Place, brief: Brief) -> Result:
    return await with_patch(at, brief, _perform_and_conform)


async def _perform_and_conform(at: Place, brief: Brief) -> Result:
    return await conform(at, await perform(at, brief))


async def perform(at: Place, brief: Brief) -> Result:
    """Have the task's kind of leaf do it, in this process or on a worker."""
    if at.run.spec.is_for_agent(at.task.subtask):  # Its session cannot move, so it stays with the run's owner.
        return await AgentLeaf().perform(at, brief)
    if at.run.workers and _suits_a_worker(at):
        return await at.run.workers.perform(at, brief)
    return await leaf_for(at.task.subtask).perform(at, brief)


def leaf_for(subtask: Subtask) -> Leaf:
    if subtask.asks_person:
        return PersonLeaf()
    if subtask.arguments is not None:
        return CallLeaf()
    return ModelLeaf()


def _suits_a_worker(at: Place) -> bool:
    """A worker could only hand back a question for a person or a request for the host."""
    subtask = at.task.subtask
    if subtask.uses_model:
        return not at.run.is_hosted(subtask.kind, "executor")
    return not subtask.asks_person


class ModelLeaf:
    async def perform(self, at: Place, brief: Brief) -> Result:
        return await at.run.roles.execute(at, brief)


class PersonLeaf:
    async def perform(self, at: Place, brief: Brief) -> Result:
        task = at.task
        known = "\n\n".join(f"{found.goal}\n{shorten(found.result.text, EXCERPT_CHARACTERS)}" for found in task.inputs)
        question = Approval(kind="question", goal=task.goal, note=known or None, output_schema=task.output_schema)
        decision = await (at / "question").ask(question)
        if decision.decision != "approve":
            raise Failure("rejected", f"The person did not answer. {decision.feedback}".strip())
        return Result(text=decision.result or "", feedback=decision.feedback)


class CallLeaf:
    """One tool call whose arguments are in the plan, with no model."""

    async def perform(self, at: Place, brief: Brief) -> Result:
        task = at.task
        toolbox = at.run.toolbox
        executor = task.subtask.executors[0]
        tools = await toolbox.find(executor)
        if not tools and not (at / "call").has_begun():
            raise Failure("tool_error", toolbox.complaint(executor))
        name = next(iter(tools), executor)
        if name == "code__run":  # A program may call the tools that its parent may.
            tools = await toolbox.select(task.within, "code") | tools

        outcome = await use_tool(at / "call", name, task.subtask.arguments or {}, tools)
        if outcome.refused:
            raise Failure("rejected", shorten(outcome.text, EXCERPT_CHARACTERS))
        if outcome.is_error:
            code = next((gap.code for gap in outcome.gaps if gap.code in LIMIT_CODES), "tool_error")
            raise Failure(code, shorten(outcome.text, EXCERPT_CHARACTERS))
        return Result(
            text=outcome.text,
            data=outcome.data if task.output_schema else None,
            items=outcome.items if task.is_list else None,
            listed_by_code=task.is_list and not outcome.cites,
            raw=not outcome.cites,
            sources=outcome.sources,
            gaps=task.adopt(outcome.gaps),
        )
