"""Saved plans with parameters, on MCP and at the command line."""

import ast
import json
import re
import shlex
import tomllib

import pytest
from anyio import to_thread
from mcp import MCPError
from typer.testing import CliRunner

from roma_engine import Tool, Toolkit
from roma_server.cli.commands import app
from roma_server.recipes import catalogue
from tests.harness import Refused, inside
from tests.items import CONTRACT, each, item_calls, listing, reading, table_of, write_contracts
from tests.served import served

GREETING = """
description = "Greets"
goal = "Greet {who} {times} times, in {braces}"
context = "House style"
review = ["answer"]
max_cost_usd = "{times}"
[parameters.who]
description = "A name."
[parameters.times]
default = 2
"""


def write_recipe(home, name, text, encoding="utf-8"):
    (home / "recipes").mkdir(exist_ok=True)
    path = home / "recipes" / f"{name}.toml"
    path.write_text(text, encoding=encoding)
    return path


async def command(*words):
    return await to_thread.run_sync(lambda: CliRunner().invoke(app, list(map(str, words))))


async def test_extract_turns_a_folder_into_typed_columns(home):
    write_contracts(home, 25)
    async with inside(reading()) as host:
        parameters = {"columns": "vendor, amount: number (net, in dollars)"}
        result = await host.solve(recipe="extract", files=["contracts"], parameters=parameters)
    assert result["status"] == "completed"
    assert sorted(map(len, item_calls(host.calls))) == [5, 20]
    assert "net, in dollars" in host.calls[0].text
    assert [(row["item"], row["amount"]) for row in table_of(result)] == [
        (f"contracts/c{n}.txt", f"{n}.1") for n in range(1, 26)
    ]


async def test_classify_allows_only_its_labels_and_works_with_the_host_as_the_model(home):
    root = write_contracts(home, 0).parent
    (root / "tickets, new.csv").write_text("text\nit crashed\nplease add\nit crashed again\n")
    wrong = ["defect"]

    def label(content):
        if "again" in content and wrong:
            return {"label": wrong.pop()}
        return {"label": "bug" if "crashed" in content else "request"}

    async with inside() as host:
        parameters = {"files": "tickets, new.csv", "labels": "bug, request", "by": "row", "batch": "10"}
        result = await host.play(await host.solve(recipe="classify", parameters=parameters), reading(label))
    assert result["status"] == "completed"
    assert [row["label"] for row in table_of(result, "labels")] == ["bug", "request", "bug"]
    assert result["answer"].endswith("| bug | 2 |\n| request | 1 |")


async def test_audit_gives_each_finding_its_file_and_line(home):
    folder = write_contracts(home, 0)
    (folder / "a.py").write_text("x = 1\nprint(x)\nprint(2)\n")
    (folder / "b.py").write_text("y = 2\n")

    def findings(content):
        found = re.findall(r"(\d+)\W+(print.*)", content) or [("1", "print(y)")]
        return [{"line": int(line), "quote": quote, "problem": "It prints."} for line, quote in found]

    async with inside(reading(findings)) as host:
        result = await host.solve(recipe="audit", files=["contracts/*.py"], parameters={"rule": "No print"})
    assert result["status"] == "completed"
    found = [(row["item"], row["line"], row["quote_found"]) for row in table_of(result, "findings")]
    assert found == [("contracts/a.py", "2", "true"), ("contracts/a.py", "3", "true"), ("contracts/b.py", "1", "false")]


async def test_a_recipe_carries_any_argument_and_the_call_adds_its_own(home):
    write_recipe(home, "greet", GREETING, encoding="utf-8-sig")
    async with inside(lambda call: None) as host:
        result = await host.solve(recipe="greet", parameters={"who": "{times}", "times": "3"}, context="Be brief")
        spec = await host.runs.store.spec(result["run_id"])
        assert spec.goal == "Greet {times} 3 times, in {braces}"
        assert spec.context == "House style\n\nBe brief"
        assert spec.limits.max_cost_usd == 3
        assert result["approvals"][0]["kind"] == "result"

        planned = await host.plan(recipe="greet", goal="Wave", parameters='{"who": "Ann"}')
        assert [(approval["kind"], approval["goal"]) for approval in planned["approvals"]] == [("plan", "Wave")]


