"""A reply's schema in the form that a provider can enforce, and the reply turned back into what was asked for.

Local servers and Gemini take `any` schema, less the few limits that llama.cpp cannot turn into a grammar. Claude takes
a `closed` one: an object at the root, every property declared, few keywords. OpenAI's `strict` ones also require every
property. So for those two:

- a root that is no object is wrapped in one;
- an object with undeclared properties, or a value of any type, travels as JSON text;
- limits such as `maximum` move into the description;
- under `strict`, a property that may be missing may be null instead.

Whatever the provider enforces, the roles check the reply against the original schema.
"""

import json
import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

Dialect = Literal["any", "closed", "strict"]
Schema = dict[str, Any]

WRAPPER = "value"
MOST_NODES = 2000  # References can multiply a small schema.
DEEPEST = 30  # Ends a schema that refers to itself.
MOST_REPEATS = 1000  # Of a character or an item, in a grammar. llama.cpp gives up near 2,000.
_REPEATS = ("minLength", "maxLength", "minItems", "maxItems")
_PLAIN_PATTERN = re.compile(r"\^[^\\]*\$")  # llama.cpp needs both anchors, and knows no class such as \d.
_IN_WORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("pattern", "format", "minItems", "maxItems", "uniqueItems", "default"),
)
_BEYOND_CLOSED = ("allOf", "not", "if", "prefixItems", "dependentSchemas", "$dynamicRef")
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class _Inexpressible(Exception):
    """No closed schema allows the same values."""


@dataclass(frozen=True)
class _Shape:
    """A closed schema, with what is needed to undo the closing in a value."""

    schema: Schema
    is_text: bool = False
    properties: "dict[str, _Shape] | None" = None
    null_means_absent: frozenset[str] = frozenset()
    items: "_Shape | None" = None
    choices: "tuple[_Shape, ...]" = ()

    def restore(self, value: Any) -> Any:
        if self.choices:
            fitting = [choice for choice in self.choices if choice.fits(value)]
            fitting.sort(key=lambda choice: choice.is_text)
            return fitting[0].restore(value) if fitting else value
        if self.is_text and isinstance(value, str):
            with suppress(ValueError):
                return json.loads(value)
        if self.items and isinstance(value, list):
            return [self.items.restore(item) for item in value]
        if self.properties is None or not isinstance(value, dict):
            return value
        restored = {}
        for name, inner in value.items():
            if inner is None and name in self.null_means_absent:
                continue
            restored[name] = self.properties[name].restore(inner) if name in self.properties else inner
        return restored

    def fits(self, value: Any) -> bool:
        if self.choices:
            return any(choice.fits(value) for choice in self.choices)
        if isinstance(value, dict):
            return self.properties is not None and value.keys() <= self.properties.keys()
        if isinstance(value, list):
            return self.items is not None
        if "enum" in self.schema:
            return value in self.schema["enum"]
        return self.schema.get("type") == _SCALARS[type(value)]


@dataclass(frozen=True)
class Format:
    schema: Schema
    is_strict: bool = False
    _shape: _Shape | None = None
    _is_wrapped: bool = False

    @property
    def parameter(self) -> dict[str, Any]:
        """The value of `response_format`."""
        return {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": self.schema, "strict": self.is_strict},
        }

    def restore(self, text: str) -> str:
        """The reply as the original schema has it. One that ignored the format is left as it is."""
        if self._shape is None:
            return text
        try:
            written = json.loads(text)
        except (ValueError, RecursionError):
            return text
        value = written
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {WRAPPER}:
            value = value[WRAPPER]
        value = self._shape.restore(value)
        return text if value == written else json.dumps(value, ensure_ascii=False)


def format_for(schema: Schema, dialect: Dialect) -> Format | None:
    if dialect == "any":
        return Format(_for_grammar(schema))
    try:
        shape = _Closer(schema, requires_all=dialect == "strict").close(schema, depth=0)
    except _Inexpressible:
        shape = None
    if shape is None or shape.is_text:
        # Without `strict`, OpenAI takes any schema of an object as guidance.
        return Format(schema) if dialect == "strict" and schema.get("type") == "object" else None
    if shape.properties is not None:
        return Format(shape.schema, True, shape)
    return Format(_object({WRAPPER: shape.schema}, [WRAPPER]), True, shape, True)


