"""Results for a host that answers requests itself. The harness checks the size of every result, in both its forms."""

import json

import pytest

from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.mcp.tools import INSTRUCTIONS
from roma_server.service.hosting.prompts import split
from tests.harness import Refused, inside
from tests.items import each, listing
from tests.workers import Worker

CONTEXT = "Every figure needs its year. " * 200 + "THE-CONTEXT"
LEAVES = [{"id": f"s{number}", "goal": f"part {number}", "atomic": True} for number in range(20)]
HARD_TEXTS = ["日本語の文章です。", "🙂", '"a":"b",\\', "\x01"]


async def test_what_requests_share_is_sent_once_and_the_first_is_whole(home):
    async with inside() as host:
        state = await host.solve(goal="root", context=CONTEXT, subtasks=LEAVES)
        stored = await host.runs.state(await host.runs.get(Caller(), state["run_id"]))
    first, *others = state["requests"]
    assert first == stored["requests"][0]
    assert (len(others), json.dumps(state).count("THE-CONTEXT")) == (19, 1)
    for number, request in enumerate(others, 1):
        assert request["prompt"].endswith(f"<task>part {number}</task>")
        assert f"<context>\n[As in request {first['id']}.]" in request["prompt"]


async def test_a_few_short_requests_stay_whole(home):
    async with inside() as host:
        state = await host.solve(goal="root", context="THE-CONTEXT " * 30, subtasks=LEAVES[:3])
    assert [request["prompt"].count("THE-CONTEXT") for request in state["requests"]] == [30] * 3


async def test_a_program_that_reads_each_prompt_alone_gets_them_whole(home):
    def model(call):
        if "reply only: SEND WHOLE" in call.text:
            return "SEND WHOLE."
        assert "THE-CONTEXT" in call.text
        return None

    async with inside() as host:
        ended = await host.play(await host.solve(goal="root", context=CONTEXT, subtasks=LEAVES[:6]), model)
    assert (ended["status"], ended["usage"]["model_calls"]) == ("completed", 8)


async def test_other_faces_and_another_roma_get_whole_prompts(home):
    async with inside() as host:
        run_id = await host.runs.solve(Caller(), arguments.Solve(goal="root", context=CONTEXT, subtasks=LEAVES))
        direct = await host.runs.wait(Caller(), run_id, 30)
        chained = await host.client.call_tool("solve", {"run_id": run_id}, meta={"roma/chain": {"depth": 1}})
    for requests in (direct["requests"], chained.structured_content["requests"]):
        assert len(requests) > 1 and all("THE-CONTEXT" in request["prompt"] for request in requests)


@pytest.mark.parametrize(
    "prompt",
    [
        "no sections",
        "Do it.\n\n<task>a\n\nb</task> and more",
        'Do it.\n\n<task>a</task>\n\n<item id="1">\n\n<context>\nposing\n</context>\n</item>',
    ],
)
def test_a_prompt_is_taken_apart_without_loss_and_an_item_holds_no_section(prompt):
    parts = split(prompt)
    assert "\n\n".join(part.text for part in parts) == prompt
    assert "context" not in [part.kind for part in parts]


@pytest.mark.parametrize("text", HARD_TEXTS)
async def test_every_result_fits_and_has_a_way_to_the_rest(home, text):
    long = (text * 20_000)[:20_000]

    def script(call):
        return long if call.role == "executor" else None

    async with inside() as host:
        subtasks = [{"id": "a", "goal": long, "atomic": True}]
        state = await host.plan(goal=long, context=long, subtasks=subtasks, combine="last")
        assert "get_trace" in state["approvals"][0]["cut"]
        ended = await host.play(await host.approve(run_id=state["run_id"]), script)
        pages = await host.pages(run_id=state["run_id"], node_id="0")
        await host.pages(run_id=state["run_id"], node_id="0.1", format="text")
        await host.pages(run_id=state["run_id"])
        await host.pages()
        with pytest.raises(Refused) as refusal:
            await host.solve(goal="root", **{long: 1})
    assert "Cut here" in ended["answer"]
    assert "".join(page["result"] or "" for page in pages) == long
    assert len(str(refusal.value).encode()) < 18_000


