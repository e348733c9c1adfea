"""Setting up the scripted agent as `coder`, and reading what it was sent."""

import json
import sys
from pathlib import Path

from tests.toolkits.scripted.support import is_running, until

SCRIPT = Path(__file__).with_name("scripted_agent.py")


class Coder:
    def __init__(self, home):
        self.home = home
        self.log = home.parent / "agent.log"
        self.log.touch()

    def settings(self, *faults, more=""):
        command = [sys.executable, "-I", "-S", str(SCRIPT), str(self.log), *faults]
        return f'verify = "off"\n[agents.coder]\ncommand = {json.dumps(command)}\n{more}\n'

    def set_up(self, *faults, more=""):
        (self.home / "roma.toml").write_text(self.settings(*faults, more=more))

    def logged(self, key):
        entries = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [entry[key] for entry in entries if key in entry]

    async def leaves_nothing(self):
        await until(lambda: not any(is_running(pid) for pids in self.logged("pids") for pid in pids))
        await until(lambda: not any(Path(folder).exists() for folder in self.logged("folder")))


def task(program, name="a", **fields):
    return {"id": name, "goal": program, "executors": ["coder"], **fields}


def job(program, **arguments):
    return {"goal": "Go", "subtasks": [task(program)], "combine": "last", **arguments}
