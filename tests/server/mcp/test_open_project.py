"""The project that is open in a host on stdio: which folders those are, and what in them stays closed."""

import json
import zipfile
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ErrorData, ListRootsResult, Root

from roma_server.app import open_runs
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.mcp import roots
from roma_server.mcp.server import RomaServer
from tests.harness import COMMAND, Host, Refused, connect, environment, inside, scripted
from tests.repositories import git, write

pytestmark = pytest.mark.anyio

ERAS = pytest.mark.parametrize("mode", ["legacy", "auto"])
PRIVATE = "quince"
FILES = {
    ".gitignore": "private.*\nbuild/\n",
    ".env": PRIVATE,
    ".config/keys.txt": PRIVATE,
    "private.txt": PRIVATE,
    "private.csv": f"word\n{PRIVATE}\n",
    "build/out.txt": PRIVATE,
    "src/.gitignore": "local.txt\n",
    "src/local.txt": PRIVATE,
    "src/a.txt": "apple",
    "src/b.txt": "banana",
}
CLOSED = {
    ".env": "hidden",
    ".config/keys.txt": "hidden",
    ".git/config": "hidden",
    "private.txt": "git ignores",
    "src/../private.txt": "git ignores",
    "src//local.txt": "git ignores",
    "build/out.txt": "git ignores",
    "build": "git ignores",
    "to-env.txt": "hidden",
    "to-build/out.txt": "git ignores",
    "build/clone/notes.txt": "git ignores",
    "vendor/own.txt": "git ignores",
}


@pytest.fixture
def project(home, tmp_path, monkeypatch):
    """The server starts outside it, and the user's home is beside it."""
    folder = tmp_path / "my prøject"
    write(folder, FILES)
    write(folder, {"build/clone/notes.txt": PRIVATE, "vendor/.gitignore": "own.txt", "vendor/own.txt": PRIVATE})
    write(folder, {"vendor/c.txt": "cherry"})
    for repository in (folder, folder / "vendor", folder / "build/clone"):
        git(repository, "init", "--quiet")
    git(folder, "add", "src/a.txt")
    (folder / "to-env.txt").symlink_to(".env")
    (folder / "to-build").symlink_to("build")
    with zipfile.ZipFile(folder / "private.zip", "w") as archive:
        archive.writestr("inner.txt", PRIVATE)
    (tmp_path / "users/ada").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "users/ada"))
    monkeypatch.chdir("/")
    (home / "roma.toml").write_text('verify = "off"\n')
    return folder


def naming(folders):
    async def list_roots(context):
        return ListRootsResult(roots=[Root(uri=folder.as_uri()) for folder in folders])

    return list_roots


@asynccontextmanager
async def host_of(*folders, **options):
    if folders:
        options["list_roots_callback"] = naming(folders)
    calls = []
    async with (
        open_runs(model=scripted(lambda call: None, calls)) as runs,
        Client(RomaServer(runs, roots.HostRoots()), **options) as client,
    ):
        yield Host(client, runs, calls)


def direct(tool, **given):
    return {"id": "call", "goal": "Call it", "executors": [tool], "arguments": given}


async def use(host, tool, /, repository=None, **given):
    """The whole result of a run that makes this one call, as text."""
    result = await host.solve(goal="Look", subtasks=[direct(tool, **given)], combine="last", repository=repository)
    return json.dumps(result, ensure_ascii=False)


async def copied(host, result):
    return sorted((await host.runs.store.spec(result["run_id"])).files)


@ERAS
async def test_the_hosts_roots_are_read_and_their_changes_followed(project, mode):
    folders = [project]
    async with host_of(mode=mode, list_roots_callback=naming(folders)) as host:
        description = await host.describe()
        assert description["roots"] == [str(project)]
        assert "the host named" in description["roots_note"]
        assert "apple" in await use(host, "files__read", path="src/a.txt")

        folders[:] = [project / "vendor"]
        assert await copied(host, await host.solve(goal="Look", files=["."])) == ["c.txt"]
        with pytest.raises(Refused, match="outside the folders"):
            await host.solve(goal="Look", files=[str(project / "src/a.txt")])


async def test_with_no_roots_the_project_is_the_repository_that_the_process_started_in(home, project):
    server = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], env=environment(home), cwd=project / "src")
    async with connect(server) as host:
        assert (await host.describe())["roots"] == [str(project)]
        assert "banana" in await use(host, "files__read", path="src/b.txt")


