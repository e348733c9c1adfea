"""Writing one turn's request.

A request is the one before it with the latest turn added. Providers bind reasoning to all that precedes it, and cache
that prefix, so nothing that was sent is ever changed. When the window is full, a fresh conversation starts instead,
which holds the turns so far as text and no reasoning.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from roma_engine.errors import Interruption
from roma_engine.models.protocol import Host, Message, Model, Request, ToolSpec
from roma_engine.roles.references import READ, has_references
from roma_engine.roles.sections import MOST_FILES_NAMED, SEPARATOR, fit, instructions
from roma_engine.roles.turns.images import MOST_IMAGES_A_REQUEST, Images, is_image, to_show
from roma_engine.roles.turns.offer import Offer
from roma_engine.roles.turns.prompt import Prompt, Turn
from roma_engine.roles.turns.recall import Recall
from roma_engine.roles.turns.window import IMAGE_SIZE, MESSAGE_FRAME, Window
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step

__all__ = ["RequestWriter", "is_image", "recorded_request"]

SPARE = 200  # For the frames of the first messages.
SMALLEST_ROOM = 800  # Less than this holds no task.
FEEDBACK_START = 200  # Characters by which feedback is known again, even where it was cut.
COMPACTED = "Your work on this task so far, shortened to fit. Go on from its end."
TOOL_IMAGES = "The images that those tools returned:"


class RequestWriter:
    def __init__(self, at: Place, prompt: Prompt, window: Window, step: Step, *, is_last: bool) -> None:
        """On the last turn the model is told to answer."""
        self._run = at.run
        self._items = list(at.task.items.values())
        self._prompt = prompt
        self._window = window
        self._step = step
        self._is_last = is_last
        self._offer = Offer(at, prompt, window)
        self._recall = Recall(at.run, step, window, self._offer)

    async def write(self, previous: Request | None) -> Request:
        prompt = self._prompt
        request = await self._continued(previous) if previous else None
        if request is None:
            request = await self._fresh()
        request.wants_json = prompt.wants_json
        request.reply_schema = prompt.reply_schema
        request.must_answer = self._is_last
        request.wants_longer_reply = sum(turn.reply.cut_off for turn in prompt.turns)
        return request

    # Going on

    async def _continued(self, previous: Request) -> Request | None:
        """The previous request and the latest turn. None if the conversation must start afresh."""
        window = self._window
        turn = self._prompt.turns[-1]
        images = await self._images(_returned_images(turn))
        if not _may_follow(previous, images):
            return None

        said = self._recall.said(turn.reply)
        closing = self._closing(previous, images)
        has_readers = self._lists_readers(previous)
        announcement = "" if has_readers else f"\n{self._offer.announcement_of_readers()}"
        room = window.whole - window.size_of_tools(previous.tools) - window.size(announcement)
        room -= window.size_of_messages([*previous.messages, said, *closing])
        if room < self._recall.least_room(turn):
            return None

        heard = await self._recall.heard(turn, min(room, window.for_one_turn))
        if has_references(self._step) and not has_readers:
            if window.traits.native_tools:
                return None
            heard[-1].content += announcement
        messages = [*previous.messages, said, *heard, *closing]
        return Request(role=self._prompt.role, messages=messages, tools=previous.tools)

    def _lists_readers(self, request: Request) -> bool:
        if any(tool.name == READ for tool in request.tools):
            return True
        listing = self._offer.announcement_of_readers().partition("\n")[2]
        return any(listing in message.content for message in request.messages)

    def _closing(self, previous: Request, images: Images) -> list[Message]:
        """What follows the tools' outputs: their images, feedback that has come since, and the call to answer."""
        parts = [TOOL_IMAGES] if images.paths else []
        parts.append(images.notice)
        for section in self._prompt.sections:
            if section.tag != "feedback":
                continue
            start = str(section)[:FEEDBACK_START]
            if not any(start in message.content for message in previous.messages):
                parts.append(str(section))
        parts.append(self._wrap_up())
        content = SEPARATOR.join(part for part in parts if part)
        return [Message(role="user", content=content, images=images.paths or None)] if content else []

    def _wrap_up(self) -> str:
        text = instructions(self._run, "wrap_up") if self._is_last else ""
        was_just_said = any(turn.correction == text for turn in self._prompt.turns[-1:])
        return "" if was_just_said else text

    # Starting

    async def _fresh(self) -> Request:
        prompt = self._prompt
        window = self._window
        tools = self._offer.own_tools()
        with_readers = [*tools, *self._offer.readers()]
        wrap_up = self._wrap_up()
        room = self._room(with_readers) - window.size(wrap_up)

        latest_images = [name for turn in prompt.turns[-1:] for name in _returned_images(turn)]
        images = await self._images([*latest_images, *self._given_images()])
        room = max(room - IMAGE_SIZE * len(images.paths) - window.size(images.notice), room // 2)

        history = await self._history(room)
        opening = await self._opening(room, taken=window.size(history), has_tools=bool(tools))
        content = SEPARATOR.join(part for part in (opening, images.notice, history, wrap_up) if part)
        if has_references(self._step) or (tools and window.traits.native_tools):
            tools = with_readers
        messages = [
            Message(role="system", content=prompt.instructions),
            Message(role="user", content=content, images=images.paths or None),
        ]
        return Request(role=prompt.role, messages=messages, tools=tools)

    def _room(self, tools: list[ToolSpec]) -> int:
        """What the instructions and the tools leave."""
        window = self._window
        fixed = window.size(self._prompt.instructions) + window.size_of_tools(tools) + SPARE
        if window.whole - fixed >= SMALLEST_ROOM or window.is_host:
            return max(window.whole - fixed, SMALLEST_ROOM)
        raise Interruption(
            "context_window",
            f"The model's window is too small for the {self._prompt.role}: it has room for about {window.whole} "
            f"characters, and the instructions and tools alone take {fixed}. Raise context_tokens under [models] in "
            "roma.toml (and the server's own window to match), or lower max_tokens, then resume the run.",
        )

    async def _opening(self, room: int, *, taken: int, has_tools: bool) -> str:
        """The sections, less the room that is kept for later turns. The history has `taken` its part already."""
        sections = self._prompt.sections
        left = room - taken
        texts = [str(section.clipped(left)) for section in sections]
        is_whole = sum(self._window.size(text) + len(SEPARATOR) for text in texts) <= left
        if has_tools:
            kept = room // 3
        elif is_whole:
            kept = 0
        else:
            kept = room // 8  # To read on in what is cut.
        left = min(max(left - kept, room // 3), left)
        return await self._window.fitted(partial(fit, self._run, self._step, sections), left)

    async def _history(self, room: int) -> str:
        """The turns so far, in two thirds of the room at most. The latest is served first."""
        if not self._prompt.turns:
            return ""
        *earlier, latest = self._prompt.turns
        most = room * 2 // 3 - self._window.size(COMPACTED) - MESSAGE_FRAME
        text = await self._recall.as_text(latest, min(self._window.for_one_turn, most))
        summary = await self._recall.summary(earlier, min(room // 3, most - self._window.size(text)))
        return SEPARATOR.join(part for part in (COMPACTED, summary, text) if part)

    def _given_images(self) -> list[str]:
        """An item's own, or the caller's. Those in a large folder are left for a tool to fetch."""
        if self._items:
            return [item.image for item in self._items if item.image]
        files = self._run.spec.files
        return files if len(files) <= MOST_FILES_NAMED else []

    async def _images(self, names: Sequence[str]) -> Images:
        if not (self._window.traits.vision and self._prompt.role == "executor"):
            return Images()
        most = max(self._window.whole // 2 // IMAGE_SIZE, 1)
        return await to_show(self._run, names, most)


def _returned_images(turn: Turn) -> list[str]:
    return [name for outcome in turn.outcomes for name in outcome.images]


def _may_follow(previous: Request, images: Images) -> bool:
    """An image that was shown must still be the same file, and a request holds only so many."""
    shown = [path for message in previous.messages for path in message.images or ()]
    if len(shown) + len(images.paths) > MOST_IMAGES_A_REQUEST:
        return False
    return all(Path(path).is_file() and path not in images.paths for path in shown)


async def recorded_request(at: Place, role: str, model: Model | Host) -> Request | None:
    """The request that the journal holds for a turn, if this model was the one to answer it.

    After a resume the tools, the settings or the release may differ, so the request is read and not written again.
    """
    step = await at.run.services.store.step(at.run.id, at.task.id, at.path, inputs=True)
    if step is None or step.model != model.name or not step.inputs:
        return None
    inputs = json.loads(step.inputs)
    if "prompt" in inputs:  # The host's request is one text, which lists the tools too.
        return Request(role=role, messages=[Message(role="system", content=inputs["prompt"])])
    return Request(role=role, messages=inputs["messages"], tools=inputs.get("tools", []))
