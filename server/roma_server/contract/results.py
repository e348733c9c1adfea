"""What the REST routes return, for the OpenAPI document. Fields may be added, so clients should ignore unknown ones."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from roma_engine.values.tasks import Approval, Gap, Source

Status = Literal[
    "running", "needs_approval", "needs_input", "interrupted", "completed", "partial", "failed", "cancelled"
]


class Refusal(BaseModel):
    error: str = Field(description="The cause, and what would be right.")


class Health(BaseModel):
    status: Literal["ok"]


class Progress(BaseModel):
    done: int
    total: int


class Usage(BaseModel):
    model_calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost_usd: float | None = Field(description="Null if a model has no known price.")
    seconds: float


class Summary(BaseModel):
    run_id: str
    status: Status
    progress: Progress
    usage: Usage


class Fault(BaseModel):
    code: str
    message: str


class Artifact(BaseModel):
    name: str
    path: str = Field(description="Where the file is on the server.")
    uri: str
    mime_type: str
    node_id: str


class Artifacts(BaseModel):
    artifacts: list[Artifact]


class PendingApproval(Approval):
    id: str
    node_id: str


class PendingRequest(BaseModel):
    id: str
    node_id: str
    role: str
    prompt: str


class Result(Summary):
    next: str = Field(description="What to do now.")
    answer: str | None
    data: Any = Field(description="The answer as JSON, valid against output_schema.")
    verified: bool | None
    verified_by: str | None
    error: Fault | None
    gaps: list[Gap]
    sources: list[Source]
    artifacts: list[Artifact]
    approvals: list[PendingApproval]
    requests: list[PendingRequest]
    omitted: int = Field(description="How many list items did not fit.")
    warnings: list[str]


class ListedRun(Summary):
    goal: str
    started_at: str


class RunList(BaseModel):
    runs: list[ListedRun]
    next_cursor: str | None


class Node(BaseModel):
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


class Step(BaseModel):
    path: str
    role: str
    state: str
    model: str | None
    started_at: str
    ended_at: str | None
    usage: Usage
    files: list[str]
    inputs: Any
    output: Any
    offset: int = Field(default=0, description="If present, inputs and output are pieces of JSON text from here on.")


class Trace(Summary):
    nodes: list[Node] = Field(default_factory=list, description="Without node_id.")
    node: Node | None = Field(default=None, description="With node_id, as are result and steps.")
    result: str | None = None
    steps: list[Step] = Field(default_factory=list)
    text: str = Field(default="", description="In place of the others, for the formats text and mermaid.")
    next_cursor: str | None
