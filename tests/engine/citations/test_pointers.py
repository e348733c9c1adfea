"""The verifier sees what was made, and code catches links and page numbers that lead nowhere."""

import json

import pytest

from roma_engine import Call, Reply, Source
from roma_engine.citations.pointers import Paged, dead_links, missing_pages
from tests.harness import inside
from tests.toolkits.pdf import pdf

SOURCES = [Source(uri="workspace:a.pdf#page=2"), Source(uri="https://b.example")]
READ = "Journal of Things 1130\nText with 40 things.\n(numbered 71 in the document)\n- 72 -\nAs Lee says on p. 73, yes"
DOCUMENTS = {
    "workspace:a.pdf": Paged("a.pdf", 12, [READ, "[page 13 of 20]"]),
    "workspace:b.pdf": Paged("b.pdf", 2, []),
    "workspace:annex b.pdf": Paged("annex b.pdf", 90, []),
}


@pytest.mark.parametrize(
    ("text", "is_dead"),
    [
        ("See [the report](report.docx).", True),
        ("![Sales](<charts/sales by year.png>)", True),
        ("[Download](sandbox:/mnt/data/totals.xlsx)", True),
        ("See [the table](./out/rows.csv) and [again](workspace:out/rows.csv).", False),
        ("[Their paper](https://a.example/paper.pdf) and [code](src/main.py).", False),
        ("Write `[x](report.docx)` for a link.", False),
        ("Their page links to [a guide](guide.md).", False),
        ("[Help](CONTRIBUTING.md), [theirs](www.a.example/b.pdf), [asked for](faq.html) and [![x](logo.png)", False),
        ("Here is [the memo](memo.docx).", True),
    ],
)
def test_links(text, is_dead):
    seen = ["Read [this](guide.md) first.", '<img src="logo.png">']
    asked = "Write memo.docx, and a page that links to faq.html"
    assert bool(list(dead_links(text, ["out/rows.csv"], seen, asked))) is is_dead


@pytest.mark.parametrize(
    ("text", "is_missing"),
    [
        ("It rose [1] (p. 40).", True),
        ("It rose (pp. 11-13) [1].", True),
        ("See page 40 of a.pdf.", True),
        ("See `a.pdf`, page 40, or [here](a.pdf#page=3).", True),
        ("It rose [1] (p. 12), and fell [2] (p. 40).", False),
        ("It rose [1] (p. 1130).", False),
        ("See data.pdf, page 40.", False),
        ("It rose [1] (pp. 1130-1138), [1] (p. 71), [1] (p. 72) and [1] (p. 73).", False),
        ("It rose [2] (p. 40) [1] (p. 3), and fell [2][1] (p. 40).", False),
        ("See annex b.pdf, page 40.", False),
        ("There is no page 40 in a.pdf.", False),
        ("There is no page 50. It did not rise [1] (p. 40).", True),
    ],
)
def test_pages(text, is_missing):
    assert bool(list(missing_pages(text, SOURCES, DOCUMENTS))) is is_missing


def first_calling(name, arguments, answer):
    def script(call):
        if call.role != "executor":
            return None
        if len(call.request.messages) == 2 and "<objection>" not in call.text:
            return Reply(calls=[Call(name=name, arguments=arguments)])
        return answer(call)

    return script


@pytest.mark.anyio
async def test_the_verifier_reads_the_document_and_a_dead_link_is_repaired(home):
    def answer(call):
        return "See [it](memo.docx)." if "no such file" in call.text else "See [it](report.docx)."

    script = first_calling("report__document", {"path": "memo.docx", "markdown": "# Memo\n\nSales rose."}, answer)
    async with inside(script) as host:
        result = await host.solve(goal="Write a memo")
    assert (result["status"], result["answer"]) == ("completed", "See [it](memo.docx).")
    assert "Sales rose." in host.calls[-1].text.partition('<deliverable of="memo.docx">')[2]


@pytest.mark.anyio
async def test_a_page_past_the_end_is_a_gap_and_sources_say_what_was_cited(home, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "a.pdf").write_bytes(pdf("First page.", "Second page."))
    (home / "roma.toml").write_text(f'roots = [{json.dumps(str(root))}]\nverify = "off"\n')
    answers = ["It says so in a.pdf, page 9.", "It says so."]
    async with inside(first_calling("files__read", {"path": "a.pdf"}, lambda call: answers.pop(0))) as host:
        wrong = await host.solve(goal="Read it", files=[str(root / "a.pdf")])
        silent = await host.solve(goal="Read it", files=[str(root / "a.pdf")])
    assert wrong["status"] == "partial"
    assert "page 9 of a.pdf, which has 2" in wrong["gaps"][0]["reason"]
    assert [result["sources"][0]["cited"] for result in (wrong, silent)] == [True, False]


@pytest.mark.anyio
async def test_listed_items_and_reports_are_checked_too(home, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "a.pdf").write_bytes(pdf("First page.", "Second page."))
    (root / "b.md").write_text("Read [this](guide.md) first.")
    (home / "roma.toml").write_text(f'roots = [{json.dumps(str(root))}]\nverify = "off"\n')
    report = {"path": "memo.html", "markdown": "It rose (a.pdf, page 9)."}
    plan = [
        {"id": "list", "goal": "List", "executors": ["files__items"], "arguments": {"path": str(root)}},
        {"id": "memo", "goal": "Write", "executors": ["report__document"], "arguments": report},
    ]
    answer = "Read [this](guide.md), and a.pdf, page 7."
    async with inside(lambda call: answer if call.role == "aggregator" else None) as host:
        result = await host.solve(goal="Read it", subtasks=plan)
    assert [gap["reason"] for gap in result["gaps"]] == [
        "The answer cites page 7 of a.pdf, which has 2 page(s).",
        "memo.html cites page 9 of a.pdf, which has 2 page(s).",
    ]
