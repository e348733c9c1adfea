"""What a model is to the engine."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field, field_validator

from roma_engine.support.json_values import TOO_DEEP, is_too_deep
from roma_engine.text.strings import defuse, fair_share, shorten
from roma_engine.values.tasks import Source, Usage

CHARACTERS_A_TOKEN = 4  # For models that do not count their own tokens.


class Call(BaseModel):
    """A model's wish to use a tool. Arguments that were not a JSON object stay as the text that it sent."""

    id: str = ""
    name: str
    arguments: dict[str, Any] | str = Field(default_factory=dict)
    carry: dict[str, Any] | None = Field(
        default=None, description="Fields that the provider wants back with this call, such as a thought signature."
    )

    @field_validator("arguments", mode="before")
    @classmethod
    def _keep_storable(cls, arguments: Any) -> Any:
        return f"JSON that {TOO_DEEP}" if is_too_deep(arguments) else arguments


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    calls: list[Call] | None = None
    call_id: str | None = None
    images: list[str] | None = Field(default=None, description="Paths of files.")
    carry: dict[str, Any] | None = None


class ToolSpec(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any]


class Request(BaseModel):
    """One call. `role` is atomizer, planner, executor, aggregator or verifier."""

    role: str
    messages: list[Message]
    tools: list[ToolSpec] = Field(default_factory=list)
    wants_json: bool = False
    reply_schema: dict[str, Any] | None = Field(default=None, description="What the final reply must satisfy, as JSON.")
    max_tokens: int = 0
    must_answer: bool = Field(
        default=False, description="No tool may be called. They stay listed, so that the prompt's start is unchanged."
    )
    web_search: bool = Field(default=False, description="The provider is to search the web, and name its sources.")
    wants_longer_reply: int = Field(
        default=0, description="How many of this conversation's replies were cut off. Each doubles `max_tokens`."
    )

    @property
    def task(self) -> str:
        """The goal of the node that is asking."""
        return self.messages[1].content.partition("<task>")[2].partition("</task>")[0]


class Reply(BaseModel):
    text: str = ""
    calls: list[Call] = Field(default_factory=list)
    cut_off: bool = False
    refused: bool = Field(default=False, description="The provider's content filter ended the reply.")
    broken: bool = Field(default=False, description="The provider marked the reply as malformed or unfinished.")
    sources: list[Source] = Field(
        default_factory=list, description="What a host or a provider consulted with its own tools."
    )
    carry: dict[str, Any] | None = Field(
        default=None, description="Reasoning that the provider wants back on the next turn."
    )
    notes: list[str] = Field(default_factory=list, description="How the request was adapted to the provider.")
    model: str = Field(default="", exclude=True, description="Who answered, if not the model that was asked.")
    usage: Usage | None = Field(default=None, exclude=True)


@dataclass(frozen=True)
class Traits:
    """What a model can take, and the most that it can charge in dollars a token."""

    prompt_characters: int = 100_000
    max_tokens: int = 8192
    native_tools: bool = False
    vision: bool = False
    input_price: float | None = None
    output_price: float | None = None
    most_tokens: int = 0
    """The longest reply that may be asked for after a cut-off. Below `max_tokens`, it means no longer one."""


def reply_tokens(traits: Traits, cut_offs: int) -> int:
    """The allowance for a reply, in a conversation that has had so many cut off."""
    doubled = traits.max_tokens << cut_offs
    return max(min(doubled, traits.most_tokens), traits.max_tokens)


class Model(Protocol):
    """`complete` raises Failure if this call cannot succeed, and Interruption if no call can."""

    name: str

    async def traits(self) -> Traits: ...

    async def complete(self, request: Request) -> Reply: ...


