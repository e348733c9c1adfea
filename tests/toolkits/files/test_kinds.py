"""Each kind of file can be read, searched, listed and queried, and what is not read is named."""

import json

import pytest

from roma_engine import ToolError, ToolkitConfig
from roma_toolkits.data import toolkit as data
from roma_toolkits.files.library import documents
from tests.harness import inside
from tests.items import each, listing, reading, table_of, write_contracts
from tests.toolkits.pdf import pdf
from tests.toolkits.samples import epub, mail, ods, open_document, powerpoint, saved, strict_xlsx, word, xlsx, zipped

ROWS = [["town", "sold"], ["Köln", 3], ["All", 4], ["Bern", 5]]
CSV = "town;sold\r\nKöln;3\r\nAll;4\r\nBern;5\r\n".encode("cp1252")
BINARY = bytes(range(256)) * 4
SLIDE = "<draw:page><draw:frame><draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame></draw:page>"


@pytest.fixture
def other(context, tmp_path):
    """Calls a tool of `data` or `documents`."""
    config = ToolkitConfig(tmp_path / "root/home", (), {})
    return lambda kit, tool, **arguments: context.use(kit.toolkit(config), tool, **arguments)


@pytest.fixture(autouse=True)
async def close(context):
    yield
    for cleanup in context.cleanups:
        await cleanup()


async def test_every_kind_is_read_searched_and_listed(use, other, context):
    notebook = {"cells": [{"cell_type": "code", "source": ["f()"], "outputs": [{"text": ["héron"]}]}]}
    files = {
        "a.docx": ("ötter", saved(word("An ötter"))),
        "b.PPTX": ("badger", powerpoint("A badger")),
        "c.odt": ("stoat", open_document("text", "<text:p>A stoat</text:p>")),
        "d.odp": ("marten", open_document("presentation", SLIDE.format("A marten"))),
        "e.rtf": ("crâne", rb"{\rtf1\ansi\ansicpg1252 A cr\'e2ne\par}"),
        "f.doc": ("swift", rb"{\rtf1\ansi A swift, saved as Word often does\par}"),
        "g.epub": ("raven", epub("A raven")),
        "h.ipynb": ("héron", json.dumps(notebook).encode("utf-8-sig")),
        "i.eml": ("Möwe", mail("Eine Möwe", charset="cp1252").replace(b"\n", b"\r\n")),
        "j.eml": ("plover", mail("Attached", {"notes.docx": saved(word("A plover"))})),
        "k.ods": ("finch", ods([["bird"], ["finch"]])),
        "l.xlsx": ("wren", strict_xlsx([["bird"], ["wren"]])),
        "m.zip": ("lynx", zipped({"in/cat.txt": "A lynx".encode("utf-16"), "__MACOSX/in/._cat.txt": BINARY})),
    }
    for name, (_, content) in files.items():
        await context.write(name, content)
    listed = await use("items", path=".")
    assert not listed.gaps
    for (name, (text, _)), item in zip(files.items(), listed.items, strict=True):
        assert item.name.startswith(name) and text in item.content
        assert text in (await use("read", path=name)).text
        assert [hit["path"] for hit in (await use("search", pattern=text)).data] == [item.name]
        [hit] = (await other(documents, "search", query=text)).data
        assert hit["place"] == f"workspace:{item.name}"
        assert text in (await other(documents, "read", place=hit["place"])).text


async def test_tables_are_queried_and_listed_wherever_they_are(use, other, context):
    html = "<table>" + "".join(f"<tr><td>{town}<td>{sold}" for town, sold in ROWS) + "</table>"
    files = {
        "a.ods": ods(ROWS),
        "b.xlsx": strict_xlsx(ROWS),
        "c.docx": saved(word("Sales", ROWS)),
        "d.xls": html.encode(),
        "e.xls": CSV,
        "outer.zip": zipped({"inner.zip": zipped({"f.xlsx": xlsx(ROWS)})}),
        "post.eml": mail("Attached", {"g.csv": CSV}),
    }
    for name, content in files.items():
        await context.write(name, content)
    records = [{"town": town, "sold": sold} for town, sold in ROWS[1:]]
    for table in "abcdefg":
        assert (await other(data, "query", sql=f"FROM {table}")).data == records
    listed = await use("items", path=".", by="row")
    assert listed.data == records * len(files)
    assert listed.items[-1].name == "post.eml/g.csv#row=3"


async def test_a_report_does_not_take_its_table_s_name(other, context):
    await context.write("sales.csv", CSV)
    await context.write("sales.docx", saved(word("Sales", ROWS[:2])))
    await context.write("letter.docx", saved(word("No table")))
    assert len((await other(data, "query", sql="FROM sales")).data) == 3
    assert len((await other(data, "query", sql="FROM sales_docx")).data) == 1
    assert "letter" not in (await other(data, "tables")).text
    with pytest.raises(ToolError, match=r"letter\.docx has no table"):
        await other(data, "query", sql="FROM letter")


