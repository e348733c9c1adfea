import re
import sys

import docx
import pypdf
import pytest
from lxml import html

from roma_engine import ToolError
from roma_toolkits.report.documents import Draft, write_document

FORMS = ("docx", "pdf", "html")
BARS = {"mark": "bar", "encoding": {"x": {"field": "region"}, "y": {"field": "revenue", "type": "quantitative"}}}
REPORT = """# Sales

Revenue rose [^ledger], says the [outlook](https://example.com/outlook) [^ledger]
and [the contract](workspace:a%20b.pdf#page=3).

## Steps

3. Renew
   - by May

> Quoted

| Region | Revenue |
|---|---|
| North<br>East | 1,200 |

```
total = 1
```

[^unused]: Background reading.
[^ledger]: [Ledger](https://example.com/ledger), p. 14.
"""


def text_of(path):
    if path.suffix == ".pdf":
        text = " ".join(page.extract_text() for page in pypdf.PdfReader(path).pages)
    elif path.suffix == ".docx":
        paragraphs = docx.Document(path).element.body.xpath("//w:p")
        text = " ".join(paragraph.text for paragraph in paragraphs)
    else:
        text = " ".join(html.parse(path).getroot().body.itertext())
    return re.sub(r"[\s\u2060]", "", text)


def assert_in_order(text, *parts):
    assert re.search(".*".join(re.escape(part.replace(" ", "")) for part in parts), text), text


@pytest.mark.parametrize("form", FORMS)
async def test_links_and_footnotes_become_one_reference_list(report, form):
    result = await report("document", path=f"out/r.{form}", markdown=REPORT)
    assert "Note" not in result.text
    assert_in_order(
        text_of(report.folder / f"out/r.{form}"),
        "Sales Revenue rose1, says the outlook2,1 and the contract3.",
        *("Steps", "Renew", "by May", "Quoted", "North East", "1,200", "total = 1", "References"),
        "Ledger, https://example.com/ledger, p. 14.",
        "outlook. https://example.com/outlook",
        "the contract. a b.pdf, page 3",
        "Background reading.",
    )


async def test_word_gets_real_styles_a_repeating_header_and_page_numbers(report):
    await report("document", path="r.docx", markdown=REPORT)
    file = docx.Document(report.folder / "r.docx")
    styles = [paragraph.style.name for paragraph in file.paragraphs]
    assert styles[:4] == ["Title", "Normal", "Heading 1", "List Paragraph"]
    assert "tblHeader" in file.tables[0].rows[0]._tr.xml
    assert file.tables[0].cell(1, 1).paragraphs[0].alignment.name == "RIGHT"
    assert 'w:instr="PAGE"' in file.sections[0].footer._element.xml
    assert (file.core_properties.title, file.core_properties.author) == ("Sales", "")


@pytest.mark.parametrize("form", FORMS)
async def test_text_stays_text(report, form):
    words = ['#read("sales.csv")', "$a^2$", "<script>x()</script>", "@label", "a--b", "// c", "{ PAGE }"]
    markdown = "\n\n".join([*words, "bell\x07 &#12;", "[go](javascript:x())"])
    await report("document", path=f"r.{form}", markdown=markdown)
    assert_in_order(text_of(report.folder / f"r.{form}"), *words, r"bell\u0007 \u000c", "[go](javascript:x())")


@pytest.mark.parametrize("form", FORMS)
async def test_a_chart_is_inside_the_document(report, form):
    await report("chart", path="out/c.png", sql="FROM sales", spec=BARS)
    markdown = "Before ![By region](c.png) after\n\n| a |\n|---|\n| ![](out/c.png) |"
    await report("document", path=f"out/r.{form}", markdown=markdown)
    path = report.folder / f"out/r.{form}"
    assert_in_order(text_of(path), "Before", "By region", "after")
    if form == "pdf":
        assert pypdf.PdfReader(path).pages[0].images.keys()
    elif form == "docx":
        assert len(docx.Document(path).inline_shapes) == 2
    else:
        assert path.read_text().count('src="data:image/png') == 2


