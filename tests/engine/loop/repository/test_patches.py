"""Leaves edit their own views, git merges them, and the check verifies the result."""

import json

import pytest

from roma_engine import Failure
from tests.harness import ModelCall, inside
from tests.provider import plan
from tests.repositories import (
    approve_all,
    call,
    each_file,
    edit,
    editing,
    everything,
    first_turns,
    git,
    leaf,
    patch_of,
    repository,
    write,
)

MODULES = {f"src/m{number}.py": f"value = old({number})\n" for number in range(1, 5)}
LINES = "".join(f"line {number}\n" for number in range(1, 21))
NO_BAD_WORD = "! grep -rn bad src"


def migrating(wrong=(), mends=True):
    def calls_for(asked):
        path = asked.task.removeprefix("Change ")
        if "<objection>" in asked.text:
            return [edit(path, "bad", "new")] if mends else []
        return [edit(path, "old", "bad" if path in wrong else "new")]

    return editing(calls_for)


async def test_a_failing_leaf_alone_is_repaired_and_two_approvals_apply_it_all(home):
    folder = repository(home, MODULES)
    before = everything(folder)
    async with inside(migrating(wrong=["src/m3.py"])) as host:
        asked = await host.solve(goal="Go", repository=str(folder), check=NO_BAD_WORD, subtasks=each_file("src/*.py"))
        assert host.calls == []
        offered = await host.decide(asked)
        assert everything(folder) == before
        result = await host.decide(offered)

    [check], [apply] = asked["approvals"], offered["approvals"]
    assert (check["tool"], check["arguments"]["command"]) == ("repo__check", NO_BAD_WORD)
    assert "code that a model has changed" in check["note"]
    assert apply["tool"] == "repo__apply"
    assert "4 files changed: +4 -4 lines.\nsrc/m1.py +1 -1" in apply["note"]
    assert result["status"] == "completed"
    assert first_turns(host.calls)[4:] == ["Change src/m3.py"]
    repair = next(asked for asked in host.calls if "<objection>" in asked.text)
    assert "src/m3.py:1:value = bad(3)" in repair.text
    assert '<item id="1">\nvalue = bad(3)' in repair.text
    assert [(folder / name).read_text() for name in MODULES] == [f"value = new({n})\n" for n in range(1, 5)]
    after = everything(folder)
    assert {name for name in before | after if before.get(name) != after.get(name)} == set(MODULES)


async def test_a_check_that_still_fails_is_not_completed_and_offers_nothing(home):
    folder = repository(home, MODULES)
    async with inside(migrating(wrong=["src/m3.py"], mends=False)) as host:
        result = await host.solve(goal="Go", repository=str(folder), check=NO_BAD_WORD, subtasks=each_file("src"))
        result, approvals = await approve_all(host, result)
    assert (result["status"], result["verified"]) == ("partial", False)
    assert [approval["tool"] for approval in approvals] == ["repo__check"]
    assert "src/m3.py:1" in result["gaps"][0]["reason"]
    assert "+value = bad(3)" in patch_of(result).read_text()
    assert git(folder, "status", "--porcelain") == ""


async def test_an_old_failure_is_not_blamed_on_any_leaf(home):
    folder = repository(home, MODULES)
    check = 'echo "FAILED tests/test_m1.py after $$ ms"; exit 1'
    async with inside(migrating()) as host:
        result = await host.solve(goal="Go", repository=str(folder), check=check, subtasks=each_file("src"))
        result, approvals = await approve_all(host, result)
    assert len(first_turns(host.calls)) == 4
    assert result["status"] == "partial"
    assert "as it did on the untouched tree" in approvals[1]["note"]


async def test_a_leaf_that_left_its_file_unchanged_is_repaired(home):
    folder = repository(home, MODULES)

    def calls_for(asked):
        path = asked.task.removeprefix("Change ")
        return [] if path == "src/m2.py" and "<objection>" not in asked.text else [edit(path, "old", "new")]

    async with inside(editing(calls_for)) as host:
        result = await host.solve(
            goal="Go", repository=str(folder), check="! grep -r old src", subtasks=each_file("src")
        )
        result, _ = await approve_all(host, result)
    assert result["status"] == "completed"
    assert first_turns(host.calls)[4:] == ["Change src/m2.py"]


async def test_a_refused_check_is_never_run_and_the_run_says_so(home):
    folder = repository(home, MODULES)
    mark = home / "ran"
    async with inside(editing(lambda asked: [edit("src/m1.py", "old", "new"), ("repo__check", {})])) as host:
        asked = await host.solve(goal="Go", repository=str(folder), check=f"touch {mark}")
        result, approvals = await approve_all(host, await host.decide(asked, decision="reject"))
    assert not mark.exists()
    assert result["status"] == "partial"
    assert "not checked" in approvals[0]["note"]


