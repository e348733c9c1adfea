"""The viewer in Chromium, against the real server and a scripted model."""

import json
import re

import anyio
from playwright.async_api import expect

from roma_engine import Source, Tool, ToolContext, Toolkit, ToolResult
from tests.interop.viewer.browsing import button, leaf, show
from tests.provider import splitting
from tests.served import served


def row(page, node_id):
    return page.locator(f'[data-id="{node_id}"]')


async def test_start_edit_and_approve_watch_open_and_rerun(page):
    release = anyio.Event()

    async def model(call):
        if call.task == "deep":
            await release.wait()
            return splitting("deep", "inner")(call)
        if call.role == "aggregator" and call.task == "job":
            return "# Findings\n\nAll **good**."
        return None

    script = splitting("job", "first", "unwanted", leaf("deep", atomic=False, depends_on=["unwanted"]), then=model)
    async with served(script) as host:
        await page.goto(host.url)
        await button(page, "Start a run").click()
        await button(page, "Start").click()
        await expect(page.get_by_role("alert")).to_have_text("Write a goal first.")
        await page.get_by_label("Goal").fill("job")
        await page.get_by_label("The plan").check()
        await button(page, "Start").click()

        await page.get_by_label("Goal of first").fill("edited")
        await button(page, "Remove unwanted").click()
        await button(page, "Add a subtask").click()
        await page.keyboard.type("added")
        await page.get_by_label("Dependencies of step3").fill("frist")
        await button(page, "Approve with edits").click()
        await expect(page.get_by_role("alert")).to_contain_text("frist")
        await page.get_by_label("Dependencies of step3").fill("first")
        await button(page, "Approve with edits").click()

        await expect(row(page, "0.3")).to_contain_text(re.compile("added.*completed.*after 0.1"))
        await expect(row(page, "0.2")).to_contain_text("running")
        await expect(page.get_by_role("treeitem")).to_have_count(4)
        release.set()
        await expect(page.get_by_role("heading", name="Findings")).to_be_visible()
        await expect(page.locator(".answer strong")).to_have_text("good")
        await page.get_by_role("tab", name="Tree").click()
        await expect(page.locator(".critical .id")).to_have_text(["0", "0.2", "0.2.1"])

        await row(page, "0.1").click()
        panel = page.get_by_role("complementary", name="Node 0.1")
        await expect(panel.locator(".prose")).to_have_text("result of edited")
        await panel.get_by_text("Executor").click()
        await expect(panel).to_contain_text("<task>edited</task>")
        first_url = page.url
        await page.reload()
        await button(panel, "Rerun").click()
        host.calls.clear()
        await page.get_by_label("Corrected result").fill("put right")
        await button(page.get_by_role("dialog"), "Rerun").click()
        await expect(page.get_by_role("navigation").get_by_role("link")).to_contain_text(["Completed"] * 2)
        await expect(page.get_by_role("heading", name="Findings")).to_be_visible()
        assert page.url != first_url
        assert [call.task for call in host.calls if call.role == "executor" and "put right" in call.text] == ["added"]


