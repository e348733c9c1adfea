from datetime import datetime
from xml.etree import ElementTree

import openpyxl
import pytest

from roma_engine import ToolError

BARS = {"mark": "bar", "encoding": {"x": {"field": "region"}, "y": {"field": "revenue", "type": "quantitative"}}}


async def workbook(report, **sheets):
    result = await report("workbook", path="w.xlsx", sheets=sheets)
    return result, openpyxl.load_workbook(report.folder / "w.xlsx")


async def labels(report, sql, spec):
    await report("chart", path="c.svg", sql=sql, spec=spec)
    return list(ElementTree.parse(report.folder / "c.svg").getroot().itertext())


async def test_cells_are_typed_under_a_frozen_header_with_filters(report):
    result, book = await workbook(report, Sales="FROM sales", Total="SELECT sum(revenue) AS total FROM sales")
    sheet = book["Sales"]
    assert list(sheet.values) == [
        ("day", "region", "code", "revenue"),
        (datetime(2025, 1, 1), "North", "007", 1200.5),
        (datetime(2025, 2, 1), "=1+1", "012", 80000),
        (datetime(2025, 3, 1), "Köln", "113", None),
    ]
    assert sheet["B3"].data_type == "s"
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", "A1:D4")
    assert (sheet["A2"].number_format, sheet["D2"].number_format) == ("yyyy-mm-dd", "#,##0.00")
    assert sheet.column_dimensions["A"].width > len("2025-01-01")
    assert book["Total"]["A2"].value == 81200.5
    assert [source.uri for source in result.sources] == ["workspace:sales.csv"]


async def test_what_excel_cannot_hold_becomes_text_and_is_announced(report):
    sql = """SELECT 12345678901234567 AS big, 'nan'::DOUBLE AS nan, DATE '1850-01-02' AS old, [1, 2] AS list,
        TIMESTAMPTZ '2025-01-01 12:00:00+02' AS moment, true AS yes, '<r>a&b</r>' AS markup, '{=A1}' AS formula"""
    result, book = await workbook(report, Odd=sql)
    moment = datetime(2025, 1, 1, 10)
    expected = ("12345678901234567", "nan", "1850-01-02", "[1, 2]", moment, True, "<r>a&b</r>", "{=A1}")
    assert list(book["Odd"].values)[1] == expected
    assert result.text.count("written as text") == 3


async def test_a_cell_that_is_too_long_goes_on_in_another_sheet(report):
    result, book = await workbook(report, Long="SELECT repeat('abc', 20000) AS text")
    rest = "".join(text for _, cell, _, text in book["Long cells"].values if cell == "A2")
    assert book["Long"]["A2"].value.removesuffix(" […]") + rest == "abc" * 20000
    assert "go on in the sheet Long cells" in result.text


async def test_sheet_names_are_made_legal(report):
    result, book = await workbook(
        report, **{"Q1/Q2": "SELECT 1", "q1-q2": "SELECT 1 WHERE false", "x" * 40: "SELECT 1"}
    )
    assert book.sheetnames == ["Q1-Q2", "q1-q2 (2)", "x" * 31]
    assert "'Q1/Q2'" in result.text
    assert "has no rows" in result.text


async def test_a_failed_query_names_its_sheet_and_lists_the_columns(report):
    with pytest.raises(ToolError, match=r"(?s)Sheet 'A'.*sales \(sales.csv, 3 rows\): day DATE"):
        await workbook(report, A="FROM orders")


async def test_sql_reads_no_other_file(report):
    outside = report.folder.parent / "outside.csv"
    outside.write_text("a\n1\n")
    with pytest.raises(ToolError, match="only the workspace's tables"):
        await workbook(report, A=f"FROM read_csv('{outside}')")


async def test_a_chart_keeps_the_querys_order_and_its_text(report):
    sql = "SELECT '<b>' || region AS region, revenue AS \"net.eur\" FROM sales WHERE revenue > 0 ORDER BY 2"
    spec = {"mark": "bar", "encoding": {"x": {"field": "region"}, "y": {"field": "net.eur", "type": "quantitative"}}}
    shown = await labels(report, sql, spec)
    assert shown[:2] == ["<b>North", "<b>=1+1"]
    assert {"80,000", "net.eur"} <= set(shown)


@pytest.mark.parametrize(
    ("sql", "spec", "error"),
    [
        ("FROM sales", {"layer": [BARS | {"data": {"url": "sales.csv"}}]}, "cannot load or link"),
        ("FROM sales", BARS | {"mark": {"type": "image"}}, "cannot load or link"),
        ("FROM sales", BARS | {"config": {"mark": {"href": "other.html"}}}, "cannot load or link"),
        (
            "SELECT 'url(other.svg#a)' AS paint",
            {"mark": "bar", "encoding": {"fill": {"field": "paint", "scale": None}}},
            "cannot load or link",
        ),
        ("SELECT region, revenue AS total FROM sales", BARS, "'revenue', but the query's columns are: region, total"),
        ("FROM sales WHERE false", BARS, "no rows"),
        ("FROM sales", {"title": "x"}, "not valid Vega-Lite"),
        ("FROM sales", BARS | {"width": 50_000}, "points on a side"),
    ],
)
async def test_a_chart_that_would_be_wrong_is_refused(report, sql, spec, error):
    with pytest.raises(ToolError, match=error):
        await report("chart", path="c.png", sql=sql, spec=spec)
    assert not (report.folder / "c.png").exists()


async def test_a_spec_may_come_as_json_text_and_make_its_own_fields(report):
    spec = """{"transform": [{"calculate": "datum.revenue * 2", "as": "twice"}], "mark": "line", "encoding":
        {"x": {"field": "day", "type": "temporal"}, "y": {"field": "twice", "type": "quantitative"}}}"""
    assert "160,000" in await labels(report, "FROM sales", spec)


async def test_fields_without_a_type_take_their_columns(report):
    spec = {"mark": "bar", "encoding": {"x": {"field": "year"}, "y": {"field": "total"}}}
    shown = await labels(report, "FROM (VALUES (2024, 1234), (2025, 4321)) AS t(year, total)", spec)
    assert {"2024", "2025", "4,000"} <= set(shown)
