"""mcp.json as hosts write it and as people save it."""

import json
import os

import anyio
import pytest

from roma_engine import RomaError, ToolError
from roma_toolkits.mcp_client import Policy, Servers
from roma_toolkits.mcp_client.config import parse_entry, read_entries
from tests.toolkits.scripted.support import legacy

GIT = '{"git": {"command": "uvx", "args": ["mcp-server-git", "Zürich//a"]}}'
CLEAN = f'{{"mcpServers": {GIT}}}'


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        f'// C:\\Users "mine\r\n{{"inputs": [], /* VS Code */ "servers": {GIT[:-1]},}},}}\r\n'.encode(),
        f'{{"editor.tabSize": 2, "mcp": {{"servers": {GIT}}}}}'.encode(),
        GIT.encode(),
        f"{{\n\xa0\xa0{CLEAN[1:]}".encode(),
        f"/* {'long ' * 50_000} */ {CLEAN}".encode(),
    ],
    ids=lambda content: str(len(content)),
)
def test_every_spelling_reads_alike(tmp_path, content):
    (tmp_path / "mcp.json").write_bytes(content)
    assert read_entries(tmp_path) == json.loads(GIT)


@pytest.mark.parametrize("content", [None, "", " \n", "{}", '{"mcpServers": {}}', '{"mcpServers": null}'])
def test_no_servers_is_no_fault(tmp_path, content):
    if content is not None:
        (tmp_path / "mcp.json").write_text(content)
    assert Servers(tmp_path, None).toolkits({}) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"mcpServers": {\n"a": {} "b": {}}}', "line 2"),
        (b'{"mcpServers": {"a": {"command": "C:\\Users\\me"}}}', "each backslash twice"),
        (b"[]", "must look like"),
        (b'{"mcpservers": {"a": {"command": "x"}}}', "must look like"),
        (b'{"mcpServers": [{"command": "x"}]}', "must look like"),
        (b'{"mcpServers": {}, "mcpServers": {}}', "twice"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * 5_000_001, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "mcp.json").write_bytes(content)
    (toolkit,) = Servers(tmp_path, None).toolkits({"git": Policy()})
    assert toolkit.name == "mcp.json"
    with pytest.raises(ToolError, match=message):
        await toolkit.tools()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("npx", "must be an object"),
        ({}, 'either a "command" or a "url"'),
        ({"comand": "x"}, "should probably be 'command'"),
        ({"command": "x", "exlude": ["rm"]}, "should probably be 'exclude'"),
        ({"command": "x", "args": "-y z"}, "args: Input should be a valid list"),
        ({"command": "x", "max_concurrency": 0}, "max_concurrency"),
        ({"command": "${SURELY_UNSET}"}, "SURELY_UNSET is not set"),
        ({"command": "x", "env": {"KEY": "${input:key}"}}, "only an editor can fill in"),
        ({"command": "x", "envFile": "none.env"}, "does not exist"),
        ({"url": "localhost:80"}, "must start with http"),
        ({"url": "https://a.example", "type": "ws"}, "its type is 'ws'"),
        ({"url": "https://a.example", "headers": {"Key": "hunter22\nb"}}, "one line of ASCII"),
    ],
)
def test_a_broken_entry_names_cause_and_server(tmp_path, entry, message):
    with pytest.raises(RomaError, match=f"'it' in mcp.json.*{message}") as caught:
        parse_entry("it", entry, tmp_path)
    assert "hunter22" not in str(caught.value)


async def test_the_rest_work_beside_broken_and_disabled_entries(tmp_path):
    entries = {"good": legacy(autoApprove=["die"]), "bad": {}, "off": {"command": "${UNSET}", "disabled": True}}
    text = json.dumps({"mcpServers": entries | {"two": legacy(), "TWO": legacy()}})
    (tmp_path / "mcp.json").write_text(text.replace("TWO", "two"))
    async with anyio.create_task_group() as tasks:
        good, *others = Servers(tmp_path, tasks).toolkits({"off": Policy(), "god": Policy()})
        tools = await good.tools()
        await good.aclose()
    assert (tools[-1].name, tools[-1].needs_approval) == ("die", True)
    for toolkit, message in zip(others, ["'bad'", "listed twice", r"no server 'god' \(it has: good"], strict=True):
        with pytest.raises(ToolError, match=message):
            await toolkit.tools()


def test_variables_are_filled_in_once(tmp_path, monkeypatch):
    monkeypatch.setenv("A", "${B}")
    monkeypatch.setenv("EMPTY", "")
    (tmp_path / ".env").write_text("X=file\nY='also file'\n", encoding="utf-8-sig")
    args = ["${A}", "${env:A}!", "${UNSET:-a:b}", "${EMPTY:-c}", "${EMPTY}", "$A", "${userHome}", 80]
    launch = parse_entry("it", {"command": "x", "args": args, "envFile": ".env", "env": {"Y": "own"}}, tmp_path).launch
    assert launch.args == ["${B}", "${B}!", "a:b", "c", "", "$A", os.path.expanduser("~"), "80"]
    assert launch.env == {"X": "file", "Y": "own"}


@pytest.mark.parametrize("timeout", [{"timeout": 60}, {"timeout": 60_000}, {"timeout_seconds": 60, "timeout": 5}])
def test_other_hosts_keys_are_understood(tmp_path, timeout):
    written = {"serverUrl": "https://a.example", "type": "streamable-http", "disabledTools": ["rm"], **timeout}
    entry = parse_entry("it", written, tmp_path)
    assert (entry.launch.url, entry.policy.exclude, entry.policy.timeout_seconds) == ("https://a.example", ["rm"], 60)
    assert parse_entry("it", written, tmp_path, Policy(timeout_seconds=300)).policy.timeout_seconds == 300


def test_secrets_are_told_from_ordinary_values(tmp_path):
    env = {"GH_PAT": "secret-1", "MODE": "production", "KEY_FILE": "/etc/key.pem", "DB": "postgres://me:secret-2@db/x"}
    local = {"command": "x", "args": ["--api-key", "secret-3", "--token=secret-4", "--repo", "project"], "env": env}
    assert sorted(parse_entry("it", local, tmp_path).secrets) == [f"secret-{n}" for n in (1, 2, 3, 4)]
    remote = {"url": "https://a.example?apiKey=secret-1&team=everyone", "headers": {"Authorization": "Bearer secret-2"}}
    assert sorted(parse_entry("it", remote, tmp_path).secrets) == ["Bearer secret-2", "secret-1", "secret-2"]