def _for_grammar(schema: Schema) -> Schema:
    """Given a limit that it cannot compile, llama.cpp enforces nothing at all, and then fails to read the reply."""
    from referencing.jsonschema import DRAFT202012

    copy = deepcopy(schema)
    unvisited = [copy]
    while unvisited:
        node = unvisited.pop()
        for keyword in _REPEATS:
            if node.get(keyword, 0) > MOST_REPEATS:
                del node[keyword]
        if "pattern" in node and not _PLAIN_PATTERN.fullmatch(node["pattern"]):
            del node["pattern"]
        unvisited += [inner for inner in DRAFT202012.subresources_of(node) if isinstance(inner, dict)]
    return copy


def _object(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class _Closer:
    def __init__(self, root: Schema, *, requires_all: bool) -> None:
        self._root = root
        self._requires_all = requires_all
        self._nodes = 0

    def close(self, node: Any, depth: int) -> _Shape:
        self._nodes += 1
        if depth > DEEPEST or self._nodes > MOST_NODES:
            raise _Inexpressible
        if not isinstance(node, dict):
            node = {}
        if any(keyword in node for keyword in _BEYOND_CLOSED):
            raise _Inexpressible
        if "$ref" in node:
            beside = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
            return self.close(self._follow(node["$ref"]) | beside, depth + 1)

        shape = self._structure(node, depth + 1)
        notes = [node.get("description", "")]
        notes += [f"{keyword}: {json.dumps(node[keyword])}." for keyword in _IN_WORDS if node.get(keyword) is not None]
        if shape.is_text:
            notes.append(f"Write this {node.get('type', 'value')} as JSON text, inside a string.")
        if description := " ".join(filter(None, notes)):
            shape.schema["description"] = description
        return shape

    def _structure(self, node: Schema, depth: int) -> _Shape:
        kind = node.get("type")
        if choices := node.get("anyOf") or node.get("oneOf"):
            if "properties" in node or "items" in node:
                raise _Inexpressible
            inherited = {"type": kind} if kind else {}
            return _either([self.close(inherited | choice, depth) for choice in choices if isinstance(choice, dict)])
        if "const" in node or "enum" in node:
            return _enumeration(node["enum"] if "enum" in node else [node["const"]])
        if isinstance(kind, list):
            bare = {keyword: value for keyword, value in node.items() if keyword not in (*_IN_WORDS, "description")}
            return _either([self.close(bare | {"type": each}, depth) for each in kind])
        if kind in _SCALARS.values():
            return _Shape({"type": kind})
        if kind == "array":
            items = self.close(node.get("items"), depth)
            return _Shape({"type": "array", "items": items.schema}, items=items)
        if _declares_everything(node):
            return self._close_object(node, depth)
        return _Shape({"type": "string"}, is_text=True)

    def _close_object(self, node: Schema, depth: int) -> _Shape:
        shapes = {name: self.close(inner, depth) for name, inner in node["properties"].items()}
        required = list(node.get("required", ()))
        nullable: frozenset[str] = frozenset()
        if self._requires_all:
            nullable = frozenset(name for name in shapes if name not in required and not shapes[name].fits(None))
            required = list(shapes)
        properties = {name: shape.schema for name, shape in shapes.items()}
        for name in nullable:
            properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        return _Shape(_object(properties, required), properties=shapes, null_means_absent=nullable)

    def _follow(self, reference: str) -> Schema:
        target: Any = self._root
        for name in reference.split("/")[1:]:
            target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not (reference.startswith("#/") and isinstance(target, dict)):
            raise _Inexpressible
        return target


def _declares_everything(node: Schema) -> bool:
    declared = node.get("properties") or {}
    if not declared or "patternProperties" in node or node.get("additionalProperties", False) is not False:
        return False
    return all(name in declared for name in node.get("required", ()))


def _either(choices: list[_Shape]) -> _Shape:
    return _Shape({"anyOf": [choice.schema for choice in choices]}, choices=tuple(choices))


def _enumeration(values: list[Any]) -> _Shape:
    """One list for each type of value, since a closed schema states a type everywhere."""
    by_type: dict[str, list[Any]] = {}
    for value in values:
        if type(value) not in _SCALARS:
            raise _Inexpressible
        by_type.setdefault(_SCALARS[type(value)], []).append(value)
    choices = [_Shape({"type": kind, "enum": members}) for kind, members in by_type.items()]
    return choices[0] if len(choices) == 1 else _either(choices)