async def test_a_parameter_stays_a_value_in_sql_code_and_commands(home):
    seen = []

    async def take(sql: str, code: str, command: str) -> str:
        """Note the call."""
        seen.append((sql, code, command))
        return "ok"

    arguments = {"sql": "SELECT '{name}', {name}", "code": "'{name}'", "command": "echo {name}"}
    call = f"id = 'a'\ngoal = 'Call'\nexecutors = ['kit__take']\narguments = {json.dumps(json.dumps(arguments))}"
    write_recipe(home, "call", f"goal = 'Go'\n[parameters.name]\n[[subtasks]]\n{call}")
    name = 'O\'Neil & "Sons"; $HOME'
    async with inside(lambda call: None, toolkits=[Toolkit("kit", "Takes.", [Tool.of(take)])]) as host:
        result = await host.solve(recipe="call", parameters={"name": name})
        if result["status"] == "needs_approval":
            await host.decide(result)
    [(sql, code, shell)] = seen
    quoted = name.replace("'", "''")
    assert sql == f"SELECT '{quoted}', '{quoted}'"
    assert ast.literal_eval(code) == name
    assert shlex.split(shell) == ["echo", name]


async def test_mistakes_name_their_remedy_and_a_broken_recipe_harms_no_other(home):
    path = write_recipe(home, "greet", GREETING)
    write_recipe(home, "typo", "gaol = 'x'")
    write_recipe(home, "torn", "goal = 'x")
    write_recipe(home, "bare", "context = 'x'")
    write_recipe(
        home, "each", "goal = 'x'\nparameters.p = {}\n[[subtasks]]\nfor_each = 'a'\narguments.sql = 'SELECT {p}'"
    )
    write_contracts(home, 1)
    extract = {"recipe": "extract", "files": ["contracts"]}
    async with inside(lambda call: None) as host:
        for arguments, advice in [
            ({"recipe": "gret"}, "Did you mean 'greet'"),
            ({"recipe": str(path)}, "recipe"),
            ({"recipe": "../recipes/greet"}, "recipe"),
            ({"recipe": "greet"}, r"needs these in parameters: who \(A name\)"),
            ({"recipe": "greet", "parameters": {"whom": "x"}}, "Did you mean 'who'"),
            ({"recipe": "greet", "parameters": {"who": "x", "times": "often"}}, "same kind as its default, 2"),
            ({"recipe": "typo"}, "Did you mean 'goal'"),
            ({"recipe": "torn"}, "not valid TOML"),
            ({"recipe": "each", "parameters": {"p": "{item}"}}, "would fill in"),
            ({"recipe": "bare"}, "has no goal"),
            ({"goal": "x", "parameters": {"a": 1}}, "Give recipe"),
            ({"recipe": "extract", "parameters": {"columns": "a"}}, "needs these in parameters: files"),
            ({**extract, "parameters": {"columns": "a: nubmer"}}, "Did you mean 'number'"),
            ({**extract, "parameters": {"columns": "a, a"}}, "named twice"),
            ({**extract, "subtasks": [{"id": "a", "goal": "a"}]}, "a plan of its own"),
        ]:
            with pytest.raises(Refused, match=advice):
                await host.solve(**arguments)
        assert (await host.get_trace())["runs"] == []
        recipes = (await host.describe())["recipes"]
    assert recipes["greet"] == {
        "description": "Greets",
        "parameters": {"who": "A name. Required.", "times": "Default: 2."},
    }
    assert "not valid TOML" in recipes["torn"]["error"]
    assert {"extract", "classify", "audit"} <= recipes.keys()


async def test_describe_counts_the_recipes_that_do_not_fit(home):
    for number in range(100):
        write_recipe(home, f"r{number}", f"description = '{'word ' * 100}'")
    async with inside() as host:
        description = await host.describe()
    assert description["executors"]
    assert len(description["recipes"]) + description["omitted"] == len(catalogue.paths())


