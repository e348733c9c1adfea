"""A result cut to a size that its reader accepts, with a way to whatever was left out."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from roma_engine.text.strings import head, shorten, size
from roma_server.contract.results import Json
from roma_server.service.hosting import lean
from roma_server.service.hosting.prompts import goal_of, set_guidance_apart

LARGEST_RESULT = 18_000  # By `weight`. Codex shows a result in both its forms, and cuts them at 40,000 bytes together.
COMMA = len(", ")  # What an item costs in a JSON list, beyond its own size.

_LISTS = ("approvals", "requests", "gaps", "sources", "artifacts")
_MARGIN = 400  # Kept free for the warnings about what was cut, and for the digits of `omitted`.
_MOST_WARNINGS = 8
_LONGEST_WARNING = 800
_WARNINGS_BESIDE_REQUESTS = 800  # All of them together, so that the longest prompt still fits.
_LONGEST_ERROR = 3000
_LIST_PREVIEW = 1500  # What gaps, sources and artifacts may each take before the answer has its turn.
_SHORTEST_ANSWER = 400  # The room that `data` must leave for the answer.
_ABRIDGED_LENGTHS = (8000, 2000, 500, 100, 20)  # Tried in turn on the texts of an approval that is too large.
_LONGEST_TASK = 3000  # After the start of a prompt that was cut.
_CUT = "\n\n[Cut here. The whole answer is the first of the artifacts, and get_trace pages it as node 0.]"


def weight(value: Any) -> int:
    """Bytes of JSON in UTF-8, as the mean of a result's two forms. The text form is escaped once more on its way."""
    text = json.dumps(value, ensure_ascii=False)
    escapes = text.count('"') + text.count("\\")
    return len(text.encode(errors="replace")) + (escapes + 1) // 2


def clipped(text: str, room: int) -> str:
    """The text within a weight, with a mark if it was cut."""
    start = head(text, room, weight)
    return text if start == text else f"{start}…"


@dataclass(frozen=True)
class Reader:
    """Who a result is for."""

    room: int
    measure: Callable[[Any], int]
    most_requests: int
    sees_all_prompts: bool
    """It reads a result as one text, so a prompt may point to another."""


HOST = Reader(LARGEST_RESULT, weight, most_requests=32, sees_all_prompts=True)  # More would not be answered in one go.
PROGRAM = Reader(24_000, size, most_requests=100, sees_all_prompts=False)


def fitted(whole: Json, reader: Reader) -> Json:
    """The result within the reader's room, filled in order of need. `omitted` counts the list items left out."""
    fitter = _Fitter(whole, reader)
    if not whole["requests"]:
        fitter.extend("artifacts", whole["artifacts"][:1])  # It holds the whole answer, should that be cut.
    fitter.add_approvals(whole["approvals"])
    fitter.add_requests(whole["requests"])

    details = {
        "gaps": [_short_gap(gap) for gap in whole["gaps"]],
        "sources": [_short_source(source) for source in whole["sources"]],
        "artifacts": whole["artifacts"],
    }
    for name, items in details.items():
        fitter.extend(name, items, at_most=_LIST_PREVIEW)
    fitter.add_data(whole["data"])
    fitter.add_answer(whole["answer"])
    for name, items in details.items():
        fitter.extend(name, items)

    result = fitter.result
    left_out = {name: len(whole[name]) - len(result[name]) for name in _LISTS}
    result["omitted"] += sum(left_out.values())
    counts = [f"{left_out[name]:,} {name}" for name in details if left_out[name]]
    if counts:
        result["warnings"].append(f"Left out for room: {', '.join(counts)}. get_trace shows each node's own.")
    return result


