import csv
import json
from itertools import product
from math import comb

import duckdb
import pytest

from roma_engine import RomaError
from roma_server.evaluation import questions, scoring
from roma_server.evaluation.questions import Question, read_questions
from roma_server.evaluation.report import write_rows

PAIRS = [
    ("Which agent, by number?", "007"),
    ('"Mille" is how many; in digits?', "1,000"),
    ("Name both\ncities.", "Zürich\n\nGenève"),
    ("What is 1 | 2?", "3.0"),
    ("What does Python call nothing?", "None"),
    ("Namibia's code?", "NA"),
]
HEADERS = {
    "seal-0": (["question", "answer", "urls", "freshness", "canary"], ","),
    "frames": (["", "Prompt", "Answer", "wikipedia_link_1", "wikipedia_link_2", "reasoning_types"], "\t"),
    "simpleqa": (["metadata", "problem", "answer"], ","),
    "results of another system": (["answer", "Question", "True Answer"], ";"),
}


def read(tmp_path, content, name="questions.txt"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("layout", HEADERS)
def test_tables_keep_their_text_exactly(tmp_path, layout, encoding):
    header, delimiter = HEADERS[layout]
    at = 0 if layout == "seal-0" else 1
    other = "{'topic': 'Art', 'urls': ['a', 'b']}"
    rows = [[*[other] * at, *pair, *[""] * (len(header) - at - 2)] for pair in PAIRS]
    with (path := tmp_path / "q.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["My quiz"], [], header, *rows[:3], [], header, *rows[3:]])
    assert read_questions(path) == [Question(str(n), q, (a,)) for n, (q, a) in enumerate(PAIRS, 1)]


@pytest.mark.parametrize(
    "content",
    [
        '{"id": 7, "question": "Q\u2028?", "answer": 1.50, "answer_aliases": ["x", "y"]}\r\n\r\n',
        '\ufeff[\n {"ID": "7", "Question": "Q\u2028?",\n "answers": ["1.50", "x", "y"]}\n]',
        "id,question,answer,aliases\n7,Q\u2028?,1.50,x | y\n",
        'id,question,answer,answer_aliases\n7,Q\u2028?,1.50,"[""x"", ""y""]"\n',
    ],
)
def test_ids_aliases_and_numbers_are_read_from_any_form(tmp_path, content):
    assert read(tmp_path, content) == [Question("7", "Q\u2028?", ("1.50", "x", "y"))]


def test_the_header_decides_the_separator_and_invisible_characters_go(tmp_path):
    found = read(tmp_path, "question,answer,aliases\nA;\xa0b?,x\nC; d?,y,z\nE; f?,w\n")
    assert [(one.text, *one.answers) for one in found] == [("A; b?", "x"), ("C; d?", "y", "z"), ("E; f?", "w")]


def test_parquet_is_read_as_seal_0_is_published(tmp_path):
    duckdb.sql("SELECT 'Who?' question, '007' answer, ['a'] urls").write_parquet(str(tmp_path / "plain"))
    assert read(tmp_path, (tmp_path / "plain").read_bytes(), "seal [0].parquet") == [Question("1", "Who?", ("007",))]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "No row names the columns"),
        ("question,answer\n", "has no questions"),
        ("q,a\nWho?,Me\n", "starts with: q, a. The question is under question or prompt"),
        ("question,answer\nWho?,Me\nWhy?,\n", "Row 3 has no answer"),
        ("question,answer\nWho?,Me\nHow many?,1,000\n", "Row 3 has 3 cells"),
        ('question,answer\nWho?,"Me\nWhy?,So\n', "Row 2 opens a quotation mark"),
        ("question,answer,answer\nWho?,Me,You\n", "two columns named answer"),
        ("question,answer,aliases\nWho?,Me,['I']\n", "no JSON list"),
        ('{"question": "Who?", "answer": "Me"}\n\n{"answer": "So"}', "Line 3 has no question"),
        ('{"question": "Who?", "answer": "Me"}\n{"question": "Wh', "line 2 is not valid JSON"),
        ('{"question": "Who?", "answer": {"value": "Me"}}', "nested value"),
        ('{"question": "Who?", "answer": "Me"}\n3', "Line 2 is not an object"),
        (b"PK\x03\x04" + bytes(range(32)) * 9, "Save it as CSV"),
        (b"PAR1 cut short", "not whole Parquet"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_remedy(tmp_path, content, complaint):
    with pytest.raises(RomaError, match=complaint):
        read(tmp_path, content)


@pytest.mark.parametrize("limit", ["LARGEST_FILE", "MOST_QUESTIONS", "LONGEST_GOAL"])
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(questions, limit, 1)
    with pytest.raises(RomaError, match="over"):
        read(tmp_path, "question,answer\nWho?,Me\nWhy?,So\n")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Paris", "Paris"),
        ("Paris [1][2, 3] [?]", "Paris"),
        ("It is on the Seine [1].\n\n**Final answer:** Paris [2].", "Paris."),
        ("Final answer: Lyon\nOn second thought, no.\nFINAL ANSWER:\n**Paris**", "Paris"),
        ("Final answer: [1, 2]", "[1, 2]"),
        ("**Final Answer**\nParis\nThat is my final answer: no doubt.", "Paris"),
    ],
)
def test_the_short_answer_is_the_last_final_line_without_marks(reply, answer):
    assert scoring.short_answer(reply) == answer