async def test_a_host_that_never_answers_is_waited_for_once(project, monkeypatch):
    monkeypatch.setattr(roots, "ANSWER_SECONDS", 0.05)
    monkeypatch.chdir(project)
    questions = []

    async def silent(context):
        questions.append(context)
        await anyio.sleep_forever()

    async with host_of(mode="legacy", list_roots_callback=silent) as host:
        assert (await host.describe())["roots"] == (await host.describe())["roots"] == [str(project)]
    assert len(questions) == 1


async def test_a_2026_host_that_never_calls_again_is_not_asked_by_the_next_call(project, monkeypatch):
    monkeypatch.setattr(roots, "ANSWER_SECONDS", 0)
    monkeypatch.chdir(project)
    async with host_of(project / "vendor") as host:
        question = await host.client.session.call_tool("describe", {}, allow_input_required=True)
        assert question.input_requests["roots"].method == "roots/list"
        assert (await host.describe())["roots"] == [str(project)]


async def test_a_host_that_fails_the_question_gets_the_repository(project, monkeypatch):
    monkeypatch.chdir(project)

    async def failing(context):
        return ErrorData(code=-32603, message="No")

    async with host_of(mode="legacy", list_roots_callback=failing) as host:
        assert (await host.describe())["roots"] == [str(project)]


async def test_wide_folders_are_never_a_project(home, project, tmp_path, monkeypatch):
    user = tmp_path / "users/ada"
    (tmp_path / "shortcut").symlink_to(user)
    (home / "runs").mkdir(exist_ok=True)
    for folder in (user, user.parent, user.parents[-1], tmp_path / "shortcut", home, home / "runs", tmp_path / "gone"):
        async with host_of(folder) as host:
            description = await host.describe()
        assert description["roots"] == []
        assert f"{folder} is not opened" in description["roots_note"]

    git(user, "init", "--quiet")
    write(user, {"notes/a.txt": "apple"})
    monkeypatch.chdir(user / "notes")
    async with host_of() as host:
        with pytest.raises(Refused, match=r"No project is open.*roots in roma\.toml"):
            await host.solve(goal="Look", files=[str(user / "notes/a.txt")])


async def test_settings_and_chains_override_it(home, project, tmp_path, monkeypatch):
    async with host_of(project) as host:
        for variable, value, readable in [
            ("ROMA_ROOTS", str(tmp_path / "users"), [str(tmp_path / "users")]),
            ("ROMA_HOST_ROOTS", "false", []),
            ("ROMA_CHAIN_DEPTH", "1", []),
        ]:
            with monkeypatch.context() as patch:
                patch.setenv(variable, value)
                assert (await host.describe())["roots"] == readable
                assert "apple" not in await use(host, "files__read", path=str(project / "src/a.txt"))


async def test_a_server_that_is_not_on_stdio_ignores_roots_and_its_own_folder(project, monkeypatch):
    monkeypatch.chdir(project)
    async with inside(list_roots_callback=naming([project])) as host:
        assert (await host.describe())["roots"] == []


async def test_hidden_and_ignored_files_are_refused_by_name(project):
    async with host_of(project) as host:
        for name, reason in CLOSED.items():
            for spelling in (name, f"{project}/{name}", f"{project.as_uri()}/{name}"):
                with pytest.raises(Refused, match=f"{reason}.*`roots`"):
                    await host.solve(goal="Look", files=[spelling])
            assert reason in await use(host, "files__read", path=name)
        for glob in ("build/*", ".config/*", ".e*", "priv*"):
            with pytest.raises(Refused):
                await host.solve(goal="Look", files=[glob])


async def test_no_tool_shows_them(home, project):
    (home / "roma.toml").write_text('verify = "off"\ntoolkits = ["files", "documents", "data", "code"]')
    async with host_of(project) as host:
        shown = [
            await use(host, "files__search", pattern="apple|qu.nce"),
            await use(host, "files__search", pattern="apple|qu.nce", path="."),
            await use(host, "documents__search", query="apple quinces"),
        ]
        assert all("src/a.txt" in text for text in shown)
        shown += [
            await use(host, "files__read", path="private.zip/inner.txt"),
            await use(host, "files__read", path="src\\local.txt"),
            await use(host, "documents__read", place=(project / "private.txt").as_uri()),
            await use(host, "data__query", sql=f"SELECT * FROM '{project}/private.csv'"),
            await use(host, "code__run", code=f"print(open('{project}/.env').read())"),
        ]
        assert not [text for text in shown if PRIVATE in text]
        listing = await use(host, "files__list")
        assert f"{project}/src/" in listing
        assert "private" not in listing
        assert "local.txt" not in await use(host, "files__list", path="src")
        for path in (".", "**/*.txt"):
            assert "Items: 3," in await use(host, "files__items", path=path)


