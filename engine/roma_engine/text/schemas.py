"""JSON Schema in the small dialect that every host accepts, for this server's own tools.

It loses what the dialect cannot say. Schemas that others wrote go through tool_schemas.py instead.
"""

import json
from typing import Any

DEEPEST = 8  # Ends a schema that refers to itself.
_KEPT = ("type", "description", "enum", "default", "minimum", "maximum", "minItems", "maxItems")


def simplify(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's parameters with no references or unions, and with `items` on every array."""
    return {"properties": {}, **_simplify(schema, schema, ()), "type": "object"}


def _simplify(node: Any, root: dict[str, Any], trail: tuple[str, ...]) -> dict[str, Any]:
    """`trail` holds the references that were followed to reach this node."""
    if not isinstance(node, dict):
        return {"type": "string"}
    reference = node.get("$ref")
    if isinstance(reference, str):
        if reference in trail or len(trail) >= DEEPEST:
            return {"type": "object"}
        rest = {key: value for key, value in node.items() if key != "$ref"}
        return _simplify({**_follow(reference, root), **rest}, root, (*trail, reference))
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(node.get(keyword), list):
            return _merge(node, keyword, root, trail)
    simple = _kept(node)
    if "const" in node:
        simple["enum"] = [node["const"]]
    if isinstance(simple.get("type"), list):
        simple["type"] = next((name for name in simple["type"] if name != "null"), "string")
    if isinstance(node.get("properties"), dict):
        properties = {name: _simplify(inner, root, trail) for name, inner in node["properties"].items()}
        simple |= {"type": "object", "properties": properties}
        named = node["required"] if isinstance(node.get("required"), list) else []
        if required := [name for name in named if name in properties]:
            simple["required"] = required
    if simple.get("type") == "array" or "items" in node:
        simple |= {"type": "array", "items": _simplify(node.get("items") or None, root, trail)}
    return {"type": "string", **simple}


def _kept(node: dict[str, Any]) -> dict[str, Any]:
    return {key: node[key] for key in _KEPT if node.get(key) is not None}


def _follow(reference: str, root: dict[str, Any]) -> dict[str, Any]:
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if reference.startswith("#") and isinstance(target, dict) else {"type": "object"}


def _merge(node: dict[str, Any], keyword: str, root: dict[str, Any], trail: tuple[str, ...]) -> dict[str, Any]:
    """One schema for several: objects pool their properties, and other choices are named in the description."""
    own = {key: value for key, value in node.items() if key != keyword}
    choices = [_simplify(choice, root, trail) for choice in node[keyword] if choice != {"type": "null"}]
    if "properties" in own:
        choices.append(_simplify(own, root, trail))
    merged = dict(choices[0]) if choices else {}
    merged |= _kept(own)
    if objects := [choice for choice in choices if "properties" in choice]:
        needs = [set(choice.get("required", ())) for choice in objects]
        required = set.union(*needs) if keyword == "allOf" else set.intersection(*needs)
        merged["properties"] = {name: inner for choice in objects for name, inner in choice["properties"].items()}
        merged |= {"type": "object", "required": sorted(required | set(own.get("required", ())))}
    elif choices and all("enum" in choice for choice in choices):
        merged["enum"] = [value for choice in choices for value in choice["enum"]]
    elif len(choices) > 1 and keyword != "allOf":
        merged["description"] = f"{merged.get('description', '')} May also be: {json.dumps(choices[1:])[:300]}".strip()
    return _simplify(merged, root, trail)
