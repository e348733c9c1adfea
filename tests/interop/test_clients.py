"""Clients that share no code with the server: the Inspector, and version 1 of the Python SDK."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.harness import COMMAND, environment, http_server
from tests.outside import program

TOOLS = {"solve", "plan", "approve", "respond", "work", "get_trace", "cancel", "rerun", "describe"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    program("mcp-inspector")
    with http_server(tmp_path_factory.mktemp("home")) as server:
        yield f"{server.url}/mcp"


def output_of(home, *command):
    env = environment(home, HOME=str(home))  # The Inspector keeps files in the user's folder.
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads(ran.stdout)


def inspector(home, *arguments):
    options = "--format", "json", "--connect-timeout", "60000"
    return output_of(home, program("mcp-inspector"), "--cli", *arguments, *options)["result"]


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_the_inspector_solves_a_goal_over_http(home, url, era):
    def call(tool, **arguments):
        options = "--method", "tools/call", "--tool-name", tool, "--tool-args-json", json.dumps(arguments)
        return inspector(home, url, "--protocol-era", era, *options)["structuredContent"]

    result = call("solve", goal="Name a fruit", max_depth=0)
    for text in ("A pear.", '{"ok": true}'):
        result = call("respond", run_id=result["run_id"], answers=[{"id": result["requests"][0]["id"], "text": text}])
    assert (result["status"], result["answer"], result["verified"]) == ("completed", "A pear.", True)


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_the_inspector_finds_the_schemas_portable_over_stdio(home, tmp_path, era):
    entry = {"command": COMMAND[0], "args": COMMAND[1:], "env": {"ROMA_HOME": str(home)}}
    (config := tmp_path / "hosts.json").write_text(json.dumps({"mcpServers": {"roma": entry}}))
    options = "--protocol-era", era, "--method", "tools/list", "--strict"
    assert {
        tool["name"] for tool in inspector(home, "--config", config, "--server", "roma", *options)["tools"]
    } >= TOOLS


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_first_python_sdk_plans_approves_and_solves(home, url, transport):
    script = Path(__file__).with_name("mcp1_host.py")
    seen = output_of(home, program("python-with-mcp1"), script, *(COMMAND if transport == "stdio" else [url]))
    assert seen["sdk"].startswith("1.")
    assert set(seen["tools"]) >= TOOLS
    assert seen["statuses"][:2] == ["needs_input", "needs_approval"]
    assert seen["progress"]
    assert (seen["result"]["status"], seen["result"]["answer"]) == ("completed", "Zürich and 東京 are mild.")
    assert [node["goal"] for node in seen["trace"]["nodes"]] == ["Compare two climates", "Zürich", "東京"]
