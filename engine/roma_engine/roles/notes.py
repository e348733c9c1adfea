"""Results that are more than one prompt holds are read in groups, and notes on each group stand in for it."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from roma_engine.calls.tool import PREVIEW_CHARACTERS
from roma_engine.errors import Failure
from roma_engine.roles.conversation import Conversation
from roma_engine.roles.sections import MOST_GAPS_SHOWN, Section
from roma_engine.runtime.run import Place
from roma_engine.text.strings import LONGEST_LABEL, pieces, size, size_in_bytes
from roma_engine.values.tasks import Finding, Result

MOST_LEVELS = 6
LEAST_FAN_IN = 5  # Notes are short enough that the next level reads at least this many together.

# In characters.
SPARE = 1000  # For the sections that are added after the results.
SMALLEST_ROOM = 1000
SHORTEST_NOTES = 300
RESULT_FRAME = 60  # The tags around one result.
NOTES_FRAME = 200
PIECE_FRAME = 500
GAP_LINE = 200


async def condense(talk: Conversation, findings: list[Finding]) -> list[Finding]:
    """Findings that fit the prompt of `talk`: these, or notes on groups of them, or notes on those."""
    room = await _room_for_results(talk, findings)
    for level in range(1, MOST_LEVELS + 1):
        before = _total_size(findings)
        if before <= room:
            break
        # A resume may use a model with a smaller context, which groups the results differently. With the room in
        # the path, it cannot mistake the recorded notes for notes on its own groups.
        at = talk.at / f"notes{level}-{room}"
        findings = await _take_notes_on_groups(at, _groups(findings, room), room)
        if _total_size(findings) >= before:
            break  # The model does not condense. What is too long is passed by reference.
    _note_what_is_unread(talk, findings, room)
    return findings


def _note_what_is_unread(talk: Conversation, findings: list[Finding], room: int) -> None:
    total = _total_size(findings)
    if total <= room or all(_is_passed_by_reference(finding.result) for finding in findings):
        return
    reason = (
        f"About {total - room:,} of {total:,} characters of results did not fit in the prompt, even as notes, and may "
        "have gone unread. Use a model with a larger context, or give the items an output_schema."
    )
    talk.gaps.append(talk.at.task.gap("unread", reason))


async def _room_for_results(talk: Conversation, findings: Sequence[Finding]) -> int:
    """In characters."""
    traits = await talk.model.traits()
    whole = traits.prompt_characters
    # Notes that were paid for stay valid when a prompt's wording has changed since, if their groups still fit.
    for path in talk.at.paths_below():
        recorded = re.match(r"notes1-(\d+)/", path)
        if recorded and int(recorded[1]) < whole:
            return int(recorded[1])
    background = sum(size(str(section)) for section in talk.prompt.sections)
    room = whole - size(talk.prompt.instructions) - min(background, whole // 3) - SPARE
    if not (talk.at / "turn1").is_known:  # A prompt that was sent without notes gets none afterwards.
        # The window is in bytes, of which a character may take several.
        texts = [finding.result.text for finding in findings if not _is_passed_by_reference(finding.result)]
        room = room * size(texts) // size_in_bytes(texts)
    return max(room, SMALLEST_ROOM)


async def _take_notes_on_groups(at: Place, groups: list[list[Finding]], room: int) -> list[Finding]:
    length = max(room // min(len(groups), LEAST_FAN_IN) - NOTES_FRAME, SHORTEST_NOTES)

    async def replace_with_notes(index: int) -> None:
        group = groups[index]
        try:
            notes = await _take_notes(at / f"group{index + 1}", group, length)
        except Failure:
            return  # The group stays as it is, so nothing is lost.
        notes.gaps = [gap for finding in group for gap in finding.result.gaps]
        goal = f"notes on {group[0].key} to {group[-1].key}"
        groups[index] = [Finding(key=f"part{index + 1}", goal=goal, result=notes)]

    async with at.run.activity.branches() as start:
        for index in range(len(groups)):
            start(partial(replace_with_notes, index))
    return [finding for group in groups for finding in group]


async def _take_notes(at: Place, findings: Sequence[Finding], length: int) -> Result:
    prompts = ["notes", "citations"] if at.run.spec.citations else ["notes"]
    talk = Conversation(at, "aggregator", prompts)
    talk.add_results(findings)
    talk.add(Section("limits", f"At most {length} characters."))
    return talk.bibliography.result(await talk.answer(str))


def _total_size(findings: Sequence[Finding]) -> int:
    return sum(map(_size, findings))


def _size(finding: Finding) -> int:
    result = finding.result
    text = size(result.text)
    if _is_passed_by_reference(result):
        text = min(text, PREVIEW_CHARACTERS)
    label = min(len(finding.goal), LONGEST_LABEL)
    gaps = GAP_LINE * min(len(result.gaps), MOST_GAPS_SHOWN)
    return text + label + gaps + RESULT_FRAME


def _is_passed_by_reference(result: Result) -> bool:
    """A tool's own output may be megabytes, which are rarely worth reading through a model."""
    return result.raw and not result.joined


def _groups(findings: Sequence[Finding], room: int) -> list[list[Finding]]:
    groups: list[list[Finding]] = []
    left = 0
    for finding in findings:
        for piece in _pieces(finding, room):
            if not groups or _size(piece) > left:
                groups.append([])
                left = room
            groups[-1].append(piece)
            left -= _size(piece)
    return groups


def _pieces(finding: Finding, room: int) -> Iterator[Finding]:
    """A result that no group could hold, in pieces that end with a paragraph where they can."""
    if _size(finding) <= room or _is_passed_by_reference(finding.result):
        yield finding
        return
    gaps = finding.result.gaps
    for piece in pieces(finding.result.text, room - PIECE_FRAME):
        result = finding.result.model_copy(update={"text": piece, "gaps": gaps})
        yield finding.model_copy(update={"result": result})
        gaps = []
