"""A tool's JSON Schema, rewritten for a model: valid, free of references, of bounded size, and with the same meaning.

The result accepts every value that the original does. What it cannot say in plain keywords, it says in a description.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from roma_engine.text.strings import defuse, shorten

Schema = dict[str, Any]

LARGEST = 24_000  # Characters, roughly. Larger schemas lose detail until they fit.
DEEPEST = 16  # Levels of nested values.
MOST_STEPS = 64  # References and unions on the way to one value.
NODE_CHARACTERS = 30  # What a schema takes without its names and texts.
EXAMPLES_OF_LONG_ENUM = 10

_ANYTHING = "Any JSON value."
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_TEXTS = ("format", "pattern")
# Providers refuse or drop these keywords, so they are quoted in the description.
_QUOTED = (
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
    "contentEncoding",
    "contentMediaType",
    "examples",
)


@dataclass(frozen=True)
class _Detail:
    """How much of a schema is spelled out."""

    repeats: bool = True
    """Whether a definition is written out wherever it is used, or only once."""
    depth: int = DEEPEST
    text: int = 2000
    """Characters of one description or default."""
    members: int = 2000
    """Properties of one object, values of one enum, or choices of one union."""


@dataclass(frozen=True)
class _Position:
    path: str = ""
    """Such as `filter.rules[]`."""
    depth: int = 0
    steps: int = 0

    def inside(self, suffix: str) -> "_Position":
        return _Position((self.path + suffix).removeprefix("."), self.depth + 1, self.steps + 1)

    def beside(self) -> "_Position":
        return replace(self, steps=self.steps + 1)


class _TooLarge(Exception):
    pass


def expand(schema: Any, *, omit: Collection[str] = (), mask: Callable[[str], str] = str) -> Schema:
    """The schema in as much detail as fits, without the keywords in `omit`. Any JSON value is taken for a schema.

    `mask` removes secrets from descriptions and examples. A default that holds one is left out.
    """
    for detail in _less_and_less_detail():
        with suppress(_TooLarge):
            return _Expansion(schema, detail, omit, mask).of({"$ref": "#"}, _Position())
    return {"description": "Its schema is too large to show."}


def expand_parameters(schema: Any, *, mask: Callable[[str], str] = str) -> Schema:
    """As `expand`, but always one object with properties, since providers take nothing else at the top."""
    expanded = expand(schema, mask=mask)
    if "anyOf" in expanded:
        expanded = _all_of(_pooled(expanded.pop("anyOf")), expanded)
    kept = {key: value for key, value in expanded.items() if key not in ("enum", "items", "prefixItems")}
    if kept.get("description") == _ANYTHING:
        del kept["description"]
    return {"properties": {}, **kept, "type": "object"}


def _less_and_less_detail() -> Iterator[_Detail]:
    yield _Detail()
    yield _Detail(repeats=False)
    yield _Detail(repeats=False, text=300, members=300)
    for depth in (8, 5, 3, 2, 1):
        yield _Detail(repeats=False, depth=depth, text=120, members=100)
    yield _Detail(repeats=False, depth=1, text=60, members=20)


class _Expansion:
    """One try at a level of detail. It gives up as soon as it has written too much, so its time is bounded too."""

    def __init__(self, root: Any, detail: _Detail, omit: Collection[str], mask: Callable[[str], str]) -> None:
        self._root = root
        self._detail = detail
        self._omit = omit
        self._mask = mask
        self._room = LARGEST
        self._written: dict[str, _Position] = {}
        """Where each reference that is not to be written again was written."""
        self._finished: dict[tuple[str, str], Schema] = {}
        """By reference and path. The choices of a union share a path, so they cannot point to each other by it."""

    def of(self, node: Any, at: _Position) -> Schema:
        return self._part(node, at) or {"description": _ANYTHING}

    def _part(self, node: Any, at: _Position) -> Schema:
        """Like `of`, but a schema that says nothing stays empty, so that it can be combined with others."""
        self._take(NODE_CHARACTERS)
        if node is False:
            return {"description": "Not allowed."}
        if not isinstance(node, dict):
            return {}
        if at.steps > MOST_STEPS:
            return _noted(_type_of(node), "Its details are left out.")
        schema = self._own(node, at)
        if isinstance(node.get("$ref"), str):
            schema = _all_of(schema, self._referred(node["$ref"], at))
        for part in _listed(node, "allOf"):
            schema = _all_of(schema, self._part(part, at.beside()))
        for keyword in ("anyOf", "oneOf"):
            if _listed(node, keyword):
                schema = self._with_choices(schema, node[keyword], at)
        if node.get("nullable") is True and schema:  # OpenAPI's way to say it.
            schema = _any_of([schema, {"type": "null"}])
        return schema

    def _take(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise _TooLarge

    def _own(self, node: Schema, at: _Position) -> Schema:
        """All but references and combinations."""
        schema = _type_of(node) | _constraints(node)
        for keyword in self._omit:
            schema.pop(keyword, None)
        if isinstance(node.get("description"), str) and node["description"]:
            schema["description"] = defuse(shorten(self._mask(node["description"]), self._detail.text))
        default = _json(node.get("default"))
        if default != "null" and len(default) <= self._detail.text and self._mask(default) == default:
            schema["default"] = node["default"]
        quoted = {keyword: node[keyword] for keyword in _QUOTED if keyword in node}
        if quoted:
            schema = _noted(schema, f"Also: {shorten(self._mask(_json(quoted)), self._detail.text)}")
        schema = self._with_values(schema, node)
        self._take(len(_json(schema)))
        schema = self._with_properties(schema, node, at)
        return self._with_items(schema, node, at)

    def _with_values(self, schema: Schema, node: Schema) -> Schema:
        values = [node["const"]] if "const" in node else _listed(node, "enum")
        if not values:
            return schema
        if len(values) > self._detail.members:
            examples = shorten(_json(values[:EXAMPLES_OF_LONG_ENUM]), self._detail.text)
            return _noted(schema, f"One of {len(values):,} values, such as {examples}.")
        if all(isinstance(value, str) for value in values):
            return {"type": "string", **schema, "enum": values}
        return {**schema, "enum": values}

    def _referred(self, reference: str, at: _Position) -> Schema:
        target = _resolve(reference, self._root)
        if target is None:
            return {"description": f"As defined at {shorten(reference, 100)}, which the tool does not supply."}
        if (reference, at.path) in self._finished:
            self._take(len(_json(self._finished[reference, at.path])))
            return dict(self._finished[reference, at.path])
        earlier = self._written.get(reference)
        if earlier and earlier.depth <= at.depth:
            if earlier.path == at.path:
                return {}  # It is defined as itself.
            self._take(len(earlier.path))
            name = f"`{earlier.path}`" if earlier.path else "the whole"
            return _noted(_type_of(target), f"Has the same shape as {name}.")
        self._written[reference] = at
        schema = self._part(target, at.beside())
        self._finished[reference, at.path] = schema
        is_small = "properties" not in schema and len(_json(schema)) <= 4 * NODE_CHARACTERS
        if self._detail.repeats or (is_small and schema):
            self._written.pop(reference, None)
        return schema

    def _with_choices(self, schema: Schema, nodes: list[Any], at: _Position) -> Schema:
        if len(nodes) > self._detail.members:
            return _noted(schema, f"One of {len(nodes):,} forms, which are too many to show.")
        choices = [self._part(node, at.beside()) for node in nodes]
        if "properties" in schema:
            return _all_of(schema, _pooled(choices))
        return _all_of(schema, _any_of(choices))

    def _with_properties(self, schema: Schema, node: Schema, at: _Position) -> Schema:
        properties = _mapped(node, "properties")
        required = dict.fromkeys(name for name in _listed(node, "required") if isinstance(name, str))
        patterns = _mapped(node, "patternProperties")
        others = node.get("additionalProperties")
        if not (properties or required or patterns or isinstance(others, dict | bool)):
            return schema
        if at.depth >= self._detail.depth:
            return _noted(schema, "Its fields are left out.")

        names = list(properties | required)
        if len(names) > self._detail.members:
            schema = _noted(schema, f"{len(names) - self._detail.members:,} more fields are left out.")
            names = list(required | properties)[: self._detail.members]
            others = None
        elif patterns:
            schema = _noted(schema, f"Other keys match {shorten(' or '.join(patterns), self._detail.text)}.")
            others = {"anyOf": [*patterns.values(), others] if isinstance(others, dict) else [*patterns.values()]}
        self._take(sum(map(len, names)))
        if names:
            schema["properties"] = {name: self.of(properties.get(name), at.inside(f".{name}")) for name in names}
        if required:
            schema["required"] = [name for name in names if name in required]
        if isinstance(others, dict):
            schema["additionalProperties"] = self.of(others, at.inside(".*"))
        elif isinstance(others, bool):
            schema["additionalProperties"] = others
        return schema

    def _with_items(self, schema: Schema, node: Schema, at: _Position) -> Schema:
        """Every array gets `items`, which some providers demand."""
        if "array" not in _types(schema):
            return schema
        if at.depth >= self._detail.depth:
            return {**schema, "items": {"description": "Their details are left out."}}
        positions = _listed(node, "prefixItems") or _listed(node, "items")
        if not positions:
            return {**schema, "items": self.of(node.get("items"), at.inside("[]"))}

        members = [self.of(item, at.inside(f"[{index}]")) for index, item in enumerate(positions)]
        self._take(len(_json(members)))  # They are written twice.
        rest = node.get("items" if "prefixItems" in node else "additionalItems")
        if rest is False:
            schema.setdefault("maxItems", len(members))
        # For a provider that drops `prefixItems`, `items` must allow the members too.
        choices = list(members)
        if schema.get("maxItems", math.inf) > len(members):
            choices.append(self._part(rest, at.inside("[]")))
        return {**schema, "prefixItems": members, "items": _any_of(choices) or {"description": _ANYTHING}}


def _resolve(reference: str, root: Any) -> Any:
    """What a reference within the schema points to. Nothing is fetched."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    target = root
    for part in reference.split("/")[1:]:
        name = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(target, dict):
            target = target.get(name)
        elif isinstance(target, list) and name.isdecimal() and len(name) < 10 and int(name) < len(target):
            target = target[int(name)]
        else:
            return None
    return target


