"""Writing one turn's request so that it fits the model: the tools on offer, the turns so far, and the opening."""

import mimetypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from roma_engine.calls.consent import Outcome
from roma_engine.calls.tool import PREVIEW_CHARACTERS
from roma_engine.models.protocol import Call, Message, Reply, Request, ToolSpec, Traits, list_tools
from roma_engine.roles.references import cut, has_references, readers
from roma_engine.roles.sections import Section, fit, instructions
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.text.strings import defuse, head, size, tagged
from roma_engine.tools import search
from roma_engine.tools.protocol import Tool

MOST_TOOLS_OFFERED = 32  # A leaf with more finds them by search.
GENERAL_TOOLS = ("code__run", "data__query")  # No goal names them, yet they serve most.
MOST_IMAGES = 8
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

# In characters.
SPARE = 700  # For the tools that read cut texts, which are added last.
MESSAGE_FRAME = 40
CALL_FRAME = 10
OUTPUT_FRAME = 150
SMALLEST_OUTPUT = 300  # An old tool output shrinks to this, and stays readable by reference.
SMALLEST_ARGUMENT = 40
LONGEST_CORRECTION = 2000


@dataclass
class Turn:
    """A reply, and what the model is told in return: its calls' outcomes, or a correction."""

    reply: Reply
    outcomes: list[Outcome] = field(default_factory=list)
    citation_keys: list[str] = field(default_factory=list)
    """For each outcome, the numbers by which to cite its sources."""
    correction: str = ""


@dataclass
class Prompt:
    """All that a role has to say to its model, before any of it is cut."""

    role: str
    instructions: str
    sections: list[Section]
    tools: Mapping[str, Tool] = field(default_factory=dict)
    wants_json: bool = False
    reply_schema: dict[str, Any] | None = None
    turns: list[Turn] = field(default_factory=list)


