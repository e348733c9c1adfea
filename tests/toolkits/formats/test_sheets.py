from datetime import date, datetime

import pytest

from roma_engine import ToolError
from roma_toolkits.formats.sheets import from_text, read_sheets
from roma_toolkits.formats.sheets.records import from_records


def values_of(sheet):
    return {name: column.values for name, column in sheet.columns.items()}


def read_csv(content):
    return read_sheets(content, ".csv")[""]


@pytest.mark.parametrize(
    "content",
    [
        b'question,answer\n"Who, then?",Zo\xc3\xab\nWhen?,1999\n',
        "question\tanswer\r\nWho, then?\tZoë\r\nWhen?\t1999".encode("utf-16"),
        "Quiz, part one\n\nquestion;answer\nWho, then?;Zoë\n;\nWhen?;1999\n".encode("cp1252"),
        "sep=|\nquestion|answer\nWho, then?|Zoë\nWhen?|1999|\n".encode("utf-8-sig"),
        'Exported today\nBy a tool\n\nquestion, answer\n"Who, then?", Zoë\nWhen?, 1999\n'.encode(),
    ],
)
def test_rows_are_the_same_however_they_were_saved(content):
    assert values_of(read_csv(content)) == {"question": ["Who, then?", "When?"], "answer": ["Zoë", "1999"]}


@pytest.mark.parametrize(
    "rows",
    [
        [["q", "a"], ["One?", "x"], [], ["Two?", "y"], ["Three?", "z"]],
        [["q", "a"], ["One?", "1"], [], ["Two?", "y"], ["Three?", "3"]],
        [["", "q", "a"], ["0", "One?", "x"], ["1", "Two?", "y"]],
        [["q", "a", "b", "c"], ["One?", "", "", ""], ["Two?", "", "", ""]],
        [["q", "a"], ['A 5" nail?', "x|y"], ["Two?", "y|z"]],
        [["price"], ["1,5"], ["2,25"]],
        [["", "q", "a"], ["x", "One?", "x"], ["y", "Two?", "y"]],
        [["", "q", "a"], [], ["x", "1", "2"], ["y", "3", "4"]],
        [["", "n"], ["x", "1"], ["y", "3"]],
        [["", "a", "b"], ["x", "soon", "soon"], ["y", "3", "4"]],
        [["a", "b", "c", ""], ["", "", "d", "e"], ["x", "5", "10", "20"], ["y", "4", "30", "40"], ["z", "3", "5", "6"]],
        [["a", "a", "b"], ["x", "y", "z"], ["p", "1", "2"]],
        [["a", "b"], ["x", "1"], ["y", "2"], [], ["z", ""]],
    ],
)
def test_data_is_not_mistaken_for_a_title(rows):
    sheet = from_text("\n".join(map(",".join, rows)))
    assert sheet.length == len([row for row in rows if row]) - 1
    assert not sheet.left_out


@pytest.mark.parametrize(
    "text",
    ["A,10,20,30\nB,4,5,6", "Bo,1990\nAl,1985", "A,x,y,$5\nB,x,y,$6", "2024-01-01,a\n2024-01-02,b", "A,,\nB,1,2"],
)
def test_a_file_without_a_header_keeps_its_first_row(text):
    sheet = from_text(text)
    assert sheet.length == 2
    assert "no header" in sheet.notes[0]


@pytest.mark.parametrize("text", ["a,b\nx,1\ny,2\n\nc,d\nz,3", "a,b,,c,d\nx,1,,y,2\nz,3,,,"])
def test_several_tables_on_one_sheet_are_pointed_out(text):
    assert "several tables" in from_text(text).notes[0]


def test_a_small_table_above_the_header_can_still_be_read():
    sheets = read_sheets(b"rate,5\nfee,7\n\nfirm,n,m\nA,1,2\n", ".csv")
    assert [values_of(sheet) for sheet in sheets.values()] == [
        {"firm": ["A"], "n": [1], "m": [2]},
        {"column1": ["rate", "fee"], "column2": [5, 7]},
    ]


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b'a,b\n1,"open\n2,x\n', "Row 2 opens a quot"), (b"a,b\n1,x\n2,x,y\n3,z\n", "Row 3 has 3 cells")],
)
def test_a_broken_row_is_named(content, reason):
    with pytest.raises(ToolError, match=reason):
        read_csv(content)


