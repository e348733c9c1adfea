"""A run's own bare repository. It holds files byte for byte, and shares nothing with the user's."""

import os
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from roma_engine.values.patches import Version
from roma_toolkits.repo.git.command import GitError, git, names_in, private_environment

FILE = "100644"
EXECUTABLE = "100755"
LINK = "120000"
EMPTY = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"  # The id of an empty file.

_SETTINGS = """\
[core]
    compression = 1
    fsync = loose-object,pack,pack-metadata
    quotePath = false
    ignoreCase = false
    precomposeUnicode = false
[gc]
    auto = 0
"""
RAW_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding\n"
"""These overrule a project's .gitattributes, so that nothing is converted on the way in or out."""
_BRANCH = b"refs/heads/import"
_NOT_MERGED = range(256)  # The status of merge-file is the number of conflicts, or 255 for a binary file.


def mode_of(version: Version) -> str:
    return version.partition(" ")[0]


def id_of(version: Version) -> str:
    return version.partition(" ")[2]


class Objects:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._environment = private_environment(GIT_DIR=str(folder))

    def create(self) -> None:
        self.folder.mkdir(parents=True, mode=0o700)
        self.git("init", "--quiet", "--bare", "--template=")
        with (self.folder / "config").open("a") as config:
            config.write(_SETTINGS)
        (self.folder / "info").mkdir(exist_ok=True)
        (self.folder / "info/attributes").write_text(RAW_ATTRIBUTES)

    def git(
        self, *arguments: str, stdin: bytes = b"", statuses: Collection[int] = (0,), seconds: float | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        environment = self._environment
        return git(
            *arguments, folder=self.folder, environment=environment, stdin=stdin, statuses=statuses, seconds=seconds
        )

    def read(self, version: Version) -> bytes:
        return self.git("cat-file", "blob", id_of(version)).stdout

    def write(self, content: bytes, mode: str) -> Version:
        object_id = self.git("hash-object", "-w", "--no-filters", "--stdin", stdin=content).stdout.decode().strip()
        return f"{mode} {object_id}"

    def files(self, commit: str) -> dict[str, Version]:
        files = {}
        for line in names_in(self.git("ls-tree", "-r", "-z", commit).stdout):
            entry, _, path = line.partition("\t")
            files[path] = entry.replace(" blob", "")
        return files

    def commit(self, files: Mapping[str, Version], parent: str = "") -> str:
        """The parent's tree with these files. Git reads only the folders that change."""
        if parent and not files:
            return parent
        removals = [b"D %s\n" % _quoted(path) for path, version in files.items() if not version]
        others = [b"M %s %s\n" % (version.encode(), _quoted(path)) for path, version in files.items() if version]
        return self._import([*removals, *others], parent)

    def commit_contents(self, files: Iterable[tuple[str, str, bytes]]) -> str:
        """A commit of these paths, modes and contents, as one pack. One content at a time is in memory."""
        commands = (
            b"M %s inline %s\ndata %d\n%s\n" % (mode.encode(), _quoted(path), len(content), content)
            for path, mode, content in files
        )
        return self._import(commands)

    def _import(self, commands: Iterable[bytes], parent: str = "") -> str:
        command = ["git", "fast-import", "--quiet", "--done", "--depth=0"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=self._environment, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            assert process.stdin
            try:
                process.stdin.write(b"commit %s\nmark :1\ncommitter roma-mcp <> 0 +0000\ndata 0\n" % _BRANCH)
                if parent:
                    process.stdin.write(b"from %s\n" % parent.encode())
                process.stdin.writelines(commands)
                # With the branch reset, no reference is written, so any number of these can run at once.
                process.stdin.write(b"\nget-mark :1\nreset %s\n\ndone\n" % _BRANCH)
            except BrokenPipeError:
                pass  # Its status and message say why.
            output, complaint = process.communicate()
        if process.returncode:
            raise GitError(f"Cannot write to {self.folder}: {complaint.decode(errors='replace')[:500]}")
        return output.decode().strip()

    def merge_file(self, ours: Version, base: Version, theirs: Version) -> Version | None:
        """Both sides' changes to one file. None is a conflict."""
        if ours in (base, theirs):
            return theirs
        if not all(mode_of(version) in (FILE, EXECUTABLE) for version in (ours, base, theirs)):
            return None
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            paths = [Path(scratch, name) for name in ("ours", "base", "theirs")]
            for path, version in zip(paths, (ours, base, theirs), strict=True):
                path.write_bytes(self.read(version))
            merged = self.git("merge-file", "--stdout", *map(str, paths), statuses=_NOT_MERGED)
        if merged.returncode:
            return None
        mode = mode_of(ours) if mode_of(theirs) == mode_of(base) else mode_of(theirs)
        return self.write(merged.stdout, mode)


def _quoted(path: str) -> bytes:
    escaped = os.fsencode(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
    return b'"%s"' % escaped