async def test_word_keeps_its_margins_superscripts_and_merged_cells(use, context):
    document = word("Terms", [["town", "sold"], ["Bern", 1], ["", 2]])
    document.tables[0].cell(1, 0).merge(document.tables[0].cell(2, 0))
    document.sections[0].header.paragraphs[0].text = "Contract 77"
    document.add_paragraph("Area 10").add_run("3").font.superscript = True
    document.add_comment(document.paragraphs[0].runs, "Too long", author="Legal")
    await context.write("a.docx", saved(document))
    text = (await use("read", path="a.docx")).text
    assert "[Page headers]\nContract 77" in text and "Legal: Too long" in text and "Area 10³" in text
    assert (await use("items", path="a.docx", by="row")).data == [{"town": "Bern", "sold": n} for n in (1, 2)]


async def test_slides_are_pages(use, context):
    await context.write("a.pptx", powerpoint("First", "", "Third"))
    items = (await use("items", path="a.pptx", by="page")).items
    assert [item.content for item in items] == ["[Slide 1]\nFirst\n\n", None, "[Slide 3]\nThird"]
    assert "Slide 2 of a.pptx has no text" in items[1].error
    [source] = (await use("read", path="a.pptx", pdf_page=3)).sources
    assert (source.uri, source.page_count) == ("workspace:a.pptx#page=3", 3)


async def test_an_archive_is_a_folder(use, context):
    inner = zipped({"c.txt": "deep"})
    await context.write("a.zip", zipped({"x\\10.txt": "ten", "x/2.txt": "two", "../b.pdf": pdf("one"), "i.zip": inner}))
    assert (await use("items", path="a.zip")).data == [
        f"a.zip/{name}" for name in ("b.pdf", "i.zip/c.txt", "x/2.txt", "x/10.txt")
    ]
    for path in ("a.zip/x", "a.zip/*/?*.txt"):
        assert "a.zip/x/2.txt" in (await use("items", path=path)).data
    assert (await use("read", path="a.zip/i.zip/c.txt")).text == "deep"
    assert (await use("list", path="a.zip")).data[0] == "a.zip/x/10.txt"
    assert len((await use("search", pattern="^t", path="a.zip/x")).data) == 2
    with pytest.raises(ToolError, match=r"no file a\.zip/none\.txt"):
        await use("read", path="a.zip/none.txt")


async def test_a_mailbox_is_listed_by_message(use, context):
    start = b"From office@example.org Mon Jan  1 00:00:00 2024\n"
    await context.write("a.mbox", b"".join(start + mail(text) + b"\n" for text in ("One", "Two")))
    first, second = (await use("items", path="a.mbox")).items
    assert second.name == "a.mbox/2.eml"
    assert first.content == "From: Büro <office@example.org>\nSubject: Größen\n\nOne"


async def test_what_is_not_read_is_named_with_the_reason(use, other, context):
    nested = zipped({"a.txt": "deep"})
    for _ in range(5):
        nested = zipped({"z.zip": nested})
    oversized = bytearray(zipped({"a.txt": "x"}))
    size_field = oversized.index(b"PK\x01\x02") + 24
    oversized[size_field : size_field + 4] = (600_000_000).to_bytes(4, "little")
    files = {
        "cut.docx": (saved(word("Text"))[:2000], "damaged"),
        "cut.zip": (zipped({"a.txt": "x"})[:40], "damaged"),
        "deep.zip": (nested, "nested over the limit"),
        "large.zip": (bytes(oversized), "over the limit of 500 MB"),
        "locked.pdf": (pdf("Text", password="key"), "password"),
    }
    for name, (content, _) in files.items():
        await context.write(name, content)
    await context.write("post.eml", mail("Attached", {"plan.dwg": BINARY}))
    await context.write("tool.py", b"print()")

    listed = await use("items", path=".")
    for item, (name, (_, reason)) in zip(listed.items, files.items(), strict=False):
        assert item.content is None and name in item.error and reason in item.error
    assert [item.name for item in listed.items if item.is_partial] == [gap.goal for gap in listed.gaps] == ["post.eml"]
    found = (await other(documents, "search", query="text")).text
    for text in ((await use("search", pattern="text")).text, found):
        assert all(name in text for name in (*files, "post.eml/plan.dwg"))
    assert "not indexed (1): tool.py" in found


async def test_a_row_says_how_much_of_its_file_was_read(home):
    folder = write_contracts(home, 1)
    (folder / "c2.eml").write_bytes(mail("Vendor: V2\nAmount: 2", {"terms.dwg": BINARY}))
    (folder / "c3.docx").write_bytes(saved(word("Vendor: V3"))[:500])
    async with inside(reading()) as host:
        result = await host.solve(goal="Extract", subtasks=[listing(folder), each()])
    assert [row["status"] for row in table_of(result)] == ["completed", "partial", "failed"]
    assert result["status"] == "partial"
    assert any("c2.eml/terms.dwg" in gap["reason"] for gap in result["gaps"])


async def test_a_notebook_s_numbered_lines_are_those_of_the_file(use, context):
    await context.write("a.ipynb", json.dumps({"cells": [{"source": "Hello"}]}, indent=1).encode())
    assert (await use("read", path="a.ipynb", start_line=4, end_line=4)).text.startswith('4:    "source": "Hello"')
