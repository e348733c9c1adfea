"""A turn as later requests show it: what the model said, and what it was told in return."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from roma_engine.calls.consent import Outcome
from roma_engine.calls.tool import PREVIEW_CHARACTERS
from roma_engine.models.protocol import Call, Message, Reply
from roma_engine.roles.references import READ, cut
from roma_engine.roles.turns.offer import Offer, unwrapped
from roma_engine.roles.turns.prompt import Turn
from roma_engine.roles.turns.window import MESSAGE_FRAME, Window
from roma_engine.runtime.run import Run
from roma_engine.storage.records import Step
from roma_engine.text.strings import defuse, fair_share, tagged
from roma_engine.tools import search

OUTPUT_FRAME = 150
SMALLEST_OUTPUT = 300  # An output shrinks to this, and stays readable by reference.
SMALLEST_USEFUL = 1500  # With less room than this for new outputs, the window counts as full.
SMALLEST_ARGUMENT = 40
LONGEST_CORRECTION = 2000
LEFT_OUT_FRAME = 250
LONGEST_FOOTER = 400
_FOOTER = re.compile(r"(?:\n+\[[A-Za-z0-9][^\n]* [^\n]*\])+\s*\Z")  # Last lines such as "[page 1 of 3. ...]".


@dataclass
class Recall:
    run: Run
    step: Step
    window: Window
    offer: Offer

    def said(self, reply: Reply) -> Message:
        """The reply. One with reasoning goes back whole; of any other, a file that it wrote need not be repeated."""
        if reply.carry or any(call.carry for call in reply.calls):
            calls = [_with_object(call) for call in reply.calls]
            message = Message(role="assistant", content=defuse(reply.text), calls=calls or None, carry=reply.carry)
        else:
            message = self._abridged(reply, self.window.whole // 8)
        if not message.calls and not message.content:
            message.content = "(no reply)"
        return message

    def least_room(self, turn: Turn) -> int:
        """The room without which the response to a turn is not worth adding."""
        if turn.correction:
            return self.window.size(self._correction(turn)) + MESSAGE_FRAME
        wanted = self._wanted(turn)
        pages = 0
        for size, call, outcome in zip(wanted, turn.reply.calls, turn.outcomes, strict=True):
            if call.name == READ or _footer(outcome.text):
                pages += size
        pages = min(pages, self.window.for_one_turn)
        least = max(min(sum(wanted), SMALLEST_USEFUL), sum(min(size, SMALLEST_OUTPUT) for size in wanted), pages)
        return least + OUTPUT_FRAME * len(wanted) + self.window.size(turn.notice)

    async def heard(self, turn: Turn, room: int) -> list[Message]:
        """The correction, or a message for each call. Short outputs stay whole, and long ones share the room."""
        if turn.correction:
            return [Message(role="user", content=self._correction(turn))]
        room -= OUTPUT_FRAME * len(turn.outcomes) + self.window.size(turn.notice)
        share = max(fair_share(self._wanted(turn), room), SMALLEST_OUTPUT)
        messages = []
        for call, outcome, key in zip(turn.reply.calls, turn.outcomes, turn.citation_keys, strict=True):
            content = await self._output(unwrapped(call), outcome, key, share)
            messages.append(Message(role="tool", content=content, call_id=call.id))
        if turn.notice:
            messages[-1].content += f"\n{turn.notice}"
        return messages

    async def as_text(self, turn: Turn, room: int) -> str:
        """The turn for a compacted conversation. As text it needs no reasoning or signature to go with it."""
        said = self._abridged(turn.reply, room // 8)
        lines = [said.content] if said.content else []
        for call in said.calls or ():
            lines.append(json.dumps({"tool": call.name, "arguments": call.arguments}, ensure_ascii=False))
        reply = tagged("your_reply", "\n".join(lines) or "(no reply)")
        heard = await self.heard(turn, room - self.window.size(reply))
        return "\n\n".join([reply, *(message.content for message in heard)])

    async def summary(self, turns: Sequence[Turn], room: int) -> str:
        """Earlier turns, with their outputs cut to share the room. The oldest go to a file if even that is too much."""
        wanted = [self._size_as_text(turn) for turn in turns]
        share = max(fair_share(wanted, room - LEFT_OUT_FRAME), 2 * SMALLEST_OUTPUT)
        texts = [await self.as_text(turn, share) for turn in turns]
        left_out = []
        while texts and sum(map(self.window.size, texts)) > room - LEFT_OUT_FRAME:
            left_out.append(texts.pop(0))
        if left_out:
            reference = await cut(self.run, self.step, "\n\n".join(left_out), 0)
            texts.insert(0, f"Your first {len(left_out)} turns:{reference}")
        return "\n\n".join(texts)

    def _size_as_text(self, turn: Turn) -> int:
        said = self.window.size_of_messages([self._abridged(turn.reply, PREVIEW_CHARACTERS)])
        heard = sum(self._wanted(turn)) + OUTPUT_FRAME * len(turn.outcomes)
        return said + heard + self.window.size(self._correction(turn) + turn.notice)

    def _correction(self, turn: Turn) -> str:
        return defuse(self.window.head(turn.correction, min(LONGEST_CORRECTION, self.window.whole // 6)))

    def _wanted(self, turn: Turn) -> list[int]:
        """The room that each output would take, were there plenty."""
        wanted = []
        for call, outcome, key in zip(turn.reply.calls, turn.outcomes, turn.citation_keys, strict=True):
            text = self._text(unwrapped(call), outcome, PREVIEW_CHARACTERS)
            wanted.append(self.window.size(text[:PREVIEW_CHARACTERS]) + self.window.size(key))
        return wanted

    def _text(self, call: Call, outcome: Outcome, room: int) -> str:
        if call.name == search.FIND and isinstance(outcome.data, list):
            return self.offer.definitions([str(name) for name in outcome.data], room) or outcome.text
        return outcome.text

    async def _output(self, call: Call, outcome: Outcome, citation_key: str, room: int) -> str:
        text = self._text(call, outcome, min(room, PREVIEW_CHARACTERS))
        if len(text) > PREVIEW_CHARACTERS or self.window.size(citation_key + text) > room:
            citation_key = self.window.head(citation_key, room // 2)
            text = await self.window.fitted(partial(self._cut, text), room - self.window.size(citation_key))
        if outcome.is_error:
            text = f"Error: {text}"
        return tagged("tool_output", citation_key + text, call.name)

    async def _cut(self, text: str, characters: int) -> str:
        """A page keeps its footer, which says that there are more pages and how to get them."""
        footer = _footer(text)
        start = await cut(self.run, self.step, text, min(characters, PREVIEW_CHARACTERS) - len(footer))
        return start if start == text else start + footer

    def _abridged(self, reply: Reply, room: int) -> Message:
        """The reply's text and its calls have `room` each."""
        calls = [self._abridged_call(_with_object(call), room // len(reply.calls)) for call in reply.calls]
        return Message(role="assistant", content=defuse(self.window.head(reply.text, room)), calls=calls or None)

    def _abridged_call(self, call: Call, room: int) -> Call:
        if isinstance(call.arguments, str) or not call.arguments or self.window.size(call.arguments) <= room:
            return call
        cap = max(room // len(call.arguments), SMALLEST_ARGUMENT)
        arguments = {}
        for name, value in call.arguments.items():
            fits = self.window.size(value) <= cap
            arguments[name] = value if fits else self.window.head(str(value), cap) + "…"
        return call.model_copy(update={"arguments": arguments})


def _footer(text: str) -> str:
    found = _FOOTER.search(text[-LONGEST_FOOTER:])
    return found[0] if found else ""


def _with_object(call: Call) -> Call:
    """Providers refuse an earlier call whose arguments are no JSON object."""
    return call.model_copy(update={"arguments": {}}) if isinstance(call.arguments, str) else call
