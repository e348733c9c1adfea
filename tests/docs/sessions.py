"""Running the `console` blocks of a page, as a reader would type them."""

import doctest
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from typer.testing import CliRunner

from roma_server.cli.commands import app

ROOT = Path(__file__).parents[2]
RUN_ID = re.compile(r"\br[0-9a-f]{16}\b")
SECONDS = re.compile(r"\b\d+\.\d s\b")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@dataclass
class Example:
    command: str
    output: str


def examples(block):
    found = []
    for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, output = entry.partition("\n")
        found.append(Example(command, output))
    return found


class Terminal:
    """`roma-mcp` runs in this process, so that it starts only once. Other commands go to the shell."""

    def __init__(self, home, monkeypatch):
        self.home = home
        self.monkeypatch = monkeypatch
        self.run_id = None

    def follow(self, *console_blocks):
        assert console_blocks
        for block in console_blocks:
            for example in examples(block):
                printed = "".join(self.run(command) for command in example.command.split(" && "))
                self.assert_shown(example.output, printed)

    def run(self, command):
        program, *arguments = shlex.split(command)
        if program == "cd":
            self.monkeypatch.chdir(*arguments)
            return ""
        if program == "export":
            self.monkeypatch.setenv(*arguments[0].split("="))
            return ""
        if program in ("roma-mcp", "scripts/run"):
            return self._run_ours(arguments)
        without_settings = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(command, shell=True, encoding="utf-8-sig", env=without_settings)

    def _run_ours(self, arguments):
        arguments = [self.run_id if word == "RUN" else word for word in arguments]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code in (0, 4), result.output  # 4 is a wait for approval.
        if ids := RUN_ID.findall(result.output):
            self.run_id = ids[-1]
        return result.output

    def as_in_a_page(self, printed):
        return RUN_ID.sub("RUN", printed).replace(str(self.home), "ROMA_HOME")

    def assert_shown(self, shown, printed):
        """`...` in the page stands for any text. Times and line breaks may differ."""
        printed = self.as_in_a_page(printed)
        expected = SECONDS.sub("...", shown)
        options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        is_same = doctest.OutputChecker().check_output(expected, printed, options)
        assert is_same, f"The page shows:\n{shown}\nBut the output is:\n{printed}"
