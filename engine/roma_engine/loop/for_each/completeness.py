"""Whether a list may be only the start of what its tools had to give."""

import json
import re
from collections import defaultdict
from typing import Any

from roma_engine.calls.tool import PREVIEW_CHARACTERS
from roma_engine.loop.node import Node
from roma_engine.support.json_values import call_key
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.tasks import Gap, Result

_PAGE_FOOTER = re.compile(r"\[page (\d+) of (\d+)[^\]\n]*\]\s*\Z")
_SAYS_THERE_IS_MORE = re.compile(r"next_?(cursor|page|page_?token|token|offset)|has_?more|(is_?)?truncated", re.I)
_REMEDY = "List it with files__items or data__query, which give the whole, or name the other pages in subtasks."


async def doubts(node: Node, listed: Result) -> list[Gap]:
    """A gap for each tool output of which the list's maker saw only a part."""
    if listed.items is not None:
        return []
    calls = []
    for step in await node.run.store.node_tool_calls(node.run.id, node.task.id):
        if step.state == "done" and step.outcome != "error" and step.path.startswith(f"round{node.round}/"):
            request = json.loads(step.inputs)
            calls.append((request["tool"], request["arguments"], ToolResult.model_validate_json(step.output)))

    reasons = _unfollowed_cursors(calls)
    if not listed.listed_by_code:
        reasons += _unread_pages(calls) + _unread_text(calls)
    return [node.task.gap("unread", f"The list may be incomplete: {reason} {_REMEDY}") for reason in reasons]


_Call = tuple[str, Any, ToolResult]


def _unfollowed_cursors(calls: list[_Call]) -> list[str]:
    last_outputs = {tool: output for tool, _, output in calls}
    reasons = []
    for tool, output in last_outputs.items():
        for key, value in _as_object(output).items():
            if value and _SAYS_THERE_IS_MORE.fullmatch(key):
                reasons.append(f"{tool} said that there is more ({key}).")
    return reasons


def _as_object(output: ToolResult) -> dict[str, Any]:
    value = output.data
    if value is None and output.text.lstrip().startswith("{"):
        try:
            value = json.loads(output.text)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


def _unread_pages(calls: list[_Call]) -> list[str]:
    seen: dict[tuple[str, str, int], set[str]] = defaultdict(set)
    for tool, arguments, output in calls:
        footer = _PAGE_FOOTER.search(output.text[-200:])
        if footer and isinstance(arguments, dict):
            others = {name: value for name, value in arguments.items() if name != "page"}
            seen[tool, call_key(tool, others), int(footer[2])].add(footer[1])
    return [
        f"only {len(pages)} of {total} pages of {tool} were read."
        for (tool, _, total), pages in seen.items()
        if len(pages) < total
    ]


def _unread_text(calls: list[_Call]) -> list[str]:
    if any(tool.startswith("results__") for tool, _, _ in calls):
        return []
    return [
        f"only the start of the {len(output.text):,} characters from {tool} was read."
        for tool, _, output in calls
        if len(output.text) > PREVIEW_CHARACTERS and not tool.startswith("web__")  # Only a part of a page is a list.
    ]
