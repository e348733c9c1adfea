"""Folders as inputs, a sample before the whole job, and paying again only for what changed."""

import json

import pytest

from roma_engine import Reply, Traits, Usage
from tests.harness import Refused, inside
from tests.items import each, item_calls, listing, read_contract, reading, table_of, write_contracts


def job(batch=5, **arguments):
    return {"goal": "Table", "files": ["contracts"], "subtasks": [listing("contracts"), each(batch=batch)], **arguments}


def vendors_read(host):
    """Since this was last asked."""
    vendors = [read_contract(content)["vendor"] for call in item_calls(host.calls) for content in call]
    host.calls.clear()
    return sorted(vendors)


def column(result, name):
    return [row[name] for row in table_of(result)]


async def test_folders_and_globs_keep_their_paths_and_what_is_skipped_is_named(home):
    root = write_contracts(home, 2).parent
    for name in (
        "contracts/old/c1.txt",
        "contracts/.secret",
        "a/notes.md",
        "b/notes.md",
        "b/lone.md",
        "d/x.txt",
        "d/y.md",
    ):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(name)
    async with inside(lambda call: None) as host:
        result = await host.plan(goal="Read", files=["contracts", "d/*.txt", "a/notes.md", "b/notes.md", "b/lone.md"])
        spec = await host.runs.store.spec(result["run_id"])
        for name, advice in [("d/*.pdf", "No file was found"), ("nowhere", "not a file"), ("../*", "outside")]:
            with pytest.raises(Refused, match=advice):
                await host.solve(goal="Read", files=[name])
    in_folder = {"contracts/c1.txt", "contracts/c2.txt", "contracts/old/c1.txt"}
    assert set(spec.files) == {*in_folder, "d/x.txt", "a/notes.md", "b/notes.md", "lone.md"}
    assert ".secret" in result["warnings"][0]
    assert "7 files" in host.calls[0].text


async def test_a_plans_estimate_counts_the_files(home):
    write_contracts(home, 45)
    async with inside(reading()) as host:
        planned = await host.plan(**job(batch=20))
        result = await host.decide(planned)
    assert planned["approvals"][0]["estimate"]["model_calls"] == result["usage"]["model_calls"] == 5


async def test_a_sample_shows_rows_and_a_forecast_and_no_item_is_done_twice(home):
    write_contracts(home, 60)
    async with inside(reading(), traits=Traits(input_price=1e-6, output_price=1e-5)) as host:
        sampled = await host.solve(**job(batch=10, sample=3))
        [approval] = sampled["approvals"]
        assert approval["kind"] == "plan"
        assert [row["vendor"] for row in approval["rows"]] == vendors_read(host) == ["V1", "V2", "V3"]
        for edit in ({"subtasks": [each()]}, {"result": "x"}):
            with pytest.raises(Refused, match="feedback"):
                await host.decide(sampled, **edit)
        result = await host.decide(sampled)
    assert result["status"] == "completed"
    assert column(result, "vendor") == [f"V{n}" for n in range(1, 61)]
    assert len(vendors_read(host)) == 57
    assert approval["estimate"]["model_calls"] == result["usage"]["model_calls"]


async def test_revise_does_the_sample_again_and_its_feedback_reaches_the_rest_and_a_refresh(home):
    folder = write_contracts(home, 8)

    def script(call):
        change = str.lower if "Lower case" in call.text else str
        return reading(lambda text: {"vendor": change(read_contract(text)["vendor"]), "amount": 1})(call)

    async with inside(script) as host:
        again = await host.decide(await host.solve(**job(sample=2)), decision="revise", feedback="Lower case")
        assert [row["vendor"] for row in again["approvals"][0]["rows"]] == ["v1", "v2"]
        assert vendors_read(host) == ["V1", "V1", "V2", "V2"]
        result = await host.decide(again)
        assert column(result, "vendor") == [f"v{n}" for n in range(1, 9)]

        for number in (7, 1):
            host.calls.clear()
            (folder / f"c{number}.txt").write_text(f"Vendor: New{number}\nAmount: 1\n")
            result = await host.rerun(run_id=result["run_id"], refresh=True)
            assert result["status"] == "completed"
            assert vendors_read(host) == [f"New{number}"]
            assert column(result, "vendor")[number - 1] == f"new{number}"


