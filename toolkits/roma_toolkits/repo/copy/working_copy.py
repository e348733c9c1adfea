"""A view checked out into a temporary folder, which is removed even if this process is killed."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from anyio.to_thread import run_sync

from roma_engine import ToolError
from roma_engine.values.patches import ABSENT, View
from roma_toolkits.repo.copy import ignored, janitor
from roma_toolkits.repo.copy.environment import environment_for
from roma_toolkits.repo.git.command import GitError, git, names_in, private_environment
from roma_toolkits.repo.git.names import parents, plain_path
from roma_toolkits.repo.git.objects import RAW_ATTRIBUTES, Objects

_SUBMODULE = "160000"


class Scratch:
    """A temporary folder. Its methods block."""

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        command = [sys.executable, "-I", "-S", "-X", "utf8", janitor.__file__]
        self._janitor = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._janitor.stdout
        path = self._janitor.stdout.readline().decode().strip()
        if not path:
            self.remove()
            raise GitError("Cannot make a temporary folder. Check TMPDIR, and the disk's space.")
        self.folder = Path(path)

    def remove(self) -> None:
        self._janitor.communicate()


@dataclass(frozen=True)
class Origin:
    """The user's tree, and what a copy takes from it and from this process."""

    folder: Path
    left_out: list[str]
    variables: Collection[str]
    mask: Callable[[str], str]


class Copy:
    """Our commands use the run's store and an index beside the folder, and never the copy's own .git.

    So no setting or hook that a command writes there can run as ours.
    """

    def __init__(self, objects: Objects, origin: Origin) -> None:
        self._objects = objects
        self._origin = origin
        self._commit = ""
        self._scratch = Scratch()
        self._index = self._scratch.folder / "index"
        self.folder = self._scratch.folder / "tree" / (origin.folder.name or "repository")
        self.folder.mkdir(parents=True)

    @property
    def environment(self) -> dict[str, str]:
        origin = self._origin
        environment = environment_for(origin.folder, self.folder, origin.variables, origin.mask)
        return environment | {janitor.MARKER: str(self._scratch.folder)}

    def check_out(self, commit: str) -> None:
        """Make the folder hold this commit and nothing else. A second time, only what differs is written."""
        if self._commit:
            janitor.make_writable(str(self.folder))
            shutil.rmtree(self.folder / ".git", ignore_errors=True)
            self._git("clean", "-ffdxq")
        self._git("read-tree", "--reset", "-u", commit)
        self._commit = commit

    def equip(self) -> None:
        """Add what commands need: the ignored files, and a repository in which the checkout is the last commit."""
        try:
            ignored.lend(self._origin.folder, self.folder, self._origin.left_out)
            git("init", "--quiet", "--template=", folder=self.folder, environment=private_environment())
            own = self.folder / ".git"
            (own / "info").mkdir(exist_ok=True)
            (own / "info/attributes").write_text(RAW_ATTRIBUTES)
            lent = "".join(f"/{name}\n" for name in self._origin.left_out)
            (own / "info/exclude").write_text(lent, "utf-8", "surrogateescape")
            (own / "objects/info/alternates").write_text(f"{self._objects.folder / 'objects'}\n", "utf-8")
            (own / "HEAD").write_text(f"{self._commit}\n")
            shutil.copy2(self._index, own / "index")
        except OSError as error:
            raise GitError(f"Cannot make a working copy of the repository: {error}.") from None

    async def changes(self) -> View:
        return await run_sync(self._changes)

    def _changes(self) -> View:
        changed = names_in(self._git("ls-files", "-z", "--modified", "--deleted", "--others", "--exclude-standard"))
        lent = set(self._origin.left_out)
        own = [name for name in changed if not name.endswith("/") and lent.isdisjoint([name, *parents(name)])]
        for name in own:
            plain_path(name, "")  # Raises for a name that no patch may have.
        paths = "".join(f"{name}\0" for name in own).encode()
        self._git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=paths)

        fields = names_in(self._git("diff-index", "--cached", "-z", "--no-renames", self._commit))
        view = {}
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            _, mode, _, object_id, status = line.split()
            if mode == _SUBMODULE:
                raise ToolError(f"{path} has become a repository of its own, which a patch cannot hold.")
            view[path] = ABSENT if status == "D" else f"{mode} {object_id}"
        return view

    def end_processes(self) -> None:
        janitor.end_processes(str(self._scratch.folder))

    def remove(self) -> None:
        self._scratch.remove()

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        environment = private_environment(
            GIT_DIR=str(self._objects.folder), GIT_WORK_TREE=str(self.folder), GIT_INDEX_FILE=str(self._index)
        )
        return git(*arguments, folder=self.folder, environment=environment, stdin=stdin).stdout
