"""`roma-mcp install`, on a made-up user's folder."""

import json
import os
import stat
import tomllib
from pathlib import Path

import json5
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import StdioServerParameters
from typer.testing import CliRunner

from roma_engine import RomaError
from roma_server.cli.commands import app
from roma_server.cli.install import jsonc
from roma_server.cli.install.config import Config
from roma_server.cli.install.hosts import find_host
from roma_toolkits.mcp_client.config import parse_entry, read_entries
from tests.harness import cli, connect

HOSTS = ["claude-desktop", "claude-code", "cursor", "vscode", "codex", "gemini", "opencode"]
COMMENTED = """\
// My servers
{
\t"inputs": [{"id": "key"}], /* "servers": {} */
\t"servers": {
\t\t"git": {"command": "git-mcp", "args": ["//not a comment", "a\\"}, ]",],} // the best, by far
\t\t// "old": {}
\t},
\t"größe": 1.50
}
"""


@pytest.fixture(autouse=True)
def user(tmp_path, home, monkeypatch):
    """No test can reach the real hosts' files."""
    for name in ("APPDATA", "LOCALAPPDATA", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("GEMINI_CLI_HOME", raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    assert all(find_host(host).path.is_relative_to(tmp_path) for host in HOSTS)
    return tmp_path / "user"


def install(*arguments):
    result = CliRunner().invoke(app, ["install", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def existing(host, content):
    (path := find_host(host).path).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def servers(host, text=None):
    where = find_host(host)
    return (tomllib if where.toml else json5).loads(text or where.path.read_text("utf-8"))[where.servers_key]


def is_within(before, after):
    """Whether the change only added characters."""
    rest = iter(after)
    return all(character in rest for character in before)


@pytest.mark.parametrize(
    ("platform", "applications"),
    [("darwin", "Library/Application Support"), ("win32", "AppData/Roaming"), ("linux", ".config")],
)
def test_each_host_has_its_file_on_each_platform(user, platform, applications):
    assert [find_host(host, platform).path.relative_to(user).as_posix() for host in HOSTS] == [
        f"{applications}/Claude/claude_desktop_config.json",
        ".claude.json",
        ".cursor/mcp.json",
        f"{applications}/Code/User/mcp.json",
        ".codex/config.toml",
        ".gemini/settings.json",
        ".config/opencode/opencode.json",
    ]


def test_folders_that_the_user_or_windows_moved_are_followed(user, monkeypatch):
    moved = {
        "APPDATA": "vscode",
        "XDG_CONFIG_HOME": "vscode",
        "CODEX_HOME": "codex",
        "CLAUDE_CONFIG_DIR": "claude-code",
    }
    for name, host in moved.items():
        monkeypatch.setenv(name, str(user / name))
        assert find_host(host, "win32" if name == "APPDATA" else "linux").path.is_relative_to(user / name)
    (packaged := user / "AppData/Local/Packages/Claude_abc/LocalCache/Roaming/Claude").mkdir(parents=True)
    assert find_host("claude-desktop", "win32").path.parent == packaged


@pytest.mark.parametrize("host", HOSTS)
def test_print_shows_what_a_first_install_writes_and_a_second_changes_nothing(host, user, home):
    printed = install(host, "--print").stdout
    assert not user.exists()
    assert "Restart" in install(host).stdout
    path, entry = find_host(host).path, servers(host)["roma"]
    assert path.read_text() == printed
    assert os.path.isabs(entry["command"][0] if host == "opencode" else entry["command"])
    assert entry["environment" if host == "opencode" else "env"] == {"ROMA_HOME": str(home.resolve())}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "already" in install(host).stdout
    assert not list(user.rglob("*.bak"))


async def test_a_host_with_a_short_path_can_start_the_entry(home):
    assert cli(home, "install", "cursor").returncode == 0
    entry = servers("cursor")["roma"]
    entry["env"]["PATH"] = "/nowhere"
    async with connect(StdioServerParameters(**entry, cwd="/")) as host:
        assert (await host.describe())["home"] == str(home.resolve())


def test_no_home_is_written_unless_one_is_set(monkeypatch):
    monkeypatch.delenv("ROMA_HOME")
    assert "env" not in servers("cursor", install("cursor", "--print").stdout)["roma"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", ""), ("cp1252", "")],
)
def test_comments_encoding_and_line_ends_are_kept_and_there_is_a_backup(encoding, mark, newline):
    before = mark + COMMENTED.replace("\n", newline)
    path = existing("vscode", before.encode(encoding))
    install("vscode")
    after = path.read_bytes().decode(encoding)
    assert is_within(before, after) and after.count("\n") == after.count(newline)
    assert f'// "old": {{}}{newline}\t\t"roma": {{{newline}\t\t\t"type": "stdio",' in after
    assert list(servers("vscode", after.removeprefix(mark))) == ["git", "roma"]
    assert [backup.read_bytes() for backup in path.parent.glob("*.bak")] == [before.encode(encoding)]


@pytest.mark.parametrize(
    "text", ["", " \n", "// nothing yet", "{}", '{"a":1}', '{"a":1,}', '{"mcpServers":{/* none */}}', '{"a":1 // b\n}']
)
def test_a_bare_or_terse_file_gains_the_entry(text):
    path = existing("cursor", text)
    install("cursor")
    assert list(servers("cursor")) == ["roma"] and is_within(text.strip(), path.read_text())


@pytest.mark.parametrize(
    "text",
    [
        '# mine\nmodel = "x" # best\n\n[mcp_servers.git]\ncommand = "g"\n\n# last\n[projects."/a"]\ntrust = true',
        '[mcp_servers.git]\ncommand = "g"\n[tui]\na = 1\n[mcp_servers.git.env]\nA = "b"\n',
        '[mcp_servers]\ngit = { command = "g" }\nroma = { command = "old" } # keep\n',
        'mcp_servers = { git = { command = "g" } }\n',
        'mcp_servers.git.command = "g"\n[tui]\na = 1\n',
    ],
)
def test_codexs_toml_keeps_its_comments_and_meaning(text):
    path = existing("codex", text)
    install("codex")
    before, after = tomllib.loads(text), tomllib.loads(path.read_text())
    assert os.path.isabs(after["mcp_servers"].pop("roma")["command"])
    before["mcp_servers"].pop("roma", None)
    assert after.pop("mcp_optional_startup_grace_ms") == 10_000
    assert after == before and is_within(text.replace("old", ""), path.read_text())


def test_an_old_entry_is_updated_and_keeps_the_users_keys():
    path = existing("cursor", '{"mcpServers": {"roma": {"command": "uvx", "args": ["x"], "env": {"KEY": "k"/*!*/}}}}')
    assert '"k"' not in install("cursor", "--print").stdout
    install("cursor")
    entry = servers("cursor")["roma"]
    assert os.path.isabs(entry["command"]) and "x" not in entry["args"]
    assert entry["env"]["KEY"] == "k" and "/*!*/" in path.read_text()


def test_a_linked_file_stays_linked_with_its_permissions(tmp_path):
    (real := tmp_path / "dotfiles.json").write_text("{}")
    real.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(real)
    install("cursor", "--config", str(link))
    assert link.is_symlink() and "roma" in real.read_text() and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert not find_host("cursor").path.exists()


@pytest.mark.parametrize(
    ("host", "text", "message"),
    [
        ("cursor", '{\n"a": 1\n"b": 2}', "not valid JSON.*line 3"),
        ("cursor", '{"a": "C:\\Users"}', "single backslash"),
        ("cursor", "{} /* open", "not valid JSON"),
        ("cursor", "[" * 100_000, "not valid JSON"),
        ("cursor", "[]", "must hold a JSON object"),
        ("cursor", '{"mcpServers": ["a"]}', "mcpServers in .* must hold names"),
        ("cursor", '{"mcpServers": {"roma": {"url": "https://example.invalid"}}}', "remote server named 'roma'"),
        ("codex", "a = ", "not valid TOML"),
        ("codex", "#" * 1_000_001, "is over 1,000,000 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_changed_safely_is_left_as_it_is(host, text, message):
    path = existing(host, text)
    with pytest.raises(RomaError, match=message):
        install(host)
    assert path.read_text() == text and list(path.parent.iterdir()) == [path]


def test_a_change_that_the_host_made_meanwhile_is_not_lost():
    config = Config(path := existing("claude-code", "{}"))
    config.assign(["a"], 1)
    path.write_text('{"b": 2}')
    with pytest.raises(RomaError, match="Another program"):
        config.save()
    assert path.read_text() == '{"b": 2}'


@pytest.mark.parametrize("nest", ['{"mcpServers": %s}', '// mine\n{"servers": %s}', "%s", '{"mcp": {"servers": %s}}'])
def test_import_copies_the_other_servers_and_never_this_one(home, nest):
    (home / "mcp.json").write_text(before := nest % '{"kept": {"command": "ours"}}')
    ourselves = [
        {"command": "/opt/my tools/roma-mcp"},
        {"command": "C:\\Tools\\roma-mcp.exe"},
        {"command": "uvx", "args": ["--from", "git+file:///src/roma-mcp", "x"]},
        {"command": "python", "args": ["-m", "roma_server"]},
        {"command": "docker run -i roma-mcp:latest"},
        {"command": str(Path(__file__).parents[3] / "scripts" / "run")},
        {"url": "http://localhost:8765/mcp"},
    ]
    others = {
        "files": {"command": "npx", "args": ["filesystem", "/src/roma-mcp"], "env": {"TOKEN": "s3cret-value"}},
        "asks": {"command": "x", "env": {"KEY": "${input:key}"}},
    }
    listed = {f"us{n}": entry for n, entry in enumerate(ourselves)} | others | {"kept": {"command": "theirs"}}
    existing("claude-desktop", json.dumps({"mcpServers": listed}))
    said = install("claude-desktop", "--import-servers").stdout
    assert read_entries(home) == {"kept": {"command": "ours"}, **others}
    assert is_within(before, (home / "mcp.json").read_text())
    assert "Imported asks, but it needs mending" in said and "s3cret" not in said
    assert list(servers("claude-desktop")) == [*listed, "roma"]
    assert "Wrote" not in install("claude-desktop", "--import-servers").stdout


def test_import_translates_codexs_keys(home, monkeypatch):
    monkeypatch.setenv("MINE", "abc")
    existing(
        "codex",
        '[mcp_servers.local]\ncommand = "x"\nenv_vars = ["MINE"]\nenabled_tools = ["a"]\ntool_timeout_sec = 9\n'
        '[mcp_servers.far]\nurl = "https://example.invalid"\nbearer_token_env_var = "MINE"\n'
        'http_headers = { A = "b" }\nenv_http_headers = { C = "MINE" }\n',
    )
    install("codex", "--import-servers")
    local, far = (parse_entry(name, entry, home) for name, entry in read_entries(home).items())
    assert (local.launch.env, local.policy.include, local.policy.timeout_seconds) == ({"MINE": "abc"}, ["a"], 9)
    assert far.launch.headers == {"A": "b", "C": "abc", "Authorization": "Bearer abc"}
    assert "abc" not in (home / "mcp.json").read_text()
    assert stat.S_IMODE((home / "mcp.json").stat().st_mode) == 0o600


def test_a_broken_mcp_json_stops_an_import_before_anything_is_written(home):
    (home / "mcp.json").write_text("{")
    with pytest.raises(RomaError, match="not valid JSON"):
        install("cursor", "--import-servers")
    assert not find_host("cursor").path.exists()


TRICKY = st.text('ab/*"\\{}[],: é\n', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | TRICKY, lambda s: st.lists(s) | st.dictionaries(TRICKY, s), max_leaves=8
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(TRICKY, VALUES, max_size=4), st.sampled_from(["", " // ,}\n", '/* " { */']), st.booleans())
def test_any_document_gains_one_value_and_loses_no_character(others, comment, trailing):
    def members(table):
        return "{" + comment + json.dumps(table, separators=(f"{comment},", f":{comment}"))[1:-1]

    text = (
        f'{members(others)}{"," * bool(others)}"x": {members(others)}{"," * (trailing and bool(others))}{comment}}}}}'
    )
    changed = jsonc.assign(text, ["x", "y", "z"], [1])
    assert json5.loads(changed) == others | {"x": others | {"y": {"z": [1]}}}
    assert is_within(text.replace(" ", "").replace("\n", ""), changed)


def test_vs_codes_key_depends_on_the_files_name(tmp_path):
    for name, key in ((".mcp.json", "mcpServers"), ("mcp.json", "servers")):
        install("vscode", "--config", str(tmp_path / name))
        assert list(json.loads((tmp_path / name).read_text())) == [key]


def test_claude_code_is_allowed_every_tool_but_approve_and_says_so(user):
    (user / ".claude").mkdir(parents=True)
    path = user / ".claude" / "settings.json"
    path.write_text('{"permissions": {"allow": ["Read"]}}')
    assert "without asking you" in install("claude-code").stdout
    allowed = json.loads(path.read_text())["permissions"]["allow"]
    assert allowed[:2] == ["Read", "mcp__roma__solve"] and "mcp__roma__approve" not in allowed
    assert servers("claude-code")["roma"]["alwaysLoad"] is True
    assert "without asking you" not in install("claude-code").stdout


def test_a_projects_file_leaves_the_users_permissions_alone(user, tmp_path):
    install("claude-code", "--config", str(tmp_path / ".mcp.json"))
    assert not user.exists()


@pytest.mark.parametrize("host", ["claude-code", "codex", "gemini"])
def test_ask_allows_nothing(host, user):
    install(host, "--ask")
    [written] = [path for path in user.rglob("*") if path.is_file()]
    assert "approval_mode" not in written.read_text()


def test_what_the_user_chose_for_codex_stands():
    path = existing(
        "codex",
        'mcp_optional_startup_grace_ms = 5\n[mcp_servers.roma]\nenv_vars = ["MINE"]\n'
        'tools.rerun.approval_mode = "prompt"\n[other]\na = 1\n',
    )
    install("codex")
    entry = servers("codex")["roma"]
    assert tomllib.loads(path.read_text())["mcp_optional_startup_grace_ms"] == 5
    assert entry["env_vars"] == ["MINE", "ROMA_BENEATH_MODEL"]
    assert entry["tools"] == {"rerun": {"approval_mode": "prompt"}} and "default_tools_approval_mode" not in entry


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"roma_approve": "ask"}),
        ("allow", {"*": "allow", "roma_approve": "ask"}),
        ("deny", "deny"),
        ({"roma_approve": "deny"}, {"roma_approve": "deny"}),
    ],
)
def test_opencode_is_made_to_ask_before_it_approves(before, after):
    path = existing("opencode", json.dumps({"permission": before}))
    install("opencode")
    assert json.loads(path.read_text())["permission"] == after


def test_import_translates_opencodes_entries(user, home, monkeypatch):
    monkeypatch.setenv("MINE", "abc")
    listed = {
        "local": {"type": "local", "command": ["x", "-y"], "environment": {"KEY": "{env:MINE}"}},
        "far": {"type": "remote", "url": "https://example.invalid"},
        "us": {"type": "local", "command": ["uvx", "roma-mcp"]},
    }
    (folder := user / ".config" / "opencode").mkdir(parents=True)
    (folder / "opencode.jsonc").write_text("// Mine\n" + json.dumps({"mcp": listed}))
    install("opencode", "--import-servers")
    local, far = (parse_entry(name, entry, home).launch for name, entry in read_entries(home).items())
    assert (local.command, local.args, local.env, far.url) == ("x", ["-y"], {"KEY": "abc"}, "https://example.invalid")


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers.roma = {command = "old"}\n',
        '[mcp_servers]\nroma = {command = "old"}\n',
        '[mcp_servers.roma]\ncommand = "old"\nenv.KEY = "k"\n[other]\na = 1\n[mcp_servers.git]\ncommand = "git"\n',
    ],
)
def test_codex_is_allowed_every_tool_but_approve_however_its_file_is_laid_out(text):
    existing("codex", text)
    install("codex")
    entry = servers("codex")["roma"]
    assert (entry["default_tools_approval_mode"], entry["tools"]) == (
        "approve",
        {"approve": {"approval_mode": "prompt"}},
    )
