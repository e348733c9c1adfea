"""The commands of the README and the guides, taken from the pages, give the output that the pages show."""

import json
import shutil
from functools import partial

import anyio
import docx
import pytest
from mcp import StdioServerParameters

from roma_server import app
from tests.docs import models
from tests.docs.sessions import ROOT, Terminal, blocks
from tests.harness import COMMAND, connect, environment, scripted
from tests.workers import Worker


@pytest.fixture
def terminal(home, tmp_path, monkeypatch):
    """In a copy of the examples."""
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    return Terminal(home, monkeypatch)


@pytest.fixture
def use_model(monkeypatch):
    """Makes a script the model, and returns the list that will hold its calls."""

    def use(script):
        calls = []
        monkeypatch.setattr(app, "open_runs", partial(app.open_runs, model=scripted(script, calls)))
        return calls

    return use


def test_the_readme(terminal, use_model):
    use_model(models.extract_terms)
    terminal.run("cd ..")
    terminal.follow(*blocks("README.md", "console"))


def test_a_folder_to_a_table(terminal, use_model):
    calls = use_model(models.extract_terms)
    terminal.follow(*blocks("docs/guides/table.md", "console"))
    assert len([call for call in calls if call.role == "executor" and "Brightmop" in call.text]) == 1


def test_a_change_to_a_repository(terminal, use_model):
    use_model(models.add_timeouts)
    terminal.follow(*blocks("docs/guides/change.md", "console"))


def test_a_cited_report(terminal, use_model):
    use_model(models.research_renewals)
    terminal.follow(*blocks("docs/guides/report.md", "console"))
    text = "\n".join(paragraph.text for paragraph in docx.Document("renewals.docx").paragraphs)
    assert "180 days" in text
    assert "printers.txt" in text


def test_an_audit_from_an_ide(terminal, home, tmp_path, monkeypatch):
    page = "docs/guides/audit.md"
    setting_up, exporting = blocks(page, "console")
    [arguments] = blocks(page, "json")
    shown_next, shown_answer = blocks(page, "text")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))  # So that `install` writes only there.

    async def be_the_agent():
        server = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], env=environment(home))
        async with connect(server) as host:
            started = await host.solve(**json.loads(arguments))
            terminal.assert_shown(shown_next, started["next"])
            terminal.run_id = started["run_id"]
            await Worker(host, terminal.run_id, models.audit_timeouts).until_told_to_stop()
            return await host.solve(run_id=terminal.run_id)

    terminal.follow(setting_up)
    result = anyio.run(be_the_agent)
    assert result["status"] == "completed"
    terminal.assert_shown(shown_answer, result["answer"])
    terminal.follow(exporting)
