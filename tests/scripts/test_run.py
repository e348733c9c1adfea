"""scripts/run with the real pip and uv, in a checkout of a stand-in project."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.outside import program

ROOT = Path(__file__).parents[2]
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Checkout:
    """A folder with the real scripts, on a machine whose PATH has only the tools named and a few of POSIX's."""

    def __init__(self, folder, **tools):
        self.root, self.bin = folder / "my chëckout", folder / "bin"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        shutil.copy(Path(__file__).with_name("backend.py"), self.root)
        (self.root / "pyproject.toml").write_text(PROJECT)
        (self.root / "constraints.txt").touch()
        self.bin.mkdir()
        for name in ("cat", "cksum", "dirname", "readlink", "realpath"):
            (self.bin / name).symlink_to(shutil.which(name))
        for name, command in tools.items():
            (self.bin / name).write_text(f'#!/bin/sh\n{command} "$@"\n')
            (self.bin / name).chmod(0o755)
        self.env = {"PATH": str(self.bin), "HOME": str(folder), "PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}

    def start(self, *arguments, script=None, cwd="/"):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [script or self.root / "scripts" / "run", *arguments]
        return subprocess.Popen(command, env=self.env, cwd=cwd, text=True, start_new_session=True, **pipes)

    def run(self, **options):
        """What the script said on stderr, once it has shown that the program got everything else untouched."""
        return finish(self.start("a b", "", "*", **options), ["a b", "", "*"], options.get("cwd", "/"))

    def start_and_hold(self):
        (self.root / "hold").touch()
        process = self.start()
        while not (self.root / "builds").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        return process


def finish(process, arguments=(), cwd="/"):
    output, errors = process.communicate("from the host\n", timeout=150)
    assert process.returncode == 0, errors
    assert json.loads(output) == [list(arguments), str(cwd), "from the host\n"]
    return errors


@pytest.fixture(scope="module")
def uv():
    """The program itself: a version manager's shim would not work in another HOME."""
    asked = [program("uv"), "run", "--no-project", "--isolated", "python", "-c", "import os; print(os.environ['UV'])"]
    return f'exec "{subprocess.check_output(asked, text=True).strip()}"'


@pytest.fixture
def checkout(tmp_path, uv):
    return Checkout(tmp_path, python3=f'exec "{sys.executable}"', uv=uv)


def test_python_and_pip_are_enough(tmp_path):
    checkout = Checkout(tmp_path, python3=f'exec "{sys.executable}"', uv="false")
    assert "Installing" in checkout.run()
    assert [path.read_text() for path in checkout.root.glob(".venv/**/stand_in*/INSTALLER")] == ["pip\n"]
    assert checkout.run() == ""


TOO_OLD = dict.fromkeys(["python3", "python", *(f"python3.{minor}" for minor in range(11, 15))], "false")


def test_uv_is_enough(tmp_path, uv):
    checkout = Checkout(tmp_path, **TOO_OLD, uv=f'PATH="{Path(sys.executable).resolve().parent}" {uv}')
    assert "Installing" in checkout.run()
    assert checkout.run() == ""


def test_with_neither_it_says_what_to_install(tmp_path):
    process = Checkout(tmp_path, **TOO_OLD, uv="false").start()
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (1, "")
    assert "needs Python 3.11 or later, or uv" in errors


def test_it_starts_through_a_link_and_by_the_entry_in_mcp_json(checkout, tmp_path):
    (link := tmp_path / "roma").symlink_to(Path(checkout.root.name, "scripts", "run"))
    checkout.run(script=link)
    entry = json.loads((ROOT / "mcp.json").read_text())["mcpServers"]["roma"]
    assert checkout.run(script=entry["command"], cwd=checkout.root.resolve()) == ""


def test_it_installs_again_only_after_a_change_and_keeps_what_the_user_added(checkout):
    checkout.run()
    (added := checkout.root / ".venv" / "lib" / "added").touch()
    for name in ("pyproject.toml", "constraints.txt"):
        (checkout.root / name).touch()
        assert checkout.run() == ""
        with (checkout.root / name).open("a") as file:
            file.write("# changed\n")
        assert "Installing" in checkout.run()
    assert added.exists()


def test_it_mends_a_moved_checkout_and_a_lost_python(checkout, tmp_path):
    checkout.run()
    checkout.root = checkout.root.rename(tmp_path / "elsewhere")
    assert "Installing" in checkout.run()
    (checkout.root / ".venv" / "bin" / "python").unlink()
    assert "Installing" in checkout.run()


def test_an_interrupted_install_is_begun_afresh(checkout):
    process = checkout.start_and_hold()
    (half_written := checkout.root / ".venv" / "lib" / "half").touch()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    (checkout.root / "hold").unlink()
    assert "Installing" in checkout.run()
    assert not half_written.exists()


def test_a_failed_install_says_why_and_is_tried_again(checkout):
    (checkout.root / "fail").touch()
    process = checkout.start()
    output, errors = process.communicate(timeout=150)
    assert (process.returncode, output) == (1, "")
    assert "told to fail" in errors and "run the same command again" in errors
    (checkout.root / "fail").unlink()
    checkout.run()


def test_of_two_first_starts_one_installs_and_both_run(checkout):
    first, second = checkout.start_and_hold(), checkout.start()
    assert "Waiting" in second.stderr.readline()
    (checkout.root / "hold").unlink()
    assert "Installing" in finish(first)
    assert "Installing" not in finish(second)


def test_every_dependency_has_a_pin_within_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if line[:1].isalnum()]
    extras = [text for texts in project["optional-dependencies"].values() for text in texts]
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        versions = [str(pin.specifier)[2:] for pin in pins if pin.name == canonicalize_name(wanted.name)]
        fits = versions and all(wanted.specifier.contains(version, prereleases=True) for version in versions)
        assert fits or wanted.name == project["name"], f"{wanted} is pinned to {versions}. Run scripts/pin."