def _type_of(node: Any) -> Schema:
    """The `type` that a schema states or implies, as a schema."""
    if not isinstance(node, dict):
        return {}
    stated = _types(node)
    if stated and all(name in _TYPES for name in stated):
        return _typed(stated)
    if stated:
        return {"description": f"Of type {shorten(_json(node['type']), 60)}."}
    if _mapped(node, "properties"):
        return {"type": "object"}
    if "items" in node or "prefixItems" in node:
        return {"type": "array"}
    return {}


def _types(schema: Schema) -> list[Any]:
    stated = schema.get("type") or []
    return stated if isinstance(stated, list) else [stated]


def _typed(names: list[str]) -> Schema:
    names = list(dict.fromkeys(names))
    return {"type": names[0] if len(names) == 1 else names}


def _constraints(node: Schema) -> Schema:
    """The keywords that are copied as they are, if their values make sense."""
    kept = {key: node[key] for key in _TEXTS if isinstance(node.get(key), str)}
    kept |= {key: node[key] for key in _COUNTS if type(node.get(key)) is int and node[key] >= 0}
    kept |= {key: node[key] for key in _BOUNDS if type(node.get(key)) in (int, float) and abs(node[key]) < math.inf}
    if kept.get("multipleOf", 1) <= 0:
        del kept["multipleOf"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True and bound in kept:  # Draft 4's way to say it.
            kept[exclusive] = kept.pop(bound)
    if node.get("uniqueItems") is True:
        kept["uniqueItems"] = True
    return kept


def _all_of(first: Schema, second: Schema) -> Schema:
    """One schema for a value that must satisfy both. Where they differ in a keyword, the first's stands."""
    merged = second | first
    if "description" in first and second.get("description", _ANYTHING) not in (_ANYTHING, first["description"]):
        merged = _noted(merged, second["description"])
    if first.get("description") == _ANYTHING and second:
        return second
    if "items" in first and "items" in second:
        merged["items"] = _all_of(first["items"], second["items"])
    if "properties" in first and "properties" in second:
        properties = dict(first["properties"])
        for name, schema in second["properties"].items():
            properties[name] = _all_of(properties.get(name, {}), schema)
        merged["properties"] = properties
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return merged


def _any_of(choices: list[Schema]) -> Schema:
    """One schema for a value that must satisfy one of them, with no `anyOf` if plainer keywords say the same."""
    flat = [inner for choice in choices for inner in (choice["anyOf"] if list(choice) == ["anyOf"] else [choice])]
    choices = list({_json(choice): choice for choice in flat}.values())
    if {} in choices:
        return {}
    if len(choices) == 1:
        return choices[0]
    if all(choice.keys() == {"type"} for choice in choices):
        return _typed([name for choice in choices for name in _types(choice)])
    if all(choice.keys() == {"type", "enum"} and choice["type"] == "string" for choice in choices):
        return {"type": "string", "enum": list(dict.fromkeys(value for each in choices for value in each["enum"]))}
    others = [choice for choice in choices if choice != {"type": "null"}]
    if len(others) == 1 and "type" in others[0] and others[0].keys().isdisjoint({"enum", "anyOf"}):
        return others[0] | _typed([*_types(others[0]), "null"])
    return {"anyOf": choices}


def _pooled(choices: list[Schema]) -> Schema:
    """One object with the properties of all the choices, and a description of which go together."""
    objects = [choice for choice in choices if "properties" in choice]
    if not objects:
        return {}
    if len(choices) == 1:
        return objects[0]
    forms: dict[str, list[Schema]] = {}
    for choice in objects:
        for name, schema in choice["properties"].items():
            forms.setdefault(name, []).append(schema)
    pooled: Schema = {"properties": {name: _any_of(schemas) for name, schemas in forms.items()}}
    required = [name for name in forms if all(name in choice.get("required", ()) for choice in choices)]
    if required:
        pooled["required"] = required
    return _noted(pooled, f"Use one of these sets of fields: {' or '.join(map(_field_set, objects))}.")


def _field_set(choice: Schema) -> str:
    """Such as `(kind="circle", radius, colour?)`."""
    fields = []
    for name, schema in choice["properties"].items():
        field = name if name in choice.get("required", ()) else f"{name}?"
        if len(schema.get("enum", ())) == 1:
            field += f"={_json(schema['enum'][0])}"
        fields.append(field)
    return f"({', '.join(fields)})"


def _noted(schema: Schema, note: str) -> Schema:
    return {**schema, "description": f"{schema.get('description', '')} {defuse(note)}".strip()}


def _listed(node: Schema, keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _mapped(node: Schema, keyword: str) -> Schema:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise _TooLarge from None
