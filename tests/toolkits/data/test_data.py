import io
import re
import zipfile
from datetime import date

import pytest
from openpyxl import Workbook

from roma_engine import ToolError, ToolkitConfig
from roma_toolkits.data import toolkit as data
from tests.toolkits.context import Context

ROWS = [{"city": "Köln", "price": 1234.5, "day": "2024-01-31"}, {"city": "Oslo", "price": 2, "day": "2024-02-01"}]
CSV = "city,price,day\nKöln,1234.5,2024-01-31\nOslo,2,2024-02-01\n".encode()


def workbook(**sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(output := io.BytesIO())
    return output.getvalue()


SAVED = {
    "sales.csv": CSV,
    "Sales.CSV": "Umsätze\r\n\r\ncity;price;day\r\nKöln;1.234,5;31.01.2024\r\nOslo;2;01.02.2024\r\n".encode("cp1252"),
    "sub/sales.tsv": CSV.decode().replace(",", "\t").encode("utf-16"),
    "sales.json": b'// export\n{"rows": [{"city": "K\\u00f6ln", "price": 1234.5, "day": "2024-01-31"},'
    b'{"city": "Oslo", "price": "2", "day": "2024-02-01"},]}',
    "sales.jsonl": "\n".join(map(str, ROWS)).replace("'", '"').encode("utf-8-sig"),
    "sales.xlsx": workbook(
        Notes=[["Read me"]],
        Data=[["Sales"], [], [None, *ROWS[0]], [None, "Köln", 1234.5, date(2024, 1, 31)], [None, *ROWS[1].values()]],
    ),
}


@pytest.fixture
async def context(tmp_path):
    (tmp_path / "work [1]").mkdir()
    yield (context := Context(tmp_path / "work [1]"))
    for cleanup in context.cleanups:
        await cleanup()
    assert not context.state["data"].exists()


def query(context, sql, **options):
    return context.use(data.toolkit(ToolkitConfig(context.folder, options=options)), "query", sql=sql)


@pytest.mark.parametrize("name", SAVED)
async def test_each_format_is_a_table_named_by_its_stem(context, name):
    await context.write(name, SAVED[name])
    await context.write("price.csv", b"a,b\n1,2\n")
    result = await query(context, "SELECT city, price, day FROM sales ORDER BY price DESC;")
    assert result.data == ROWS
    assert [source.uri for source in result.sources] == [f"workspace:{name}"]


async def test_tables_are_listed_and_a_broken_file_spoils_no_other(context):
    for name, content in {"2024 sales.csv": CSV, "bad.json": b"[{", "a.csv": CSV, "a.tsv": CSV}.items():
        await context.write(name, content)
    await context.write(".results/hidden.csv", CSV)
    text = (await context.use(data.toolkit(ToolkitConfig(context.folder)), "tables")).text
    assert '"2024_sales" (2024 sales.csv, 2 rows): city VARCHAR, price DOUBLE, day DATE' in text
    assert "bad.json is not a table. Line 1" in text
    assert "hidden" not in text
    assert len((await query(context, "FROM a_csv UNION ALL FROM 'a.tsv' -- not bad")).data) == 4
    with pytest.raises(ToolError, match=r"bad\.json is not a table"):
        await query(context, "FROM bad")
    with pytest.raises(ToolError, match=r"Tables: .*a_csv, a_tsv"):
        await query(context, "FROM a")


async def test_rows_left_out_of_a_table_can_be_queried(context):
    await context.write("t.csv", b"rate,5\nfee,7\n\n" + CSV)
    assert "also has t_left_out" in (await query(context, "FROM t")).text
    assert (await query(context, "SELECT sum(column2) n FROM t_left_out")).data == [{"n": 12}]


async def test_a_changed_file_is_read_again(context):
    for number in (1, 2):
        await context.write("t.csv", f"n\n{number}\n".encode())
        assert (await query(context, "FROM t")).data == [{"n": number}]


async def test_other_sheets_and_uncalculated_formulas_are_named(context):
    await context.write("b.xlsx", workbook(Big=[["n", "m"], [1, "=A2"], [2, 4]], Small=[["k"], [9]]))
    text = (await query(context, "FROM b")).text
    assert "also has b_small" in text
    assert "Formulas with no saved result" in text
    assert (await query(context, "FROM b_small")).data == [{"k": 9}]


async def test_a_workbook_is_read_as_it_is_shown(context):
    book = Workbook()
    for row in [["region", "zip", "note"], ["N", 2101, "a_x000D_\nb"], [None, 10001, "c"]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.active["B2"].number_format = book.active["B3"].number_format = "00000"
    book.save(output := io.BytesIO())
    await context.write("b.xlsx", output.getvalue())
    result = await query(context, "FROM b")
    assert [list(row.values()) for row in result.data] == [["N", "02101", "a\nb"], ["N", "10001", "c"]]
    assert "merged cell" in result.text


@pytest.mark.parametrize(
    ("saved", "stale", "values"), [((0, 0), 1, [None, None]), ((0, 5), 1, [0, 5]), ((0, 0), 0, [0, 0])]
)
async def test_zero_is_a_placeholder_in_a_workbook_that_was_never_calculated(context, saved, stale, values):
    content = workbook(Data=[["n", "m"], [1, "=A2"], [2, "=A3"]])
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(output := io.BytesIO(), "w") as new:
        results = (b"</f><v>%d</v></c>" % result for result in saved)
        for name in old.namelist():
            part = old.read(name).replace(b'fullCalcOnLoad="1"', b'fullCalcOnLoad="%d"' % stale)
            new.writestr(name, re.sub(rb"</f>.*?</c>", lambda _: next(results), part))
    await context.write("b.xlsx", output.getvalue())
    result = await query(context, "FROM b")
    assert [row["m"] for row in result.data] == values
    assert ("placeholder" in result.text) == bool(stale)


async def test_results_are_flat_json_and_names_stay_text(context):
    await context.write("t.json", b'[{"a\\"; --": {"b": "x\\r\\ny,\\""}, "tags": ["p", "q"]}]')
    result = await query(context, "SELECT * EXCLUDE tags, tags->>1 t, 1.50 t, [1] l, to_timestamp(0) z FROM t")
    assert result.data == [{'a"; --_b': 'x\r\ny,"', "t": "q", "t_2": 1.5, "l": "[1]", "z": "1970-01-01 00:00:00+00"}]


@pytest.mark.parametrize(
    ("sql", "count"),
    [("DESCRIBE s", 3), ("SUMMARIZE s", 3), ("SHOW TABLES", 2), ("PIVOT s ON city USING sum(price)", 2)],
)
async def test_statements_other_than_select_give_rows(context, sql, count):
    await context.write("s.csv", CSV)
    assert len((await query(context, sql)).data) == count


@pytest.mark.parametrize(
    "sql", ["FROM read_csv('{}/other.csv')", "COPY (SELECT 1) TO '{}/new.csv'", "SET enable_external_access = true"]
)
async def test_sql_reaches_no_other_file(context, tmp_path, sql):
    (tmp_path / "other.csv").write_bytes(CSV)
    with pytest.raises(ToolError, match=r"only the workspace|locked"):
        await query(context, sql.format(tmp_path))
    assert not (tmp_path / "new.csv").exists()


async def test_runaway_sql_is_stopped(context):
    with pytest.raises(ToolError, match=r"time limit of 0\.5 s"):
        await query(
            context, "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL FROM t) SELECT sum(n) FROM t", timeout_seconds=0.5
        )
    with pytest.raises(ToolError, match="add LIMIT"):
        await query(context, "FROM range(1000000000000)")
    with pytest.raises(ToolError, match="memory"):
        await query(context, "SELECT len(range(1000000000))")
    assert (await query(context, "SELECT 1 n")).data == [{"n": 1}]
