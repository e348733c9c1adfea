"""A tool that runs nested agents one after another is never offered the same money twice."""

import pytest

from roma_engine import Tool, ToolContext, Toolkit, Usage
from tests.harness import inside


@pytest.mark.parametrize("rest", [False, True], ids=["a share", "the rest"])
async def test_what_one_agent_spent_is_not_offered_to_the_next(home, rest):
    offers = []

    async def delegate(context: ToolContext) -> str:
        """Run two agents."""
        await context.reserve()
        for agent in ("first", "second"):
            await context.reserve(rest=rest)  # A call that is resumed reserves again, as this does.
            offers.append(context.remaining["max_cost_usd"])
            await context.save_handle(agent)
            await context.spend(Usage(model_calls=1, cost_usd=0.25))
        return "done"

    subtask = {"id": "a", "goal": "a", "executors": ["kit__delegate"], "arguments": {}}
    async with inside(lambda call: None, toolkits=[Toolkit("kit", "Tools.", [Tool.of(delegate)])]) as host:
        result = await host.solve(goal="root", subtasks=[subtask], max_cost_usd=1)
    assert result["status"] == "completed"
    assert offers[1] == pytest.approx(offers[0] - 0.25)
