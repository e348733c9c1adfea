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
        "Like solve, but first stops with a plan and a cost estimate for the user to approve.",
    ),
    "approve": Verb(
        arguments.Approve,
        "Decide an approval",
        "Pass on the user's decision on pending approvals, only after the user has decided. approve goes on, revise "
        "does it again with feedback, and reject gives that part up (at the root, the run).",
    ),
    "respond": Verb(
        arguments.Respond,
        "Answer requests",
        "Answer a run's requests (status needs_input), all in one call. Each text is your whole reply to that prompt, "
        "in the form that it asks for.",
    ),
    "work": Verb(
        arguments.Work,
        "Work on a run",
        "For a subagent: hand in answers, as with respond, and claim a run's next requests. Follow `next`.",
    ),
    "steer": Verb(
        arguments.Steer,
        "Steer a live run",
        "Pass on the user's guidance to a run that has not ended. Every request not yet made includes it.",
    ),
    "get_trace": Verb(
        arguments.GetTrace,
        "Read a trace",
        "See why a run answered as it did. With no arguments: recent runs. With run_id: its nodes. With node_id too: "
        "that node's whole result, and each step's inputs and outputs.",
    ),
    "cancel": Verb(arguments.Cancel, "Cancel a run", "Stop a run. What it has finished is kept."),
    "rerun": Verb(
        arguments.Rerun,
        "Redo part of a run",
        "Start a new run from an earlier one, with one node redone or corrected. Only what depends on that node is "
        "paid for again.",
    ),
    "describe": Verb(
        arguments.Describe,
        "Describe the set-up",
        "List the models, profiles, recipes, limits, readable folders, executors and tools.",
    ),
}
_SUBTASK_DESCRIPTIONS = {
    "id": "Unique in the plan.",
    "depends_on": "Ids of the subtasks whose results it needs.",
    "atomic": "Simple: do not split it.",
    "executors": 'Toolkits, servers or tools it may use, one agent, or ["human"].',
    "arguments": "With one tool in executors: make that call, with no model.",
    "for_each": "Id of a subtask that yields a list, such as a call of files__items {path, by: file|page|row|chunk}. "
    "Done for each item; fills {item}, {item.name}.",
    "output_schema": "JSON Schema of its result, or each item's: then it yields ID.csv, and table ID for data__query.",
    "batch": "Items for one model call.",
    "votes": "Answers for each item; the majority stands.",
    "review": "Stop for the user here.",
}


def input_schema(model: type[arguments.Arguments]) -> dict[str, Any]:
    """The JSON Schema of a verb's arguments, in the small subset that every host accepts.

    The tool list takes room in every conversation, so what `solve` describes is not described again.
    """
    schema = simplify(model.model_json_schema())
    schema.pop("description", None)
    fields = schema["properties"]
    _drop_empty_defaults(fields)
    for name, field in fields.items():
        is_repeated = model is arguments.Plan or name == "wait_seconds"
        if is_repeated and model is not arguments.Solve:
            field.pop("description", None)
    if "subtasks" in fields:
        subtask = fields["subtasks"]["items"]
        del subtask["description"]
        _drop_empty_defaults(subtask["properties"])
        if model is arguments.Solve:
            for name, description in _SUBTASK_DESCRIPTIONS.items():
                subtask["properties"][name]["description"] = description
        else:
            subtask["properties"] = {name: _only_type(field) for name, field in subtask["properties"].items()}
    return schema


def _drop_empty_defaults(fields: dict[str, Any]) -> None:
    for field in fields.values():
        if field.get("default") in ("", False):
            del field["default"]


def _only_type(field: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in field.items() if key in ("type", "items", "enum")}