async def test_a_rejected_sample_does_no_more_and_approving_with_feedback_is_not_paid_for_again(home):
    write_contracts(home, 6)
    async with inside(reading()) as host:
        rejected = await host.decide(await host.solve(**job(sample=2)), decision="reject")
        assert rejected["status"] in ("partial", "failed", "cancelled")
        assert vendors_read(host) == ["V1", "V2"]

        result = await host.decide(await host.solve(**job(sample=2)), feedback="Take care")
        assert len(vendors_read(host)) == 6
        assert (await host.rerun(run_id=result["run_id"], refresh=True))["status"] == "completed"
        assert len(vendors_read(host)) <= 2, "Only the sample was done without the feedback."


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("is_copied", [True, False])
async def test_a_refresh_pays_only_for_changed_and_added_files(home, batch, is_copied):
    folder = write_contracts(home, 12)
    arguments = job(batch) if is_copied else job(files=[], subtasks=[listing(folder), each(batch=batch)])
    async with inside(reading()) as host:
        first = await host.solve(**arguments)
        host.calls.clear()
        (folder / "c2.txt").write_text("Vendor: Changed\nAmount: 2\n")
        (folder / "a.txt").write_text("Vendor: Added\nAmount: 3\n")
        (folder / "c5.txt").unlink()
        (folder / "c6.txt").touch()
        second = await host.rerun(run_id=first["run_id"], refresh=True)
        assert vendors_read(host) == ["Added", "Changed"]
        assert second["status"] == "completed"
        assert not any("redone" in warning for warning in second["warnings"])
        assert column(second, "vendor") == ["Added", "V1", "Changed", "V3", "V4", *(f"V{n}" for n in range(6, 13))]

        third = await host.rerun(run_id=second["run_id"], refresh=True)
        assert vendors_read(host) == []
        assert table_of(third) == table_of(second)
        assert column(await host.solve(run_id=first["run_id"]), "vendor")[1] == "V2"


async def test_a_refresh_of_rows_pays_for_the_new_row_wherever_it_is_put(home):
    table = write_contracts(home, 0).parent / "t.csv"
    table.write_text("name\nb\nc\n")
    subtasks = [listing("t.csv", by="row"), each(batch=5)]
    async with inside() as host:
        seen = []
        script = reading(lambda row: seen.append(row) or {"vendor": row, "amount": 1})
        first = await host.play(await host.solve(goal="Table", files=["t.csv"], subtasks=subtasks), script)
        table.write_text("name\na\nb\nc\n")
        second = await host.play(await host.rerun(run_id=first["run_id"], refresh=True), script)
    assert seen == ['{"name":"b"}', '{"name":"c"}', '{"name":"a"}']
    assert column(second, "vendor") == sorted(seen)


async def test_a_refresh_of_a_pipeline_redoes_each_stage_only_for_what_changed(home):
    folder = write_contracts(home, 4)
    second_stage = {"id": "note", "goal": "Note on {item.vendor}", "for_each": "rows", "atomic": True}
    async with inside(reading()) as host:
        first = await host.solve(**job(subtasks=[listing("contracts"), each(batch=2), second_stage]))
        host.calls.clear()
        (folder / "c3.txt").write_text("Vendor: Changed\nAmount: 2\n")
        assert (await host.rerun(run_id=first["run_id"], refresh=True))["status"] == "completed"
    assert [call.task.strip() for call in host.calls if call.role == "executor"] == ["Extract", "Note on Changed"]


async def test_a_refresh_redoes_a_leaf_that_read_a_changed_file_and_keeps_the_other(home):
    folder = write_contracts(home, 2)

    def script(call):
        if call.role == "executor":
            read = {"tool": "files__read", "arguments": {"path": f"contracts/{call.task.strip()}.txt"}}
            return call.tool_outputs[0] if call.tool_outputs else read
        return None

    subtasks = [{"id": name, "goal": name, "atomic": True} for name in ("c1", "c2")]
    async with inside(script) as host:
        first = await host.solve(**job(subtasks=subtasks, combine="concat"))
        host.calls.clear()
        (folder / "c2.txt").write_text("Changed")
        (folder / "c3.txt").write_text("Not in the plan")
        second = await host.rerun(run_id=first["run_id"], refresh=True)
    assert {call.task.strip() for call in host.calls if call.role == "executor"} == {"c2"}
    assert "V1" in second["answer"]
    assert "Changed" in second["answer"]
    assert second["warnings"][0].startswith("Nothing was redone for contracts/c3.txt:")


async def test_a_rerun_warns_of_stale_copies_and_a_new_context_redoes_every_item(home):
    folder = write_contracts(home, 3)
    async with inside(reading()) as host:
        first = await host.solve(**job(context="Old terms"))
        assert not any(
            "copies" in text for text in (await host.rerun(run_id=first["run_id"], node_id="0.2.1"))["warnings"]
        )
        host.calls.clear()
        (folder / "c2.txt").write_text("Vendor: Changed\nAmount: 2\n")
        second = await host.rerun(run_id=first["run_id"], context="New terms")
        assert "contracts/c2.txt" in second["warnings"][0]
        assert "refresh" in second["warnings"][0]
        assert all("New terms" in call.text and "Old terms" not in call.text for call in host.calls)
        assert vendors_read(host) == ["V1", "V2", "V3"]

        third = await host.rerun(run_id=second["run_id"], refresh=True, context="New terms")
        assert vendors_read(host) == ["Changed"]
        assert not any("copies" in warning for warning in third["warnings"])