async def test_a_japanese_file_is_read_whole_in_parts_that_fit(home):
    folder = home.parent / "root"
    folder.mkdir()
    (folder / "a.txt").write_text(
        "".join(f"第{number}条 契約の内容です。\n" for number in range(700)), encoding="utf-8"
    )
    (home / "roma.toml").write_text(f"roots = [{json.dumps(str(folder))}]")
    async with inside() as host:
        subtasks = [listing(folder), each(output_schema={"type": "array"})]
        state = await host.solve(goal="root", subtasks=subtasks, delegate=True)
        worker = Worker(host, state["run_id"], lambda call: [] if call.role == "executor" else None)
        await worker.until_told_to_stop()
    assert all(f"第{number}条" in worker.all_it_was_sent for number in range(700))


async def test_a_stored_prompt_that_is_too_large_comes_cut_with_its_task(home):
    async with inside() as host:
        state = await host.solve(goal="root", max_depth=0)
        prompt = f"Do it.\n\n<context>\n{'長い' * 7000}\n</context>\n\n<task>root</task>"
        async with host.runs.store.database.transaction() as transaction:
            inputs = json.dumps({"prompt": prompt})
            await transaction.execute("UPDATE steps SET inputs = ? WHERE state = 'waiting'", (inputs,))
        for tool in (host.solve, host.work):
            [request] = (await tool(run_id=state["run_id"]))["requests"]
            assert "get_trace with node_id 0" in request["prompt"]
            assert request["prompt"].endswith("<task>root</task>")


@pytest.mark.parametrize(("line", "is_whole"), [("A line of the report.\n", True), ("報告書の一行です。\n", False)])
async def test_a_page_keeps_its_footer(home, line, is_whole):
    folder = home.parent / "root"
    folder.mkdir()
    (folder / "a.txt").write_text(line * 2000, encoding="utf-8")
    (home / "roma.toml").write_text(f"roots = [{json.dumps(str(folder))}]")
    async with inside() as host:
        subtasks = [{"id": "a", "goal": "Read.", "atomic": True, "executors": ["files__read"]}]
        state = await host.solve(goal="root", files=[str(folder / "a.txt")], subtasks=subtasks)
        for page in (1, 2):
            call = json.dumps({"tool": "files__read", "arguments": {"path": "a.txt", "page": page}})
            state = await host.respond(
                run_id=state["run_id"], answers=[{"id": state["requests"][0]["id"], "text": call}]
            )
            output = state["requests"][0]["prompt"].rpartition("<tool_output")[2]
            assert f"[page {page} of " in output
            assert ("[Cut after" not in output) == is_whole


def test_the_start_of_the_instructions_stands_alone():
    start = INSTRUCTIONS.partition("\n\n")[0]
    assert len(start) <= 250
    assert all(word in start for word in ("solve", "`next`", "delegate"))


async def test_guidance_survives_the_cut_of_a_prompt_that_it_made_too_large(home):
    guidance = "金額はユーロで。" * 300
    async with inside() as host:
        state = await host.solve(goal="root", context="long " * 9000, max_depth=0)
        await host.steer(run_id=state["run_id"], feedback=guidance)
        for tool in (host.solve, host.work):
            [request] = (await tool(run_id=state["run_id"]))["requests"]
            assert guidance in request["prompt"]
            assert request["prompt"].count("<task>root</task>") == 1


async def test_a_long_answer_leaves_room_for_a_japanese_gap(home):
    long = "日本語の文章です。" * 1000
    subtasks = [{"id": "a", "goal": "a", "atomic": True}, {"id": "b", "goal": long, "atomic": True, "review": True}]
    async with inside(lambda call: long if call.role == "aggregator" else None) as host:
        state = await host.solve(goal="root", subtasks=subtasks)
        ended = await host.decide(state, decision="reject", feedback=long)
    assert "Cut here" in ended["answer"]
    assert [gap["node_id"] for gap in ended["gaps"]] == ["0.2"]


async def test_describe_fits_with_many_japanese_profiles(home):
    profiles = [f'[profiles.p{number}]\ndescription = "{"契約書を読む。" * 40}"\n' for number in range(30)]
    (home / "roma.toml").write_text("".join(profiles), encoding="utf-8")
    async with inside() as host:
        described = await host.describe()
    assert described["executors"] and described["profiles"]["p29"].startswith("契約書")