async def test_each_recipe_is_a_prompt_whose_call_works(home):
    write_recipe(home, "greet", GREETING)
    write_recipe(home, "search", "context = 'x'")
    async with inside(lambda call: None) as host:
        prompts = {prompt.name: prompt.arguments for prompt in (await host.client.list_prompts()).prompts}
        assert [(argument.name, argument.required) for argument in prompts["greet"]] == [
            ("who", True),
            ("times", False),
        ]
        assert [argument.name for argument in prompts["recipe-search"]] == ["goal"]
        [message] = (await host.client.get_prompt("greet", {"who": "Ann", "times": ""})).messages
        await host.solve(**json.loads(message.content.text.splitlines()[-1]))
        assert host.calls[0].task.strip() == "Greet Ann 2 times, in {braces}"
        with pytest.raises(MCPError, match="needs these in parameters: who"):
            await host.client.get_prompt("greet", {})


async def test_a_saved_run_does_the_same_job_again_without_a_planner(home):
    folder = write_contracts(home, 3)
    schema = {**CONTRACT, "properties": {**CONTRACT["properties"], "note": {"enum": ["x", None]}}}
    plan = {"subtasks": [listing("contracts"), each(batch=5, output_schema=schema)], "combine": "last"}
    goal = 'Totals, "exact" \\e \x1b'
    async with inside(reading(then=lambda call: plan if call.role == "planner" else None)) as host:
        first = await host.plan(goal=goal, files=["contracts"], context="Dollars", max_cost_usd=2)
        assert "no plan that stands" in str((await command("recipe", "save", first["run_id"], "totals")).exception)
        await host.decide(first)
        assert (await command("recipe", "save", first["run_id"], "totals")).exit_code == 0
        assert "--force" in str((await command("recipe", "save", first["run_id"], "totals")).exception)
        assert "cannot name" in str((await command("recipe", "save", first["run_id"], "../totals")).exception)

        (folder / "c4.txt").write_text("Vendor: V4\nAmount: 4\n")
        host.calls.clear()
        second = await host.solve(recipe="totals")
    assert second["status"] == "completed"
    assert len(table_of(second)) == 4
    assert [call.role for call in host.calls] == ["executor", "verifier"]
    saved = tomllib.loads((await command("recipe", "show", "totals")).stdout)
    assert (saved["goal"], saved["context"], saved["max_cost_usd"]) == (goal, "Dollars", 2)
    assert "totals" in json.loads((await command("recipe", "list", "--json")).stdout)


async def test_the_command_line_takes_a_recipes_path_and_its_parameters(home, tmp_path):
    path = tmp_path / "greet.toml"
    path.write_text(GREETING)
    done = await command("solve", "--recipe", path, "-p", "who=a=b", "--parameters", '{"times": 1}', "--json")
    assert "Greet a=b 1 times" in json.loads(done.stdout)["requests"][0]["prompt"]


async def test_rest_runs_a_recipe_with_a_sample_and_refreshes_it(home):
    folder = write_contracts(home, 3)
    async with served(reading()) as host:

        async def post(path, **body):
            return (await host.http.post(f"/api/v1/runs{path}", json=body)).raise_for_status().json()

        sampled = await post("", recipe="extract", files=["contracts"], parameters={"columns": CONTRACT}, sample=1)
        assert [row["vendor"] for row in sampled["approvals"][0]["rows"]] == ["V1"]
        await post(f"/{sampled['run_id']}/approve")
        (folder / "c3.txt").unlink()
        refreshed = await post(f"/{sampled['run_id']}/rerun", refresh=True)
    assert [row["vendor"] for row in table_of(refreshed)] == ["V1", "V2"]


async def test_describe_gives_each_recipe_a_line_at_the_command_line(home):
    write_recipe(home, "greet", GREETING)
    assert "  greet: Greets" in (await command("describe")).stdout.splitlines()
