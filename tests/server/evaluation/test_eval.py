import csv
import json
import re
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from typer.testing import CliRunner

from roma_engine import Reply, RomaError, Traits, Usage
from roma_engine.errors import Failure, Interruption
from roma_server.app import open_runs
from roma_server.cli.commands import app
from tests.harness import cli, scripted
from tests.provider import error, plan, provider

PRICED = Traits(max_tokens=1000, input_price=0.0, output_price=1e-5)  # A call costs a cent at most.


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def bench(home, tmp_path, monkeypatch):
    """Questions Q1, Q2... whose gold answers are gold1, gold2..., and the command in this process."""
    (home / "roma.toml").write_text('toolkits = ["calculator"]\nverify = "off"\n')
    path, calls = tmp_path / "questions.csv", []

    def write(count):
        path.write_text("question,answer\n" + "".join(f"Q{n},gold{n}\n" for n in range(1, count + 1)))

    def use(script, traits=None):
        model = scripted(script, calls, traits)
        monkeypatch.setattr("roma_server.app.open_runs", partial(open_runs, model=model))

    def run(*options):
        calls.clear()
        result = command("eval", path, "--json", *options)
        return json.loads(result.stdout) | {"exit": result.exit_code}

    def configure(text):
        (home / "roma.toml").write_text((home / "roma.toml").read_text() + text + "\n")

    write(4)
    return SimpleNamespace(path=path, calls=calls, write=write, use=use, run=run, configure=configure)


def knowing(call):
    if call.task.startswith("Grade"):
        return {"grade": "correct"}
    return f"So it is [1].\nFinal answer: Gold{call.task[1:]} [1]" if call.role in ("executor", "aggregator") else None


def splits(call):
    if call.task.startswith("Q") and call.role in ("atomizer", "planner"):
        return {"atomic": False} if call.role == "atomizer" else plan(*(f"{part} of {call.task}" for part in "abc"))
    return knowing(call)


def at_a_cent(script):
    def priced(call):
        reply = script(call) or {"atomic": True}
        usage = Usage(model_calls=1, output_tokens=call.request.max_tokens, cost_usd=call.request.max_tokens * 1e-5)
        return Reply(text=reply if isinstance(reply, str) else json.dumps(reply), usage=usage)

    return priced


def grades(found):
    return [row["grade"] for row in found["rows"]]


def test_answers_are_graded_and_each_row_leads_to_its_trace(bench, tmp_path):
    bench.use(lambda call: "=not gold4" if (call.role, call.task) == ("executor", "Q4") else knowing(call))
    found = bench.run("--output", tmp_path / "rows.csv")
    figures = found["arms"]["roma"]
    assert (found["exit"], grades(found)) == (0, ["correct"] * 3 + ["incorrect"])
    assert (figures["accuracy"], figures["mean_model_calls"]) == (0.75, 2)
    assert [*figures["interval"], figures["f1"]] == pytest.approx([0.3006, 0.9544, 0.9167], abs=1e-4)
    assert found["usage"]["cost_usd"] is None and "no known price" in found["warnings"][0]
    assert not any("gold" in call.text.lower() for call in bench.calls)
    assert all("Final answer:" in call.text for call in bench.calls)
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        last = list(csv.DictReader(file))[-1]
    assert last["answer"] == "'=not gold4" and "Q4" in command("trace", last["run_id"]).stdout


def test_only_what_is_new_is_paid_for(bench):
    bench.use(knowing)
    assert len(bench.run("--limit", 2, "--judge")["rows"]) == 2
    first = bench.run("--judge")
    assert len(bench.calls) == 2 * 3
    assert bench.run("--judge") == first and not bench.calls
    bench.path.write_text("question,answer\nQ2,mended\nQ1,gold1\n")
    assert grades(bench.run()) == ["incorrect", "correct"] and not bench.calls
    bench.run("--judge")
    assert ["mended" in call.task for call in bench.calls] == [True]


