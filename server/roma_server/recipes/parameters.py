"""A recipe's parameters. The command line and MCP prompts give only text, which is read as the parameter's type."""

import json
import re
from typing import Any, Literal

from roma_engine import Strict
from roma_engine.errors import unknown
from roma_engine.text.templates import as_text

_SEPARATOR = re.compile(r"[,\n](?![^()]*\))")  # A comma inside brackets belongs to a column's meaning.
_COLUMN = re.compile(r"(?P<name>[^:]+?)\s*(?::\s*(?P<type>\w+)\s*(?:\((?P<meaning>.*)\))?)?", re.DOTALL)
_COLUMN_TYPES: dict[str, dict[str, Any]] = {
    "text": {"type": ["string", "null"]},
    "string": {"type": ["string", "null"]},
    "number": {"type": ["number", "null"]},
    "integer": {"type": ["integer", "null"]},
    "boolean": {"type": ["boolean", "null"]},
    "date": {"type": ["string", "null"], "format": "date", "description": "As YYYY-MM-DD."},
}
_UNTYPED_COLUMN = {"type": ["string", "number", "null"]}


class Parameter(Strict):
    description: str = ""
    default: Any = None
    """Without one, the parameter is required."""
    type: Literal["list", "paths", "columns"] | None = None

    @property
    def is_required(self) -> bool:
        return self.default is None

    @property
    def meaning(self) -> str:
        if self.is_required:
            return f"{self.description} Required.".strip()
        return f"{self.description} Default: {json.dumps(self.default, ensure_ascii=False)}.".strip()

    def read(self, value: Any) -> Any:
        """The value that fills the recipe. Raises ValueError with what is wrong."""
        if self.type == "columns":
            return _columns_schema(_parsed(value))
        if self.type == "paths":  # A path may have a comma in it.
            paths = _parsed(value)
            return _not_empty(paths if isinstance(paths, list) else [paths])
        if self.type == "list":
            texts = [as_text(entry) for entry in _entries(_parsed(value))]
            return _not_empty(texts) if self.is_required else texts
        if isinstance(self.default, list):
            return _entries(_parsed(value))
        if isinstance(value, str) and isinstance(self.default, int | float | dict):
            return _like(self.default, value)
        return value


def _parsed(value: Any) -> Any:
    """A list or an object that was written as JSON text. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _like(default: object, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    kinds = {type(default), type(value)}
    if len(kinds) > 1 and kinds != {int, float}:
        raise ValueError(f"it must be of the same kind as its default, {as_text(default)}")
    return value


def _entries(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        raise ValueError("it must be a list, or text with commas between the entries")
    return [entry.strip() for entry in _SEPARATOR.split(value) if entry.strip()]


def _not_empty(entries: list[Any]) -> list[Any]:
    if not entries:
        raise ValueError("it must not be empty")
    return entries


def _columns_schema(columns: Any) -> dict[str, Any]:
    """The JSON Schema of a row. Every cell may be null, so that a model need not invent what an item lacks."""
    if isinstance(columns, dict) and columns.get("type") in ("object", "array"):
        return columns
    if isinstance(columns, dict):
        columns = [f"{name}: {kind}" for name, kind in columns.items()]
    properties: dict[str, Any] = {}
    for entry in _not_empty(_entries(columns)):
        column = _COLUMN.fullmatch(as_text(entry).strip())
        if not column or not isinstance(entry, str):
            raise ValueError(f"write each column as name, name: type, or name: type (meaning), and not as {entry!r}")
        if column["name"] in properties:
            raise ValueError(f"the column {column['name']!r} is named twice")
        properties[column["name"]] = _column_schema(column["type"], column["meaning"])
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _column_schema(kind: str | None, meaning: str | None) -> dict[str, Any]:
    if kind is None:
        return dict(_UNTYPED_COLUMN)
    if kind.lower() not in _COLUMN_TYPES:
        raise ValueError(unknown("column type", kind, _COLUMN_TYPES).removesuffix("."))
    schema = dict(_COLUMN_TYPES[kind.lower()])
    if meaning:
        schema["description"] = f"{schema.get('description', '')} {meaning}".strip()
    return schema