async def test_rejecting_the_patch_leaves_it_and_completes_the_run(home):
    folder = repository(home, {"a.txt": "one\n", "gone.txt": "x\n", "logo.bin": b"\0\1\2"})
    subtasks = [
        call("a", "edit", path="a.txt", old="one", new="two"),
        call("b", "delete", path="gone.txt"),
        call("c", "move", path="logo.bin", to="art/logo.bin"),
        call("d", "write", path="new file é.txt", content="hello"),
    ]
    async with inside(lambda asked: None) as host:
        result = await host.decide(
            await host.solve(goal="Go", repository=str(folder), subtasks=subtasks), decision="reject"
        )
    assert result["status"] == "completed"
    assert git(folder, "status", "--porcelain") == ""
    git(folder, "apply", str(patch_of(result)))
    files = {name: content for name, (content, _) in everything(folder).items() if not name.startswith(".git/")}
    assert files == {"a.txt": b"two\n", "art/logo.bin": b"\0\1\2", "new file é.txt": b"hello"}


async def test_a_leaf_sees_uncommitted_work_and_only_its_dependencies_patches(home):
    folder = repository(home, {"a.txt": "committed\n"})
    write(folder, {"a.txt": "uncommitted\n", "new.txt": "untracked\n"})
    subtasks = [
        call("first", "edit", path="a.txt", old="uncommitted", new="first"),
        call("between", "read", "first", path="new.txt"),
        call("last", "read", "between", path="a.txt"),
        call("aside", "read", path="a.txt"),
    ]
    async with inside(lambda asked: None) as host:
        await host.solve(goal="Go", repository=str(folder), subtasks=subtasks)
    [aggregator] = [asked.text for asked in host.calls if asked.role == "aggregator"]
    for name, text in {"between": "untracked", "last": "first", "aside": "uncommitted"}.items():
        assert f'"{name}: {name}">\n<tool_output>\n{text}\n' in aggregator


def appending(asked):
    """Each leaf adds its name to line 10, whatever that now holds."""
    if asked.task == "far":
        return [edit("a.txt", "line 1\n", "far\n")]
    if asked.task == "reader":
        return [("repo__read", {"path": "a.txt"})]
    return [edit("a.txt", "line 10", f"line 10 {asked.task}")]


async def test_git_merges_one_file_and_a_real_conflict_is_redone_on_the_merged_tree(home):
    folder = repository(home, {"a.txt": LINES})
    async with inside(editing(appending)) as host:
        result = await host.solve(goal="Go", repository=str(folder), subtasks=[*map(leaf, ["x", "y", "z", "far"])])
        result, _ = await approve_all(host, result)
    assert result["status"] == "completed"
    assert first_turns(host.calls)[4:] == ["y", "z"]
    assert (folder / "a.txt").read_text() == LINES.replace("line 10", "line 10 z y x").replace("line 1\n", "far\n")


async def test_a_conflict_between_dependencies_is_redone_once_before_the_dependant_starts(home):
    folder = repository(home, {"a.txt": LINES})
    async with inside(editing(appending)) as host:
        result = await host.solve(goal="Go", repository=str(folder), subtasks=[*map(leaf, "xy"), leaf("reader", *"xy")])
        result, _ = await approve_all(host, result)
    assert first_turns(host.calls)[2:] == ["y", "reader"]
    assert any("line 10 y x" in "".join(asked.tool_outputs) for asked in host.calls if asked.task == "reader")
    assert "line 10 y x\n" in (folder / "a.txt").read_text()


async def test_edits_that_cannot_be_made_again_are_a_gap(home):
    folder = repository(home, {"a.txt": LINES})
    subtasks = [call("x", "delete", path="a.txt"), call("y", "edit", path="a.txt", old="line 10", new="ten")]
    async with inside(lambda asked: None) as host:
        result, approvals = await approve_all(
            host, await host.solve(goal="Go", repository=str(folder), subtasks=subtasks)
        )
    assert result["status"] == "partial"
    assert "The edits of node 0.2 are left out" in result["gaps"][0]["reason"]
    assert "left out" in approvals[0]["note"]


