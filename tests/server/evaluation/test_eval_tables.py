"""Scoring tables against labelled rows."""

import csv
import json
import re

import pytest

from roma_engine import RomaError
from roma_server.evaluation.tables.cells import Cell, is_right, is_same
from tests.items import item_calls, read_contract, reading, write_contracts
from tests.measuring import Commands

CLASSIFY = ("--recipe", "classify", "-p", "labels=bug, wish", "--column", "label=kind")
EXTRACT = ("--recipe", "extract", "-p", "columns=vendor, amount: number")


@pytest.fixture
def commands(home, monkeypatch):
    return Commands(monkeypatch)


@pytest.fixture
def tickets(tmp_path):
    rows = [f"crash {number},bug" for number in range(6)] + [f"please {number},Wish " for number in range(4)]
    path = tmp_path / "tickets.csv"
    path.write_text("\n".join(["text,kind", *rows, "not labelled yet,"]) + "\n")
    return path


def by_words(content):
    return {"label": "bug" if "crash" in content else "wish"}


def test_two_settings_are_compared_on_the_same_rows_and_paid_for_once(commands, tickets):
    def careless_in_batches(call):
        is_batch = call.text.count("<item ") > 1
        return reading((lambda content: {"label": "wish"}) if is_batch else by_words)(call)

    commands.use(careless_in_batches)
    words = ("eval", tickets, *CLASSIFY, "-p", "batch=1", "--versus", "batch=5")
    found = commands.json(*words)
    assert [call.role for call in commands.calls] == ["executor"] * 12
    assert not any("kind" in content or "Wish" in content for call in item_calls(commands.calls) for content in call)
    assert [(arm["correct"], arm["usage"]["model_calls"]) for arm in found["arms"].values()] == [(10, 10), (4, 2)]
    assert found["arms"]["versus"]["columns"]["label"]["interval"] == pytest.approx([0.1682, 0.6873], abs=1e-4)
    difference = found["difference"]
    assert (difference["only_roma"], difference["only_versus"], difference["beyond_chance"]) == (6, 0, True)
    assert found["exit"] == 0 and "no labels (1)" in found["warnings"][-1]

    text = commands.invoke(*words).stdout
    assert not commands.calls
    assert "tickets.csv#row=1  label: wish, not bug" in text and "roma did better" in text


def test_only_labelled_files_are_read_and_a_finished_run_scores_the_same(commands, home, tmp_path):
    folder = write_contracts(home, 5)
    labels = tmp_path / "labels.csv"
    labels.write_text(
        'File;Vendor;Amount\nc1.txt;v1;"1,10 €"\ncontracts/c2.txt;V2;"9,00 €"\nc3.txt;V3;"3,10 €"\n', "utf-8"
    )
    commands.use(reading(lambda content: None if "V3" in content else read_contract(content)))
    found = commands.json("eval", labels, *EXTRACT, "--file", folder, "--output", tmp_path / "rows.csv")
    assert not any("V4" in call.text for call in commands.calls)
    figures = found["arms"]["roma"]
    assert [figures["correct"], *(column["correct"] for column in figures["columns"].values())] == [1, 2, 1]
    assert "failed (1)" in found["warnings"][-1]
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        wrong = [(row["item"], row["column"]) for row in csv.DictReader(file) if row["grade"] == "incorrect"]
    assert wrong[0] == ("contracts/c2.txt", "amount")

    run_id = commands.json("solve", *EXTRACT, "--file", folder)["run_id"]
    scored = commands.json("eval", labels, "--run", run_id, "--run", found["rows"][0]["run_id"])
    assert scored["arms"]["roma"]["columns"] == figures["columns"] and not commands.calls
    assert scored["difference"]["columns"]["amount"]["pairs"] == 3

    (folder / "c2.txt").write_text("Vendor: V2\nAmount: 9\n")
    assert commands.json("eval", labels, *EXTRACT, "--file", folder)["arms"]["roma"]["correct"] == 2


def test_rows_of_another_file_are_found_by_their_key_and_never_shown_their_labels(commands, tickets, tmp_path):
    messages = tmp_path / "messages.csv"
    messages.write_text("id,text\n7,crash\n3,please\n")
    labels = tmp_path / "labels.csv"
    labels.write_text("id,kind\n3,wish\n7,bug\n")
    commands.use(reading(by_words))
    words = ("eval", labels, *CLASSIFY, "-p", "by=row", "--file")
    found = commands.json(*words, messages)
    assert [(row["item"], row["grade"]) for row in found["rows"]] == [
        ("messages.csv#row=2", "correct"),
        ("messages.csv#row=1", "correct"),
    ]
    for given, complaint in ((labels, "among the job's files"), (tickets, "column kind of its own")):
        with pytest.raises(RomaError, match=complaint):
            commands.invoke(*words, given)
    for text, complaint in (("9,bug", "No item fits 1 of the rows"), ("3,bug\n3,wish", "twice"), ("3,", "nothing")):
        labels.write_text(f"id,kind\n{text}\n")
        with pytest.raises(RomaError, match=complaint):
            commands.invoke(*words, messages)
    with pytest.raises(RomaError, match="--column label=kind"):
        commands.invoke("eval", tickets, *CLASSIFY[:4])
    assert not commands.calls
    assert commands.invoke("eval", tickets, *CLASSIFY, "--judge").exit_code == 2


