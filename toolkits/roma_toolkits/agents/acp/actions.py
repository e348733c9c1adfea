"""An agent's tool calls as the engine's actions, and whether each stays inside the agent's copy."""

import json
import os
from pathlib import Path
from typing import Any

from acp import schema

from roma_engine.tools.agent import Action

_FILE_KINDS = ("read", "search", "edit", "delete", "move")
_PATH_WORDS = ("path", "file", "dir", "source", "destination")
"""How the name of an input ends that names a file."""


def merged(earlier: schema.ToolCallUpdate | None, update: schema.ToolCallUpdate) -> schema.ToolCallUpdate:
    """An update has only the fields that have changed."""
    if earlier is None:
        return update
    return earlier.model_copy(update={name: value for name, value in update if value is not None})


def action_of(call: schema.ToolCallUpdate, folder: Path) -> Action:
    kind = call.kind or "other"
    state = call.status or "pending"
    paths = _paths(call)
    arguments: dict[str, Any] = {"title": call.title or kind}
    if call.raw_input:
        arguments["input"] = call.raw_input
    if paths:
        arguments["paths"] = paths
    edits = [part for part in call.content or () if isinstance(part, schema.FileEditToolCallContent)]
    if edits:
        arguments["edits"] = [{"path": edit.path, "old": edit.old_text, "new": edit.new_text} for edit in edits]
    text = _text(call)
    if text and state == "pending":
        arguments["details"] = text
    are_inside = bool(paths) and all(_is_inside(path, folder) for path in paths)
    stays_inside = kind == "think" or (kind in _FILE_KINDS and are_inside)
    return Action(kind, arguments, stays_inside, state, text)


def _paths(call: schema.ToolCallUpdate) -> list[str]:
    """Every path that the call names, in any of its fields."""
    paths = [location.path for location in call.locations or ()]
    paths += [part.path for part in call.content or () if isinstance(part, schema.FileEditToolCallContent)]
    paths += _paths_in(call.raw_input)
    return list(dict.fromkeys(paths))


def _paths_in(value: object, name: str = "") -> list[str]:
    if isinstance(value, dict):
        return [path for key, inner in value.items() for path in _paths_in(inner, key)]
    if isinstance(value, list):
        return [path for inner in value for path in _paths_in(inner, name)]
    is_path = isinstance(value, str) and name.lower().removesuffix("s").endswith(_PATH_WORDS)
    return [str(value)] if is_path and value else []


def _is_inside(name: str, folder: Path) -> bool:
    """Links are followed: a copy's .venv leads into the user's tree. What is in .git can make git run a program."""
    try:
        path = Path(os.path.realpath(folder / os.path.expanduser(name)))
    except (OSError, ValueError):
        return False
    if "://" in name or not path.is_relative_to(folder):
        return False
    return ".git" not in (part.lower() for part in path.relative_to(folder).parts)


def _text(call: schema.ToolCallUpdate) -> str:
    blocks = [part.content for part in call.content or () if isinstance(part, schema.ContentToolCallContent)]
    text = "\n".join(block.text for block in blocks if isinstance(block, schema.TextContentBlock))
    if text or call.raw_output is None:
        return text
    return call.raw_output if isinstance(call.raw_output, str) else json.dumps(call.raw_output, ensure_ascii=False)
