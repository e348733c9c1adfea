import random

import pytest

from roma_engine import ToolError
from roma_toolkits.formats.text import decode, extract, page, pages
from tests.toolkits.pdf import pdf

WESTERN = "Café Müller; São Paulo; “déjà vu” – 12 €\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(WESTERN, e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")],
        ("Zoë,Málaga,Århus,Niño,Crème,Straße,Ísafjörður\n", "cp1252"),
        ("Café Müller, Zürich, Genève\n", "mac_roman"),
        ("Café Müller, Köln, Straße\n", "cp850"),
        ("Łódź, Kraków, Wrocław, Gdańsk, Częstochowa\n", "cp1250"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy\n", "cp1250"),
        ("город;продажи\nМосква;100\nСанкт-Петербург;200\nНижний Новгород;50\n", "cp1251"),
        ("都市,売上\n東京の店舗です,100\n大阪の店舗です,200\n", "cp932"),
        ("城市,销售额\n北京的商店是我们最大的,100\n上海的商店在中国很有名,200\n", "gbk"),
    ],
)
def test_usual_encodings_are_detected(text, encoding):
    assert decode(text.replace("\n", "\r\n").encode(encoding)) == text


def test_an_accent_far_into_a_file_decides_its_encoding():
    text = "name,city\n" * 30_000 + WESTERN
    assert decode(text.encode()) == text


def test_an_empty_file_is_empty_text():
    assert decode(b"") == ""


def test_a_page_is_read_in_the_encoding_that_it_declares():
    html = '<html><head><meta charset="iso-8859-7"></head><body><p>Ελλάδα</p></body></html>'
    assert extract(html.encode("iso8859-7")).text == "Ελλάδα"


def test_html_loses_its_markup_and_scripts():
    html = "<html><head><title>Tides</title><script>track()</script></head><body><p>High at noon.</p></body></html>"
    assert extract(html.encode())[:2] == ("Tides", "High at noon.")
    assert extract(b"<p>A fragment</p>", "a.html").text == "A fragment"


def test_pdf_pages_are_marked():
    assert extract(pdf("One", "Two", title="Report", password=""))[:2] == (
        "Report",
        "[PDF page 1]\nOne\n\n[PDF page 2]\nTwo",
    )


def test_a_pdf_keeps_ligatures_superscripts_and_form_fields_readable():
    line = [("Pro\\256t: $45", 72, 720, 12), ("2", 126, 725, 8), (" for CO", 131, 720, 12), ("2", 169, 717, 8)]
    text = extract(pdf(line, fields={"amount": "12.50", "unfilled": ""})).text
    assert text == "[PDF page 1]\nProfit: $45² for CO2\n\n[PDF form fields]\namount: 12.50"


def test_pdf_cells_stay_under_their_columns_and_prose_stays_in_order():
    rows = [("Region", "2023", "2024"), ("North", "1,200", ""), ("South", "", "3,400")]
    table = [(cell, 72 + 60 * x, 720 - 20 * y, 10) for y, row in enumerate(rows) for x, cell in enumerate(row) if cell]
    prose = [("One", 72, 600, 10), ("two", 72, 580, 10), ("three", 300, 600, 10), ("four", 300, 580, 10)]
    assert extract(pdf(table + prose)).text.split("\n")[1:] == [
        "Region      2023        2024",
        "North       1,200",
        "South                   3,400",
        *("One", "two", "three", "four"),
    ]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (random.Random(1).randbytes(3000), "binary"),
        (b"%PDF-1.4 and no more", "damaged"),
        (pdf(""), "OCR"),
        (pdf("secret", password="key"), "password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_content_names_the_cause(content, reason):
    with pytest.raises(ToolError, match=f"a.bin.*{reason}"):
        extract(content, "a.bin")


@pytest.mark.parametrize("unit", ["a line of text\n", "word ", "x"])
def test_pages_are_small_and_lose_nothing(unit):
    text = unit * 20_000
    parts = pages(text)
    assert "".join(parts) == text
    assert all(len(page(text, n + 1)) < 7000 for n in range(len(parts)))
    assert page(text, 2).endswith(f"[page 2 of {len(parts)}]")
    with pytest.raises(ToolError, match=f"1 to {len(parts)}"):
        page(text, 0)
    assert page(unit, 1) == unit


@pytest.mark.parametrize("name", ["a.pdf", "a.docx", "a.xlsx", "a.eml"])
def test_a_document_of_no_bytes_is_refused(name):
    with pytest.raises(ToolError, match=f"{name} is empty"):
        extract(b"", name)


def test_a_binary_body_costs_a_message_nothing_else():
    document = extract(b"Subject: Totals\n\n" + bytes(range(8)) * 9, "a.eml")
    assert document.title == "Totals"
    assert "body of a.eml is binary" in document.unread[0].reason
