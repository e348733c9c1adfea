"""`roma-mcp login`. The OAuth flow itself is tested with the MCP client."""

from typer.testing import CliRunner

from roma_server.cli.commands import app
from roma_toolkits import mcp_client as servers
from tests.harness import cli


def test_the_address_is_shown_and_success_is_told(home, monkeypatch):
    async def login(folder, name, show):
        show(f"Open {name} for {folder}")

    monkeypatch.setattr(servers, "login", login)
    result = CliRunner().invoke(app, ["login", "notes"])
    assert (result.exit_code, result.stdout) == (0, "Logged in to notes.\n")
    assert result.stderr == f"Open notes for {home.resolve()}\n"


def test_a_server_that_is_not_listed_is_refused_with_those_that_are(home):
    (home / "mcp.json").write_text('{"mcpServers": {"git": {"command": "x"}}}')
    ran = cli(home, "login", "notes")
    assert ran.returncode == 1 and "no server 'notes' (it has: git)" in ran.stderr
