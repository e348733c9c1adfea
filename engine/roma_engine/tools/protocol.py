"""What a toolkit is to the engine."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Protocol, get_args, get_type_hints

from pydantic import BaseModel, Field, JsonValue, ValidationError, create_model
from pydantic_core import to_json, to_jsonable_python

from roma_engine.errors import ToolError, explain
from roma_engine.tools.repository import Draft
from roma_engine.values.patches import Edit
from roma_engine.values.tasks import Approval, Decision, Gap, Item, Kind, Source, Strict, Usage

Effects = Literal["none", "workspace", "outside"]


class ToolResult(BaseModel):
    """What a call returned. The engine cuts a long `text` and lets the model read the rest."""

    text: str
    is_error: bool = False
    data: JsonValue = Field(default=None, description="The same content as a value, for programs, tables and for_each.")
    items: list[Item] | None = Field(default=None, description="For for_each, in place of `data`: items with content.")
    sources: list[Source] = Field(default_factory=list)
    images: list[str] = Field(default_factory=list, description="Workspace files for a model that can see.")
    cites: bool = Field(default=False, description="The text is a nested agent's, and `[n]` cites `sources[n - 1]`.")
    gaps: list[Gap] = Field(default_factory=list, description="What a nested agent could not do.")
    edit: Edit | None = Field(default=None, description="What the call changed in its leaf's draft.")


class ToolContext(Protocol):
    """The run, as one tool call sees it."""

    @property
    def id(self) -> str:
        """Unique to this call, and the same after a resume."""

    @property
    def folder(self) -> Path:
        """The run's workspace. Read it freely, but change it through `write` and `delete`, which are recorded."""

    @property
    def project(self) -> Sequence[Path]:
        """The folders that were open in the host as the run began. Never read their hidden or git-ignored files."""

    @property
    def draft(self) -> Draft | None:
        """The leaf's view of the run's repository, if the run has one."""

    @property
    def state(self) -> dict[str, Any]:
        """Shared by the run's calls until this process stops working on it. Key it by toolkit."""

    @property
    def tools(self) -> "Mapping[str, Tool]":
        """The leaf's other tools, by the names that `call` takes."""

    @property
    def sources(self) -> Sequence[Source]:
        """What [1], [2] and so on stand for in this call's arguments. Empty unless a model that cites wrote them."""

    @property
    def remaining(self) -> Mapping[str, float]:
        """What this call may spend on a nested agent: `max_tokens`, `max_cost_usd` and `max_seconds`.

        Other calls are told the same, unless this one has called `reserve`.
        """

    @property
    def depth(self) -> int:
        """How many other runs stand above this one in a chain of servers."""

    @property
    def traceparent(self) -> str:
        """This call's W3C trace context."""

    @property
    def mask(self) -> Callable[[str], str]:
        """Removes the run's secrets from a text, and keeps its line numbers. It can be pickled.

        The engine masks every result, but cannot recognise half of a secret. So mask a text before you cut it.
        """

    @property
    def handle(self) -> JsonValue:
        """What `save_handle` last stored before this call was suspended, or in the run that this one redoes."""

    async def save_handle(self, handle: JsonValue) -> None:
        """Record work that goes on elsewhere. From now on a resume makes this call again, with `handle` set."""

    async def reserve(self, *, rest: bool = False) -> None:
        """Set a share of the run's budget aside for a nested agent, and make it `remaining`.

        What is spent comes off it, and a resume gets what is left of the same share.
        With `rest`, give that share back, wait until no other call is spending, and take what is then left.
        """

    async def release(self) -> None:
        """Give back what is unspent of the reserved share. Call it once the nested agent can spend no more."""

    async def spend(self, total: Usage) -> Gap | None:
        """Count all that the work behind `handle` has spent so far. Returns a gap once the run's budget is used up."""

    async def write(self, name: str, content: bytes) -> str:
        """Write a workspace file, and return its normalised name. A name that leaves the workspace is a ToolError."""

    async def delete(self, name: str) -> None:
        """Delete a workspace file."""

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Call one of `tools` as a step of its own, with consent. A resume runs the calling tool again from its
        start, and finished calls then return their recorded results. Calls may overlap."""

    async def once(self, name: str, action: Callable[[], Awaitable[JsonValue]]) -> JsonValue:
        """Do something as a step of its own, with the files that it writes. A resume gets the recorded value."""

    async def generate(self, kind: Literal["image", "speech"], text: str, *, voice: str = "", form: str = "") -> bytes:
        """A picture, or speech as mp3 or wav, from the run's model for it. It is paid from the run's budget, once."""

    async def version(self, name: str, digest: str) -> bytes | None:
        """A file as it was when it had this SHA-256. If that version was not kept, the file as it is, if it is."""

    async def ask(self, name: str, approval: Approval) -> Decision:
        """Wait for a person. `name` tells this call's questions apart. After `save_handle`, the wait may be
        cancelled to suspend the run; before it, the call is kept alive. Asks may overlap."""

    async def ask_host(self, name: str, role: str, prompt: str) -> tuple[str, list[Source]]:
        """Pass a nested agent's model request up to the host, and wait as `ask` does."""

    async def search_web(self, query: str) -> tuple[str, list[Source]]:
        """Have the provider of the run's `search` model search the web: its summary, and the pages that it found."""

    def on_close(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        """Await `cleanup` when this process stops working on the run, for whatever reason."""


@dataclass(frozen=True)
class Tool:
    """Something that a leaf can call. A call with `outside` effects is never repeated unasked."""

    name: str
    description: str
    parameters: dict[str, Any]
    call: Callable[[dict[str, Any], ToolContext], Awaitable[ToolResult]]
    effects: Effects = "none"
    needs_approval: bool = False
    kinds: tuple[Kind, ...] = get_args(Kind)
    """Leaves of these kinds get the tool when their plan names no executors."""

    @classmethod
    def of(cls, function: Callable[..., Awaitable[Any]], **options: Any) -> "Tool":
        """Make a tool of a typed async function with a docstring; `options` set any field but `call`.

        A parameter of type ToolContext is supplied by the engine. The function returns text, a ToolResult, or any
        value that pydantic can write as JSON.
        """
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        injected = [name for name in parameters if hints[name] is ToolContext]
        fields: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if name not in injected:
                is_required = parameter.default is parameter.empty
                fields[name] = (hints[name], ... if is_required else parameter.default)
        model = create_model(function.__name__, __base__=Strict, **fields)

        async def call(arguments: dict[str, Any], context: ToolContext) -> ToolResult:
            try:
                values = dict(model.model_validate(arguments))
            except ValidationError as error:
                raise ToolError(f"Wrong arguments: {explain(error)}") from None
            value = await function(**values, **dict.fromkeys(injected, context))
            if isinstance(value, ToolResult):
                return value
            if isinstance(value, str):
                return ToolResult(text=value)
            return ToolResult(text=to_json(value).decode(), data=to_jsonable_python(value))

        derived: dict[str, Any] = {
            "name": function.__name__,
            "description": inspect.getdoc(function) or "",
            "parameters": model.model_json_schema(),
        }
        return cls(**(derived | options), call=call)


@dataclass(frozen=True)
class ToolkitConfig:
    """What a toolkit's factory is given. `options` is its `[tools.NAME]` table in roma.toml."""

    home: Path
    roots: tuple[Path, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


class Toolkit:
    """A named group of tools, shared by every run in the process."""

    dropped: Mapping[str, str] = MappingProxyType({})
    """The tools that `tools` left out, each with the reason."""

    def __init__(self, name: str, description: str, tools: Iterable[Tool] = (), *, secrets: Iterable[str] = ()) -> None:
        self.name = name
        self.description = description
        self.secrets = list(secrets)
        """Values that the engine removes from every result and error."""
        self._tools = list(tools)

    async def tools(self) -> Sequence[Tool]:
        """The tools, or a ToolError that says why the toolkit is unusable and how to mend it."""
        return self._tools

    @property
    def revision(self) -> int:
        """A toolkit whose tools can change counts the changes here. A run then asks for `tools` again."""
        return 0

    async def abandon(self, handle: JsonValue) -> None:
        """Stop the work behind a saved handle, because its run was cancelled."""

    async def aclose(self) -> None:
        """Release connections and processes."""
