"""The page decides only what its person saw and meant, and only in that person's name."""

import re

import anyio
from playwright.async_api import expect

from roma_server.identity import tokens
from tests.identities import RUNS, bearer
from tests.interop.viewer.browsing import (
    PHONE,
    button,
    click_twice,
    expect_accessible,
    expect_error_at,
    leaf,
    letter,
    post_office,
    show,
)
from tests.served import served


async def test_a_double_click_decides_one_call_and_a_refusal_shows_as_one(page):
    sent = []
    async with served(lambda call: None, toolkits=post_office(sent)) as host:
        result = await host.solve(goal="job", subtasks=[letter(name) for name in "abcde"])
        first, second, *_ = result["approvals"]
        await show(page, host, result)
        await expect(page.get_by_text("5 approvals wait for you.")).to_be_visible()
        assert await click_twice(button(page, "Approve").first) == "Approve"
        assert await click_twice(button(page, "Reject").first) == "Reject"
        await expect(button(page, "Reject").first).to_be_enabled()
        assert len((await host.solve(run_id=result["run_id"]))["approvals"]) == 3
        assert sent == [first["arguments"]["to"]]

        await page.goto(f"{page.url}&node={second['node_id']}")
        await expect(page.locator(".step summary")).to_contain_text(re.compile("post__send.*refused"))
        await expect(page.locator(".step .is-completed")).to_have_count(0)


async def test_on_a_phone_a_call_lies_whole_above_its_buttons(page):
    await page.set_viewport_size(PHONE)
    async with served(toolkits=post_office([])) as host:
        call = leaf("call", executors=["post__send"], arguments={"to": "a line\n" * 40 + "the\u200b end"})
        await show(page, host, await host.solve(goal="job", subtasks=[call, {**call, "id": "next"}]))
        value = page.locator(".call dd").first
        await expect(value).to_contain_text(r"the\u200b end")
        approve = button(page, "Approve").first
        await expect(approve).not_to_be_in_viewport()
        box = await value.bounding_box()
        assert box["y"] + box["height"] <= (await approve.bounding_box())["y"]

        await approve.click()
        await expect(page.locator(".card")).to_have_count(1)
        await expect(page.locator(".card")).to_be_focused()
        await expect(page.locator(".card h2")).to_be_in_viewport()
        await expect(approve).not_to_be_in_viewport()


async def test_several_are_decided_at_once_but_none_that_came_later(page, installed):
    sent = []
    release = anyio.Event()

    async def model(call):
        await release.wait()

    subtasks = [letter("a"), letter("b"), letter("c"), leaf("slow"), letter("late", depends_on=["slow"])]
    async with served(model, toolkits=post_office(sent)) as host:
        await show(page, host, await host.solve(goal="job", subtasks=subtasks, wait_seconds=0))
        await expect(page.get_by_role("navigation")).to_contain_text("Needs approval · 3 waiting")
        await expect(page.get_by_role("status")).to_have_text("Running")
        await button(page, "Decide several…").click()
        release.set()
        await expect(page.locator(".count")).to_contain_text("4 approvals")
        await page.get_by_role("checkbox", name="Node 0.2").uncheck()
        await expect_accessible(page, installed)
        await button(page, "Approve 2 ticked").click()
        await expect(page.locator(".pending .call dd")).to_have_text(["b", "late"])
        await expect(page.get_by_role("status")).to_have_text("Needs approval")
        assert sorted(sent) == ["a", "c"]