def test_exact_match_forgives_form_but_not_meaning():
    same = [("The U.S.", "us"), ("1,000", "1000"), ("O’Neil", "O'Neil"), ("Zu\u0308rich", "ZÜRICH"), ("$5.", "5")]
    different = [("3.5", "35"), ("-4", "4"), ("C++", "C"), ("007", "7"), ("A", "the"), ("?", "!"), ("दिल", "दाल")]
    assert [pair for pair in same + different if scoring.exact_match(pair[0], ["other", pair[1]])] == same


def test_f1_takes_the_nearest_gold_answer():
    assert scoring.f1("New York City", ["Boston", "the York Minster"]) == pytest.approx(0.4)
    assert scoring.f1("", ["Boston"]) == 0


def test_wilson_interval_has_its_known_values():
    assert scoring.wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert scoring.wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("chances", [(0.4, 0.2, 0.1, 0.3), (0.8, 0.05, 0.05, 0.1), (0.1, 0.1, 0.4, 0.4)])
def test_the_paired_interval_covers_the_truth_about_95_times_in_100(chances):
    total, covered = 40, 0.0
    for a, b, c in product(range(total + 1), repeat=3):
        if (d := total - a - b - c) >= 0:
            _, low, high = scoring.paired_difference(a, b, c, d)
            ways = comb(total, a) * comb(total - a, b) * comb(c + d, c)
            chance = ways * chances[0] ** a * chances[1] ** b * chances[2] ** c * chances[3] ** d
            covered += chance * (low <= chances[1] - chances[2] <= high)
    assert 0.94 < covered < 0.99


def test_a_few_wins_are_not_beyond_chance():
    counts = [(0, 0), (5, 0), (6, 0), (2, 9), (2, 10)]
    assert [pair for pair in counts if scoring.is_beyond_chance(*pair)] == [(6, 0), (2, 10)]


def test_formulas_stay_text_in_csv_and_untouched_in_json_lines(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "x;=1", "a-b", "é\nb"]
    for name in ("out.csv", "out.jsonl"):
        write_rows(tmp_path / name, [{"answer": text, "f1": 0.5} for text in texts])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [row["answer"] for row in csv.DictReader(file)]
    assert cells == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "x;'=1", "a-b", "é\nb"]
    assert [json.loads(line)["answer"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == texts


@pytest.mark.parametrize(
    "pair",
    ["-$5|$5", ".5|5", "-.5|.5", "12|1-2", "3,5|35", "0,125|125", "12:30|1230", "1e-5|1e5", "–4|4", "5'10|510"],
)
def test_punctuation_that_changes_a_number_counts(pair):
    answer, gold = pair.split("|")
    assert not scoring.exact_match(answer, [gold])


@pytest.mark.parametrize(
    "pair",
    ["1,000|1000", "$1,234,567.5|1234567.5", "1,00,000|100000", ".5|0.5", "-$5|$−5", "1990–95|1990 - 95", "1,2|1, 2"],
)
def test_spellings_of_one_number_match(pair):
    answer, gold = pair.split("|")
    assert scoring.exact_match(answer, [gold])