async def test_a_folder_is_copied_without_them_and_so_is_its_refresh_at_the_command_line(project):
    async with host_of(project) as host:
        result = await host.solve(goal="Look", files=["."])
        assert await copied(host, result) == ["src/a.txt", "src/b.txt", "vendor/c.txt"]
        assert any("ignored by git" in warning for warning in result["warnings"])

        write(project, {"src/d.txt": "date"})
        elsewhere = await host.runs.rerun(Caller(), arguments.Rerun(run_id=result["run_id"], node_id="0"))
        await host.solve(run_id=elsewhere)
        again = await host.runs.rerun(Caller(any_file=True), arguments.Rerun(run_id=elsewhere, refresh=True))
        assert await copied(host, {"run_id": again}) == ["src/a.txt", "src/b.txt", "src/d.txt", "vendor/c.txt"]


async def test_a_plain_folders_gitignore_holds_and_roma_home_in_it_stays_closed(project, tmp_path, monkeypatch):
    folder = tmp_path / "papers"
    write(folder, {".gitignore": "draft.txt", "draft.txt": PRIVATE, "a.txt": "apple", "roma/mcp.txt": PRIVATE})
    monkeypatch.setenv("ROMA_HOME", str(folder / "roma"))
    async with host_of(folder) as host:
        assert await copied(host, await host.solve(goal="Look", files=["."])) == ["a.txt"]
        assert "ROMA_HOME" in await use(host, "files__read", path="roma/mcp.txt")
    assert not (folder / ".git").exists()


async def test_a_submodule_has_its_own_rules_and_a_broken_one_stays_closed(project):
    git(project / "vendor", "add", "c.txt")
    git(project / "vendor", "commit", "--quiet", "--message", "Start")
    git(project, "add", "vendor")
    write(project, {"moved/.git": "gitdir: ../nowhere", "moved/d.txt": PRIVATE})
    async with host_of(project) as host:
        assert "cherry" in await use(host, "files__read", path="vendor/c.txt")
        assert "Git could not say" in await use(host, "files__read", path="moved/d.txt")
        result = await host.solve(goal="Look", files=["."])
        assert await copied(host, result) == ["src/a.txt", "src/b.txt", "vendor/c.txt"]
        assert any("cannot be opened: moved" in warning for warning in result["warnings"])


async def test_git_runs_none_of_the_repositorys_programs(project, tmp_path):
    write(project, {".gitattributes": "* filter=mark", "src/a.txt": "apricot"})
    for setting in ("core.fsmonitor", "filter.mark.clean"):
        git(project, "config", setting, f"touch {tmp_path}/ran")
    async with host_of(project) as host:
        assert await copied(host, await host.solve(goal="Look", files=["src"])) == ["src/a.txt", "src/b.txt"]
    assert not (tmp_path / "ran").exists()


async def test_without_git_nothing_is_opened(project, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    async with host_of(project) as host:
        description = await host.describe()
    assert description["roots"] == []
    assert "Is git installed" in description["roots_note"]


async def test_the_project_can_be_the_repository_without_its_hidden_files(project):
    async with host_of(project) as host:
        assert "apple" in await use(host, "repo__read", repository=".", path="src/a.txt")
        assert "apple" in await use(host, "repo__read", repository="src", path="a.txt")
        assert "hidden" in await use(host, "repo__read", repository=".", path=".env")
        assert PRIVATE not in await use(host, "repo__search", repository=".", pattern="qu.nce")
        with pytest.raises(Refused, match="git ignores"):
            await host.solve(goal="Change", repository="build/clone")


async def test_the_planner_is_told_what_the_project_holds(project):
    async with host_of(project) as host:
        await host.plan(goal="Audit every module in src")
    (planner,) = [call.text for call in host.calls if call.role == "planner"]
    assert str(project) in planner
    assert "src/ 2" in planner
    assert "private" not in planner


async def test_a_run_keeps_its_project_elsewhere_and_lends_it_to_no_other(project):
    reading = direct("files__read", path=str(project / "src/a.txt"))
    async with host_of(project) as host:
        waiting = await host.plan(goal="Look", subtasks=[reading], combine="last")

    async with host_of(project / "vendor") as other:
        assert "apple" in (await other.decide(waiting))["answer"]
        assert "apple" not in await use(other, "files__read", **reading["arguments"])
        again = await other.rerun(run_id=waiting["run_id"], node_id="0.1")
        assert "apple" not in json.dumps(again)
        assert any("is not open here" in warning for warning in again["warnings"])

    async with host_of(project) as host:
        assert "apple" in (await host.rerun(run_id=waiting["run_id"], node_id="0.1"))["answer"]
