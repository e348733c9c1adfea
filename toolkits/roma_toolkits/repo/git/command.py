"""Running git, either to read the user's repository or on a store of our own."""

import os
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from roma_engine import Interruption

_KEPT_VARIABLES = ("PATH", "SYSTEMROOT", "TMPDIR", "TEMP")
_NO_PROGRAMS = ("-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}")


class GitError(Interruption):
    def __init__(self, message: str) -> None:
        super().__init__("repository", message)


def private_environment(**variables: str) -> dict[str, str]:
    """With this, git reads none of the user's settings, so none of their filters, drivers or hooks can run."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    return kept | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"} | variables


def list_users_files(folder: Path, *options: str, seconds: float | None = None, store: Path | None = None) -> list[str]:
    """The one command that is run in the user's repository. It needs their settings, for what they ignore.

    `store` stands in for the .git of a folder that has none.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("GIT_CONFIG")}
    environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
    environment["GIT_ALLOW_PROTOCOL"] = "none"  # An older git would still fetch, by a program that the remote names.
    if store:
        environment |= {"GIT_DIR": str(store), "GIT_WORK_TREE": str(folder)}
    arguments = ["ls-files", "-z", "--exclude-standard", *options]
    output = git(*arguments, folder=folder, environment=environment, seconds=seconds).stdout
    return list(dict.fromkeys(names_in(output)))


def names_in(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def git(
    *arguments: str,
    folder: Path,
    environment: Mapping[str, str],
    stdin: bytes = b"",
    statuses: Collection[int] = (0,),
    seconds: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    command = ["git", *_NO_PROGRAMS, *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, input=stdin, capture_output=True, check=False, timeout=seconds
        )
    except OSError as error:
        raise GitError(f"Cannot run git in {folder}: {error.strerror}. Is git installed, and on the PATH?") from None
    if done.returncode not in statuses:
        raise GitError(f"git {arguments[0]} failed in {folder}: {done.stderr.decode(errors='replace').strip()[:500]}")
    return done
