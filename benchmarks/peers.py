"""Two peers that make the calls that our server made: bare asyncio with LiteLLM, and LangGraph with SQLite."""

import asyncio
import operator
import os
import tempfile
from typing import Annotated, TypedDict

os.environ |= {"LITELLM_OFFLINE_MODE": "true", "LITELLM_MODE": "PRODUCTION", "LANGSMITH_TRACING": "false"}

import litellm
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

litellm.suppress_debug_info = True


class Replay:
    """The logged calls of one of our runs: those before the leaves, one for each leaf, and those after."""

    def __init__(self, url, calls, subtasks, slots):
        self.url, self.subtasks, self.slots = url, subtasks, asyncio.Semaphore(slots)
        self.before = [call for call in calls if call["role"] in ("atomizer", "planner")]
        self.leaves = {call["task"]: call for call in calls if call["role"] == "executor"}
        *self.notes, self.answer = [call for call in calls if call["role"] == "aggregator"]

    async def call(self, logged):
        async with self.slots:
            options = {"api_base": f"{self.url}/v1", "api_key": "none", "max_retries": 0}
            response = await litellm.acompletion(f"openai/{logged['role']}", logged["messages"], **options)
        return response.choices[0].message.content

    async def plan(self, state=None):
        return {"results": [await self.call(logged) for logged in self.before]}

    async def leaf(self, subtask):
        return {"results": [await self.call(self.leaves[subtask["goal"]])]}

    async def aggregate(self, state=None):
        await asyncio.gather(*map(self.call, self.notes))
        return {"results": [await self.call(self.answer)]}


async def floor(replay):
    """Independent leaves, with no journal and no checks."""
    await replay.plan()
    await asyncio.gather(*map(replay.leaf, replay.subtasks))
    await replay.aggregate()


class State(TypedDict):
    results: Annotated[list, operator.add]


async def langgraph(replay):
    """Independent leaves fan out by Send. With dependencies, each leaf is a node that waits for its own."""
    graph = (
        StateGraph(State).add_node("plan", replay.plan).add_node("aggregate", replay.aggregate).add_edge(START, "plan")
    )
    if any(subtask.get("depends_on") for subtask in replay.subtasks):
        for subtask in replay.subtasks:

            async def leaf(state, subtask=subtask):
                return await replay.leaf(subtask)

            graph.add_node(subtask["id"], leaf)
        for subtask in replay.subtasks:
            graph.add_edge(subtask["depends_on"] or "plan", subtask["id"])
        graph.add_edge([subtask["id"] for subtask in replay.subtasks], "aggregate")
    else:
        graph.add_node("leaf", replay.leaf).add_edge("leaf", "aggregate")
        graph.add_conditional_edges("plan", lambda state: [Send("leaf", subtask) for subtask in replay.subtasks])
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncSqliteSaver.from_conn_string(f"{folder}/graph.db") as saver:
            await graph.compile(checkpointer=saver).ainvoke({"results": []}, {"configurable": {"thread_id": "1"}})