async def test_a_decision_or_an_edit_that_comes_too_late_is_told_what_stands(page, installed):
    sent = []
    async with served(lambda call: None, toolkits=post_office(sent)) as host:
        result = await host.plan(goal="job", subtasks=[letter("ann"), leaf("note")])
        await show(page, host, result)
        await page.get_by_label("Goal of note").fill("my own wording")
        await host.approve(run_id=result["run_id"], subtasks=[letter("ann"), leaf("theirs")])
        notice = page.get_by_role("region", name="Settled before")
        await expect(notice.get_by_role("alert")).to_contain_text("plan was already approved")
        await expect(notice).to_contain_text(re.compile("theirs.*What you wrote.*my own wording"))
        await expect_accessible(page, installed)
        await button(page, "Dismiss").click()

        await expect(button(page, "Approve")).to_be_enabled()
        await page.route("**/viewer/run?*", lambda route: route.abort())  # The page does not learn of the approval.
        async with page.expect_response("**/approve"):
            await button(page, "Approve").click()
        await button(page, "Reject").click()
        await expect(notice).to_contain_text(re.compile("already approved, so your rejection.*post__send.*ann"))
        await host.solve(run_id=result["run_id"])
        assert sent == ["ann"]


async def test_a_repeat_says_so_and_rejecting_it_goes_on_with_the_earlier_result(page):
    sent = []
    async with served(lambda call: None, toolkits=post_office(sent)) as host:
        first = await host.solve(goal="job", subtasks=[letter("ann")])
        await host.approve(run_id=first["run_id"], approval_ids=[first["approvals"][0]["id"]])
        second = await host.rerun(run_id=first["run_id"], node_id="0.1")
        await page.goto(f"{host.url}/#run={second['run_id']}&node=0.1")
        await expect(page.locator(".card .notice")).to_contain_text(re.compile("already made.*Reject to go on"))
        await button(page, "Reject").click()
        await expect(page.get_by_role("status")).to_have_text("Completed")
        await expect(page.locator(".steps")).to_contain_text("not repeated")
        assert sent == ["ann"]


async def test_a_direct_call_is_edited_with_its_goal(page):
    async with served(toolkits=post_office([])) as host:
        await show(page, host, await host.plan(goal="job", subtasks=[letter("ann")]))
        await page.get_by_label("Goal of ann").fill("write to bob")
        arguments = page.get_by_label("Arguments of ann")
        await arguments.fill('{"to": bob}')
        await button(page, "Approve with edits").click()
        await expect_error_at(arguments, re.compile("one JSON object"))
        await arguments.fill('{"to": "bob"}')
        await button(page, "Approve with edits").click()
        await expect(page.locator(".call dd")).to_have_text("bob")


async def test_another_identity_gets_a_cleared_page_and_sends_nothing_of_the_last(page):
    async with served(lambda call: None) as host:
        store = host.runs.store
        ann = await tokens.add(store, "ann", admin=False)
        bob = await tokens.add(store, "bob", admin=True)  # So the server would take Ann's call from him.
        cat = await tokens.add(store, "cat", admin=False)
        await host.http.post(RUNS, json={"goal": "private", "review": ["answer"]}, headers=bearer(ann))
        await page.goto(f"{host.url}/#token={ann}")
        await page.get_by_role("textbox", name="Result").fill("unsent")
        await button(page, "Steer").click()
        await page.get_by_label("Guidance").fill("from ann")
        await page.route("**/steer", lambda route: route.fulfill(status=401, json={}), times=2)
        await button(page, "Send guidance").click()
        async with page.expect_response("**/steer"):  # With her own token, her call is sent again.
            await page.get_by_role("textbox", name="Token").fill(ann)
            await page.keyboard.press("Enter")
        await page.get_by_role("textbox", name="Token").fill(bob)
        await page.keyboard.press("Enter")
        await expect(page.locator(".sidebar footer")).to_contain_text("bob")
        await expect(page.get_by_role("textbox", name="Result")).to_have_value("result of private")
        assert sum(url.endswith("/steer") for url in page.requested) == 2

        await button(page, "Cancel").click()
        await page.goto(f"{host.url}/#token={cat}")
        await expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        assert "private" not in await page.content()
        await expect(page.get_by_role("dialog")).to_have_count(0)
        assert (await host.http.get("/viewer/waiting", headers=bearer(cat))).json() == {"runs": []}

        await button(page, "Sign out").click()
        await expect(page.get_by_role("textbox", name="Token")).to_be_visible()
        assert await page.evaluate("sessionStorage.length") == 0
