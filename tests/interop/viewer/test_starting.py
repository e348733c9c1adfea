"""The form for a new run."""

import io
import json
import re
import wave

from playwright.async_api import expect

from tests.interop.viewer.browsing import button, expect_accessible, expect_error_at, leaf, replies_dropped, show
from tests.items import reading, write_contracts
from tests.repositories import write
from tests.served import served
from tests.toolkits.pdf import pdf


async def choose(page, label, paths):
    async with page.expect_file_chooser() as chooser:
        await button(page, label).press("Enter")
    await (await chooser.value).set_files(paths)


async def spec_shown(page, host):
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await expect(page).to_have_url(re.compile("#run="))
    return await host.runs.store.spec(page.url.partition("#run=")[2])


async def test_a_recipe_with_uploads_outlasts_a_reload_and_the_run_shows_its_inputs(page, home, tmp_path, installed):
    contract = "Vendor: V\nAmount: 1\n"
    write(tmp_path, {"sent/a.txt": contract, "sent/2026/b.txt": contract, "sent/.git/config": "x", "no.txt": "x"})
    write(tmp_path, {"<img src=x> #1.txt": contract})
    write_contracts(home, 1)
    async with served(reading()) as host:
        await page.goto(host.url)
        await button(page, "New run").click()
        await page.get_by_role("combobox", name="Recipe").select_option("extract")
        await expect(page.get_by_label("Goal")).to_be_hidden()
        await button(page, "Start").click()
        await expect_error_at(page.get_by_label("Columns"), "The recipe needs this.")
        await page.keyboard.type("vendor, amount: nubmer")
        await button(page, "Start").click()
        await expect_error_at(page.get_by_label("Paths on the server"), re.compile("needs files"))
        await page.keyboard.type("contracts/*.txt")
        await page.get_by_label("Context").fill("Amounts are in euros.")
        await choose(page, "Add a folder", tmp_path / "sent")
        await choose(page, "Add files", [tmp_path / "<img src=x> #1.txt", tmp_path / "no.txt"])
        await button(page, "Remove no.txt").click()
        listed = [re.compile("sent2 files, 40 bytes. Left out as hidden.*1 file"), "<img src=x> #1.txt20 bytes"]
        await expect(page.locator(".uploads li")).to_have_text(listed)

        await page.reload()
        await button(page, "New run").click()
        await expect(page.locator(".uploads li")).to_have_text(listed)
        await button(page, "Start").click()
        await expect_error_at(page.get_by_label("Columns"), re.compile("Did you mean 'number'"))
        await expect_accessible(page, installed)
        await page.get_by_label("Columns").fill("vendor, amount: number")
        async with page.expect_response(lambda response: response.request.method == "DELETE"):
            await button(page, "Start").click()
        await expect(page.get_by_role("status")).to_have_text("Completed")

        await page.get_by_role("tab", name="Answer").press("ArrowLeft")
        await page.keyboard.press("ArrowLeft")
        inputs = page.get_by_role("tabpanel", name="Inputs")
        await expect(inputs).to_contain_text("Amounts are in euros.")
        names = ["<img src=x> #1.txt", "contracts/c1.txt", "sent/2026/b.txt", "sent/a.txt"]
        await expect(inputs.locator("button.file")).to_have_text(names)
        await expect_accessible(page, installed)
        await button(page, names[0]).click()
        await expect(page.locator("dialog pre")).to_have_text(contract)


async def test_after_a_lost_reply_the_same_form_starts_no_second_run_and_a_new_goal_does(page):
    async with served(lambda call: None) as host:
        await page.goto(host.url)
        await button(page, "New run").click()
        await page.get_by_label("Goal").fill("old")
        async with replies_dropped(page, "**/runs"):
            for _ in range(2):
                async with page.expect_event("requestfailed", lambda request: request.method == "POST"):
                    await button(page, "Start").click()
                await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot be reached")
        await page.get_by_label("Goal").fill("new")
        await button(page, "Start").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("new")
        assert [run["goal"] for run in (await host.get_trace())["runs"]] == ["new", "old"]
        await button(page, "New run").click()
        await expect(page.get_by_label("Goal")).to_have_value("")


async def test_an_upload_that_failed_or_is_gone_stops_the_start_at_its_entry(page, tmp_path):
    write(tmp_path, {"a.txt": "a"})
    async with served(lambda call: None) as host:
        await page.goto(host.url)
        await button(page, "New run").click()
        await page.get_by_label("Goal").fill("job")
        async with replies_dropped(page, "**/uploads/**"):
            await choose(page, "Add files", tmp_path / "a.txt")
            await button(page, "Start").click()
            await expect_error_at(button(page, "Remove a.txt"), re.compile("not sent whole"))
        await page.keyboard.press("Enter")

        async with page.expect_response(lambda response: response.request.method == "PUT") as sent:
            await choose(page, "Add files", tmp_path / "a.txt")
        await host.http.delete((await sent.value).url)
        await button(page, "Start").click()
        await expect_error_at(button(page, "Remove a.txt"), re.compile("no longer on the server"))
        await button(page, "Clear the form").click()
        await expect(page.locator(".uploads li")).to_have_count(0)
        assert (await host.get_trace())["runs"] == []


