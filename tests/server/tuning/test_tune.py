"""Tuning, with a scripted model that is right only when its prompt has the rule that it needs."""

import re

import pytest

from roma_engine import RomaError
from roma_engine.errors import Interruption
from tests.items import item_calls, reading, table_of
from tests.measuring import Commands
from tests.provider import provider

RULE = 'A "slow" page is a bug, as {labels} means it.\n\\ """'


@pytest.fixture
def commands(home, monkeypatch):
    return Commands(monkeypatch)


@pytest.fixture
def words(tmp_path):
    rows = [f"slow {number},bug" for number in range(12)] + [f"please {number},wish" for number in range(12)]
    path = tmp_path / "tickets.csv"
    path.write_text("\n".join(["text,label", *rows, rows[0]]) + "\n")
    return ("tune", path, "--recipe", "classify", "-p", "labels=bug, wish", "-p", "batch=8", "--output")


def model(*proposals, helps=lambda content: True):
    """Its reflections are these, one for each round, and then the last again."""

    def script(call):
        if "You improve the prompt" in call.text:
            number = int(re.search(r"Round (\d+)", call.text)[1])
            return {"guidance": proposals[min(number, len(proposals)) - 1]}
        knows = "page is a bug" in call.task
        return reading(lambda text: {"label": "bug" if knows and "slow" in text and helps(text) else "wish"})(call)

    return script


def test_a_better_recipe_comes_out_and_scores_on_examples_that_it_never_saw(commands, words, tmp_path):
    commands.use(model("Try harder.", RULE))
    found = commands.json(*words, tmp_path / "tuned.toml")
    assert (found["exit"], found["improved"], found["rounds"]) == (0, True, 2)
    assert found["before"]["correct"] < found["after"]["correct"] == found["examples"]["held_out"] == 8
    assert "repeat an earlier one (1)" in found["warnings"][-1]
    first, *search, last = item_calls(commands.calls)
    reflections = "".join(call.text for call in commands.calls if call.role == "aggregator")
    assert first == last and "That is wrong" in reflections
    assert not any(content in reflections or any(content in call for call in search) for content in first)
    measured = commands.calls[-1].task

    text = commands.invoke(*words, tmp_path / "again.toml").stdout
    assert not commands.calls and "Held out, after: 100.0%" in text
    with pytest.raises(RomaError, match="there already"):
        commands.invoke(*words, tmp_path / "tuned.toml")

    (tmp_path / "new.txt").write_text("slow again")
    result = commands.json("solve", "--recipe", tmp_path / "tuned.toml", "--file", tmp_path / "new.txt")
    assert table_of(result, "labels")[0]["label"] == "bug"
    assert commands.calls[0].task.startswith(measured)


def test_it_says_when_it_found_nothing_better(commands, words, tmp_path):
    output = tmp_path / "tuned.toml"
    commands.use(model("Try harder.", ""))
    found = commands.json(*words, output, "--rounds", 2)
    assert (found["exit"], found["improved"], found["after"]) == (0, False, None)
    assert "no proposal beat" in found["finding"] and "In 1 of 2 rounds" in found["warnings"][1]

    held_out = item_calls(commands.calls)[0]
    commands.use(model(RULE, helps=lambda content: content not in held_out))
    found = commands.json(*words, output, "--trial", "overfitted", "--rounds", 3, "--reflect-with", "write")
    assert found["validation_scores"][-1] == 1 and "no better on the held-out" in found["finding"]
    assert not output.exists()


def test_an_interrupted_search_goes_on_without_paying_again(commands, words, tmp_path):
    working = model("Try harder.", RULE)

    def failing(call):
        if "Round 2" in call.text:
            raise Interruption("auth", "The key has lapsed.")
        return working(call)

    commands.use(failing)
    found = commands.json(*words, tmp_path / "tuned.toml")
    assert (found["exit"], found["output"]) == (5, None) and "lapsed" in found["next"]
    paid = {call.text for call in commands.calls[:-1]}
    commands.use(working)
    assert commands.json(*words, tmp_path / "tuned.toml")["improved"]
    assert not paid & {call.text for call in commands.calls}


def test_the_budget_ends_the_search_and_leaves_enough_to_judge_what_it_found(commands, words, tmp_path):
    commands.use_priced(model(RULE, *(f"Try {number}." for number in range(9)), helps=lambda text: "1" not in text))
    found = commands.json(*words, tmp_path / "tuned.toml", "--max-cost-usd", 0.1, "--concurrency", 1)
    assert (found["exit"], found["improved"]) == (3, True) and "raise --max-cost-usd" in found["next"]
    assert found["usage"]["cost_usd"] <= 0.1 + 1e-9 and found["rounds"] < 10


def test_a_profile_is_tuned_by_a_stronger_model_and_keeps_its_own_prompts(commands, home, tmp_path):
    def script(call):
        if call.role == "strong":
            return {"guidance": "Answer in Roman numerals."}
        return "Final answer: X" if "Be terse" in call.text and "Roman" in call.text else "Final answer: 10"

    questions = tmp_path / "questions.csv"
    questions.write_text("question,answer\n" + "".join(f"Q{number},X\n" for number in range(12)))
    (home / "mine").mkdir()
    (home / "mine" / "executor.more.md").write_text("Be terse.\n")
    with provider(script) as server:
        settings = f'verify = "off"\ntoolkits = []\nlimits.max_depth = 0\n{server.settings()}'
        settings += '[profiles.reflect.models.aggregator]\nmodel = "openai/strong"\n'
        (home / "roma.toml").write_text(f'{settings}[profiles.mine]\nprompts = "mine"\n')
        found = commands.json("tune", questions, "--profile", "mine", "--output", tmp_path / "better")
        assert (found["before"]["correct"], found["after"]["correct"]) == (0, 4)
        assert found["reflection_model"] == "openai/strong"

        (home / "roma.toml").write_text(settings + found["finding"].partition("\n")[2])
        server.calls.clear()
        assert commands.json("eval", questions, "--profile", "mine")["arms"]["roma"]["correct"] == 12
        assert not server.calls  # The saved prompts are the very ones that were measured.
