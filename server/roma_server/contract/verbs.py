"""The verbs that every face offers, as a calling model reads them."""

from typing import Any, NamedTuple

from roma_engine.text.schemas import simplify
from roma_server.contract import arguments


class Verb(NamedTuple):
    takes: type[arguments.Arguments]
    title: str
    description: str


VERBS: dict[str, Verb] = {
    "solve": Verb(
        arguments.Solve,
        "Solve a goal",
        "Hand a job with several parts to a tree of agents, and get a checked answer with sources and gaps. Give "
        "goal to start a run, or only run_id to wait for one or resume it. Then follow `next` in the result.",
    ),
    "plan": Verb(
        arguments.Plan,
        "Plan a goal",
        "Like solve, but stops with a plan and a cost estimate for the user to approve. Nothing runs until then.",
    ),
    "approve": Verb(
        arguments.Approve,
        "Pass on the user's decision",
        "Pass on the user's decision on pending approvals: a plan, a result, a tool call, a retry or a question. Call "
        "it only after the user has decided. approve goes on, revise does it again with feedback, and reject gives "
        "that part up (at the root, the run).",
    ),
    "respond": Verb(
        arguments.Respond,
        "Answer a run's requests",
        "Supply your answers to a run's requests, when its status is needs_input. Each text is your whole reply to "
        "that request's prompt, in the form that it asks for. Answer all that you can in one call.",
    ),
    "get_trace": Verb(
        arguments.GetTrace,
        "Read a trace",
        "See why a run answered as it did. With no arguments: recent runs. With run_id: its nodes. With node_id too: "
        "that node's whole result, and each step's inputs and outputs. Pass next_cursor as cursor for more.",
    ),
    "cancel": Verb(arguments.Cancel, "Cancel a run", "Stop a run. What it has finished is kept."),
    "rerun": Verb(
        arguments.Rerun,
        "Redo part of a run",
        "Start a new run from an earlier one, with one node redone or corrected. Only what depends on that node is "
        "paid for again. Without node_id, it redoes the gaps with a fresh budget.",
    ),
    "describe": Verb(
        arguments.Describe,
        "Describe the set-up",
        "List the models, profiles, limits, readable folders, and the executors with their tools and health.",
    ),
}
_SUBTASK_DESCRIPTIONS = {
    "id": "Unique in the plan.",
    "depends_on": "Ids of the subtasks whose results it needs.",
    "atomic": "Simple: do not split it.",
    "executors": 'Toolkits, servers or tools it may use, or ["human"].',
    "arguments": "With one tool in executors: make that call, with no model.",
    "for_each": "Id of a subtask that yields a list; fills {item}.",
    "review": "Stop for the user here.",
}


def input_schema(model: type[arguments.Arguments]) -> dict[str, Any]:
    """The JSON Schema of a verb's arguments, in the small subset that every host accepts."""
    schema = simplify(model.model_json_schema())
    schema.pop("description", None)
    fields = schema["properties"]
    for field in fields.values():
        if field.get("default") == "":
            del field["default"]
    if "subtasks" in fields:
        subtask = fields["subtasks"]["items"]
        del subtask["description"]
        for name, description in _SUBTASK_DESCRIPTIONS.items():
            subtask["properties"][name]["description"] = description
    return schema
