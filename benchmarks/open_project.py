"""What it costs to ask git which of the open project's files are ignored."""

import os
import tempfile
from pathlib import Path

from roma_toolkits.paths import PathGuard
from roma_toolkits.project import Project
from tests.repositories import git, write

FILES = 20_000
READS = 20


def cpu_seconds():
    """Of this process and of git."""
    return sum(os.times()[:4])


async def project_files():
    """A repository of 20,000 tracked files in 1,000 folders, and as many ignored ones: as a project, and as a root."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        folder = top / "project"
        names = [f"src/{number % 1000}/{number}" for number in range(FILES)]
        write(folder, {f"{name}{suffix}": "" for name in names for suffix in (".c", ".o")} | {".gitignore": "*.o"})
        git(folder, "init", "--quiet")
        git(folder, "add", "--all")

        def project_guard():
            return PathGuard(top / "workspace", project=Project([folder], top / "home"))

        started = cpu_seconds()
        assert len(list(PathGuard(top / "workspace", [folder], top / "home").walk())) == 2 * FILES
        as_root = cpu_seconds() - started

        started = cpu_seconds()
        assert len(list(project_guard().walk())) == FILES
        as_project = cpu_seconds() - started

        started = cpu_seconds()
        for name in names[:READS]:
            project_guard().find(f"{name}.c")
        one_file = (cpu_seconds() - started) / READS
    return {
        "s of CPU to walk the project": as_project,
        "as a project / as a root": as_project / as_root,
        "ms of CPU to allow one file": one_file * 1000,
    }
