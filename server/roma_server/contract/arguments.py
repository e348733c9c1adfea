"""What each verb takes, on every face. The descriptions are written for a calling model."""

import json
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from roma_engine import Strict, Subtask
from roma_engine.support.json_values import TOO_DEEP, is_too_deep
from roma_engine.text.strings import scrub
from roma_engine.text.validation import check_schema
from roma_engine.values.spec import Review
from roma_engine.values.tasks import Combine

LONGEST_GOAL = 200_000
LONGEST_GUIDANCE = 20_000  # Every later request holds it.
LONGEST_TEXT = 3_000_000


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be empty")
    return text


def _valid_schema(schema: dict[str, Any]) -> dict[str, Any]:
    problem = check_schema(schema)
    if problem:
        raise ValueError(f"it is not a usable JSON Schema: {problem}")
    return schema


Id = Annotated[str, Field(max_length=500, pattern=r"^[^\x00]*$")]
Command = Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")]
Goal = Annotated[str, Field(max_length=LONGEST_GOAL), AfterValidator(_not_blank)]
Text = Annotated[str, Field(max_length=LONGEST_TEXT)]
Schema = Annotated[dict[str, Any], AfterValidator(_valid_schema)]


class Arguments(Strict):
    """Hosts send lists as JSON text, objects where text is wanted, and null for what they leave out."""

    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _as_declared(cls, data: Any) -> Any:
        _refuse_too_deep(data)
        data = _coerce_fields(scrub(data), cls)
        if isinstance(data, dict) and isinstance(data.get("subtasks"), list):
            data["subtasks"] = [_coerce_fields(entry, Subtask) for entry in data["subtasks"]]
        _refuse_too_deep(data)  # What came as text has been parsed since.
        return data


def _refuse_too_deep(data: Any) -> None:
    if is_too_deep(data):
        raise ValueError(f"an argument {TOO_DEEP}; flatten it")


def _coerce_fields(data: Any, model: type[Strict]) -> Any:
    """Bring each value to its field's type, and drop nulls so that defaults apply."""
    if not isinstance(data, dict):
        return data
    coerced = {}
    for name, value in data.items():
        field = model.model_fields.get(name)
        if field is None:
            coerced[name] = value  # Validation will refuse it, and name the nearest field.
        elif value is not None:
            coerced[name] = _coerce(value, _accepted_types(field.annotation))
    return coerced


def _coerce(value: Any, accepted: set[type]) -> Any:
    if isinstance(value, str) and accepted & {list, dict}:
        try:
            value = _parse_container(value)
        except (ValueError, RecursionError):
            return value
    if list in accepted and not isinstance(value, list):
        return [] if value is None else [value]
    if str in accepted and isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return value


def _parse_container(text: str) -> Any:
    """Text that was sent for a list or an object: JSON, a lone item, or blank for nothing."""
    stripped = text.strip()
    if stripped.startswith(("[", "{")):
        return json.loads(text)
    return stripped or None


def _accepted_types(annotation: Any) -> set[type]:
    """Which of list, dict and str an annotation allows, looking inside unions and Annotated."""
    origin = get_origin(annotation) or annotation
    if origin in (list, dict, str):
        return {origin}
    accepted: set[type] = set()
    for inner in get_args(annotation):
        accepted |= _accepted_types(inner)
    return accepted


class Waiting(Arguments):
    wait_seconds: float = Field(default=45, ge=0, description="For this call. The run goes on after it.")