def test_an_item_with_several_findings_is_right_only_with_all_of_them(commands, home, tmp_path):
    folder = write_contracts(home, 0)
    for name, text in {"a.py": "print()\nprint()\n", "b.py": "x = 1\n", "c.py": "print()\nx\n"}.items():
        (folder / name).write_text(text)
    labels = tmp_path / "labels.csv"
    labels.write_text("item,line\na.py,2\na.py,1\nb.py,\nc.py,1\nc.py,2\n")

    def findings(content):
        lines = re.findall(r"(\d+)\W+print", content)
        return [{"line": int(line), "quote": "print()", "problem": "It prints."} for line in lines]

    commands.use(reading(findings))
    found = commands.json("eval", labels, "--recipe", "audit", "-p", "rule=No print", "--file", folder)
    assert [row["grade"] for row in found["rows"]] == ["correct", "correct", "incorrect"]
    assert commands.json("eval", labels, "--run", found["rows"][0]["run_id"])["rows"] == found["rows"]


def test_the_budget_holds_and_rows_that_it_left_are_not_wrong(commands, tickets):
    commands.use_priced(reading(by_words))
    words = ("eval", tickets, *CLASSIFY, "-p", "batch=1", "--max-cost-usd")
    found = commands.json(*words, 0.045)
    assert (found["exit"], found["arms"]["roma"]["accuracy"]) == (3, 1) and found["usage"]["cost_usd"] <= 0.045 + 1e-9
    graded = found["arms"]["roma"]["graded"]
    assert 0 < graded < 10
    assert commands.json(*words, 1)["arms"]["roma"]["correct"] == 10 and len(commands.calls) == 10 - graded


def test_questions_are_compared_under_two_profiles(commands, home, tmp_path):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = []\n')
    path = tmp_path / "questions.jsonl"
    path.write_text(json.dumps({"question": "Q", "answer": "cited"}))
    commands.use(lambda call: ("cited" if "Cite as" in call.text else "plain") if call.role == "executor" else None)
    found = commands.json("eval", path, "--versus", "profile=write")
    assert (found["difference"]["only_versus"], found["difference"]["beyond_chance"]) == (1, False)


@pytest.mark.parametrize(
    ("gold", "given", "expected"),
    [
        (Cell("3 May 2026", "2026-05-03"), "2026-05-03", True),
        (Cell("Yes", "Yes"), True, True),
        (Cell("no", "no"), None, False),
        (Cell(None, None), "", True),
        (Cell(None, None), 0, False),
        (Cell("007", "007"), "7", False),
        (Cell("3", 3), 3.0, True),
        (Cell("1000000001", 1000000001), 1000000002.0, False),
        (Cell('["a",1]', '["a",1]'), ["a", 1], True),
    ],
)
def test_a_cell_is_compared_by_its_meaning(gold, given, expected):
    assert is_same(gold, given) is expected


def test_cells_in_the_wrong_rows_are_right_only_by_column():
    gold = [{"a": Cell(1, 1), "b": Cell(1, 1)}, {"a": Cell(2, 2), "b": Cell(2, 2)}]
    given = [{"a": 1, "b": 2}, {"a": 2, "b": 1}]
    assert is_right(gold, given, ["a"]) and not is_right(gold, given, ["a", "b"])


PIPELINE = """
goal = "Sort the towns"
subtasks = [
    { id = "towns", goal = "List the towns", atomic = true },
    { id = "notes", goal = "Describe {item}", for_each = "towns", atomic = true },
    { id = "sizes", goal = "Is it big? {item}", for_each = "notes", output_schema = { type = "boolean" } },
    { id = "essay", goal = "Write it up", depends_on = ["sizes"] },
]
"""


def test_a_pipeline_over_a_models_list_is_run_only_as_far_as_its_table(commands, tmp_path):
    (tmp_path / "towns.toml").write_text(PIPELINE)
    (tmp_path / "labels.csv").write_text("item,value\nRome,yes\nRye,yes\n")
    replies = {"List the towns": ["Rome", "Rye", "Ely"], "Describe Rome": "vast", "Describe Rye": "tiny"}
    commands.use(lambda call: replies.get(call.task, "vast" in call.task))
    found = commands.json("eval", tmp_path / "labels.csv", "--recipe", tmp_path / "towns.toml")
    assert [row["grade"] for row in found["rows"]] == ["correct", "incorrect"]
    assert sorted(call.task for call in commands.calls) == sorted([*replies, "Is it big? tiny", "Is it big? vast"])


def test_with_the_host_as_the_model_a_table_waits_for_its_replies(commands, tickets):
    words = ("eval", tickets, *CLASSIFY, "--limit", 1)
    found = commands.json(*words)
    [waiting] = found["pending"]
    assert found["exit"] == 4 and "none of 1 graded" in commands.invoke(*words).stdout
    commands.invoke("respond", waiting["run_id"], waiting["requests"][0]["id"], '{"label": "bug"}')
    assert commands.json(*words)["arms"]["roma"]["correct"] == 1