async def test_a_round_that_the_verifier_asks_for_builds_on_the_one_before(home):
    folder = repository(home, {"a.txt": "one\n"})

    def script(asked):
        if asked.role == "planner":
            return plan("more")
        if asked.role == "verifier":
            return {"ok": "+three" in asked.text, "feedback": "Count on."}
        steps = {"first": edit("a.txt", "one", "two"), "more": edit("a.txt", "two", "three")}
        return editing(lambda asked: [steps[asked.task]])(asked)

    async with inside(script) as host:
        result, _ = await approve_all(
            host, await host.solve(goal="Go", repository=str(folder), subtasks=[leaf("first")])
        )
    assert result["status"] == "completed"
    assert (folder / "a.txt").read_text() == "three\n"


async def test_a_rerun_redoes_one_leaf_and_keeps_the_other_patches(home):
    folder = repository(home, MODULES)
    is_broken = True

    def script(asked):
        if is_broken and asked.task == "Change src/m2.py" and asked.tool_outputs:
            raise Failure("refused", "No.")
        return migrating()(asked)

    async with inside(script) as host:
        first = await host.solve(goal="Go", repository=str(folder), subtasks=each_file("src"))
        first = await host.decide(first, decision="reject")
        is_broken = False
        host.calls.clear()
        second, _ = await approve_all(host, await host.rerun(run_id=first["run_id"]))
    assert (first["status"], second["status"]) == ("partial", "completed")
    assert "m2.py" not in patch_of(first).read_text()
    assert first_turns(host.calls) == ["Change src/m2.py"]
    assert all("new" in (folder / name).read_text() for name in MODULES)


async def test_as_the_host_each_edit_is_made_once_although_each_answer_goes_to_a_new_server(home):
    folder = repository(home, {"a.txt": "a\n"})
    doubling = json.dumps({"tool": "repo__edit", "arguments": {"path": "a.txt", "old": "\n", "new": "a\n"}})

    def script(asked):
        if asked.role == "executor":
            return doubling if asked.text.count("Edited a.txt") < 3 else "Done."
        return '{"ok": true}'

    async with inside() as host:
        result = await host.solve(goal="Go", repository=str(folder), max_depth=0)
    while result["status"] == "needs_input":
        [request] = result["requests"]
        text = script(ModelCall(request["role"], request["prompt"]))
        async with inside() as host:
            result = await host.respond(run_id=result["run_id"], answers=[{"id": request["id"], "text": text}])
    async with inside() as host:
        result, _ = await approve_all(host, result)
    assert result["status"] == "completed"
    assert (folder / "a.txt").read_text() == "aaaa\n"


async def test_the_planner_is_taught_the_pattern_only_with_a_repository(home):
    folder = repository(home, MODULES)
    async with inside(lambda asked: None) as host:
        await host.plan(goal="With", repository=str(folder))
        await host.plan(goal="Without")
    prompts = {asked.task: asked.text for asked in host.calls if asked.role == "planner"}
    assert '"executors": ["repo"]' in prompts["With"]
    assert "src/ 4" in prompts["With"]
    assert "repo" not in prompts["Without"].replace("report", "")


async def test_a_search_lists_the_files_to_edit(home):
    folder = repository(home, MODULES | {"src/m2.py": "done\n"})
    subtasks = [call("files", "search", pattern=r"old\(\d", path="*.py", files_only=True), each_file("")[1]]
    async with inside(migrating()) as host:
        await host.solve(goal="Go", repository=str(folder), subtasks=subtasks)
    assert sorted(first_turns(host.calls)) == [f"Change src/m{number}.py" for number in (1, 3, 4)]


async def test_a_file_too_long_for_a_prompt_has_one_leaf_that_edits_it(home):
    folder = repository(home, {"src/long.py": "filler = 0\n" * 50_000 + "value = old()\n"})
    subtasks = [call("files", "search", pattern="old", files_only=True), each_file("")[1]]
    async with inside(migrating()) as host:
        result, _ = await approve_all(host, await host.solve(goal="Go", repository=str(folder), subtasks=subtasks))
    assert result["status"] == "completed"
    assert first_turns(host.calls) == ["Change src/long.py"]
    assert "too long to show" in host.calls[0].text
    assert (folder / "src/long.py").read_text().endswith("value = new()\n")


async def test_rewording_the_answer_does_not_hide_that_the_check_fails(home):
    folder = repository(home, MODULES)
    async with inside(migrating(wrong=["src/m3.py"], mends=False)) as host:
        result = await host.solve(
            goal="Go", repository=str(folder), check=NO_BAD_WORD, subtasks=each_file("src/m3.py"), review=["answer"]
        )
        result = await host.decide(await host.decide(result), result="In other words.")
    assert (result["status"], result["gaps"][0]["code"]) == ("partial", "check_failed")


