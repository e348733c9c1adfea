"""Putting results together: with no model, or in groups when they are more than one prompt holds."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial

from roma_engine.calls.tool import PREVIEW_CHARACTERS
from roma_engine.citations.bibliography import Bibliography
from roma_engine.errors import Failure
from roma_engine.roles.conversation import Conversation
from roma_engine.runtime.run import Place
from roma_engine.text.strings import head, shorten, size
from roma_engine.values.tasks import Finding, Result

MOST_LEVELS = 6
FRAME_CHARACTERS = 60  # The tags around one result.

TakeNotes = Callable[[Place, Sequence[Finding], int], Awaitable[Result]]


def join(findings: Sequence[Finding], *, citing: bool, headed: bool) -> Result:
    """The results in order, each under its goal if `headed`."""
    bibliography = Bibliography(citing)
    texts = []
    for finding in findings:
        if not finding.result.failed:
            text = bibliography.adopt(finding.result, with_key=False)
            goal = re.sub(r"\[(\d+)\]", r"(\1)", finding.goal) if citing else finding.goal  # It cites nothing here.
            texts.append(f"## {shorten(goal, 300)}\n{text}" if headed else text)
    raw = all(finding.result.raw for finding in findings if not finding.result.failed)
    sources = [source for finding in findings for source in finding.result.sources]
    result = bibliography.result("\n\n".join(texts), more=sources, marked=not raw)
    result.raw, result.joined = raw, len(texts) > 1
    result.feedback = "\n".join(dict.fromkeys(filter(None, (finding.result.feedback for finding in findings))))
    return result


async def reduce(talk: Conversation, findings: list[Finding], take_notes: TakeNotes) -> list[Finding]:
    """Findings that fit the prompt of `talk`: these, or notes on groups of them, or notes on those."""
    budget = (await talk.model.traits()).prompt_characters
    fixed = min(sum(size(str(section)) for section in talk.sections), budget // 3)
    room = max(budget - size(talk.instructions) - fixed - 1000, 1000)
    for level in range(1, MOST_LEVELS + 1):
        if (before := sum(map(_weight, findings))) <= room:
            break
        # The room is in the path, because a model with another context after a resume makes other groups.
        findings = await _condense(talk.at / f"notes{level}-{room}", _groups(findings, room), room, take_notes)
        if sum(map(_weight, findings)) >= before:
            break  # The model does not condense. What is too long is passed by reference.
    return findings


async def _condense(at: Place, groups: list[list[Finding]], room: int, take_notes: TakeNotes) -> list[Finding]:
    length = max(room // min(len(groups), 5) - 200, 300)

    async def condense(index: int) -> None:
        try:
            notes = await take_notes(at / f"group{index + 1}", groups[index], length)
        except Failure:
            return  # The group stays as it is, so nothing is lost.
        notes.gaps = [gap for finding in groups[index] for gap in finding.result.gaps]
        span = f"notes on {groups[index][0].key} to {groups[index][-1].key}"
        groups[index] = [Finding(key=f"part{index + 1}", goal=span, result=notes)]

    async with at.run.activity.branches() as start:
        for index in range(len(groups)):
            start(partial(condense, index))
    return [finding for group in groups for finding in group]


def _weight(finding: Finding) -> int:
    """A tool's own output counts as its preview, since reading megabytes of it through a model is rarely worth it."""
    result = finding.result
    text = min(size(result.text), PREVIEW_CHARACTERS) if _by_reference(result) else size(result.text)
    return text + min(len(finding.goal), 300) + FRAME_CHARACTERS + 200 * min(len(result.gaps), 20)


def _by_reference(result: Result) -> bool:
    return result.raw and not result.joined


def _groups(findings: Sequence[Finding], room: int) -> list[list[Finding]]:
    groups: list[list[Finding]] = []
    left = 0
    for piece in (piece for finding in findings for piece in _pieces(finding, room)):
        if not groups or _weight(piece) > left:
            groups.append([])
            left = room
        groups[-1].append(piece)
        left -= _weight(piece)
    return groups


def _pieces(finding: Finding, room: int) -> Iterator[Finding]:
    if _weight(finding) <= room or _by_reference(finding.result):
        yield finding
        return
    text, position, gaps = finding.result.text, 0, finding.result.gaps
    while position < len(text):
        piece = head(text[position : position + room], room - 500)
        if position + len(piece) < len(text) and (paragraph := piece.rfind("\n\n")) > len(piece) // 2:
            piece = piece[:paragraph]
        yield finding.model_copy(update={"result": finding.result.model_copy(update={"text": piece, "gaps": gaps})})
        position, gaps = position + len(piece), []
