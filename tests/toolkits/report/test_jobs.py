"""Whole jobs, with the default settings and a scripted model."""

import docx
import openpyxl

from roma_engine.models.protocol import Call, Reply
from tests.harness import inside
from tests.toolkits.pdf import pdf

SPEC = {"mark": "bar", "encoding": {"x": {"field": "supplier"}, "y": {"field": "total", "type": "quantitative"}}}
TOTALS = "SELECT supplier, sum(amount) AS total FROM invoices GROUP BY 1 ORDER BY 2 DESC"
REPORT = "# Suppliers\n\nBolt may raise prices [2]. Acme renews in May [1].\n\n![Spending](spending.png)"


def calls(*pairs):
    return Reply(calls=[Call(name=name, arguments=arguments) for name, arguments in pairs])


def write_inputs(folder):
    folder.mkdir()
    (folder / "acme.pdf").write_bytes(pdf("Acme renews in May."))
    letter = docx.Document()
    letter.add_paragraph("Bolt may raise prices.")
    letter.save(folder / "bolt.docx")
    book = openpyxl.Workbook()
    for row in [("supplier", "amount"), ("Acme", 1200.5), ("Bolt", 300), ("Acme", 99.5)]:
        book.active.append(row)
    book.save(folder / "invoices.xlsx")


def analyst(call):
    if call.role != "executor":
        return None
    if not call.tool_outputs:
        return calls(*(("files__read", {"path": f"suppliers/{name}"}) for name in ("acme.pdf", "bolt.docx")))
    if "Wrote" not in call.text:
        return calls(
            ("report__chart", {"path": "spending.png", "sql": TOTALS, "spec": SPEC}),
            ("report__document", {"path": "review.docx", "markdown": REPORT}),
            ("report__workbook", {"path": "review.xlsx", "sheets": {"Totals": TOTALS}}),
        )
    return "See review.docx and review.xlsx."


async def test_a_folder_of_mixed_files_becomes_a_word_report_with_a_chart_and_a_workbook(home):
    (home / "roma.toml").write_text('roots = ["suppliers"]\ncitations = true')
    write_inputs(home / "suppliers")
    async with inside(analyst) as host:
        goal = "Review our suppliers. Make a Word report with a chart, and a workbook."
        result = await host.solve(goal=goal, files=[str(home / "suppliers")])
    last = [call for call in host.calls if call.role == "executor"][-1]
    assert result["status"] == "completed"
    assert "Acme renews in May." in last.tool_outputs[0]
    assert "Bolt may raise prices." in last.tool_outputs[1]
    assert {"spending.png", "review.docx", "review.xlsx"} <= {file["name"] for file in result["artifacts"]}

    folder = home / "runs" / result["run_id"] / "files"
    report = docx.Document(folder / "review.docx")
    texts = [paragraph.text for paragraph in report.paragraphs]
    assert texts[1] == "Bolt may raise prices1. Acme renews in May2."
    assert "bolt.docx" in texts[-2]
    assert "acme.pdf" in texts[-1]
    assert len(report.inline_shapes) == 1
    totals = openpyxl.load_workbook(folder / "review.xlsx")["Totals"]
    assert list(totals.values) == [("supplier", "total"), ("Acme", 1300), ("Bolt", 300)]
