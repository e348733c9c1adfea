"""A job's rows, sample, patch and files, in the page."""

import json
import re

import anyio
from playwright.async_api import expect

from roma_engine import Reply, Source, Tool, ToolContext, Toolkit, ToolResult, Traits, Usage
from roma_engine.text.templates import as_text
from tests.interop.viewer.browsing import button, expect_accessible, leaf, show
from tests.items import each, listing, reading, write_contracts
from tests.repositories import call, git, repository
from tests.served import served

MARKUP = '<img src=/leak onerror="alert(1)">'
SPENT = Usage(model_calls=1, input_tokens=300, output_tokens=60, cost_usd=0.001)


def column(page, number):
    return page.locator(f".grid-row:visible > :nth-child({number})")


async def test_a_sample_is_approved_and_the_table_fills_sorts_filters_and_downloads(page, home, installed):
    folder = write_contracts(home, 120)
    (folder / "c1.txt").write_text(f"Vendor: {MARKUP}\nAmount: 1000\n")
    (folder / "c50.txt").write_bytes(bytes(range(256)))
    release = anyio.Event()

    async def script(asked):
        if "Vendor: V120\n" in asked.text and asked.role == "executor":
            await release.wait()
        reply = reading()(asked)
        return reply and Reply(text=as_text(reply), usage=SPENT)

    async with served(script, traits=Traits(input_price=1e-6, output_price=1e-5)) as host:
        plan = [listing("contracts"), each(batch=10)]
        await show(page, host, await host.solve(goal="job", files=["contracts"], subtasks=plan, sample=3))
        sample = page.get_by_role("region", name="Do the rest like this sample?")
        await expect(sample.get_by_role("row")).to_have_count(4)
        await expect(sample).to_contain_text(re.compile(r"Projected cost\$0\.\d+Items120"))
        await expect(sample.get_by_role("gridcell", name=MARKUP)).to_be_visible()
        await expect_accessible(page, installed)
        await page.get_by_role("tab", name="Rows").click()
        await expect(button(page, "Pending 117")).to_be_visible()
        await button(page, "Approve").click()
        await expect(button(page, "Failed 1")).to_be_visible()
        await expect(page.get_by_role("button", name=re.compile(r"^Pending (\d|10)$"))).to_be_visible()
        await button(page, "amount").click()
        await button(page, "amount").click()
        release.set()
        await expect(button(page, "Completed 119")).to_be_visible()
        await expect(column(page, 5)).to_contain_text(["1000", "120.1", "119.1"])
        await expect_accessible(page, installed)

        grid = page.get_by_role("grid")
        await grid.press("End")
        await expect(grid.locator(".current")).to_contain_text(re.compile("c50.txt.*failed.*binary"))
        await expect(grid.locator(".current")).to_be_in_viewport()
        assert await page.get_by_role("row").count() < 50
        await page.get_by_label("Column to filter").select_option("amount")
        await page.get_by_label("Filter the rows").fill("< 4")
        await expect(column(page, 4)).to_have_text(["V3", "V2"])
        await page.get_by_label("Filter the rows").fill("")
        await button(page, "Failed 1").click()
        await expect(page.get_by_text("1 of 120 rows")).to_be_visible()
        await grid.press("Enter")
        await expect(page.get_by_role("complementary")).to_contain_text("c50.txt")
        await expect_accessible(page, installed)
        await page.keyboard.press("Escape")
        await expect(grid).to_be_focused()

        async with page.expect_download() as download:
            await page.get_by_role("button", name="every row as CSV").click()
        file = await download.value
        assert file.suggested_filename == "rows.csv"
        assert len((await file.path()).read_text("utf-8-sig").splitlines()) == 121
    assert not any("leak" in url for url in page.requested)


async def test_a_patch_is_read_with_its_check_before_it_is_applied_and_afterwards(page, home, installed):
    before = {"a.py": "one\ntwo\nthree\n", "old name.txt": "same\n", "gone.txt": "-- x\n"}
    folder = repository(home, before)
    subtasks = [
        call("edit", "edit", path="a.py", old="two", new=f"{MARKUP}\u202e"),
        call("move", "move", path="old name.txt", to="größe.txt"),
        call("delete", "delete", path="gone.txt"),
        call("write", "write", path="é <b>.txt", content="diff --git a/fake b/fake\n"),
    ]
    async with served(lambda asked: None) as host:
        result = await host.solve(goal="job", repository=str(folder), check="echo '<b>4 passed'", subtasks=subtasks)
        await show(page, host, await host.decide(result))
        card = page.get_by_role("region", name="Apply these changes")
        names = ["a.py", "gone.txt", "old name.txt → größe.txt", "é <b>.txt"]
        await expect(card.locator(".diff-file summary code")).to_have_text(names)
        await expect(card.locator(".diff-line.added").first).to_have_text(f"2+{MARKUP}\\u202e")
        await expect(card).to_contain_text("4 files changed +2 −2")
        await card.locator("summary", has_text="The check passed with the changes").press("Enter")
        await expect(card.locator(".check[open] pre")).to_contain_text("<b>4 passed It exited with status 0.")
        await expect_accessible(page, installed)
        assert git(folder, "status", "--porcelain") == ""

        await button(card, "Approve").click()
        await expect(page.get_by_role("status")).to_have_text("Completed")
        await page.get_by_role("tab", name="Changes").click()
        await expect(page.locator(".diff-line.removed")).to_have_text(["2-two", "1--- x"])
        await expect_accessible(page, installed)
        assert (folder / "größe.txt").exists()