@pytest.mark.parametrize(
    ("goal", "complaint"), [("Go", "true"), ("Make the tests pass", "echo FAILED"), ("Go", "echo FAILED test_m1.py")]
)
async def test_a_failure_that_the_job_may_be_meant_to_end_is_repaired_although_it_is_old(home, goal, complaint):
    folder = repository(home, MODULES)
    check = f"grep -q new src/m1.py || {{ {complaint}; exit 1; }}"
    async with inside(migrating(wrong=["src/m1.py"])) as host:
        result = await host.solve(goal=goal, repository=str(folder), check=check, subtasks=each_file("src/m1.py"))
        result, _ = await approve_all(host, result)
    assert result["status"] == "completed"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (call("x", "write", path="b.txt", content="x"), call("y", "write", path="b.txt", content="y")),
        (call("x", "edit", path="a.txt", old="line 10", new="ten"), call("y", "delete", path="a.txt")),
        (call("x", "move", path="a.txt", to="b.txt"), call("y", "move", path="a.txt", to="c.txt")),
        (call("x", "delete", path="a.txt"), call("y", "move", path="a.txt", to="c.txt")),
    ],
)
async def test_where_only_one_of_two_leaves_can_have_its_way_a_gap_says_so(home, first, second):
    folder = repository(home, {"a.txt": LINES})
    async with inside(lambda asked: None) as host:
        result = await host.solve(goal="Go", repository=str(folder), subtasks=[first, second])
        result, _ = await approve_all(host, result)
    assert [gap["code"] for gap in result["gaps"]] == ["conflict"]


async def test_an_edit_goes_with_a_file_that_is_moved_and_two_leaves_may_do_the_same(home):
    folder = repository(home, {"a.txt": "old\n", "gone.txt": "x\n"})
    subtasks = [call("x", "edit", path="a.txt", old="old", new="new"), call("y", "move", path="a.txt", to="b.txt")]
    subtasks += [call(name, "delete", path="gone.txt") for name in "vw"]
    async with inside(lambda asked: None) as host:
        result, _ = await approve_all(host, await host.solve(goal="Go", repository=str(folder), subtasks=subtasks))
    assert result["status"] == "completed"
    assert {path.name: path.read_text() for path in folder.glob("*.txt")} == {"b.txt": "new\n"}


async def test_git_apply_takes_the_patch_of_a_subfolder_with_odd_files(home):
    files = {
        "crlf.txt": b"a\r\nold\r\n",
        "a:b.txt": b"old",
        "a\\b.txt": b"old",
        "a\tb.txt": "déjà old".encode("latin-1"),
    }
    folder = repository(home, {f"web/{name}": content for name, content in files.items()}) / "web"
    async with inside(migrating()) as host:
        result = await host.solve(goal="Go", repository=str(folder), subtasks=each_file("*.txt"))
        result = await host.decide(result, decision="reject")
    git(folder, "apply", str(patch_of(result)))
    assert result["status"] == "completed"
    for name, content in files.items():
        assert (folder / name).read_bytes() == content.replace(b"old", b"new")


@pytest.mark.parametrize("job", [{"subtasks": each_file("src/m1.py")}, {"max_depth": 0}])
async def test_a_patch_that_could_not_be_applied_is_offered_again_for_nothing(home, job):
    folder = repository(home, MODULES)
    async with inside(migrating(wrong=["src/m1.py"])) as host:
        asked = await host.solve(goal="Change src/m1.py", repository=str(folder), check=NO_BAD_WORD, **job)
        offered = await host.decide(asked)
        write(folder, {"src/m1.py": "mine\n"})
        refused = await host.decide(offered)
        write(folder, MODULES)
        host.calls.clear()
        result, approvals = await approve_all(host, await host.rerun(run_id=refused["run_id"]))
    assert (refused["status"], result["status"]) == ("partial", "completed")
    assert host.calls == []
    assert [approval["tool"] for approval in approvals] == ["repo__apply"]
    assert "+value = new(1)" in patch_of(result).read_text()
    assert (folder / "src/m1.py").read_text() == "value = new(1)\n"


async def test_an_image_among_the_files_to_edit_is_a_gap_that_names_the_remedy(home):
    folder = repository(home, {"src/m1.py": "old\n", "src/logo.png": b"\x89PNG\r\n\x1a\n"})
    async with inside(migrating()) as host:
        result, _ = await approve_all(
            host, await host.solve(goal="Go", repository=str(folder), subtasks=each_file("src"))
        )
    assert first_turns(host.calls) == ["Change src/m1.py"]
    assert "Narrow the glob" in result["gaps"][0]["reason"]
