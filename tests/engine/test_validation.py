"""No schema and no value can stall the process or leave a run that cannot be read back."""

import json

import pytest

from roma_engine import Call, Reply, Tool, Toolkit, ToolResult
from roma_engine.text.validation import violation
from tests.harness import Refused, inside

WORDS = r"^([A-Za-z0-9]+\s?)*$"
WORDS_LOOKING_AHEAD = r"^(?=\w)(\w+\s?|\w\w)*$"
SENTENCE = "Quarterly revenue growth across every one of the European markets in 2026."


def nested(levels):
    return '{"a":' * levels + "1" + "}" * levels


@pytest.mark.parametrize("pattern", [WORDS, WORDS_LOOKING_AHEAD])
@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_pattern_that_backtracks_without_end_gets_its_verdict(pattern, draft):
    by_value = {**draft, "pattern": pattern, "items": {"$ref": "#"}}
    by_name = {**draft, "propertyNames": {"pattern": pattern}}
    by_key = {**draft, "patternProperties": {pattern: {"type": "integer"}}, "additionalProperties": False}

    assert "match" in violation([SENTENCE], by_value)
    assert violation({SENTENCE: 1}, by_name)
    assert violation({SENTENCE: 1}, by_key)
    assert "integer" in violation({"Two words": "1"}, by_key)
    assert violation([SENTENCE[:-1]], by_value) is None
    assert violation({SENTENCE[:-1]: 1}, by_key) is None


def test_alternatives_that_refer_to_themselves_are_not_tried_for_ever():
    branch = {"type": "object", "properties": {"a": {"$ref": "#"}}}
    assert "too deeply" in violation(json.loads(nested(40)), {"anyOf": [branch, branch]})


@pytest.mark.parametrize(("value", "unit", "fits"), [(19.99, 0.01, True), (0.3, 0.1, True), (19.995, 0.01, False)])
def test_multiples_are_judged_as_they_are_written(value, unit, fits):
    assert (violation(value, {"multipleOf": unit}) is None) is fits


def test_many_objects_are_checked_for_repeats():
    rows = [{"n": [number]} for number in range(30_000)]
    assert violation([*rows, {"n": [True]}], {"uniqueItems": True}) is None
    assert violation([*rows, {"n": [1.0]}], {"uniqueItems": True})


@pytest.mark.anyio
@pytest.mark.parametrize(("levels", "status"), [(90, "completed"), (220, "failed"), (5000, "failed")])
async def test_a_deep_reply_is_an_answer_or_a_failure_that_says_why(home, levels, status):
    async with inside(lambda call: nested(levels) if call.role == "executor" else None) as host:
        result = await host.solve(goal="Nest", max_depth=0, output_schema={"type": "object"})
        again = await host.solve(run_id=result["run_id"])
    assert again["status"] == status
    assert status == "completed" or "100 levels" in again["error"]["message"]


@pytest.mark.anyio
async def test_deep_arguments_and_deep_data_cost_only_themselves(home):
    async def dig() -> ToolResult:
        """Dig."""
        return ToolResult(text="dug", data=json.loads(nested(230)))

    def script(call):
        if call.role == "executor" and not call.tool_outputs and "dug" not in call.text:
            return Reply(calls=[Call(name="kit__dig", arguments=json.loads(nested(230))), Call(name="kit__dig")])
        return None

    async with inside(script, toolkits=[Toolkit("kit", "A kit.", [Tool.of(dig)])]) as host:
        result = await host.solve(goal="Dig", max_depth=0)
        again = await host.rerun(run_id=result["run_id"], node_id="0")
        with pytest.raises(Refused, match="100 levels"):
            await host.solve(goal="Nest", output_schema=nested(300))
    assert result["status"] == again["status"] == "completed"
    assert any("100 levels" in call.text and "dug" in call.text for call in host.calls)