async def test_a_follow_up_takes_every_option_and_each_mistake_is_shown_at_its_field(page, installed):
    schema = {"type": "object", "properties": {"id": {"const": 1234567890123456789}}}
    mistakes = [
        ("Paths on the server", "/elsewhere/a.txt", "outside the folders", ""),
        ("Cost limit", "50", "allows 5 at most", "0.5"),
        ("Try a few", "1.5", "whole number", "3"),
        ("Schema", "{", "not valid JSON", ""),
        ("Schema", '{"type": "thing"}', "^This is not a usable JSON Schema", json.dumps(schema)),
        ("Your own subtasks", '[{"id": "a", "goal": ""}]', "^Subtask 1 needs its goal.$", ""),
        ("Your own subtasks", json.dumps([leaf("a", depends_on=["b"])]), "'b'", json.dumps([leaf("a")])),
        ("A git folder", "/elsewhere", "outside the folders", ""),
    ]
    async with served(lambda call: None) as host:
        first = await host.solve(goal="first")
        await show(page, host, first)
        await button(page, "Follow up").click()
        await page.get_by_label("Goal").fill("second")
        for summary in ("Change a repository", "More options"):
            await page.get_by_text(summary).press("Enter")
        for label, wrong, words, right in mistakes:
            control = page.get_by_label(label)
            await control.fill(wrong)
            await control.press("Control+Enter")
            await expect_error_at(control, re.compile(words))
            await control.fill(right)
        await page.get_by_label("put together").select_option("Joined in order")
        await page.get_by_label("Levels of splitting").fill("2")
        await page.get_by_label("Profile").select_option("write")
        await page.get_by_label("The plan", exact=True).check()
        await page.get_by_label("Go on after").check()
        await button(page, "Start").click()
        await expect_error_at(page.get_by_label("Go on after"), re.compile("model"))
        await expect_accessible(page, installed)
        await page.get_by_label("Go on after").uncheck()
        await button(page, "Start").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("second")
        spec = await spec_shown(page, host)
    assert (spec.sample, spec.combine, spec.review, spec.profile) == (3, "concat", ["plan"], "write")
    assert (spec.limits.max_cost_usd, spec.limits.max_depth, spec.output_schema) == (0.5, 2, schema)
    assert [subtask.id for subtask in spec.subtasks] == ["a"]
    assert spec.earlier[0].result.text == first["answer"]


async def test_what_is_dropped_is_sent_and_can_be_read_and_heard_in_the_run(page, tmp_path, installed):
    recording = io.BytesIO()
    with wave.open(recording, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    loose = {f"loose/{number}.txt": "text" for number in range(120)}
    write(tmp_path, {**loose, "deep/er/long.pdf": pdf(*"ABCDE"), "deep/talk.wav": recording.getvalue()})
    async with served(lambda call: None) as host:
        await page.goto(host.url)
        await button(page, "New run").click()
        await page.get_by_label("Goal").fill("job")
        await expect(page.get_by_text("Up to 200 MB")).to_be_visible()
        box = await page.locator(".drop").bounding_box()
        dragged = {"items": [], "files": [str(tmp_path / name) for name in (*loose, "deep")], "dragOperationsMask": 1}
        session = await page.context.new_cdp_session(page)
        for step in ("dragEnter", "dragOver", "drop"):
            event = {"type": step, "x": box["x"] + 5, "y": box["y"] + 5, "data": dragged}
            await session.send("Input.dispatchDragEvent", event)
        await expect(page.locator(".uploads li span")).to_have_text(["120 files", "deep"])
        await button(page, "Start").click()

        await page.get_by_role("tab", name="Inputs").click()
        await expect(page.get_by_role("heading", name="122 files")).to_be_visible()
        await expect(button(page, "0.txt")).to_be_visible()
        await page.get_by_label("Find a file").fill("deep/")
        await button(page, "deep/talk.wav").click()
        await expect(page.locator("audio")).to_have_js_property("duration", 1)
        await expect_accessible(page, installed)
        await page.keyboard.press("Escape")
        await button(page, "deep/er/long.pdf").click()
        await button(page, "Show more pages").click()
        await expect(page.locator("dialog pre")).to_have_text(list("ABCDE"))
        await expect(button(page, "Show more pages")).to_be_hidden()
