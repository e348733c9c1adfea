"""The check runs in a copy that has what a real project needs, and leaves nothing."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import anyio
import pytest

from tests.repositories import PYTHON, everything, git, repository, write

FINDER = """\
import importlib.util, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "pkg":
            return importlib.util.spec_from_file_location(name, {init!r})
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("style", ["path", "finder"])
async def test_an_editable_install_in_an_ignored_venv_imports_the_changed_code(home, opened, style):
    files = {"src/pkg/__init__.py": "", "src/pkg/m.py": "value = 'old'\n", ".gitignore": ".venv/\n_version.py\n"}
    folder = repository(home, files)
    venv.create(folder / ".venv", symlinks=True)
    site = folder / sysconfig.get_path("purelib", "venv", vars={"base": ".venv"})
    if style == "path":
        write(site, {"pkg.pth": f"{folder / 'src'}\n"})
    else:
        write(
            site, {"pkg.pth": "import finder\n", "finder.py": FINDER.format(init=str(folder / "src/pkg/__init__.py"))}
        )
    program = f"#!{folder}/.venv/bin/python\nfrom pkg import m, _version\nprint(m.value)\n"
    write(folder, {".venv/bin/run-tests": program, "src/pkg/_version.py": ""})
    (folder / ".venv/bin/run-tests").chmod(0o755)
    before = everything(folder)
    async with opened(folder) as leaf:
        assert (await leaf.check("run-tests")).output == "old\n"
        await leaf.use("edit", path="src/pkg/m.py", old="old", new="new")
        assert (await leaf.check("run-tests")).output == "new\n"
        assert (await leaf.check(f"cd {folder} && .venv/bin/run-tests")).output == "new\n"
    assert everything(folder) == before


@pytest.mark.parametrize("style", ["another checkout", "plain copy"])
async def test_a_package_that_is_installed_from_elsewhere_is_imported_as_changed(home, opened, style):
    project = {"src/pkg/__init__.py": "", "src/pkg/m.py": "value = 'old'\n", "pyproject.toml": 'name = "pkg"'}
    folder = repository(home, project | {"src/dependency/__init__.py": "raise SystemExit", ".gitignore": ".venv/"})
    venv.create(folder / ".venv", symlinks=True)
    site = folder / sysconfig.get_path("purelib", "venv", vars={"base": ".venv"})
    write(site, {"dependency/__init__.py": ""})
    if style == "another checkout":
        write(home / "other", project)
        write(site, {"pkg.pth": f"{home / 'other/src'}\n"})
    else:
        write(site, {"pkg/__init__.py": "", "pkg/m.py": project["src/pkg/m.py"]})
        source = json.dumps({"url": folder.as_uri()})
        write(site / "pkg-1.dist-info", {"direct_url.json": source, "RECORD": "pkg/__init__.py,,\n"})
    async with opened(folder) as leaf:
        await leaf.use("edit", path="src/pkg/m.py", old="old", new="new")
        assert (await leaf.check("python -c 'import dependency, pkg.m; print(pkg.m.value)'")).output == "new\n"


async def test_node_modules_is_there_and_its_workspace_links_lead_to_the_changed_code(home, opened):
    folder = repository(home, {"packages/lib/index.js": "old\n", ".gitignore": "node_modules/\nlogs/\n"})
    write(folder, {"node_modules/other/index.js": "other\n", "node_modules/@us/.keep": "", "logs/run": "mine\n"})
    (folder / "node_modules/@us/lib").symlink_to("../../packages/lib")
    before = everything(folder)
    async with opened(folder) as leaf:
        await leaf.use("write", path="packages/lib/index.js", content="new\n")
        outcome = await leaf.check("cat node_modules/other/index.js node_modules/@us/lib/index.js | tee logs/run")
    assert outcome.output == "other\nnew\n"
    assert everything(folder) == before


async def test_a_submodule_is_there_and_a_folder_of_old_caches_takes_new_files(home, opened):
    folder = repository(home, {".gitignore": "__pycache__/\n*.csv\n"})
    write(folder, {"build/rules": "rules\n", "tests/unit/__pycache__/a.pyc": "", "data/a.csv": "rows\n"})
    git(folder / "build", "init", "--quiet")
    async with opened(folder) as leaf:
        await leaf.use("write", path="tests/unit/a.py", content="test\n")
        assert (await leaf.check("cat build/rules tests/unit/a.py data/a.csv")).output == "rules\ntest\nrows\n"


async def test_it_gets_no_keys_and_nothing_that_an_earlier_check_left(home, opened, monkeypatch):
    for name, value in {"SOME_SERVICE": "unlisted", "ASKED": "wanted", "ALSO_ASKED": "a-secret-value"}.items():
        monkeypatch.setenv(name, value)
    folder = repository(home, {"a": "a\n"})
    async with opened(folder, secrets=["a-secret-value"], check_variables=["ASKED", "ALSO_ASKED"]) as leaf:
        variables = (await leaf.check("env; echo spoilt > a; touch litter")).output
        assert (await leaf.check("cat a; ls")).output == "a\na\n"
    assert "ASKED=wanted" in variables
    assert not any(word in variables for word in ("unlisted", "a-secret-value", "ROMA_HOME"))


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


async def until(condition):
    with anyio.fail_after(30):
        while not condition():  # noqa: ASYNC110 - another process's end has no event
            await anyio.sleep(0.05)


DAEMON = f"{PYTHON} -c \"import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)\""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows which daemons a check has started.")
async def test_no_process_outlives_a_check_that_ends_or_runs_out_of_time(home, opened):
    async with opened(repository(home, {}), check_seconds=3) as leaf:
        ended = await leaf.check(f"sleep 600 & echo $!; {DAEMON}")
        stopped = await leaf.check("trap '' TERM; echo $$; sleep 600")
        assert ended.passed
        assert not stopped.passed
        assert "stopped after 3 seconds" in stopped.ending
        pids = [int(pid) for pid in (ended.output + stopped.output).split()]
        assert len(pids) == 3
        await until(lambda: all(map(has_ended, pids)))


OWNER = """\
import sys, anyio
from pathlib import Path
from roma_toolkits.repo.git.snapshot import take_snapshot
from roma_toolkits.repo.options import Options
from roma_toolkits.repo.repository import GitRepository
folder, home = map(Path, sys.argv[1:])
repository = GitRepository(take_snapshot(folder, home / "s", check=None, home=home), home / "s", Options(), str)
anyio.run(repository.check, {}, f"echo $$ > {home}/p; mv {home}/p {home}/pid; sleep 600")
"""


async def test_a_kill_during_the_check_leaves_no_copy_and_no_process(home):
    folder = repository(home, {"a": "a"})
    temporary = home / "tmp"
    temporary.mkdir()
    command = [sys.executable, "-c", OWNER, folder, home]
    async with await anyio.open_process(
        command, env=os.environ | {"TMPDIR": str(temporary)}, stderr=subprocess.DEVNULL
    ) as owner:
        await until((home / "pid").exists)
        assert os.listdir(temporary)
        owner.kill()
    await until(lambda: has_ended(int((home / "pid").read_text())) and not os.listdir(temporary))