def request_within(request: Json, room: int, measure: Callable[[Any], int] = weight) -> Json:
    """The request; or, if it is too large, its start, its task, the user's guidance, and where to read it whole.

    The engine writes prompts that fit. This is for one that guidance has lengthened since, or that an earlier release
    or a nested run wrote.
    """
    if measure(request) <= room:
        return request
    path = request["id"].partition("/")[2]
    ending = (
        f"\n\n[Cut here. Before you answer, read this prompt whole: call get_trace with node_id {request['node_id']}, "
        f"and page to the inputs of the step {path}.]"
    )
    goal = goal_of(request["prompt"])
    ending += f"\n\n<task>{clipped(goal, _LONGEST_TASK)}</task>"
    rest, guidance = set_guidance_apart(request["prompt"])
    ending += clipped(guidance, room // 2)
    rest = rest.replace(f"<task>{goal}</task>", "", 1)
    start = head(rest, room - measure({**request, "prompt": ending}) - 1, measure)
    return {**request, "prompt": start + ending}


def _short_warnings(whole: Json) -> list[str]:
    warnings = whole["warnings"][:_MOST_WARNINGS]
    longest = _LONGEST_WARNING
    if warnings and whole["requests"]:
        longest = _WARNINGS_BESIDE_REQUESTS // len(warnings)
    shown = [clipped(warning, longest) for warning in warnings]
    if more := len(whole["warnings"]) - len(shown):
        shown.append(f"There are {more:,} more warnings.")
    return shown


class _Fitter:
    """A result that starts without its long parts, and the room that is left for them."""

    def __init__(self, whole: Json, reader: Reader) -> None:
        self.result: Json = {**whole, "answer": None, "data": None, "warnings": _short_warnings(whole)}
        for name in _LISTS:
            self.result[name] = []
        if error := whole["error"]:
            self.result["error"] = {**error, "message": clipped(error["message"], _LONGEST_ERROR)}
        self._reader = reader
        self._measure = reader.measure
        self._room = reader.room - self._measure(self.result) - _MARGIN

    def extend(self, name: str, items: Iterable[Json], at_most: int | None = None) -> None:
        """Go on through `items` from where the list has got to, while each fits whole."""
        taken = self.result[name]
        left = min(self._room, at_most or self._room)
        for item in islice(items, len(taken), None):
            needed = self._measure(item) + COMMA
            if needed > left:
                return
            taken.append(item)
            self._room -= needed
            left -= needed

    def add_approvals(self, approvals: Sequence[Json]) -> None:
        """The first is always shown, cut if need be, since the run cannot go on without it."""
        if approvals:
            first = _abridged(approvals[0], self._room - COMMA, self._measure)
            self.extend("approvals", [first, *approvals[1:]])

    def add_requests(self, requests: Sequence[Json]) -> None:
        """Unless an approval has the room, the first is always shown."""
        if not requests:
            return
        if self._reader.sees_all_prompts and self._would_repeat_much(requests):
            self.extend("requests", lean.without_repeats(requests))
        else:
            self.extend("requests", requests)
        if not (self.result["requests"] or self.result["approvals"]):
            self.extend("requests", [request_within(requests[0], self._room - COMMA, self._measure)])

    def _would_repeat_much(self, requests: Sequence[Json]) -> bool:
        """A few short requests stay whole, since pointers would save them little."""
        if sum(len(request["prompt"]) for request in requests) > self._room:
            return True
        return self._measure(requests) > self._room or lean.repeats_a_long_section(requests)

    def add_data(self, data: Any) -> None:
        if data is None:
            return
        needed = self._measure(data)
        if needed <= self._room - _SHORTEST_ANSWER:
            self.result["data"] = data
            self._room -= needed
        else:
            self.result["warnings"].append("data is too large for a result. It is the first of the artifacts.")

    def add_answer(self, answer: str | None) -> None:
        if not answer:
            return
        if self._measure(answer) > self._room:
            answer = head(answer, self._room - self._measure(_CUT), self._measure) + _CUT
        self.result["answer"] = answer
        self._room -= self._measure(answer)


def _short_gap(gap: Json) -> Json:
    """Small enough for the preview in any script, so that a long answer cannot crowd out the first gap."""
    return {**gap, "goal": clipped(gap["goal"], 400), "reason": clipped(gap["reason"], 800)}


def _short_source(source: Json) -> Json:
    return {**source, "title": shorten(source["title"], 200)}


def _abridged(approval: Json, room: int, measure: Callable[[Any], int]) -> Json:
    """The approval within `room`. If it had to be cut, `cut` says where to read it whole."""
    if measure(approval) <= room:
        return approval
    notice = f"This is cut. Before deciding, read it whole with get_trace and node_id {approval['node_id']}."
    for length in _ABRIDGED_LENGTHS:
        shorter = {**_shortened(approval, length), "id": approval["id"], "cut": notice}
        if measure(shorter) <= room:
            return shorter
    essentials = {key: approval[key] for key in ("id", "node_id", "kind")}
    return {**essentials, "goal": shorten(approval["goal"], 200), "cut": notice}


def _shortened(value: Any, length: int) -> Any:
    """JSON with every text cut to `length` characters, and every list to half as many items."""
    if isinstance(value, dict):
        return {key: _shortened(inner, length) for key, inner in value.items()}
    if isinstance(value, list):
        return [_shortened(inner, length) for inner in value[: length // 2]]
    if isinstance(value, str):
        return shorten(value, length)
    return value
