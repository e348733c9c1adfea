"""What the verbs return, on every face. Fields may be added, so clients should ignore unknown ones.

The service builds these models, and the OpenAPI document is made from them. Fields are sent in the order given here.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from roma_engine.values.tasks import Approval, Gap, Source

Json = dict[str, Any]
Status = Literal[
    "running", "needs_approval", "needs_input", "interrupted", "completed", "partial", "failed", "cancelled"
]


class Output(BaseModel):
    # Validators are built on first use, which keeps the server's start quick.
    model_config = ConfigDict(defer_build=True)

    def as_json(self) -> Json:
        """The form that callers get. An optional field that was never set is left out."""
        return self.model_dump(exclude_unset=True)


class Refusal(Output):
    error: str = Field(description="The cause, and what would be right.")


class Health(Output):
    status: Literal["ok"]


class Progress(Output):
    done: int
    total: int


class Usage(Output):
    model_calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost_usd: float | None = Field(description="Null if a model has no known price.")
    seconds: float


class Summary(Output):
    run_id: str
    status: Status
    progress: Progress
    usage: Usage


class Fault(Output):
    code: str
    message: str


class ListedSource(Source):
    cited: bool = Field(description="The answer has its mark, address or file name. If not, it was only found.")


class Artifact(Output):
    name: str
    path: str = Field(description="Where the file is on the server.")
    uri: str
    mime_type: str
    node_id: str


class Artifacts(Output):
    artifacts: list[Artifact]


class Uploaded(Output):
    file: str = Field(description="What to put in a run's files.")
    bytes: int


class Pending(Output):
    id: str
    node_id: str


class PendingApproval(Approval, Pending):
    pass


class PendingRequest(Pending):
    role: str
    prompt: str


class Standing(Output):
    """What holds in place of a decision that came too late."""

    id: str | None = Field(description="The approval. Null if the run has had none.")
    decision: Literal["approve", "revise", "reject"] | None = Field(description="Null if nobody decided it.")
    message: str


class Result(Output):
    run_id: str
    status: Status
    next: str = Field(description="What to do now.")
    answer: str | None
    data: Any = Field(description="The answer as JSON, valid against output_schema.")
    verified: bool | None
    verified_by: str | None
    error: Fault | None
    gaps: list[Gap]
    sources: list[ListedSource]
    artifacts: list[Artifact]
    approvals: list[PendingApproval]
    requests: list[PendingRequest]
    omitted: int = Field(description="How many list items did not fit.")
    progress: Progress
    usage: Usage
    warnings: list[str]
    not_applied: list[Standing] = Field(default=[], description="Only from an approve whose decision was dropped.")


class Work(Output):
    run_id: str
    worker: str
    status: Status
    next: str = Field(description="Whether to answer, call again or stop.")
    shared: str = Field(description="The instructions, context and tools that this worker has not had yet.")
    requests: list[PendingRequest]


class ListedRun(Summary):
    goal: str
    started_at: str


class RunList(Output):
    runs: list[ListedRun]
    next_cursor: str | None


class Deleted(Output):
    run_id: str
    warnings: list[str] = Field(description="Where some of its text may remain, if anywhere.")


class Node(Output):
    id: str
    key: str
    goal: str
    kind: str
    status: Literal["pending", "running", "waiting", "stopped", "completed", "partial", "failed", "skipped"]
    depends_on: list[str]
    started_at: str | None
    ended_at: str | None
    usage: Usage
    note: str = ""
    answered_in: str = Field(default="", description="With node_id: the node that holds the call for its batch.")
    reused_from: str = Field(default="", description="With node_id: the RUN/NODE that paid for its result.")


class StepSummary(Output):
    path: str
    role: str
    state: str
    model: str | None
    started_at: str
    ended_at: str | None
    usage: Usage
    files: list[str]


class Step(StepSummary):
    offset: int = Field(default=0, description="If present, inputs and output are pieces of JSON text from here on.")
    inputs: Any
    output: Any


class TracePage(Output):
    nodes: list[Node] = Field(default_factory=list, description="Without node_id.")
    node: Node | None = Field(default=None, description="With node_id, as are result and steps.")
    result: str | None = None
    steps: list[Step] = Field(default_factory=list)
    text: str = Field(default="", description="In place of the others, for the formats text and mermaid.")
    next_cursor: str | None


class Trace(TracePage, Summary):
    pass


class Executor(Output):
    name: str
    health: str
    tools: list[str]
    tool_count: int = 0
    dropped: list[str] = []
    description: str = ""


class Identity(Output):
    name: str
    admin: bool
    quota: Any


class Recipe(Output):
    description: str
    parameters: dict[str, str] = Field(description="What each means, and its default if it has one.")
    error: str = Field(default="", description="Why its file cannot be used.")


class Description(Output):
    version: str
    home: str | None = Field(description="Null unless the caller is an admin.")
    models: dict[str, str]
    verify: str
    profiles: dict[str, str]
    recipes: dict[str, Recipe]
    limits: dict[str, int | float]
    roots: list[str]
    roots_note: str = Field(description="Why these folders can be read, and no others.")
    executors: list[Executor]
    omitted: int = Field(description="How many tools, executors or recipes did not fit.")
    identity: Identity | None = None