class FunctionModel:
    """Any async function from a request to text, as a model."""

    def __init__(
        self,
        function: Callable[[Request], Awaitable[str | Reply]],
        name: str = "function",
        traits: Traits | None = None,
    ) -> None:
        self.name, self._function, self._traits = name, function, traits or Traits()

    async def traits(self) -> Traits:
        return self._traits

    async def complete(self, request: Request) -> Reply:
        reply = await self._function(request)
        return Reply(text=reply) if isinstance(reply, str) else reply


@dataclass(frozen=True)
class Host:
    """The caller as the model. Its steps wait in the journal for an answer, so it has nothing to call."""

    name = "host"

    async def traits(self) -> Traits:
        return Traits(prompt_characters=15_000)  # What a result has room for, beside its own fields.


def estimate(prompt_characters: int, reply: str) -> Usage:
    """The usage of a call whose tokens and price nobody reported."""
    tokens = [-(-characters // CHARACTERS_A_TOKEN) for characters in (prompt_characters, len(reply))]
    return Usage(model_calls=1, input_tokens=tokens[0], output_tokens=tokens[1], unpriced_calls=1)


SHORT_DESCRIPTION = 300  # Of one this short, the first line says enough.
DESCRIPTIONS_CHARACTERS = 1500  # The longer ones share this much of a text prompt.


def list_tools(tools: list[ToolSpec]) -> str:
    """Tools as text, for a model without native calls."""
    manuals = [len(tool.description) for tool in tools if len(tool.description) > SHORT_DESCRIPTION]
    cap = max(fair_share(manuals, DESCRIPTIONS_CHARACTERS), SHORT_DESCRIPTION // 2)
    lines = [
        'To use a tool, reply with only {"tool": "name", "arguments": {...}}, or a JSON list of such calls. '
        "You get the output, then go on."
    ]
    for tool in tools:
        text = tool.description.strip()
        summary = shorten(text, cap) if len(text) > SHORT_DESCRIPTION else text.partition("\n")[0]
        lines.append(f"{tool.name}({signature(tool.parameters)}): {' '.join(summary.split())}")
    return "\n".join(lines)


def signature(schema: dict[str, Any]) -> str:
    """The properties of a simplified schema, written as parameters."""
    required = schema.get("required", ())
    properties = schema.get("properties", {}).items()
    return ", ".join(f"{name}{'' if name in required else '?'}{_type(inner, ': ')}" for name, inner in properties)


def _type(schema: dict[str, Any], lead: str = "") -> str:
    if "enum" in schema:
        return lead + shorten("|".join(map(str, schema["enum"])), 200)
    if schema.get("properties"):
        return f"{lead}{{{signature(schema)}}}"
    if schema.get("type") == "array":
        return f"{lead}[{_type(schema.get('items', {}))}]"
    return "" if lead and schema.get("type") == "string" else lead + str(schema.get("type", "any"))


def without_native_tools(request: Request) -> Request:
    """The same conversation, with tools and their calls spelled out in the text."""
    system, *rest = request.messages
    listing = f"\n\n{list_tools(request.tools)}" if request.tools else ""
    messages = [Message(role="system", content=system.content + listing)]
    for message in rest:
        role: Literal["user", "assistant"] = "assistant" if message.role == "assistant" else "user"
        calls = [
            defuse(_JsonCall(tool=call.name, arguments=call.arguments).model_dump_json())
            for call in message.calls or ()
        ]
        content = "\n".join(filter(None, [message.content, *calls]))
        if messages[-1].role == role:
            messages[-1].content += f"\n\n{content}"
            messages[-1].images = [*(messages[-1].images or ()), *(message.images or ())] or None
        else:
            messages.append(Message(role=role, content=content, images=message.images))
    return request.model_copy(update={"messages": messages, "tools": []})


class _JsonCall(BaseModel):
    tool: str
    arguments: dict[str, Any] | str


def as_prompt(request: Request) -> str:
    """The whole conversation as one text, for a host or a command."""
    return "\n\n".join(
        f"<your_reply>\n{message.content}\n</your_reply>" if message.role == "assistant" else message.content
        for message in without_native_tools(request).messages
    )