async def test_questions_tool_calls_results_and_requests_are_answered_in_place(page):
    sent = []

    async def send(to: str):
        """Send a letter."""
        sent.append(to)
        return "sent"

    subtasks = [
        leaf("Which colour?", executors=["human"]),
        leaf("yes", executors=["post__send"], arguments={"to": "a\u202eb"}),
        leaf("no", executors=["post__send"], arguments={"to": "nobody"}),
        leaf("draft", review=True),
    ]
    async with served(toolkits=[Toolkit("post", "Letters", [Tool.of(send, needs_approval=True)])]) as host:
        result = await host.solve(goal="job", subtasks=subtasks)
        await show(page, host, result)
        await page.get_by_label("Your answer").fill("green")
        allowed, refused = (page.get_by_role("region", name=f"tool call? Node 0.{n}") for n in (2, 3))
        await expect(allowed).to_contain_text(r"a\u202eb")
        await button(allowed, "Approve").click()
        await expect(allowed).to_have_count(0)  # The next card then moves, and its buttons ignore presses for a moment.
        await button(refused, "Reject").click()
        await expect(row(page, "0.3")).to_contain_text("failed")
        await expect(page.get_by_label("Your answer")).to_have_value("green")
        await button(page, "Send answer").click()
        await page.get_by_text("Node 0.4 waits for the host").click()
        await page.get_by_label("Reply").fill("rough")
        await button(page, "Send reply").click()
        await page.get_by_role("textbox", name="Result").fill("polished")
        await button(page, "Approve with edits").click()
        await page.get_by_text("Node 0 waits for the host").click()
        await expect(page.locator(".request pre")).to_contain_text(re.compile("green.*polished", re.DOTALL))
        assert sent == ["a\u202eb"]

        await button(page, "Cancel").click()
        await button(page, "Cancel run").click()
        await expect(page.get_by_role("status")).to_have_text("Cancelled")
        await button(page, "Redo what is missing").click()
        await expect(row(page, "0.1")).to_contain_text("kept")


async def test_a_plan_is_revised_and_a_stopped_run_waits_to_be_resumed(page):
    working = anyio.Event()

    async def model(call):
        if call.role == "planner":
            return {"subtasks": [leaf("shorter" if "fewer words" in call.text else "long")]}
        working.set()
        return await anyio.sleep_forever()

    async with served(model) as host:
        await show(page, host, result := await host.plan(goal="job"))
        await page.get_by_label("Feedback").fill("fewer words")
        await button(page, "Revise").click()
        await expect(page.get_by_label("Goal of shorter")).to_be_visible()
        await button(page, "Approve").click()
        await working.wait()
    await expect(page.locator("main").get_by_role("alert")).to_contain_text(re.compile("lost|cannot be reached"))
    async with served(lambda call: None) as host:
        await show(page, host, result)
        await row(page, "0.1").click()
        await expect(page.get_by_role("complementary")).to_contain_text("Executor")
        await expect(page.get_by_role("status")).to_have_text("Interrupted")
        assert not host.calls
        await button(page, "Resume").click()
        await expect(page.get_by_role("status")).to_have_text("Completed")


async def test_markup_from_anywhere_is_shown_as_text_and_loads_nothing(page):
    markup = '<img src=/leak onerror="alert(1)"><script>alert(2)</script><iframe src=/leak></iframe>'
    prose = f"{markup} ![i](/leak) [j](javascript:alert(3)) [fine](https://example.org/) [1]"

    async def read(text: str, context: ToolContext):
        """Read a page."""
        await context.write("<b>page.html", text.encode())
        return ToolResult(text=text, sources=[Source(uri="javascript:alert(4)", title=text)])

    async def only_text_in(place):
        await expect(page.locator(place).first).to_contain_text(markup)
        assert await page.locator("body :is(img, iframe, [onerror], a[href^='javascript']), main script").count() == 0

    subtasks = [leaf(markup, executors=["pages__read"], arguments={"text": markup}), leaf("other")]
    toolkits = [Toolkit("pages", "Pages", [Tool.of(read, effects="workspace")])]
    async with served(lambda call: None if call.role == "verifier" else prose, toolkits=toolkits) as host:
        await show(page, host, await host.plan(goal=markup, subtasks=subtasks))
        for place in ("h1", "nav a", ".plan"):
            await only_text_in(place)
        await button(page, "Approve").click()
        await only_text_in(".answer .prose")
        await expect(page.locator(".answer a")).to_have_attribute("href", "https://example.org/")
        await button(page, "<b>page.html").click()
        await only_text_in("dialog pre")
        async with page.expect_download() as download:
            await button(page, "Download").click()
        assert (await (await download.value).path()).read_text() == markup
        await page.get_by_role("tab", name="Tree").click()
        await row(page, "0.1").click()
        await page.locator(".step summary").click()
        for place in (".row", ".node .task", ".node .sources", ".node .reply"):
            await only_text_in(place)
    assert all(url.startswith((host.url, "blob:")) and "leak" not in url for url in page.requested)


