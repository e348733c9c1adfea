"""Jobs on a repository: the repository, plans, and a model that makes the calls it is told to."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from roma_engine import Call, Reply

PYTHON = shlex.quote(sys.executable)
_WITHOUT_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | _WITHOUT_SETTINGS, capture_output=True, text=True, check=True
    ).stdout


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def repository(home, files, settings=""):
    """A repository in the roots, with these files committed."""
    folder = home.parent / "project"
    folder.mkdir()
    write(folder, files)
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message", "Start")
    (home / "roma.toml").write_text(f"roots = [{json.dumps(str(folder))}]\n{settings}")
    return folder


def everything(folder):
    """Each file with its content and time, .git's too."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def leaf(name, *depends_on):
    return {"id": name, "goal": name, "atomic": True, "depends_on": list(depends_on)}


def call(name, tool, *depends_on, **arguments):
    return {**leaf(name, *depends_on), "executors": [f"repo__{tool}"], "arguments": arguments}


def each_file(glob):
    return [
        {"id": "files", "goal": "List", "executors": ["files__items"], "arguments": {"path": glob}},
        {"id": "edit", "goal": "Change {item.path}", "for_each": "files", "executors": ["repo"]},
    ]


def edit(path, old, new):
    return "repo__edit", {"path": path, "old": old, "new": new}


def editing(calls_for):
    """A script whose executors make the calls that `calls_for(call)` lists, and then reply with their outputs."""

    def script(asked):
        if asked.role != "executor":
            return None
        if len([message for message in asked.request.messages if message.role == "assistant"]):
            return "\n".join(asked.tool_outputs) or "Done."
        calls = calls_for(asked)
        if not calls:
            return "Nothing to do."
        return Reply(
            calls=[Call(id=f"c{n}", name=name, arguments=arguments) for n, (name, arguments) in enumerate(calls)]
        )

    return script


def first_turns(calls):
    """The task of each executor's conversation."""
    started = [asked for asked in calls if not any(message.role == "assistant" for message in asked.request.messages)]
    return [asked.task for asked in started if asked.role == "executor"]


async def approve_all(host, result, **arguments):
    """The final result, and the approvals on the way."""
    approvals = []
    while result["status"] == "needs_approval":
        approvals.append(result["approvals"][0])
        result = await host.decide(result, **arguments)
    return result, approvals


def patch_of(result):
    [path] = [artifact["path"] for artifact in result["artifacts"] if artifact["name"] == "changes.patch"]
    return Path(path)
