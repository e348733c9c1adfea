"""What an agent is given, what it hands back, and what it must ask for."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from roma_engine import RomaError
from roma_server.cli.doctor import examine
from roma_server.contract.arguments import Solve
from roma_server.contract.caller import Caller
from tests.harness import Refused, inside
from tests.repositories import PYTHON, approve_all, everything, repository
from tests.toolkits.agents.support import job, task
from tests.toolkits.scripted.support import until


def no_model(call):
    raise AssertionError(f"A model was asked, as {call.role}.")


async def test_an_agent_works_in_a_copy_of_the_files_and_what_it_makes_are_artifacts(home, coder, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/notes.txt").write_text("notes")
    (home / "roma.toml").write_text(f"roots = [{json.dumps(str(tmp_path / 'in'))}]\n{coder.settings()}")
    program = """say('Let me see.'); cost(0.1); write('out.txt', Path('notes.txt').read_text().upper())
say('Written.'); cost(0.25); result['usage'] = dict(totalTokens=130, inputTokens=60, outputTokens=30)"""
    subtasks = [task("say('Use capitals.')", "first"), task(program, depends_on=["first"])]
    async with inside(no_model) as host:
        files = [str(tmp_path / "in/notes.txt")]
        result = await host.solve(goal="Go", context="Be brief.", files=files, subtasks=subtasks, combine="last")
        trace = await host.get_trace(run_id=result["run_id"], node_id="0.2")

    assert (result["status"], result["answer"]) == ("completed", "Written.")
    made = {artifact["name"]: Path(artifact["path"]).read_text() for artifact in result["artifacts"]}
    assert made["out.txt"] == "NOTES"
    prompt = coder.logged("prompt")[1]
    assert "Be brief." in prompt
    assert "Use capitals." in prompt
    usage = trace["node"]["usage"]
    assert (usage["cost_usd"], usage["input_tokens"], usage["output_tokens"]) == (0.25, 100, 30)
    assert result["usage"]["cost_usd"] is None  # The first one reported no cost.
    steps = {step["path"].removeprefix("round1/execute/"): step for step in trace["steps"]}
    assert (steps["agent"]["model"], steps["agent"]["inputs"]["prompt"]) == ("agent:coder", prompt)
    assert steps["agent/tool1"]["inputs"]["arguments"]["title"] == "Write out.txt"
    await coder.leaves_nothing()


async def test_migrate_gives_each_file_to_an_agent_and_the_check_goes_back_to_the_one_at_fault(home, coder):
    check = "import a, b\n"
    folder = repository(home, {"a.py": "x = 1\n", "b.py": "x = 1\n", "check.txt": check}, coder.settings())
    program = """path = 'a.py' if ' change in a' + '.py,' in prompt else 'b.py'
write(path, 'x = y\\n' if path == 'b.py' and 'Name' + 'Error' not in prompt else 'x = 2\\n')"""
    parameters = {"glob": "*.py", "instruction": program, "executor": "coder", "check": f"{PYTHON} check.txt"}
    before = everything(folder)
    async with inside(lambda call: None) as host:
        result = await host.solve(recipe="migrate", repository=str(folder), parameters=parameters)
        result = await host.decide(result)
        assert everything(folder) == before
        result, [approval] = await approve_all(host, result)

    assert (result["status"], approval["tool"]) == ("completed", "repo__apply")
    assert (folder / "a.py").read_text() == (folder / "b.py").read_text() == "x = 2\n"
    assert len(set(coder.logged("folder"))) == 3
    assert {call.role for call in host.calls} <= {"aggregator"}
    assert "+x = y" in coder.logged("prompt")[2]
    await coder.leaves_nothing()


async def test_an_agent_whose_patch_conflicts_does_it_again_on_the_merged_tree(home, coder):
    folder = repository(home, {"list.txt": "start\n"}, coder.settings())
    subtasks = [task(f"write('list.txt', Path('list.txt').read_text() + '{name}\\n')", name) for name in "ab"]
    async with inside(no_model) as host:
        started = await host.solve(goal="Go", repository=str(folder), subtasks=subtasks, combine="concat")
        result, _ = await approve_all(host, started)
    assert result["status"] == "completed"
    assert sorted((folder / "list.txt").read_text().split()) == ["a", "b", "start"]
    assert "The conflict is in: list.txt" in coder.logged("prompt")[2]


async def test_all_but_work_inside_the_copy_needs_a_person(coder, tmp_path):
    program = f"""os.symlink({str(tmp_path)!r}, 'link')
