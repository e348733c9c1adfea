"""Requests for one result, with what they share sent once.

The first prompt that has a part keeps it, and later ones point there. So the first request is always whole, and each
keeps its task, its items and the form of its reply. A program that gives each prompt to a model of its own is served
too: that model replies SEND WHOLE, and from then on the run's prompts come whole.
"""

from collections.abc import Iterator, Sequence

from roma_engine.roles.sections import SEPARATOR
from roma_server.contract.results import Json
from roma_server.service.hosting.prompts import INSTRUCTIONS, REST, SEND_WHOLE, SHORTEST_POINTED_TO, Had, Part, split

LONG_SECTION = 1000  # Characters. One this long is not repeated even where there is room.
_ALWAYS_KEPT = ("task", "format", "limits", "your_reply", "tool_output", REST)
_LEAD = f"[This points to requests above it. If you cannot see them, reply only: {SEND_WHOLE}]"


def repeats_a_long_section(requests: Sequence[Json]) -> bool:
    seen: set[str] = set()
    for request in requests:
        keys = {part.key for part in split(request["prompt"]) if len(part.body) >= LONG_SECTION}
        if keys & seen:
            return True
        seen |= keys
    return False


def without_repeats(requests: Sequence[Json]) -> Iterator[Json]:
    had: dict[str, Had] = {}
    for request in requests:
        texts = []
        new = {}
        for part in split(request["prompt"]):
            earlier = had.get(part.key)
            if not _may_be_pointed_to(part, request["role"]):
                texts.append(part.text)
            elif earlier and earlier.covers(part):
                texts.append(part.pointing_to(earlier.where))
            else:
                texts.append(part.text)
                new[part.key] = Had(where=request["id"], length=part.length)
        had |= new
        prompt = SEPARATOR.join(texts)
        if prompt != request["prompt"]:
            prompt = _LEAD + SEPARATOR + prompt
        yield {**request, "prompt": prompt}


def _may_be_pointed_to(part: Part, role: str) -> bool:
    if part.kind == INSTRUCTIONS and role != "executor":
        return False  # They give the form of the reply.
    return part.kind not in _ALWAYS_KEPT and part.length >= SHORTEST_POINTED_TO
