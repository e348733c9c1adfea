"""One for_each over another, and the nodes that build on many results."""

import json
import re
from pathlib import Path

import anyio
import pytest

from roma_engine import Failure, Traits
from tests.harness import inside
from tests.items import each, item_calls, listing, reading, table_of, write_contracts
from tests.provider import plan, splitting

DOUBLE = {"id": "twice", "goal": "Double {item.amount}", "for_each": "rows", "output_schema": {"type": "number"}}


def doubling(call):
    return json.dumps(2 * float(call.task.split()[1])) if call.task.startswith("Double") else None


async def test_each_item_goes_on_as_soon_as_it_is_ready_with_its_type(home):
    folder = write_contracts(home, 3, 'verify = "off"')
    second_step_began = anyio.Event()

    async def script(call):
        if call.task == "Extract" and "V1" in call.text:
            await second_step_began.wait()
        if call.task.startswith("Double"):
            second_step_began.set()
        return reading(then=doubling)(call)

    async with inside(script) as host:
        result = await host.solve(goal="Go", subtasks=[listing(folder), each(), DOUBLE])
    assert result["status"] == "completed"
    rows = table_of(result, "twice")
    assert [(Path(row["item"]).name, row["value"]) for row in rows] == [(f"c{n}.txt", f"{2 * n}.2") for n in (1, 2, 3)]


async def test_a_failed_item_is_accounted_for_down_the_pipeline_and_redone_alone(home):
    folder = write_contracts(home, 3, 'verify = "off"')
    is_broken = True

    def script(call):
        if is_broken and call.task == "Extract" and "V2" in call.text:
            raise Failure("refused", "No.")
        return reading(then=doubling)(call)

    async with inside(script) as host:
        first = await host.solve(goal="Go", subtasks=[listing(folder), each(), DOUBLE])
        is_broken = False
        host.calls.clear()
        second = await host.rerun(run_id=first["run_id"])
    assert [row["status"] for row in table_of(first, "twice")] == ["completed", "skipped", "completed"]
    assert [call.task for call in host.calls if call.role == "executor"] == ["Extract", "Double 2.1"]
    assert [row["value"] for row in table_of(second, "twice")] == ["2.2", "4.2", "6.2"]


async def test_a_pipeline_of_batches_resumes_at_every_answer_of_the_host(home):
    folder = write_contracts(home, 4, 'verify = "off"')
    asked = []

    def script(call):
        asked.append(call)
        if call.task.startswith("Double"):
            return reading(lambda content: 2 * json.loads(content)["amount"])(call)
        return reading()(call)

    async with inside() as host:
        result = await host.solve(goal="Go", subtasks=[listing(folder), each(batch=2), DOUBLE | {"batch": 2}])
        while result["status"] == "needs_input":
            result = await host.play(result | {"requests": result["requests"][:1]}, script)
    assert [row["value"] for row in table_of(result, "twice")] == ["2.2", "4.2", "6.2", "8.2"]
    assert len(item_calls(asked)) == 4


LISTED = [{"id": "l", "goal": "List", "atomic": True}, {"id": "e", "goal": "{item}", "for_each": "l", "atomic": True}]


@pytest.mark.parametrize("can_condense", [True, False])
async def test_a_leaf_that_sums_up_many_results_sees_them_all_or_says_how_much_it_did_not(home, can_condense):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []')

    def script(call):
        if call.task == "List":
            return [f"n{number}" for number in range(40)]
        if call.task.startswith("n"):
            return f"FACT-{call.task} " + "filler " * 100
        if call.role == "aggregator" and call.task == "Sum up" and not can_condense:
            raise Failure("provider_error", "Down.")
        return " ".join(sorted(set(re.findall(r"FACT-n\d+", call.text))))

    last = {"id": "s", "goal": "Sum up", "depends_on": ["e"], "atomic": True}
    async with inside(script, traits=Traits(prompt_characters=12_000)) as host:
        result = await host.solve(goal="Go", subtasks=[*LISTED, last])
    [leaf] = [call for call in host.calls if (call.role, call.task) == ("executor", "Sum up")]
    if can_condense:
        assert (len(set(re.findall(r"FACT-n\d+", leaf.text))), result["status"]) == (40, "completed")
    else:
        assert [(gap["node_id"], gap["code"]) for gap in result["gaps"]] == [("0.3", "unread")]


async def test_concat_shows_where_a_section_is_missing(home):
    (home / "roma.toml").write_text('verify = "off"\n[limits]\nmax_repairs = 0')

    def failing(call):
        if call.task == "b":
            raise Failure("refused", "No.")

    async with inside(splitting("root", "a", "b", "c", combine="concat", then=failing)) as host:
        result = await host.solve(goal="root")
    assert (result["status"], result["answer"]) == ("partial", "result of a\n\n*(Missing: b)*\n\nresult of c")


def writing(call):
    if call.role != "executor":
        return None
    write = {"tool": "files__write", "arguments": {"path": "report.md", "content": f"By {call.task}"}}
    return call.tool_outputs[0] if call.tool_outputs else write


async def test_leaves_side_by_side_keep_their_files_apart(home):
    subtasks = plan(*({"id": name, "kind": "write"} for name in "abc"))["subtasks"]
    async with inside(writing) as host:
        result = await host.solve(goal="Go", subtasks=subtasks)
    assert sorted(Path(made["path"]).read_text() for made in result["artifacts"][1:]) == ["By a", "By b", "By c"]


async def test_a_leaf_may_replace_the_file_of_one_that_it_waited_for(home):
    first, third = ({"id": name, "kind": "write"} for name in "ac")
    subtasks = plan(first, {"id": "b", "depends_on": ["a"], "executors": ["calculator"]}, third | {"depends_on": ["b"]})
    async with inside(lambda call: None if call.task == "b" else writing(call)) as host:
        result = await host.solve(goal="Go", subtasks=subtasks["subtasks"])
    assert [(made["name"], Path(made["path"]).read_text()) for made in result["artifacts"][1:]] == [
        ("report.md", "By c")
    ]