@pytest.mark.parametrize("image", ["missing.png", "../outside.png", "link.png", "http://127.0.0.1/a.png", "sales.csv"])
async def test_an_image_must_be_one_and_in_the_workspace(report, image):
    outside = report.folder.parent / "outside.png"
    await report("chart", path="c.png", sql="FROM sales", spec=BARS)
    (report.folder / "c.png").rename(outside)
    (report.folder / "link.png").symlink_to(outside)
    with pytest.raises(ToolError, match=f"(?s)Nothing was written.*{image} cannot be shown"):
        await report("document", path="r.docx", markdown=f"![x]({image})")
    assert not (report.folder / "r.docx").exists()


async def test_marks_that_point_nowhere_are_announced(report):
    result = await report("document", path="r.html", markdown="It rose [2][3] [^a], `x[1]`, y[4] in [2024].")
    assert "[2] [3] [^a] point to no source" in result.text


async def test_a_document_with_its_own_list_gets_no_second(report):
    markdown = "It rose [1].\n\n## Quellen\n\n1. [Ledger](https://example.com/ledger)"
    result = await report("document", path="r.html", markdown=markdown)
    assert "Note" not in result.text
    assert text_of(report.folder / "r.html") == "Itrose[1].QuellenLedger"


async def test_numbered_link_definitions_keep_every_source_under_the_authors_heading(report):
    markdown = "It rose [2][1].\n\n## Quellen\n\n[1]: https://example.com/a\n[2]: https://example.com/b"
    await report("document", path="r.html", markdown=markdown)
    assert text_of(report.folder / "r.html") == "Itrose1,2.Quellenhttps://example.com/bhttps://example.com/a"


async def test_characters_that_no_font_has_are_announced(report):
    rare = "\U00016e40"  # Medefaidrin, which few machines have a font for.
    result = await report("document", path="r.pdf", markdown=f"Köln, 5 € and {rare}")
    assert f"has 1 of the characters ({rare})" in result.text


@pytest.mark.parametrize(
    ("path", "markdown", "error"),
    [
        ("r.odt", "a", r"End the name with \.docx or \.pdf"),
        ("../r.pdf", "a", "not inside the workspace"),
        ("r.pdf", " ", "empty"),
        ("r.pdf", ">" * 200 + " deep", "nested"),
    ],
)
async def test_bad_input_is_refused(report, path, markdown, error):
    with pytest.raises(ToolError, match=error):
        await report("document", path=path, markdown=markdown)


def test_without_the_extra_a_pdf_is_refused_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "typst", None)
    with pytest.raises(ToolError, match=r"install roma-mcp\[reports\]"):
        write_document(Draft("a", tmp_path, "r.pdf"))
    assert write_document(Draft("a", tmp_path, "r.docx")).content.startswith(b"PK")


JAPANESE = "# 仕入先\n\n**「重要」**な契約[^a]は https://example.com/a。次の**文*と*章**と**語**です。\n\n[^a]: 元帳"


async def test_japanese_gets_its_bold_its_links_and_its_language(report):
    await report("document", path="r.html", markdown=JAPANESE)
    page = html.parse(report.folder / "r.html").getroot()
    assert "".join(page.xpath("//strong//text()")) == "「重要」文と章語"
    assert page.xpath("//p/a/@href") == ["https://example.com/a"]
    assert (page.get("lang"), page.xpath("//h2/text()")) == ("ja", ["参考文献"])

    await report("document", path="r.docx", markdown=JAPANESE)
    assert 'w:eastAsia="ja-JP"' in docx.Document(report.folder / "r.docx").styles["Normal"].element.xml


async def test_a_row_with_too_many_cells_loses_none(report):
    await report("document", path="r.html", markdown="> | a | b |\r\n> |---|---|\r\n> | x | y | z |\r\n> | p \\| q | |")
    cells = html.parse(report.folder / "r.html").xpath("//td")
    assert [cell.text_content() for cell in cells] == ["x", "y | z", "p | q", ""]