ask('edit', 'inside', 'a/b.txt'); ask('execute', 'command', 'a', command='make all')
ask('edit', 'above', '../x'); ask('edit', 'link', 'link/x'); ask('edit', 'git', '.git/config'); ask('edit', 'nowhere')
ask('move', 'moved', 'a', destination={str(tmp_path)!r}); ask('read', 'read', {str(tmp_path)!r}); say('Done.')"""
    async with inside(no_model) as host:
        result, approvals = await approve_all(host, await host.solve(**job(program)))
    titles = [approval["arguments"]["title"] for approval in approvals]
    assert titles == ["command", "above", "link", "git", "nowhere", "moved", "read"]
    assert (approvals[0]["kind"], approvals[0]["tool"]) == ("tool", "coder__execute")
    assert approvals[0]["arguments"]["input"] == {"command": "make all"}
    assert set(coder.logged("chosen")) == {"allow_once"}
    assert result["status"] == "partial"
    assert "link (it is a link" in result["gaps"][0]["reason"]


async def test_a_refusal_is_not_asked_again_and_its_reason_reaches_the_agent(coder):
    async with inside(no_model) as host:
        result = await host.solve(**job("ask('execute', 'rm'); ask('execute', 'rm')"))
        result = await host.decide(result, decision="reject", feedback="Keep the files.")
    assert coder.logged("chosen") == ["reject_once", "reject_once"]
    assert "Keep the files." in coder.logged("prompt")[1]
    assert (result["status"], result["answer"]) == ("completed", "Heard.")


async def test_agents_that_queue_behind_a_question_do_not_hide_it(coder):
    coder.set_up(more="max_concurrency = 1")
    subtasks = [task("say(str(ask('execute', 'make')))", name) for name in "ab"]
    async with inside(no_model) as host:
        result = await host.solve(goal="Go", subtasks=subtasks, combine="concat")
        assert len(result["approvals"]) == len(coder.logged("prompt")) == 1
        result, _ = await approve_all(host, result)
    assert result["answer"].count("True") == 2


async def test_guidance_reaches_an_agent_at_work_and_one_that_starts_later(coder, tmp_path):
    gate = tmp_path / "gate"
    subtasks = [task(f"wait_for({str(gate)!r}); say('One.')"), task("say('Two.')", "b", depends_on=["a"])]
    async with inside(no_model) as host:
        started = await host.solve(goal="Go", subtasks=subtasks, combine="last", wait_seconds=0)
        await until(lambda: coder.logged("waiting"))
        await host.steer(run_id=started["run_id"], feedback="Use tabs.")
        gate.touch()
        await host.solve(run_id=started["run_id"])
    assert ["Use tabs." in prompt for prompt in coder.logged("prompt")] == [False, True, True]


async def test_a_preset_is_put_in_its_mode_and_gets_only_its_own_keys(coder, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-its-own-0123456789")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another-0123456789")
    coder.set_up(more='preset = "claude"\nenv = { GIVEN_TOKEN = "given-0123456789" }')
    async with inside(no_model) as host:
        result = await host.solve(**job("say(os.environ['ANTHROPIC_API_KEY'] + os.environ['GIVEN_TOKEN'])"))
    [environment] = coder.logged("environment")
    assert "sk-another" not in str(environment)
    assert environment["ANTHROPIC_API_KEY"] == "sk-its-own-0123456789"
    assert result["status"] == "completed"
    assert "0123456789" not in result["answer"]
    sent = dict(zip(coder.logged("method"), coder.logged("params"), strict=True))
    assert list(sent) == ["initialize", "session/new", "session/set_mode", "session/prompt"]
    assert sent["session/set_mode"]["modeId"] == "default"
    assert sent["session/new"]["_meta"]["claudeCode"]["options"] == {"settingSources": [], "strictMcpConfig": True}


async def test_a_server_beneath_an_agent_starts_no_run_even_without_its_variables(coder, monkeypatch):
    async with inside(no_model) as host:
        waiting = await host.solve(**job("ask('execute', 'make')"))
        assert coder.logged("environment")[0]["ROMA_BENEATH_MODEL"]
        with monkeypatch.context() as beneath:
            beneath.chdir(coder.logged("folder")[0])
            with pytest.raises(Refused, match="agent of another run"):
                await host.solve(goal="Again")
        await host.cancel(run_id=waiting["run_id"])


async def test_the_planner_is_told_of_agents_and_corrected_if_it_misuses_one(coder):
    plans = iter([[task("say('Done.')", votes=3)], [task("say('Done.')")]])

    def script(call):
        return {"atomic": False} if call.role == "atomizer" else {"subtasks": next(plans), "combine": "last"}

    coder.set_up(more='description = "Knows Rust."')
    async with inside(script) as host:
        result = await host.solve(goal="Port it")
    assert result["answer"] == "Done."
    assert [call.role for call in host.calls] == ["atomizer", "planner", "planner"]
    assert "coder: An outside agent. Knows Rust." in host.calls[1].text
    assert "takes no other executor" in host.calls[2].text


async def test_describe_and_doctor_try_an_agent(coder):
    async with inside() as host:
        assert {"name": "coder", "health": "ok"}.items() <= (await host.describe())["executors"][-1].items()
        coder.set_up("no-login")
        assert "sign in" in (await host.describe())["executors"][-1]["health"]
    [check] = [check for check in await examine() if check.name == "agent coder"]
    assert (check.status, "sign in" in check.detail) == ("failed", True)
    assert not coder.logged("prompt")


async def test_a_shared_server_needs_the_operators_setting(coder):
    caller = replace(Caller(), on_shared_server=True)
    given = Solve(**job("say('Done.')"))
    async with inside(no_model) as host:
        with pytest.raises(RomaError, match="shared = true"):
            await host.runs.solve(caller, given)
        coder.set_up(more="shared = true")
        assert (await host.solve(run_id=await host.runs.solve(caller, given)))["answer"] == "Done."


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("[agents.x]", "give preset"),
        ('[agents.x]\npreset = "cloud"', "'claude'"),
        ('[agents.x]\npreset = "claude"\nmode = "auto"', "leave out mode"),
        ('[agents.human]\npreset = "claude"', "is not human"),
        ('[agents.repo]\npreset = "claude"', "name of a toolkit"),
    ],
)
async def test_wrong_settings_are_explained(home, table, complaint):
    (home / "roma.toml").write_text(table)
    assert complaint in (await examine())[0].detail