def test_another_trial_profile_or_setting_is_measured_afresh(bench):
    bench.use(knowing)
    bench.path.write_text("question,answer\nQ1,gold1\nQ1,gold1\n")
    bench.configure('[profiles.careful]\nverify = "root"')
    found = [bench.run(), bench.run("--trial", "second"), bench.run("--profile", "careful")]
    assert "verifier" in {call.role for call in bench.calls}
    bench.configure("[limits]\nmax_depth = 1")
    assert len({row["run_id"] for each in [*found, bench.run()] for row in each["rows"]}) == 8


def test_the_baseline_is_not_split_and_the_difference_is_paired(bench):
    bench.write(10)
    bench.use(lambda call: "no idea" if call.role == "executor" and call.task not in ("Q1", "Q2") else splits(call))
    found = bench.run("--baseline")
    assert [arm["mean_model_calls"] for arm in found["arms"].values()] == [6, 1]
    unsplit = [call for call in bench.calls if call.role == "executor" and call.task[0] == "Q"]
    assert [call.tools[0].partition("__")[0] for call in unsplit] == ["calculator"] * 10
    difference = found["difference"]
    assert (difference["accuracy"], difference["only_roma"], difference["only_baseline"]) == (0.8, 8, 0)
    text = command("eval", bench.path, "--baseline").stdout
    assert "Difference: +80.0 points (95% interval +38.4 to +94.3) on 10 pairs" in text and "did better" in text


def test_a_judgement_is_one_call_without_tools_and_a_failed_one_is_no_grade(bench):
    verdicts = {"1": {"grade": "correct"}, "2": {"grade": "incorrect"}, "3": {"grade": "not_attempted"}, "4": "Hm."}
    bench.use(lambda call: verdicts[call.task[-1]] if call.task.startswith("Grade") else knowing(call))
    found = bench.run("--judge")
    assert (found["exit"], grades(found)) == (3, ["correct", "incorrect", "not_attempted", None])
    assert found["arms"]["roma"]["accuracy"] == pytest.approx(1 / 3, abs=1e-4) and "--retry" in found["next"]
    [call] = [call for call in bench.calls if "gold1" in call.text]
    assert not call.tools and "Final answer: Gold1" in call.text and "<feedback" not in call.text
    verdicts["4"] = {"grade": "correct"}
    assert bench.run("--judge", "--retry")["exit"] == 0 and len(bench.calls) == 1


def test_a_failed_run_counts_against_accuracy_until_it_is_retried(bench):
    def failing(call):
        if call.task == "Q2":
            raise Failure("model_error", "It broke.")
        return knowing(call)

    bench.use(failing)
    found = bench.run()
    assert found["arms"]["roma"]["accuracy"] == 0.75 and found["rows"][1]["error"] == "It broke."
    bench.use(knowing)
    assert grades(bench.run())[1] == "not_attempted"
    assert grades(bench.run("--retry")) == ["correct"] * 4 and {call.task for call in bench.calls} == {"Q2"}


@pytest.mark.parametrize("concurrency", [1, 3, 8])
def test_the_budget_holds_and_rows_that_it_stops_are_not_wrong(bench, concurrency):
    bench.write(8)
    bench.use(at_a_cent(splits), PRICED)
    options = "--judge", "--concurrency", concurrency, "--max-cost-usd"
    found = bench.run(*options, 0.3)
    spent = sum(call.request.max_tokens * 1e-5 for call in bench.calls)
    assert 0.25 < spent <= 0.3 + 1e-9 and found["usage"]["cost_usd"] == pytest.approx(spent)
    assert found["exit"] == 3 and set(grades(found)) <= {"correct", None} and "--max-cost-usd" in found["next"]
    assert found["arms"]["roma"]["graded"] >= 4 - concurrency
    assert bench.run(*options, 0.3)["usage"]["cost_usd"] <= 0.3 + 1e-9
    assert grades(bench.run(*options, 2)) == ["correct"] * 8


def test_a_run_that_outgrows_its_share_goes_on_without_redoing_its_leaves(bench):
    bench.write(1)
    bench.use(at_a_cent(splits), PRICED)
    assert grades(bench.run("--concurrency", 20, "--max-cost-usd", 0.8)) == ["correct"]
    assert [call.role for call in bench.calls].count("executor") == 3
    assert len(json.loads(command("trace", "--json").stdout)["runs"]) == 2