@dataclass
class RequestWriter:
    at: Place
    prompt: Prompt
    traits: Traits
    step: Step

    async def write(self, *, is_last: bool) -> Request:
        """On the last turn no tools are offered, and the model is told to answer."""
        run = self.at.run
        prompt = self.prompt
        offered = [] if is_last else self._tools_to_offer()
        room = self.traits.prompt_characters - size(prompt.instructions) - self._size_of_tools(offered) - SPARE

        history = await self._history(room * 2 // 3)
        if is_last:
            history.append(Message(role="user", content=instructions(run, "wrap_up")))
        room -= sum(size(message.content) + _size_of_calls(message) + MESSAGE_FRAME for message in history)

        opening = Message(role="user", content=await fit(run, self.step, prompt.sections, room))
        opening.images = self._images(run.spec.files)
        if not is_last and has_references(self.step):
            offered += [run.toolbox.spec(name, tool) for name, tool in readers().items()]
        messages = [Message(role="system", content=prompt.instructions), opening, *history]
        return Request(
            role=prompt.role,
            messages=messages,
            tools=offered,
            wants_json=prompt.wants_json,
            reply_schema=prompt.reply_schema,
        )

    # Tools

    def _tools_to_offer(self) -> list[ToolSpec]:
        """All of the leaf's tools; or, if they are too many, a search and the likeliest of them."""
        toolbox = self.at.run.toolbox
        tools = self.prompt.tools
        room = self.traits.prompt_characters // 4
        if len(tools) <= MOST_TOOLS_OFFERED:
            specs = [toolbox.spec(name, tool) for name, tool in tools.items()]
            if self._size_of_tools(specs) <= room:
                return specs
        likeliest = search.rank(tools, self.at.task.goal, search.TOOLS_FOUND)
        names = [name for name in dict.fromkeys([*self._tools_found(), *GENERAL_TOOLS, *likeliest]) if name in tools]
        specs = [toolbox.spec(name, tools[name]) for name in names[:MOST_TOOLS_OFFERED]]
        while specs and self._size_of_tools(specs) > room:
            specs.pop()
        return [toolbox.spec(search.FIND, search.finder(tools)), *specs]

    def _tools_found(self) -> list[str]:
        """What the model's own searches returned, the latest first."""
        names: list[str] = []
        for turn in reversed(self.prompt.turns):
            for call, outcome in zip(turn.reply.calls, turn.outcomes, strict=True):
                if call.name == search.FIND and isinstance(outcome.data, list):
                    names.extend(map(str, outcome.data))
        return names

    def _size_of_tools(self, tools: list[ToolSpec]) -> int:
        if not tools:
            return 0
        if self.traits.native_tools:
            return sum(len(tool.model_dump_json()) for tool in tools)
        return size(list_tools(tools))

    # Earlier turns

    async def _history(self, room: int) -> list[Message]:
        """The turns so far. The newest get the room first, and the oldest go when even references do not fit."""
        messages: list[Message] = []
        for turn in reversed(self.prompt.turns):
            if messages and room < 2 * SMALLEST_OUTPUT * (len(turn.outcomes) + 1):
                break
            said = _recalled(turn.reply, room // 4)
            room -= size(said.content) + _size_of_calls(said)
            heard = await self._response(turn, room * 4 // 5)
            room -= sum(size(message.content) + MESSAGE_FRAME for message in heard)
            messages = [said, *heard, *messages]
        return messages

    async def _response(self, turn: Turn, room: int) -> list[Message]:
        if turn.correction:
            return [Message(role="user", content=defuse(head(turn.correction, LONGEST_CORRECTION)))]
        share = room // max(len(turn.outcomes), 1) - OUTPUT_FRAME
        share = max(min(share, PREVIEW_CHARACTERS), SMALLEST_OUTPUT)
        messages = []
        for call, outcome, key in zip(turn.reply.calls, turn.outcomes, turn.citation_keys, strict=True):
            messages.append(await self._tool_output(call, outcome, key, share))
        if images := self._images([name for outcome in turn.outcomes for name in outcome.images]):
            messages.append(Message(role="user", content="The images that those tools returned:", images=images))
        return messages

    async def _tool_output(self, call: Call, outcome: Outcome, citation_key: str, room: int) -> Message:
        citation_key = head(citation_key, room // 2)
        if room < PREVIEW_CHARACTERS:  # Where room is plentiful, the key takes none from the output.
            room -= len(citation_key)
        text = await cut(self.at.run, self.step, outcome.text, room)
        if outcome.is_error:
            text = f"Error: {text}"
        return Message(role="tool", content=tagged("tool_output", citation_key + text, call.name), call_id=call.id)

    def _images(self, names: Sequence[str]) -> list[str] | None:
        if not (self.traits.vision and self.prompt.role == "executor"):
            return None
        paths = [str(self.at.run.workspace.path(name)) for name in names if is_image(name)]
        return paths[:MOST_IMAGES] or None


def is_image(name: str) -> bool:
    return mimetypes.guess_type(name)[0] in IMAGE_TYPES


def _recalled(reply: Reply, room: int) -> Message:
    """A reply as later turns recall it. Its text and its calls have `room` each."""
    message = Message(role="assistant", content=defuse(head(reply.text, room)), carry=reply.carry)
    if reply.calls:
        message.calls = [_abridged(call, room // len(reply.calls)) for call in reply.calls]
    elif not message.content:
        message.content = "(no reply)"
    return message


def _abridged(call: Call, room: int) -> Call:
    """A file that the call wrote, say, need not be repeated whole."""
    if isinstance(call.arguments, str):
        return call.model_copy(update={"arguments": {}})
    if size(call.arguments) <= room or not call.arguments:
        return call
    cap = max(room // len(call.arguments), SMALLEST_ARGUMENT)
    arguments = {}
    for name, value in call.arguments.items():
        arguments[name] = value if size(value) <= cap else head(str(value), cap) + "…"
    return call.model_copy(update={"arguments": arguments})


def _size_of_calls(message: Message) -> int:
    return sum(size(defuse(call.model_dump_json())) + CALL_FRAME for call in message.calls or ())