async def test_listed_items_leave_room_for_an_edited_plan(home):
    write_contracts(home, 10, settings="[limits]\nmax_items = 100\nmax_nodes = 8\n")
    later = {"id": "later", "goal": "Later", "depends_on": ["rows"], "review": True}

    def split(call):
        if call.role == "atomizer":
            return {"atomic": False}
        return {"subtasks": [{"id": "a", "goal": "A"}, {"id": "b", "goal": "B"}]} if call.role == "planner" else None

    async with inside(reading(then=split)) as host:
        waiting = await host.solve(**job(subtasks=[listing("contracts"), each(batch=5), later]))
        result = await host.decide(waiting, subtasks=[{"id": name, "goal": name, "atomic": True} for name in "xyz"])
    assert result["status"] == "completed"


async def test_a_sample_of_a_pipeline_goes_through_each_stage_once(home):
    write_contracts(home, 5)
    second_stage = {"id": "note", "goal": "Note on {item.vendor}", "for_each": "rows", "atomic": True}
    async with inside(reading()) as host:
        result = await host.solve(**job(subtasks=[listing("contracts"), each(batch=2), second_stage], sample=2))
        shown = []
        while result["status"] == "needs_approval":
            shown.append(len(result["approvals"][0]["rows"]))
            result = await host.decide(result)
    assert (result["status"], shown) == ("completed", [2, 2])
    notes = [call.task.strip() for call in host.calls if call.task.strip().startswith("Note")]
    assert sorted(notes) == [f"Note on V{n}" for n in range(1, 6)]


async def test_a_sample_with_long_rows_fits_a_result_and_forecasts_the_cost(home):
    write_contracts(home, 100)

    def script(call):
        reply = reading(lambda text: {"vendor": "v" * 1000, "amount": 1})(call)
        if reply is None:
            return None
        text = json.dumps(reply)
        tokens = {"input_tokens": len(call.text) // 4, "output_tokens": len(text) // 4}
        cost = tokens["input_tokens"] * 1e-6 + tokens["output_tokens"] * 1e-5
        return Reply(text=text, usage=Usage(model_calls=1, cost_usd=cost, **tokens))

    async with inside(script, traits=Traits(input_price=1e-6, output_price=1e-5)) as host:
        sampled = await host.solve(**job(batch=10, sample=40))
        [approval] = sampled["approvals"]
        assert approval["rows"]
        await host.decide(sampled)
        spent = (await host.runs.store.run(sampled["run_id"])).usage.cost_usd
    assert approval["estimate"]["cost_usd"] == pytest.approx(spent, rel=0.2)


async def test_a_refresh_keeps_a_persons_correction_and_tries_a_failed_item_again(home):
    folder = write_contracts(home, 4)
    refused = {"V3"}

    def read(text):
        return None if read_contract(text)["vendor"] in refused else read_contract(text)

    async with inside(reading(read)) as host:
        first = await host.solve(**job())
        assert first["status"] == "partial"
        corrected = await host.rerun(run_id=first["run_id"], node_id="0.2.2", result='{"vendor": "Right", "amount": 2}')
        refused.clear()
        host.calls.clear()
        (folder / "a.txt").write_text("Vendor: Added\nAmount: 3\n")
        result = await host.rerun(run_id=corrected["run_id"], refresh=True)
    assert vendors_read(host) == ["Added", "V3"]
    assert column(result, "vendor") == ["Added", "V1", "Right", "V3", "V4"]


async def test_a_refresh_of_a_recipe_does_not_take_its_own_table_for_an_input(home):
    folder = write_contracts(home, 3)
    async with inside(reading()) as host:
        first = await host.solve(recipe="extract", files=["contracts"], parameters={"columns": "vendor, amount"})
        host.calls.clear()
        second = await host.rerun(run_id=first["run_id"], refresh=True)
        assert vendors_read(host) == []
        assert table_of(second) == table_of(first)

        folder.rename(folder.with_name("moved"))
        with pytest.raises(Refused, match="None of that run's files is there"):
            await host.rerun(run_id=second["run_id"], refresh=True)


async def test_two_leaves_that_write_one_file_leave_a_warning_in_the_result(home):
    write = {"goal": "Write", "executors": ["files__write"]}
    subtasks = [{**write, "id": name, "arguments": {"path": "out.txt", "content": name}} for name in "ab"]
    async with inside(lambda call: None) as host:
        result = await host.solve(goal="Write", subtasks=subtasks)
    assert any("out.txt" in warning for warning in result["warnings"])


@pytest.mark.parametrize("sample", [2, 10])
async def test_a_planners_list_is_sampled_with_the_host_as_the_model(home, sample):
    write_contracts(home, 4)
    plan = {"subtasks": [listing("contracts"), each(batch=5)]}
    script = reading(then=lambda call: plan if call.role == "planner" else None)
    async with inside() as host:
        sampled = await host.play(await host.solve(goal="Table", files=["contracts"], sample=sample), script)
        assert len(sampled["approvals"][0]["rows"]) == min(sample, 4)
        result = await host.play(await host.decide(sampled), script)
    assert result["status"] == "completed"
    assert column(result, "vendor") == ["V1", "V2", "V3", "V4"]
