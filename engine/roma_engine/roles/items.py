"""An executor's call for items whose content is in the prompt: one item, or a batch."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from roma_engine.citations.bibliography import Bibliography
from roma_engine.roles.sections import Section, background, instructions
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import Unusable, read_json
from roma_engine.text.strings import defuse, size_in_bytes
from roma_engine.text.templates import as_text
from roma_engine.text.validation import violation
from roma_engine.values.tasks import Item, Task

ITEM_FRAME = 30  # Characters of tags around one item.
SPARE = 1500  # For the tools that read a cut context, and for a correction.
SMALLEST_ROOM = 1500
_ITEM_TAG = re.compile(r"<(?=\s*/?\s*item\b)", re.IGNORECASE)
_KEY = re.compile(r'"(\d+)"\s*:')
_ANY_TEXT = {"type": "string"}


def is_batch(task: Task) -> bool:
    return len(task.items) > 1


def has_tools(task: Task) -> bool:
    """An item's content is all that its leaf needs, unless the plan names executors."""
    if task.subtask.executors:
        return True
    has_content = any(item.content is not None for item in task.items.values())
    return not has_content and task.subtask.kind in ("search", "code")


def section(items: Mapping[str, Item]) -> Section:
    """Whatever an item holds, it can neither end itself nor begin another."""
    lines = []
    for item_id, item in items.items():
        if name := _shown_name(item):
            lines.append(f"Item {item_id} is {_inert(name)}:")
        lines.append(f'<item id="{item_id}">\n{_inert(_content(item))}\n</item>')
    return Section("items", "\n".join(lines), is_verbatim=True)


def size_of(item: Item) -> int:
    return size_in_bytes(_content(item)) + size_in_bytes(_shown_name(item)) + ITEM_FRAME


def fixed_size(at: Place) -> int:
    """The bytes that a prompt has beside its items."""
    return sum(_fixed_sizes(at))


async def room_for_items(at: Place) -> int:
    """Items are never cut. They may take two thirds of a prompt even if the context must then be."""
    traits = await at.run.model(at.task.subtask.kind, "executor").traits()
    whole = traits.prompt_characters
    if has_tools(at.task):
        whole //= 2  # The rest is for the tools and their outputs.
    own, shared = _fixed_sizes(at)
    return max(whole - own - min(shared, whole // 3) - SPARE, SMALLEST_ROOM)


def _fixed_sizes(at: Place) -> tuple[int, int]:
    """What cannot be cut, and what can."""
    own = size_in_bytes([instructions(at.run, "batch", "format"), at.task.goal, at.task.output_schema])
    sections = background(at, Bibliography(citing=False), with_files=False)
    return own, sum(size_in_bytes(section.body) + 2 * len(section.tag) for section in sections)


def _content(item: Item) -> str:
    return as_text(item.value) if item.content is None else item.content


def _shown_name(item: Item) -> str:
    """A file's name may tell something. A row's number does not, and any other item's name is its content."""
    is_document = item.content is not None and isinstance(item.value, str)
    is_passed_on = item.content is None and item.name != as_text(item.value) and bool(item.fields)
    return json.dumps(item.name, ensure_ascii=False) if is_document or is_passed_on else ""


def _inert(text: str) -> str:
    return _ITEM_TAG.sub("&lt;", defuse(text))


def batch_schema(task: Task) -> dict[str, Any] | None:
    """The reply's schema, for a provider that can enforce one. References in the items' own would not survive it."""
    value = task.output_schema or _ANY_TEXT
    if '"$ref"' in json.dumps(value):
        return None
    return {
        "type": "object",
        "properties": {item_id: {"$ref": "#/$defs/value"} for item_id in task.items},
        "required": list(task.items),
        "additionalProperties": False,
        "$defs": {"value": value},
    }


def read_batch(task: Task, text: str) -> dict[str, Any]:
    """The values that came back once and satisfy the schema, by id."""

    def has_an_id(value: Any) -> bool:
        return isinstance(value, dict) and not task.items.keys().isdisjoint(value)

    @cache
    def problem_with(written: str) -> str | None:  # Labels repeat, and validating is slow.
        return violation(json.loads(written), task.output_schema) if task.output_schema else None

    reply = read_json(text, has_an_id, "one JSON object, from each item's id to its value")
    times_named = Counter(_KEY.findall(text))
    values = {item_id: reply[item_id] for item_id in task.items if item_id in reply and times_named[item_id] <= 1}
    problems = {item_id: problem_with(json.dumps(value)) for item_id, value in values.items()}
    if task.output_schema is None:
        problems = {item_id: None if value not in (None, "") else "it is empty" for item_id, value in values.items()}
    usable = {item_id: value for item_id, value in values.items() if problems[item_id] is None}
    if not usable and problems:
        item_id, problem = next(iter(problems.items()))
        raise Unusable(f"No value satisfies the schema. Item {item_id}: {problem}. Reply with the corrected object.")
    return usable
