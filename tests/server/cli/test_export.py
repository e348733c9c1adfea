import json

import anyio
import docx
import openpyxl
import pypdf
import pytest
from typer.testing import CliRunner

from roma_engine import RomaError, Source, Tool, Toolkit, ToolResult
from roma_server.cli.commands import app
from tests.harness import inside
from tests.provider import plan

ROWS = [{"name": "=1+1", "fee": 1200.5}, {"name": "東京", "fee": None}]


async def look() -> ToolResult:
    """Look it up."""
    return ToolResult(text="Fees rose.", sources=[Source(uri="https://example.com/fees", title="Fees")])


def solve(home, answer, **arguments):
    (home / "roma.toml").write_text('verify = "off"\ncitations = true')
    found = {"id": "found", "executors": ["shelf__look"], "arguments": {}}
    subtasks = plan(found, *arguments.pop("more", ()))["subtasks"]

    async def run():
        shelf = Toolkit("shelf", "Sources.", [Tool.of(look)])
        async with inside(lambda call: answer, toolkits=[shelf]) as host:
            return await host.solve(goal="Review the fees", subtasks=subtasks, **arguments)

    return anyio.run(run)["run_id"]


def export(run_id, *arguments):
    return CliRunner().invoke(app, ["export", run_id, *map(str, arguments)], catch_exceptions=False)


def test_the_name_chooses_the_form_and_the_report_has_the_runs_references(home, tmp_path):
    run_id = solve(home, "Fees rose [1].")
    for name in ("r.docx", "r.PDF", "r.html", "r.md", "r.json"):
        assert export(run_id, "-o", tmp_path / name).exit_code == 0
    assert [paragraph.text for paragraph in docx.Document(tmp_path / "r.docx").paragraphs] == [
        "Review the fees",
        "Fees rose1.",
        "References",
        "Fees. https://example.com/fees",
    ]
    assert "example.com/fees" in pypdf.PdfReader(tmp_path / "r.PDF").pages[0].extract_text()
    assert '<a href="https://example.com/fees"' in (tmp_path / "r.html").read_text()
    assert (tmp_path / "r.md").read_text().startswith("# Review the fees")
    assert json.loads((tmp_path / "r.json").read_text())["answer"] == "Fees rose [1]."


def test_data_leaves_as_a_table_whose_text_stays_text(home, tmp_path):
    run_id = solve(home, ROWS, output_schema={"type": "array"})
    export(run_id, "-o", tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert list(sheet.values) == [("name", "fee"), ("=1+1", 1200.5), ("東京", None)]
    assert sheet["A2"].data_type == "s"
    assert "formula" in export(run_id, "-o", tmp_path / "t.csv").stderr
    assert (tmp_path / "t.csv").read_text("utf-8-sig") == "name,fee\n'=1+1,1200.5\n東京,\n"


def test_a_file_that_the_run_made_is_copied_by_its_name(home, tmp_path):
    arguments = {"path": "memo.docx", "markdown": "The memo."}
    run_id = solve(home, "Done.", more=[{"id": "memo", "executors": ["report__document"], "arguments": arguments}])
    assert "copy" in export(run_id, "-o", tmp_path / "memo.docx").stderr
    assert docx.Document(tmp_path / "memo.docx").paragraphs[0].text == "The memo."
    assert "The run itself made memo.docx" in export(run_id, "-o", tmp_path / "other.docx").stderr


def test_a_form_that_cannot_be_written_is_refused_and_leaves_no_file(home, tmp_path):
    run_id = solve(home, "Fees rose [1].")
    assert export(run_id, "-o", tmp_path / "r.pptx").exit_code == 2
    assert export(run_id, "-o", tmp_path / "r.docx", "--json").exit_code == 2
    assert export(run_id, "--format", "pdf").exit_code == 2
    with pytest.raises(RomaError, match="has no table"):
        export(run_id, "-o", tmp_path / "r.xlsx")
    assert not list(tmp_path.glob("r.*"))