def test_a_run_keeps_to_the_operators_own_limit_and_is_graded_as_it_stands(bench):
    bench.configure("[limits]\nmax_cost_usd = 0.04")
    bench.use(at_a_cent(splits), PRICED)
    found = bench.run("--max-cost-usd", 10)
    assert found["exit"] == 0 and all(row["status"] == "partial" and row["cost_usd"] <= 0.04 for row in found["rows"])


def test_as_many_run_at_once_as_concurrency_says(bench):
    active, most, full = set(), [], []

    async def script(call):
        if call.role == "executor":
            full[:] = full or [anyio.Event()]
            active.add(call.task)
            most.append(len(active))
            if len(active) == 3:
                full[0].set()
            await full[0].wait()
            active.remove(call.task)
        return knowing(call)

    bench.write(9)
    bench.use(script)
    assert bench.run("--concurrency", 3)["exit"] == 0 and max(most) == 3


def test_an_interruption_stops_the_evaluation_which_then_resumes(bench):
    def refusing(call):
        if (call.role, call.task) == ("executor", "Q2"):
            raise Interruption("auth", "Set the key.")
        return knowing(call)

    bench.use(refusing)
    found = bench.run("--concurrency", 1)
    assert found["exit"] == 5 and "Set the key." in found["next"]
    assert [row["status"] for row in found["rows"]] == ["completed", "unfinished", "not_run", "not_run"]
    assert found["arms"]["roma"]["accuracy"] == 1
    bench.use(knowing)
    assert "were given $5.00" in bench.run("--max-cost-usd", 1)["next"] and not bench.calls
    assert bench.run("--concurrency", 1)["exit"] == 0 and len(bench.calls) == 5


def test_a_host_solves_everything_before_it_sees_a_gold_answer(bench):
    seen = []
    while (result := command("eval", bench.path, "--judge", "--concurrency", 3)).exit_code == 4:
        requests = re.findall(r"(?s)\((\w+)\) ===.*?<task>(.*?)</task>.*?roma-mcp respond (\S+) (\S+)", result.stdout)
        assert 1 <= len(requests) <= 3
        for role, task, run_id, request_id in requests:
            seen.append(task[0])
            reply = knowing(SimpleNamespace(role=role, task=task)) or {"atomic": True}
            command("respond", run_id, request_id, reply if isinstance(reply, str) else json.dumps(reply))
    assert "".join(seen) == "Q" * 8 + "G" * 4
    assert result.exit_code == 0 and "accuracy 100.0%" in result.stdout


def test_mistakes_are_refused_before_anything_is_spent(bench, tmp_path):
    bench.use(knowing)
    for option in (["--output", bench.path], ["--output", "rows.xlsx"], ["--max-cost-usd", "nan"], ["--limit", 0]):
        assert command("eval", bench.path, *option).exit_code == 2
    with pytest.raises(RomaError, match="folder that exists"):
        bench.run("--output", tmp_path / "absent" / "rows.csv")
    with pytest.raises(RomaError, match="Unknown profile"):
        bench.run("--profile", "absent")
    bench.configure(f"roots = [{json.dumps(str(tmp_path))}]")
    with pytest.raises(RomaError, match="could read the gold answers"):
        bench.run()
    assert not bench.calls


def test_the_real_command_uses_the_judges_own_model_and_survives_a_bad_key(bench, home):
    with provider(lambda call: error(401, "Bad key") if call.role == "grader" else knowing(call)) as server:
        bench.configure(server.settings() + '[profiles.judge.models.aggregator]\nmodel = "openai/grader"')
        stopped = cli(home, "eval", bench.path, "--judge", "--limit", 2)
        assert stopped.returncode == 5 and "run this command again" in stopped.stdout
        server.script = knowing
        done = cli(home, "eval", bench.path, "--judge", "--limit", 2)
    assert done.returncode == 0 and "Graded by openai/grader" in done.stdout and "2 of 2" in done.stdout
    assert [call.role for call in server.calls].count("executor") == 2
    assert {call.role for call in server.calls if "gold" in call.text} == {"grader"}