class Plan(Waiting):
    goal: Goal | None = Field(
        default=None, description="The whole job, self-contained: the agents see nothing of your chat."
    )
    context: Text = Field(default="", description="Background, constraints and source text for every agent.")
    files: list[Id] = Field(
        default_factory=list,
        max_length=200,
        description="Files, folders or globs, in the open project or roots (see describe).",
    )
    subtasks: list[Subtask] = Field(default_factory=list, description="Your own plan, in place of the planner's.")
    combine: Combine | None = Field(
        default=None, description="Your subtasks' answer: by a model (default), joined, the last, or label counts."
    )
    sample: int | None = Field(
        default=None, ge=1, description="Each for_each does this many items, then asks, showing rows and a forecast."
    )
    recipe: Id | None = Field(
        default=None, description="A saved plan that describe lists, such as extract. Needs no goal."
    )
    parameters: dict[str, Any] = Field(default_factory=dict, description="The recipe's, by name.")
    repository: Id | None = Field(
        default=None, description="A git repository to change, by one patch that the user approves."
    )
    check: Command | None = Field(default=None, description="The shell command that must then pass, such as pytest -q.")
    from_run: Id | None = Field(default=None, description="An earlier run whose results and files to build on.")
    review: list[Review] = Field(
        default_factory=list,
        description="Where to stop for the user: the root's plan, all plans, every result, the answer.",
    )
    profile: Id | None = Field(
        default=None, description="search (cited research), write (long texts), crypto, or one that describe lists."
    )
    max_depth: int | None = Field(default=None, ge=0, description="Levels of splitting, within the limit.")
    max_cost_usd: float | None = Field(default=None, ge=0, description="Can only lower the operator's limit.")
    output_schema: Schema | None = Field(
        default=None, description="JSON Schema of the answer, which then comes as data."
    )
    delegate: bool = Field(default=False, description="For big jobs: your subagents answer the requests, with work.")
    detach: bool = Field(default=False, description="Go on after this server has ended. Also with run_id.")
    request_id: Id | None = Field(default=None, description="Any unique text. Repeating it returns the same run.")
    run_id: Id | None = Field(default=None, description="In place of a goal: wait for or resume this run.")


class Solve(Plan):
    pass


class Approve(Waiting):
    run_id: Id
    approval_ids: list[Id] = Field(
        default_factory=list, max_length=1000, description="Ids from approvals. All get the same decision."
    )
    decision: Literal["approve", "revise", "reject"] = "approve"
    subtasks: list[Subtask] = Field(default_factory=list, description="With approve: the edited plan, whole.")
    result: Text | None = Field(
        default=None, description="With approve: the edited result, or the answer to a question."
    )
    feedback: Text = Field(
        default="", description="With revise: what to change. With approve: guidance for the work below."
    )


class HostSource(Arguments):
    uri: str = Field(min_length=1, max_length=2000)
    title: str = Field(default="", max_length=1000)

    @model_validator(mode="before")
    @classmethod
    def _accept_url_or_text(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {"uri" if key == "url" else key: value for key, value in data.items()}
        if isinstance(data, str):
            return {"uri": data}
        return data


class Answer(Arguments):
    id: Id
    text: Text
    sources: list[HostSource] = Field(default_factory=list, max_length=200, description="What you really consulted.")


class Respond(Waiting):
    run_id: Id
    answers: list[Answer] = Field(min_length=1, max_length=1000)


class Work(Arguments):
    run_id: Id
    worker: Id | None = Field(default=None, description="From your first call's result.")
    answers: list[Answer] = Field(default_factory=list, max_length=1000)
    limit: int = Field(default=1, ge=0, le=50, description="Requests to claim; 0 to leave.")


class Steer(Arguments):
    run_id: Id
    feedback: Annotated[str, Field(max_length=LONGEST_GUIDANCE), AfterValidator(_not_blank)]
    node_id: Id | None = Field(default=None, description="Only for this subtree.")
    wait_seconds: float = Field(default=0, ge=0)


class Cancel(Arguments):
    run_id: Id


class Rerun(Waiting):
    run_id: Id
    node_id: Id | None = Field(default=None, description="The node to redo, such as 0.2. Default: the gaps.")
    goal: Goal | None = Field(default=None, description="A new goal for that node.")
    result: Text | None = Field(default=None, description="A corrected result for that node.")
    feedback: Text = Field(default="", description="Guidance for that node and those below it.")
    refresh: bool = Field(default=False, description="Read the files and lists again; redo only what changed.")
    unsteered: bool = Field(default=False, description="Redo what finished before a steer reached it.")
    context: Text | None = Field(default=None, description="Replaces the context. Without node_id, all is redone.")
    max_cost_usd: float | None = Field(default=None, ge=0, description="Default: the first run's.")
    request_id: Id | None = Field(default=None, description="Repeating it returns the same run.")


class GetTrace(Arguments):
    run_id: Id | None = None
    node_id: Id | None = Field(default=None, description="Such as 0 (the root) or 0.2.")
    format: Literal["json", "text", "mermaid"] = "json"
    cursor: Id | None = Field(default=None, description="A page's next_cursor.")
    query: Id | None = Field(default=None, description="Finds runs by words of their goal or answer.")


class Describe(Arguments):
    pass