async def test_the_token_is_asked_for_or_taken_from_the_fragment(page, monkeypatch):
    monkeypatch.setenv("ROMA_TOKEN", token := "s3cret+token/=")
    async with served(lambda call: None) as host:
        await host.solve(goal="private")
        await page.goto(host.url)
        await page.get_by_role("textbox", name="Token").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("does not accept")
        await page.get_by_role("textbox", name="Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.locator(".answer")).to_contain_text("result of private")

        other = await page.context.new_page()
        await other.goto(f"{host.url}/#token={token}")
        await expect(other.locator(".answer")).to_contain_text("result of private")
        assert not any("s3cret" in url for url in (other.url, *page.requested))


async def test_5000_nodes_by_keyboard_with_only_a_screenful_drawn(page, home):
    (home / "roma.toml").write_text("[limits]\nmax_nodes = 5000")
    subtasks = [leaf("gate", executors=["human"]), *(leaf(f"item {n}", depends_on=["gate"]) for n in range(2, 5000))]
    async with served() as host:
        await show(page, host, await host.solve(goal="job", subtasks=subtasks))
        tree = page.get_by_role("tree")
        await expect(row(page, "0.1")).to_have_attribute("aria-setsize", "4999")
        await page.get_by_label("Filter nodes").focus()
        for key, node_id in (("Tab", "0"), ("ArrowRight", "0.1"), ("End", "0.4999"), ("ArrowUp", "0.4998")):
            await page.keyboard.press(key)
            await expect(tree).to_have_attribute("aria-activedescendant", f"node-{node_id}")
        await expect(row(page, "0.4998")).to_be_in_viewport()
        assert await page.get_by_role("treeitem").count() < 60
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("complementary")).to_contain_text("item 4998")
        await page.keyboard.press("Escape")
        await expect(page.get_by_role("complementary")).to_have_count(0)
        for _ in range(2):
            await page.keyboard.press("ArrowLeft")
        await expect(page.get_by_role("treeitem")).to_have_count(1)
        await page.keyboard.type("/item 4321")
        await expect(page.locator(".row .id")).to_have_text(["0", "0.4321"])


async def test_axe_finds_nothing_in_either_theme(page, installed):
    async def check():
        for _ in ("light", "dark"):
            found = (await page.evaluate("axe.run()"))["violations"]
            assert not found, json.dumps(
                [(v["id"], [n["html"] + n["failureSummary"] for n in v["nodes"]]) for v in found]
            )
            await button(page, "Switch between light and dark").dispatch_event("click")

    async with served(splitting("job", "a", leaf("b", depends_on=["a"]))) as host:
        await show(page, host, await host.plan(goal="job"))
        await page.evaluate(installed("node_modules/axe-core/axe.min.js"))
        await expect(row(page, "0")).to_be_visible()
        await check()
        await button(page, "Approve").click()
        await expect(page.locator(".answer .prose")).to_be_visible()
        await check()
        await page.get_by_role("tab", name="Tree").click()
        await row(page, "0.2").click()
        await page.locator(".step summary").click()
        await expect(page.locator(".reply")).to_be_visible()
        await check()
        await button(page, "New run").click()
        await check()


async def test_a_long_integer_keeps_its_digits_when_shown_and_when_the_plan_is_edited(page):
    seen, number = [], 1234567890123456789

    async def remove(message: int) -> str:
        """Remove a message."""
        seen.append(message)
        return "gone"

    call = leaf("call", executors=["chat__remove"], arguments={"message": number})
    async with served(lambda call: None, toolkits=[Toolkit("chat", "Chat.", [Tool.of(remove)])]) as host:
        await show(page, host, await host.plan(goal="job", subtasks=[call, leaf("other")]))
        await expect(page.locator(".plan pre")).to_contain_text(str(number))
        await page.get_by_label("Goal of other").fill("edited")
        await button(page, "Approve with edits").click()
        await expect(page.locator(".answer")).to_contain_text("result of job")
    assert seen == [number]
