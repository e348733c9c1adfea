"""No edit is lost and no run is doubled; and steering, searching and deleting from the page."""

import re

from playwright.async_api import expect

from roma_engine.models.protocol import Traits
from tests.interop.viewer.browsing import (
    button,
    click_twice,
    expect_accessible,
    expect_error_at,
    leaf,
    replies_dropped,
    show,
)
from tests.provider import provider, splitting
from tests.served import served


async def run_count(host):
    return len((await host.get_trace())["runs"])


async def test_a_plan_keeps_its_order_and_its_edits_and_revise_sends_them(page):
    chain = ["a", leaf("b", depends_on=["a"]), leaf("c", depends_on=["b"]), "d"]
    async with served(splitting("job", *chain)) as host:
        await host.solve(goal="another")
        await show(page, host, await host.plan(goal="job"))
        assert await click_twice(button(page, "Remove b")) == "Remove c"
        await expect(page.get_by_label("Dependencies of c")).to_have_value("a")
        await button(page, "Move d up").click()
        await page.keyboard.press("Enter")
        await page.get_by_label("Goal of a").fill("")
        await page.get_by_label("Feedback").fill("be brief")

        await page.get_by_role("link", name="another").click()
        await expect(page.locator(".answer")).to_contain_text("result of another")
        await page.get_by_role("link", name="job").click()
        await page.reload()
        await expect(page.locator(".plan .id")).to_have_text(["d", "a", "c"])
        await button(page, "Undo removing b").click()
        await expect(page.get_by_label("Dependencies of c")).to_have_value("b")

        await button(page, "Approve with edits").click()
        await expect_error_at(page.get_by_label("Goal of a"), "Write a goal for a, or remove it.")
        await page.keyboard.type("my own goal")
        await page.get_by_label("Dependencies of a").fill("c")
        await button(page, "Approve with edits").click()
        await expect(page.locator(".plan .alert")).to_contain_text("would wait for each other")
        await page.get_by_label("Dependencies of a").fill("")
        await button(page, "Revise").click()
        await expect(button(page, "Approve")).to_be_visible()
        assert re.search("be brief.*my own goal", host.calls[-1].text, re.DOTALL)
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_rerun_survives_escape_and_a_lost_reply_and_shows_what_changed(page, installed):
    async with served(splitting("job", "a", "b", combine="concat")) as host:
        result = await host.solve(goal="job")
        await page.goto(f"{host.url}/#run={result['run_id']}&node=0.1")
        dialog = page.get_by_role("dialog")
        await button(page, "Rerun").click()
        await page.get_by_label("Corrected result").fill("put right")
        await page.keyboard.press("Escape")
        await page.reload()
        await button(page, "Rerun").click()
        await dialog.get_by_label("Goal").fill(" ")
        await button(dialog, "Rerun").click()
        await expect_error_at(dialog.get_by_label("Goal"), "This must not be empty.")
        await dialog.get_by_label("Goal").fill("a")
        async with replies_dropped(page, "**/rerun"):
            await button(dialog, "Rerun").click()
            await expect(dialog.get_by_role("alert")).to_contain_text("cannot be reached")
        await button(dialog, "Rerun").click()

        await expect(page.locator(".answer")).to_contain_text("put right")
        assert await run_count(host) == 2
        await page.get_by_text("What changed (1 of 3 nodes reused at no cost)").click()
        await expect(page.locator(".changes del")).to_have_text("-result of a")
        await expect(page.locator(".changes ins")).to_have_text("+put right")
        await expect_accessible(page, installed)
        await page.locator(".source a").click()
        await expect(page).to_have_url(re.compile(result["run_id"]))

        await show(page, host, await host.solve(goal="and then?", from_run=result["run_id"]))
        await expect(page.locator(".source")).to_have_text("Follow-up to job")


async def test_a_run_that_met_its_cost_limit_is_given_more_once(page):
    traits = Traits(input_price=1e-6, output_price=1e-4, max_tokens=1000)
    async with served(lambda call: None, traits=traits) as host:
        await show(page, host, await host.solve(goal="job", max_cost_usd=0.001))
        await expect(page.locator(".notice")).to_contain_text("cost limit of $0.001, having spent $0.00")
        await button(page, "Redo what is missing").click()
        limit = page.get_by_label("Cost limit")
        for amount, words in (("0.001", "too little for even one call"), ("50", r"allows a run \$5.00 at most")):
            await limit.fill(amount)
            await page.keyboard.press("Enter")
            await expect_error_at(limit, re.compile(words))
        await limit.fill("1")
        async with replies_dropped(page, "**/rerun"):
            await button(page, "Redo").click()
            await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await button(page, "Redo").click()
        await expect(page.get_by_role("status")).to_have_text("Completed")
        assert await run_count(host) == 2


async def test_guidance_is_given_and_what_missed_it_is_redone(page):
    subtasks = [leaf("early"), leaf("gate", executors=["human"]), leaf("late", depends_on=["gate"])]
    async with served(lambda call: None) as host:
        result = await host.solve(goal="job", subtasks=subtasks)
        await page.goto(f"{host.url}/#run={result['run_id']}&node=0.3")
        for scope, words in ((page.get_by_role("complementary"), "in verse"), (page.locator(".buttons"), "in euros")):
            await button(scope, "Steer").click()
            await page.get_by_label("Guidance").fill(words)
            await page.keyboard.press("Control+Enter")
            await expect(page.locator(".guidance")).to_contain_text(words)
        await expect(page.locator(".guidance li")).to_contain_text(["0.3", "1 task had finished without it"])
        await page.get_by_label("Your answer").fill("go")
        await button(page, "Send answer").click()
        await button(page, "Run again").click()
        [late] = [call for call in host.calls if call.task == "late"]
        assert "in verse" in late.text

        host.calls.clear()
        await button(page.get_by_role("dialog"), "Rerun").click()
        await expect(page.locator(".source")).to_be_visible()
        await expect(page.get_by_role("status")).to_have_text("Completed")
        [redone] = [call for call in host.calls if call.role == "executor"]
        assert redone.task == "early" and "in euros" in redone.text and "in verse" not in redone.text


async def test_runs_are_found_marked_and_deleted(page):
    async with served(lambda call: None) as host:
        await host.plan(goal="old and waiting")
        await host.solve(goal="東京の人口")
        await host.solve(goal="other")
        await page.goto(host.url)
        links = page.get_by_role("navigation").get_by_role("link")
        await button(page, "1 run waiting for you").click()
        await expect(links).to_have_text([re.compile("old and waiting")])
        await page.get_by_label("Search runs").fill("人口")
        await expect(links).to_have_text([re.compile("東京")])
        await links.click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("東京の人口")
        await button(page, "Delete").click()
        await button(page, "Delete run").click()
        await expect(page.get_by_text("No run's goal or answer has those words.")).to_be_visible()
        await expect(page.get_by_role("heading", level=1)).to_have_text("other")
        assert await run_count(host) == 2


async def test_with_no_model_the_page_says_how_to_set_one_and_then_goes_on(page, home):
    async with served() as host:
        await page.goto(host.url)
        await expect(page.locator(".advice")).to_contain_text(str(home / "roma.toml"))
        await show(page, host, await host.solve(goal="job"))
        await button(page, "I have set one: go on").click()
        await expect(page.get_by_role("alert")).to_have_text("No model is set yet.")
        with provider() as model:
            (home / "roma.toml").write_text(model.settings())
            await button(page, "I have set one: go on").click()
            await expect(page.locator(".answer")).to_contain_text("result of job", timeout=90_000)