@pytest.mark.parametrize(
    ("cells", "values", "note"),
    [
        (["1.234,5", "−2,25"], [1234.5, -2.25], ""),
        (["1,234.5", "(2.25)"], [1234.5, -2.25], ""),
        (["1\xa0234,5", "2,25-"], [1234.5, -2.25], ""),
        (["0,125", "1,500"], [0.125, 1.5], ""),
        (["1.234", "2.500"], [1.234, 2.5], "ambiguous"),
        (["$1,200.50", "n/a"], [1200.5, None], "is in '$'"),
        (["5 kg", "3 lb"], ["5 kg", "3 lb"], "units differ"),
        (["1", "about 2"], ["1", "about 2"], "'about 2' is not a plain number"),
        (["00123", "04567"], ["00123", "04567"], ""),
        (["NA", "DE"], ["NA", "DE"], ""),
        (["12345678901234567890123", "1"], [12345678901234567890123, 1], ""),
        (["31/01/2024", "01/02/2024"], [date(2024, 1, 31), date(2024, 2, 1)], ""),
        (["03/01/2024", "01/02/2024"], ["03/01/2024", "01/02/2024"], "day or month first"),
        (["2024-01-01T01:00+02:00"], [datetime(2023, 12, 31, 23)], "UTC"),
        (["45296", "45339"], [45296, 45339], "spreadsheet dates"),
        (["192.168.100.200", "172.217.168.110"], ["192.168.100.200", "172.217.168.110"], "IP address"),
        (["1.200.100.150", "2.000.000.000"], [1200100150, 2000000000], "as the number 1200100150"),
        (["1.10", "1.1", "2.0"], ["1.10", "1.1", "2.0"], "different versions"),
        (["1.9", "1.10"], [1.9, 1.1], "'1.10' as the number 1.1"),
        (["1.50", "1.5", "2.05"], [1.5, 1.5, 2.05], "the same number"),
        (["1.10", "2.25", "30"], [1.1, 2.25, 30], ""),
        (["1E5", "123"], ["1E5", "123"], "looks like a code"),
        (["1e5", "0.25"], [100000, 0.25], "as the number 100000"),
        (["1e-5", "2.5E+3"], [0.00001, 2500], ""),
        (["9007199254740993", "1.5"], [9007199254740992, 1.5], "rounds"),
        (["9007199254740993", "9007199254740992", "1.5"], ["9007199254740993", "9007199254740992", "1.5"], "digits"),
    ],
)
def test_cells_are_typed_and_doubts_are_noted(cells, values, note):
    sheet = from_text("name;value\n" + "".join(f"x;{cell}\n" for cell in cells))
    assert sheet.columns["value"].values == values
    assert note in " ".join(sheet.notes) if note else not sheet.notes


@pytest.mark.parametrize(
    ("text", "columns", "note"),
    [
        ("firm,n\nA,1\nB,2\nTotal,3\n", {"firm": ["A", "B"], "n": [1, 2]}, "row of totals"),
        ("firm,n\nShell,1\nTotal,7\n", {"firm": ["Shell", "Total"], "n": [1, 7]}, "may be a total"),
        ("firm,n\nA,1\nTotal,1\nMean,1\n", {"firm": ["A", "Total", "Mean"], "n": [1, 1, 1]}, "Total, 1 / Mean, 1"),
        ("firm,n\nA,1\nB,2\nAll,3\n", {"firm": ["A", "B", "All"], "n": [1, 2, 3]}, "may be a total"),
        ("firm,n\nA,1\nB,2\n,3\n", {"firm": ["A", "B", None], "n": [1, 2, 3]}, "may be a total"),
        ("a,b\nx,y\na,b\n", {"a": ["x", "a"], "b": ["y", "b"]}, "equal the header"),
        ("firm,n\nA,5\n,2\n,7\n", {"firm": ["A", None, None], "n": [5, 2, 7]}, ""),
        ("firm,n\nA,1\nSubtotal,1\nB,2\n", {"firm": ["A", "Subtotal", "B"], "n": [1, 1, 2]}, "may be a total"),
        ("firm,n\n,kg\nA,1\nB,2\n", {"firm": [None, "A", "B"], "n": ["kg", "1", "2"]}, "may hold units"),
        ("firm,n\nA,1\n\nSource: a survey\n", {"firm": ["A"], "n": [1]}, "Source: a survey"),
        ("A,1\nB,2\n", {"column1": ["A", "B"], "column2": [1, 2]}, "no header"),
        (",2023,2024\nfirm,n,n\nA,1,2\n", {"firm": ["A"], "2023 n": [1], "2024 n": [2]}, "above the header"),
        ("firm,2023,2024\nA,1,2\n", {"firm": ["A"], "2023": [1], "2024": [2]}, "Taken as column names"),
        ("n,N\n1,2\n", {"n": [1], "N_2": [2]}, ""),
    ],
)
def test_rows_that_may_not_be_data_get_a_note(text, columns, note):
    sheet = from_text(text)
    assert values_of(sheet) == columns
    assert note in " ".join(sheet.notes) if note else not sheet.notes


def test_an_address_does_not_decide_the_decimal_mark():
    assert from_text("ip,load\n192.168.100.200,1.250\n").columns["load"].values == [1.25]


def test_quoted_prices_are_numbers_with_a_note():
    sheet = from_records([{"price": "0.00000123", "n": 1, "v": "1.10"}, {"price": "2.50000000", "n": 2, "v": "1.1"}])
    assert [column.values for column in sheet.columns.values()] == [[0.00000123, 2.5], [1, 2], ["1.10", "1.1"]]
    assert sheet.notes[-1] == "Strings were read as numbers in price"


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Ann,n/a\nBob,4\nCy,5\n", 3),
        ("firm,a,b\nX,1,2\n\nThe Union Bank of Northern Traders Limited,,\n", 2),
        ("firm,n\nA,100000\nB,200000\nTotal,300100\n", 3),
        ("https://a.example,shop\nhttps://b.example,blog\n", 2),
    ],
)
def test_a_row_that_may_be_data_is_kept(text, rows):
    assert from_text(text).length == rows


@pytest.mark.parametrize("text", ["Ann,Rome\nBob,Bern\n", "Ann,Rome,\nBob,Bern,4\nCy,Oslo,5\n"])
def test_a_header_that_nothing_confirms_is_quoted(text):
    assert "If it is data, add 'Ann, Rome'" in from_text(text).notes[-1]


@pytest.mark.parametrize("text", ["Al,5 kg\nBo,6 kg", "Al,true\nBo,false", "Al,EUR 5\nBo,EUR 6"])
def test_a_first_row_of_measures_or_flags_is_data(text):
    assert from_text(text).length == 2


def test_an_unusual_encoding_is_named():
    [note] = read_csv("город;продажи\nМосква;100\n".encode("cp1251")).notes
    assert "guessed as Windows-1251" in note