async def test_failed_checks_show_their_output_in_a_run_that_the_form_started(page, home, installed):
    folder = repository(home, {"a.py": "one\n"}, "[limits]\nmax_repairs = 0")
    async with served(lambda asked: None) as host:
        await page.goto(host.url)
        await button(page, "New run").click()
        await page.get_by_label("Goal").fill("job")
        for summary in ("Change a repository", "More options"):
            await page.get_by_text(summary).click()
        await page.get_by_label("A git folder").fill(str(folder))
        await page.get_by_label("The command").fill("grep -q one a.py || { echo a.py lacks it; exit 3; }")
        subtasks = [call("edit", "edit", path="a.py", old="one", new="two")]
        await page.get_by_label("Your own subtasks").fill(json.dumps(subtasks))
        await button(page, "Start").click()
        await button(page, "Approve").click()
        await page.get_by_role("tab", name="Changes").click()
        failed = page.locator(".check[open]")
        await expect(failed).to_contain_text(re.compile(r"failed with the changes.*\na.py lacks it\n.*status 3", re.S))
        await expect_accessible(page, installed)


async def test_items_over_the_budget_are_asked_for_with_their_forecast(page, home, installed):
    write_contracts(home, 30)
    async with served(reading(), traits=Traits(input_price=1e-3, output_price=1e-3)) as host:
        await show(page, host, await host.solve(goal="job", files=["contracts"], subtasks=[listing("."), each()]))
        card = page.get_by_role("region", name="Start on these items?")
        await expect(card).to_contain_text(re.compile(r"Projected cost\$\d+\.\d\dItems30"))
        await expect(card.locator("footer button")).to_have_text(["Reject", "Approve"])
        await expect_accessible(page, installed)


async def test_charts_and_documents_are_seen_and_nothing_in_them_runs_or_fetches(page, installed):
    svg = """<svg xmlns="http://www.w3.org/2000/svg" width="90" height="40" onload="alert(1)"><text y="20">drawn</text>
    <script>fetch("{0}/leak")</script><image href="{0}/leak"/><style>@import "{0}/leak";</style></svg>"""
    sql = "SELECT * FROM (VALUES ('Acme', 1300), ('Bolt', 300)) AS t(supplier, total)"
    chart = {"mark": "bar", "encoding": {"x": {"field": "supplier"}, "y": {"field": "total", "type": "quantitative"}}}
    markdown = "# Review\n\n- **Acme** leads.\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n![Spending](chart.png)"

    def making(tool, path, *after, **arguments):
        return leaf(path, executors=[tool], arguments={"path": path, **arguments}, depends_on=after)

    async with served(lambda asked: None) as host:
        subtasks = [
            making("report__chart", "chart.png", sql=sql, spec=chart),
            making("files__write", "own.svg", content=svg.format(host.url)),
            making("report__workbook", "r.xlsx", sheets={"Totals": sql, "Other": "SELECT 7 AS n"}),
            *(
                making("report__document", f"r.{end}", "chart.png", markdown=markdown)
                for end in ("docx", "html", "pdf")
            ),
        ]
        await show(page, host, await host.solve(goal="job", subtasks=subtasks, wait_seconds=150))
        for name in ("chart.png", "own.svg"):
            await expect(page.get_by_role("img", name=name)).not_to_have_js_property("naturalWidth", 0)
        await expect_accessible(page, installed)
        dialog = page.get_by_role("dialog")
        for name in ("r.docx", "r.html"):
            await button(page, name).click()
            await expect(dialog.locator("li strong")).to_have_text("Acme")
            await expect(dialog.locator("td")).to_have_text(["1", "2"])
            await expect(dialog.locator("img")).not_to_have_js_property("naturalWidth", 0)
            await expect_accessible(page, installed)
            await page.keyboard.press("Escape")
        await button(page, "r.pdf").click()
        await expect(dialog.get_by_role("img", name="Page 1 of 1")).not_to_have_js_property("naturalWidth", 0)
        await expect(dialog.locator("pre")).to_contain_text("Acme")
        await expect_accessible(page, installed)
        await page.keyboard.press("Escape")
        await button(page, "r.xlsx").click()
        await expect(dialog.get_by_role("gridcell")).to_have_text(["Acme", "1300", "Bolt", "300"])
        await expect_accessible(page, installed)
        await dialog.get_by_label("Sheet").select_option("Other")
        await expect(dialog.get_by_role("gridcell")).to_have_text(["7"])
    assert not any("leak" in url for url in page.requested)


async def test_what_was_cited_stands_apart_from_what_was_found_and_keeps_its_number(page):
    async def find(context: ToolContext):
        """Find pages."""
        return ToolResult(text="Two pages.", sources=[Source(uri=f"https://example.org/{name}") for name in "ab"])

    def script(asked):
        return "See https://example.org/b for that." if asked.role == "aggregator" else None

    async with served(script, toolkits=[Toolkit("pages", "Pages", [Tool.of(find)])]) as host:
        subtasks = [leaf("find", executors=["pages__find"], arguments={}), leaf("other")]
        await show(page, host, await host.solve(goal="job", subtasks=subtasks))
        for title, name, number in (("Sources", "b", 2), ("Found, but not cited", "a", 1)):
            entry = page.locator(".part", has=page.get_by_role("heading", name=title)).get_by_role("listitem")
            await expect(entry).to_have_text(f"https://example.org/{name}")
            await expect(entry).to_have_js_property("value", number)
