"""What the page is sent of a job's rows and files."""

import io
import json
from base64 import b64decode
from datetime import datetime

import openpyxl

from roma_server.contract.caller import Caller
from roma_server.viewer import views
from roma_server.viewer.jobs import previews
from tests.harness import inside
from tests.items import each, listing, reading, table_of, write_contracts


async def view(host, name, result, **query):
    return await views.read(host.runs, Caller(), name, {"run_id": result["run_id"], **query})


async def test_a_revised_sample_shows_its_later_rows_and_the_end_matches_the_artifact(home):
    write_contracts(home, 4)
    vendor = "first try"
    async with inside(reading(lambda content: {"vendor": vendor, "amount": 1})) as host:
        result = await host.solve(goal="job", files=["contracts"], subtasks=[listing("contracts"), each()], sample=1)
        vendor = "=second try"
        result = await host.decide(result, decision="revise", feedback="Again.")
        table = await view(host, "rows", result, node_id="0.2")
        assert [row[2:4] for row in table["rows"]] == [["completed", vendor], *[["pending", None]] * 3]

        result = await host.decide(result)
        assert (await view(host, "run", result))["tables"] == [{"node_id": "0.2", "name": "rows"}]
        table = await view(host, "rows", result, node_id="0.2")
        file = await view(host, "download", result, node_id="0.2", format="csv")
        artifact = await host.runs.file(Caller(), result["run_id"], "rows.csv")
    assert [row[:2] for row in table["rows"]] == [[row["item"], row["node_id"]] for row in table_of(result)]
    assert b64decode(file["base64"]).decode("utf-8-sig") == artifact.decode()


async def test_items_that_a_model_listed_have_rows_through_a_chain_and_typed_cells_in_excel(home):
    schema = {"type": "array", "items": {"properties": {"day": {"type": "string", "format": "date"}, "tags": {}}}}
    subtasks = [
        {"id": "list", "goal": "List", "atomic": True},
        {"id": "notes", "goal": "Note {item}", "for_each": "list", "atomic": True},
        each(for_each="notes", output_schema=schema),
    ]

    def script(call):
        if call.task == "List":
            return ["=a", "b"]
        if call.task.startswith("Extract"):
            return [{"day": "2026-05-01", "tags": ["x"]}, {"day": "2026-06-01", "tags": []}]
        return None

    async with inside(script) as host:
        result = await host.solve(goal="job", subtasks=subtasks)
        notes = await view(host, "rows", result, node_id="0.2")
        file = await view(host, "download", result, node_id="0.3", format="xlsx")
    assert notes["rows"][1] == ["b", "0.2.2", "completed", "result of Note b"]
    sheet = openpyxl.load_workbook(io.BytesIO(b64decode(file["base64"])))["rows"]
    assert [cell.value for cell in sheet[2]] == ["=a", "0.3.1", "completed", datetime(2026, 5, 1), '["x"]']
    assert sheet["A2"].data_type == "s"
    assert sheet.max_row == 5


async def test_html_keeps_its_structure_and_nothing_that_could_run_or_fetch():
    markup = """<title>T</title><style>@import "/leak";</style><link href=/leak><script>leak()</script>
    <h1 onclick="leak()" style="background: url(/leak)">Größe</h1><!-- leak --><iframe src=/leak></iframe>
    <form action=/leak><b>bold</b></form><img src=/leak alt=chart><img src="data:image/png;base64,AA" srcset=/leak>"""
    rendered = (await previews.preview(markup.encode("cp1252"), "a.html", 1))["rendered"]
    assert "leak" not in json.dumps(rendered)
    assert [element for element in rendered if isinstance(element, list)] == [
        ["h1", {}, "Größe"],
        ["strong", {}, "bold"],
        ["em", {}, "(A picture that is not shown: chart)"],
        ["img", {"src": "data:image/png;base64,AA", "alt": ""}],
    ]


async def test_a_file_that_cannot_be_shown_whole_says_so(monkeypatch):
    monkeypatch.setattr(previews, "LONGEST_PATCH", 8)
    monkeypatch.setattr(previews, "LONGEST_TEXT", 8)
    monkeypatch.setattr(previews, "LARGEST_SHOWN", 8)
    for name, content, words in [
        ("a.docx", b"PK\x03\x04", "damaged"),
        ("a.xlsx", b"nothing", "damaged"),
        ("a.pdf", b"%PDF-1", "damaged"),
        ("a.png", b"0123456789", "too large"),
        ("a.txt", b"0123456789", "Only the first"),
        ("a.patch", b"+a\n+b\n+cdef\n", "Only the first"),
        ("a.bin", bytes(range(256)), "not a text file"),
        ("a.csv", b"", "empty"),
    ]:
        assert words in (await previews.preview(content, name, 1))["note"], name
