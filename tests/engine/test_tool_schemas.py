"""Tools' schemas reach the model with their meaning."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from roma_engine.text.tool_schemas import LARGEST, expand_parameters

NUMBER = {"type": "number"}
TEXT = {"type": "string"}
POINT = {"type": "object", "properties": {"x": NUMBER}, "required": ["x"]}


def shown(parameter, **definitions):
    schema = expand_parameters({"properties": {"p": parameter}, "$defs": definitions})
    Draft202012Validator.check_schema(schema)
    assert '"$ref":' not in json.dumps(schema)
    return schema["properties"]["p"]


@pytest.mark.parametrize(
    ("parameter", "accepted", "refused"),
    [
        ({}, [1, "a", None, {}], []),
        ({"type": "array"}, [[1, {}]], ["a"]),
        ({"type": "object", "additionalProperties": NUMBER}, [{"a": 1}], [{"a": "b"}]),
        ({"type": "object", "patternProperties": {"^x": NUMBER}, "additionalProperties": False}, [{"x1": 1}], [1]),
        ({"type": ["string", "null"]}, ["a", None], [1]),
        ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}], "default": None}, [{"x": 1}, None], [{}]),
        ({"oneOf": [TEXT, {"type": "array", "items": NUMBER}]}, ["a", [1]], [1, ["a"]]),
        ({"allOf": [POINT, {"properties": {"y": TEXT}, "required": ["y"]}]}, [{"x": 1, "y": "a"}], [{"x": 1}]),
        ({"type": "string", "pattern": "^a", "maxLength": 2}, ["ab"], ["b", "abc"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [1], [0]),
        ({"prefixItems": [TEXT, NUMBER], "items": False}, [["a", 1]], [[1, "a"], ["a", 1, 1]]),
        ({"type": "array", "items": [TEXT, NUMBER]}, [["a", 1]], [[1, "a"]]),
        ({"enum": [1, "auto", None, False]}, [1, "auto", None, False], ["1"]),
        ({"const": 3}, [3], ["3"]),
        ({"$ref": "#/$defs/Missing"}, [1, {}], []),
    ],
)
def test_the_same_values_are_valid(parameter, accepted, refused):
    validator = Draft202012Validator(shown(parameter, Point=POINT))
    assert [value for value in accepted + refused if validator.is_valid(value)] == accepted


def test_what_keywords_cannot_say_is_said_in_words():
    node = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    tree = shown({"$ref": "#/$defs/Node"}, Node=node)
    assert tree["properties"]["children"]["items"] == {"type": "object", "description": "Has the same shape as `p`."}
    assert shown({"format": "date", "not": {"const": ""}}) == {
        "format": "date",
        "description": 'Also: {"not": {"const": ""}}',
    }


def test_a_union_at_the_top_becomes_one_object():
    circle = {"properties": {"kind": {"const": "circle"}, "radius": NUMBER}, "required": ["kind", "radius"]}
    dot = {"properties": {"kind": {"const": "dot"}, "label": TEXT}, "required": ["kind"]}
    assert expand_parameters({"oneOf": [circle, dot]}) == {
        "type": "object",
        "properties": {"kind": {"type": "string", "enum": ["circle", "dot"]}, "radius": NUMBER, "label": TEXT},
        "required": ["kind"],
        "description": 'Use one of these sets of fields: (kind="circle", radius) or (kind="dot", label?).',
    }


@pytest.mark.parametrize("keyword", ["properties", "anyOf", "allOf"])
def test_a_fan_of_references_stays_small_and_reaches_its_end(keyword):
    definitions = {"L9": {"properties": {"innermost": TEXT}}}
    for level in range(9):
        inner = {"$ref": f"#/$defs/L{level + 1}"}
        fan = {f"f{n}": inner for n in range(10)} if keyword == "properties" else [inner] * 10
        definitions[f"L{level}"] = {keyword: fan}
    text = json.dumps(shown({"$ref": "#/$defs/L0"}, **definitions))
    assert len(text) < LARGEST
    assert "innermost" in text


def test_a_huge_schema_says_what_it_leaves_out():
    wide = shown({"properties": {f"field{n}": TEXT for n in range(5000)}, "required": ["field4999"]})
    assert "more fields are left out" in wide["description"]
    assert wide["required"] == ["field4999"]
    assert "One of 50,000 values" in shown({"enum": list(range(50_000))})["description"]


def test_nonsense_becomes_a_valid_schema():
    keywords = "type properties required items prefixItems anyOf allOf enum const $ref additionalProperties nullable"
    keywords = [*keywords.split(), "patternProperties", "minimum", "maxItems", "description", "default"]
    scalars = [None, True, False, -1, 2, "string", "array", "#", "#/properties/p", "x"]
    chance = random.Random(1)

    def value(depth):
        roll = chance.random()
        if depth == 0 or roll < 0.3:
            return chance.choice(scalars)
        if roll < 0.5:
            return [value(depth - 1) for _ in range(chance.randrange(3))]
        return {chance.choice(keywords): value(depth - 1) for _ in range(4)}

    for _ in range(150):
        Draft202012Validator.check_schema(expand_parameters(value(4)))
