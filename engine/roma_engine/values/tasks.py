"""The values that flow through a tree: plans, tasks, results and what people say about them."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from roma_engine.errors import unknown
from roma_engine.values.patches import Change, View

Kind = Literal["think", "write", "search", "code"]
Combine = Literal["synthesize", "concat", "last", "count"]
HUMAN = "human"
SQL_TOOL = "data__query"
READ_TOOL = "files__read"
LONGEST_GOAL = 200_000


class Strict(BaseModel):
    """A model for what people write: an unknown key is an error that names the nearest one."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(unknown("key", str(key), cls.model_fields))
        return data


class Usage(BaseModel):
    """What was spent. `cost_usd` leaves out the `unpriced_calls`."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float = 0.0
    unpriced_calls: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def add(self, other: "Usage") -> None:
        for name, amount in other.__dict__.items():
            self.__dict__[name] += amount


class Source(BaseModel):
    """A place that evidence came from."""

    uri: str
    title: str = ""
    node_id: str = ""
    origin: Literal["tool", "host"] = "tool"
    page_count: int = Field(default=0, exclude_if=lambda count: not count)  # Of a PDF or of slides.


class Gap(BaseModel):
    """Something that the answer lacks, and why."""

    node_id: str
    goal: str
    code: str
    reason: str


class Item(BaseModel):
    """One of the things that a `for_each` is done for."""

    name: str = Field(description="What tables and gaps call it.")
    value: JsonValue = Field(default=None, description="What `{item}` stands for. An object's keys are its fields.")
    fields: dict[str, JsonValue] = Field(default_factory=dict, description="More fields, for `{item.FIELD}`.")
    content: str | None = Field(default=None, description="The text that is put into its leaf's prompt.")
    image: str = Field(default="", description="A workspace file that is shown with the content.")
    error: str = Field(default="", description="Why it could not be read.")
    is_partial: bool = Field(default=False, description="Its content lacks a part that could not be read.")


class Subtask(Strict):
    """One entry of a plan."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1, max_length=200)
    goal: str = Field(min_length=1, max_length=LONGEST_GOAL)
    kind: Kind = "think"
    depends_on: list[str] = Field(default_factory=list)
    atomic: bool = False
    executors: list[str] = Field(default_factory=list)
    arguments: dict[str, Any] | None = None
    for_each: str | None = None
    output_schema: dict[str, Any] | None = None
    batch: int = Field(default=1, ge=1, le=1000)
    votes: int = Field(default=1, ge=1, le=25)
    review: bool = False

    @model_validator(mode="after")
    def _depend_on_the_list(self) -> Self:
        needs = [*self.depends_on, self.for_each] if self.for_each else self.depends_on
        self.depends_on = list(dict.fromkeys(needs))
        return self

    def result_schema(self, *, is_list: bool) -> dict[str, Any] | None:
        """What the node's own result must satisfy. A for_each's `output_schema` is for each of its items."""
        if self.output_schema is not None and not self.for_each:
            return self.output_schema
        return {"type": "array"} if is_list else None

    @property
    def asks_person(self) -> bool:
        return self.executors == [HUMAN]

    @property
    def uses_model(self) -> bool:
        return self.arguments is None and not self.asks_person


class Plan(BaseModel):
    """How a task is split. With no subtasks, it is done in one piece, and `note` may say why."""

    subtasks: list[Subtask] = Field(default_factory=list)
    combine: Combine = "synthesize"
    feedback: str = ""
    note: str = ""
    first: int = Field(default=1, description="The number that ends the first subtask's node id.")
    gaps: list[Gap] = Field(default_factory=list)
    listed: int | None = Field(default=None, description="Of a for_each: how many items its list has.")


class Patch(BaseModel):
    """What one leaf changed in the run's repository, with what it takes to ask that leaf again."""

    id: str
    node_id: str
    subtask: Subtask
    feedback: tuple[str, ...] = ()
    item: str = Field(default="", description="The file that was the leaf's item.")
    files: dict[str, Change] = Field(default_factory=dict)
    diff: str = Field(default="", description="For people and prompts. It may be cut.")
    redone: int = Field(default=0, description="How often it was made again, because it conflicted.")


class Result(BaseModel):
    """What a node came to. A mark `[n]` in the text cites `sources[n - 1]`."""

    text: str = ""
    data: JsonValue = None
    failed: bool = False
    raw: bool = Field(default=False, description="The text is a tool's own output, which no model has read.")
    joined: bool = Field(default=False, description="The text is several results, one after another.")
    gaps: list[Gap] = Field(default_factory=list)
    sources: list[Source] = Field(default_factory=list)
    verified: bool | None = None
    verified_by: str | None = None
    feedback: str = ""
    corrections: list[str] = Field(default_factory=list, description="What people changed in it, for those above.")
    table: str = Field(default="", description="The name under which SQL finds `data`'s rows.")
    items: list[Item] | None = Field(default=None, description="For a for_each over this result.")
    listed_by_code: bool = Field(default=False, description="It is a list that no model made.")
    patches: list[Patch] = Field(default_factory=list, description="Its changes to the repository, in order.")

    @property
    def status(self) -> str:
        if self.failed:
            return "skipped" if [gap.code for gap in self.gaps] == ["skipped"] else "failed"
        return "partial" if self.gaps or self.verified is False else "completed"


