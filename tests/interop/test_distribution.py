"""The project as users get it, far from the checkout: as a wheel, from a git URL, and as a bundle."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from zipfile import ZipFile

import pytest
from mcp import StdioServerParameters

from tests.harness import connect, environment
from tests.outside import program
from tests.provider import provider, splitting

ROOT = Path(__file__).parents[2]
PACKAGES = ("engine", "toolkits", "server")
SCRIPT = splitting("Compare", "a", "b")

pytestmark = pytest.mark.timeout(600)  # With a cold cache, every dependency is downloaded.


def run(*command, **options):
    ran = subprocess.run(command, capture_output=True, text=True, timeout=500, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def installed(folder, requirement):
    """The command, in a new environment that has none of the extras."""
    run(program("uv"), "venv", folder, cwd=ROOT)
    run(program("uv"), "pip", "install", "--python", folder, "--constraint", "constraints.txt", requirement, cwd=ROOT)
    return folder / "bin" / "roma-mcp"


async def assert_solves(command, *arguments, env):
    server = StdioServerParameters(command=str(command), args=list(arguments), env=env, cwd="/")
    async with connect(server) as host:
        result = await host.play(await host.solve(goal="Compare", wait_seconds=150), SCRIPT)
        assert (result["status"], result["answer"]) == ("completed", "result of Compare")
        assert list(await host.nodes(result)) == ["0", "0.1", "0.2"]
        return await host.describe()


async def test_from_a_wheel_it_solves_a_goal_with_a_provider(home, tmp_path):
    run(program("uv"), "build", "--out-dir", tmp_path, ROOT)  # The wheel is made from the source archive.
    [wheel] = tmp_path.glob("*.whl")
    sources = {
        path.relative_to(ROOT / folder).as_posix()
        for folder in PACKAGES
        for path in (ROOT / folder).glob("roma_*/**/*")
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith(".")
    }
    with ZipFile(wheel) as archive:
        assert sources <= set(archive.namelist())
    command = installed(tmp_path / "venv", wheel)
    assert json.loads(run(command, "doctor", "--json", env=environment(home), cwd="/"))["ok"]
    with provider(SCRIPT) as service:
        (home / "roma.toml").write_text(service.settings())
        await assert_solves(command, env={"ROMA_HOME": str(home)})
    assert service.calls


async def test_from_a_git_url_it_solves_a_goal_with_the_host(home, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in (*PACKAGES, "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        (shutil.copytree if name in PACKAGES else shutil.copy)(ROOT / name, source / name)
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit --message test"):
        run(program("git"), *words.split(), cwd=source, env=env)
    command = installed(tmp_path / "venv", f"roma-mcp @ git+{source.as_uri()}")
    shutil.rmtree(source)
    await assert_solves(command, env={"ROMA_HOME": str(home)})


async def test_the_bundle_is_valid_and_solves_a_goal_when_started_as_its_manifest_says(home, tmp_path):
    mcpb, _ = program("mcpb"), program("uv")
    bundle = run(ROOT / "scripts" / "bundle", "out", cwd=tmp_path).strip()
    run(mcpb, "unpack", bundle, folder := tmp_path / "Claude Extensions")
    run(mcpb, "validate", folder / "manifest.json")
    launch = json.loads((folder / "manifest.json").read_text())["server"]["mcp_config"]
    arguments = [argument.replace("${__dirname}", str(folder)) for argument in launch["args"]]
    # The user chose a folder. Of the other fields, one arrives empty and two as their placeholders.
    filled = {"${user_config.folder}": str(tmp_path), "${user_config.api_key}": ""}
    env = environment(home, **{name: filled.get(value, value) for name, value in launch["env"].items()})
    run(launch["command"], *arguments, "--version", env=env)
    description = await assert_solves(launch["command"], *arguments, env=env)
    assert description["roots"] == [str(tmp_path.resolve())]
    assert Path(bundle).name == f"roma-mcp-{description['version']}.mcpb"
