"""A role's talk with its model: tools are called and bad replies corrected until there is a usable answer."""

import inspect
import mimetypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from roma_engine.calls.model import call_model
from roma_engine.calls.tool import PREVIEW_CHARACTERS, Outcome, use_tool
from roma_engine.calls.tool_context import call_key
from roma_engine.citations.bibliography import Bibliography
from roma_engine.errors import Failure
from roma_engine.models.protocol import Call, Host, Message, Model, Reply, Request, ToolSpec, Traits, list_tools
from roma_engine.roles.sections import Section, cut, fit, readers
from roma_engine.roles.text_calls import read_calls
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import REFERENCES
from roma_engine.text.json_replies import Unusable, without_reasoning
from roma_engine.text.strings import defuse, head, shorten, size, tagged
from roma_engine.tools import toolbox
from roma_engine.tools.protocol import Tool, ToolResult
from roma_engine.values.tasks import Gap, Result, Source

MOST_CORRECTIONS = 2
MOST_REPEATS = 2  # Turns that only repeat earlier calls with the same results.
MOST_CALLS_A_TURN = 20
MOST_TOOLS_OFFERED = 32  # A leaf with more finds them by search.
TOOLS_FOUND = 8
MOST_IMAGES = 8
SMALLEST_OUTPUT = 300  # An old tool output shrinks to this, and stays readable by reference.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
FIND = "tools__find"
GENERAL_TOOLS = ("code__run", "data__query")  # No goal names them, yet they serve most.
WRAP_UP = "You can use no more tools. Answer the task now from what you have, and say what is still unknown."
CUT_OFF = "Your reply was cut off before its end. Reply again, more briefly."


@dataclass
class Turn:
    reply: Reply
    outcomes: list[Outcome] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """For each outcome, the numbers by which to cite its sources."""
    correction: str = ""