class Finding(BaseModel):
    """A finished node, as other nodes see it."""

    key: str
    goal: str
    kind: Kind = "think"
    result: Result
    subtask: Subtask | None = Field(default=None, exclude=True)
    node_id: str = ""
    follows: tuple[str, ...] = Field(default=(), exclude=True, description="As its task's.")


class Task(BaseModel):
    """A node, with everything that it may see of the tree."""

    id: str
    subtask: Subtask
    depth: int = 0
    ancestors: tuple[str, ...] = ()
    feedback: tuple[str, ...] = ()
    inputs: tuple[Finding, ...] = ()
    output_schema: dict[str, Any] | None = None
    within: tuple[str, ...] = Field(default=(), description="The parent's executors, if it names any.")
    items: dict[str, Item] = Field(default_factory=dict, description="For the prompt, by id. Several are a batch.")
    is_list: bool = Field(default=False, description="A sibling is done for each item of its result.")
    basis: str = Field(default="", description="A digest of the context, ancestors and inputs, for its fingerprint.")
    follows: tuple[str, ...] = Field(default=(), description="The nodes that it waited for, directly or not.")
    view: View = Field(default_factory=dict, description="What it sees of the repository.")
    is_repair: bool = False
    rank: int = Field(default=0, description="How many nodes must still run after this one, in the longest chain.")

    @property
    def goal(self) -> str:
        return self.subtask.goal

    @property
    def uses_model(self) -> bool:
        return self.subtask.uses_model and not self.subtask.for_each

    @property
    def listed(self) -> Finding:
        """The dependency that `for_each` names. An ancestor's may have the same id, and comes earlier."""
        return next(found for found in reversed(self.inputs) if found.key == self.subtask.for_each)

    def steered(self, feedback: str) -> "Task":
        """This task with a person's feedback, which the nodes below it inherit."""
        return self.model_copy(update={"feedback": (*self.feedback, feedback)}) if feedback else self

    def child(self, node_id: str, subtask: Subtask, needs: Sequence[Finding]) -> "Task":
        """A child sees its ancestors' goals and feedback, and the results of its own and their dependencies."""
        if not subtask.executors:
            subtask = subtask.model_copy(update={"executors": self.subtask.executors})
        follows = list(self.follows)
        for found in needs:
            follows += [*found.follows, found.node_id]
        return Task(
            id=node_id,
            subtask=subtask,
            depth=self.depth + 1,
            ancestors=(*self.ancestors, self.goal),
            feedback=self.feedback,
            within=tuple(self.subtask.executors),
            inputs=(*self.inputs, *needs),
            follows=tuple(dict.fromkeys(follows)),
            view=self.view,
        )

    def adopt(self, gaps: Sequence[Gap]) -> list[Gap]:
        """A nested agent's gaps as this node's, since its node ids mean nothing in this tree."""
        return [gap.model_copy(update={"node_id": self.id}) for gap in gaps]

    def gap(self, code: str, reason: str) -> Gap:
        return Gap(node_id=self.id, goal=self.goal, code=code, reason=reason)

    def failure(self, code: str, reason: str) -> Result:
        return Result(failed=True, gaps=[self.gap(code, reason)])


class Brief(BaseModel):
    """What a role is given: the task, its finished subtasks, and what was wrong with the last attempt."""

    task: Task
    findings: dict[str, Finding] = Field(default_factory=dict)
    combine: Combine = "synthesize"
    children: int = Field(default=0, description="How many child ids are taken, replaced subtasks included.")
    gaps: list[Gap] = Field(default_factory=list, description="What the plans had to leave out.")
    attempt: Result | None = None
    objection: str = ""
    evidence: str = Field(default="", description="For the verifier: what the cited sources say.")
    deliverables: dict[str, str] = Field(default_factory=dict, description="For the verifier: the files made.")
    changes: str = Field(default="", description="For the verifier: the check's verdict, and the diff.")
    by_person: bool = False
    repairs: int = 0


class Override(BaseModel):
    """What a rerun changes at one node."""

    goal: str | None = None
    result: str | None = None
    feedback: str = ""
    sampled: bool = Field(default=False, description="A person approved its sample in an earlier run.")


class Notice(BaseModel):
    """Something that the caller should know, although nothing is missing."""

    text: str


class Verdict(BaseModel):
    """What the verifier thinks of a result."""

    ok: bool
    feedback: str = ""
    by: str = ""


class Approval(BaseModel):
    """A question for a person. For the kind `question`, `goal` is the question."""

    kind: Literal["plan", "result", "tool", "retry", "question"]
    goal: str
    subtasks: list[Subtask] | None = None
    result: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    note: str | None = None
    output_schema: dict[str, Any] | None = Field(
        default=None, description="What a supplied `result` must satisfy, as JSON."
    )
    existing: list[str] | None = Field(
        default=None, description="Ids of finished subtasks that a repair may depend on."
    )
    estimate: dict[str, Any] | None = None
    rows: list[dict[str, Any]] | None = Field(
        default=None, description="A for_each's rows so far. Such a plan approval has no subtasks to edit."
    )


class Decision(BaseModel):
    """A person's reply to an approval."""

    decision: Literal["approve", "revise", "reject"] = "approve"
    subtasks: list[Subtask] | None = None
    result: str | None = None
    feedback: str = ""