@dataclass
class Conversation:
    at: Place
    role: str
    model: Model | Host
    instructions: str
    sections: list[Section]
    bibliography: Bibliography
    tools: Mapping[str, Tool] = field(default_factory=dict)
    wants_json: bool = False
    turns: list[Turn] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    """What nested agents could not do."""
    host_sources: list[Source] = field(default_factory=list)
    """What the host says that it consulted for the final reply."""

    def add(self, *sections: Section) -> None:
        self.sections += [section for section in sections if section.body]

    def add_before(self, section: Section) -> None:
        """Put a section that many nodes share first."""
        self.sections[:0] = [section] if section.body else []

    async def answer(self, read: Callable[[str], Any]) -> Any:
        """The first final reply that `read` accepts. It raises Unusable, or is a coroutine function that does."""
        corrections = repeats = 0
        seen: set[str] = set()
        while True:
            number = len(self.turns) + 1
            last = number - corrections > self.at.run.limits.max_turns or repeats >= MOST_REPEATS
            here = self.at / f"turn{number}"
            reply = await call_model(here, self.role, self.model, partial(self._draft, last))
            if reply.refused:
                raise Failure(
                    "refused", f"{self.model.name} refused the request, or its content filter ended the reply."
                )
            reply.text = without_reasoning(reply.text)
            self.host_sources = [source.model_copy(update={"node_id": here.task.id}) for source in reply.sources]
            self.turns.append(turn := Turn(reply))
            try:
                self._take_calls(reply, number)
                if reply.cut_off or (reply.calls and last) or not (reply.calls or reply.text):
                    raise Unusable(CUT_OFF if reply.cut_off else WRAP_UP if reply.calls else "Your reply was empty.")
                if not reply.calls:
                    answer = read(reply.text)
                    return await answer if inspect.isawaitable(answer) else answer
            except Unusable as unusable:
                if (corrections := corrections + 1) > MOST_CORRECTIONS:
                    raise _given_up(reply, unusable) from None
                reply.calls, turn.correction = [], str(unusable)
                continue
            await self._use_tools(here, turn)
            made = zip(reply.calls, turn.outcomes, strict=True)
            keys = {call_key(call.name, [call.arguments, outcome.text]) for call, outcome in made}
            repeats, seen = repeats + (keys <= seen), seen | keys

    def _allowed(self) -> dict[str, Tool]:
        async def find(query: str) -> ToolResult:
            """Find more tools by keywords. You can then call those that it returns."""
            names = toolbox.search(self.tools, query, TOOLS_FOUND)
            lines = [f"{name}: {shorten(self.tools[name].description, 200)}" for name in names]
            return ToolResult(text="\n".join(lines) or "No tool matches. Try other words.", data=list(names))

        return {**self.tools, **readers(), **({FIND: Tool.of(find)} if self.tools else {})}

    def _take_calls(self, reply: Reply, turn: int) -> None:
        """Recognise calls in the JSON form, and give every call an id."""
        if not reply.calls:
            reply.calls = read_calls(reply.text, wants_data=bool(self.at.task.output_schema))
            reply.text = "" if reply.calls else reply.text
        del reply.calls[MOST_CALLS_A_TURN:]
        for index, call in enumerate(reply.calls, 1):
            call.id = call.id or f"call{turn:03}{index:02}"

    async def _use_tools(self, at: Place, turn: Turn) -> None:
        calls = turn.reply.calls
        allowed = self._allowed() if any(call.name == FIND for call in calls) else {**self.tools, **readers()}
        outcomes: dict[int, Outcome | Failure] = {}

        async def use(index: int, call: Call) -> None:
            try:
                outcomes[index] = await use_tool(at / f"tool{index + 1}", call.name, call.arguments, allowed)
            except Failure as failure:
                outcomes[index] = failure

        async with at.run.activity.branches() as start:
            for index, call in enumerate(calls):
                start(partial(use, index, call))
        self.bibliography.key(self.host_sources)
        for _, outcome in sorted(outcomes.items()):
            if isinstance(outcome, Failure):
                raise outcome
            turn.outcomes.append(outcome)
            turn.keys.append("" if outcome.cites else self.bibliography.key(outcome.sources))
            if outcome.cites:
                outcome.text = self.bibliography.adopt(Result(text=outcome.text, sources=outcome.sources))
                self.bibliography.key(outcome.sources)
            self.gaps += [gap.model_copy(update={"node_id": at.task.id}) for gap in outcome.gaps]

    async def _draft(self, last: bool, traits: Traits, step: Step) -> Request:
        run = self.at.run
        offered = [] if last else self._offer(traits)
        room = traits.prompt_characters - size(self.instructions) - _size(offered, traits) - 700
        history = await self._history(step, traits, room * 2 // 3)
        if last:
            history.append(Message(role="user", content=WRAP_UP))
        room -= sum(size(message.content) + _size_of_calls(message) + 40 for message in history)
        opening = Message(role="user", content=await fit(run, step, self.sections, room))
        opening.images = self._images(run.spec.files, traits)
        if not last and any(name.startswith(REFERENCES) for name in step.files):
            offered += [run.toolbox.spec(name, tool) for name, tool in readers().items()]
        messages = [Message(role="system", content=self.instructions), opening, *history]
        return Request(role=self.role, messages=messages, tools=offered, wants_json=self.wants_json)

    def _offer(self, traits: Traits) -> list[ToolSpec]:
        """All of the leaf's tools; or, if they are too many, a search and the likeliest of them."""
        box, room = self.at.run.toolbox, traits.prompt_characters // 4
        if len(self.tools) <= MOST_TOOLS_OFFERED:
            specs = [box.spec(name, tool) for name, tool in self.tools.items()]
            if _size(specs, traits) <= room:
                return specs
        found = [
            name
            for turn in reversed(self.turns)
            for call, outcome in zip(turn.reply.calls, turn.outcomes, strict=True)
            if call.name == FIND and isinstance(outcome.data, list)
            for name in map(str, outcome.data)
        ]
        names = dict.fromkeys([*found, *GENERAL_TOOLS, *toolbox.search(self.tools, self.at.task.goal, TOOLS_FOUND)])
        specs = [box.spec(name, self.tools[name]) for name in names if name in self.tools][:MOST_TOOLS_OFFERED]
        while specs and _size(specs, traits) > room:
            specs.pop()
        return [box.spec(FIND, self._allowed()[FIND]), *specs]

    async def _history(self, step: Step, traits: Traits, room: int) -> list[Message]:
        """The turns so far. The newest get the room first, and the oldest go when even references do not fit."""
        messages: list[Message] = []
        for turn in reversed(self.turns):
            reply = turn.reply
            if messages and room < 2 * SMALLEST_OUTPUT * (len(turn.outcomes) + 1):
                break
            said = Message(role="assistant", content=defuse(head(reply.text, room // 4)), carry=reply.carry)
            said.calls = [_abridged(call, room // (4 * len(reply.calls))) for call in reply.calls] or None
            said.content = said.content or ("" if said.calls else "(no reply)")
            room -= size(said.content) + _size_of_calls(said)
            share = max(min(PREVIEW_CHARACTERS, room * 4 // 5 // max(len(turn.outcomes), 1) - 150), SMALLEST_OUTPUT)
            heard = [Message(role="user", content=defuse(head(turn.correction, 2000)))] if turn.correction else []
            for call, outcome, key in zip(reply.calls, turn.outcomes, turn.keys, strict=True):
                key = head(key, share // 2)
                text = await cut(
                    self.at.run, step, outcome.text, share if share == PREVIEW_CHARACTERS else share - len(key)
                )
                body = key + ("Error: " if outcome.is_error else "") + text
                heard.append(Message(role="tool", content=tagged("tool_output", body, call.name), call_id=call.id))
            if images := self._images([name for outcome in turn.outcomes for name in outcome.images], traits):
                heard.append(Message(role="user", content="The images that those tools returned:", images=images))
            room -= sum(size(message.content) + 40 for message in heard)
            messages = [said, *heard, *messages]
        return messages

    def _images(self, names: Sequence[str], traits: Traits) -> list[str] | None:
        if not (traits.vision and self.role == "executor"):
            return None
        return [str(self.at.run.workspace.path(name)) for name in names if is_image(name)][:MOST_IMAGES] or None


def is_image(name: str) -> bool:
    return mimetypes.guess_type(name)[0] in IMAGE_TYPES


def _abridged(call: Call, room: int) -> Call:
    """The call as later turns recall it: a file that it wrote need not be repeated whole."""
    if size(call.arguments) <= room or isinstance(call.arguments, str):
        return call.model_copy(update={"arguments": call.arguments if isinstance(call.arguments, dict) else {}})
    cap = max(room // len(call.arguments), 40)
    brief = {
        name: value if size(value) <= cap else head(str(value), cap) + "…" for name, value in call.arguments.items()
    }
    return call.model_copy(update={"arguments": brief})


def _size_of_calls(message: Message) -> int:
    return sum(size(defuse(call.model_dump_json())) + 10 for call in message.calls or ())


def _size(tools: list[ToolSpec], traits: Traits) -> int:
    if traits.native_tools:
        return sum(len(tool.model_dump_json()) for tool in tools)
    return size(list_tools(tools)) if tools else 0


def _given_up(reply: Reply, unusable: Unusable) -> Failure:
    if reply.cut_off:
        return Failure("cut_off", "The model's reply was cut off at its token limit, three times.")
    if reply.calls:
        return Failure("no_answer", "The model kept calling tools and gave no answer.")
    return Failure("bad_reply", f"The model gave no usable reply in three tries. {unusable}")
