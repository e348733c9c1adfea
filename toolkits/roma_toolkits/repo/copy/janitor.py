"""Owns a temporary folder. This is run as a script in a session of its own, and prints the folder's path.

When its standard input closes, because its starter has done with the folder or has been killed, it ends the processes
that were run there and removes the folder.
"""

import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MARKER = "IN_ROMA_COPY"
"""The variable that names the folder in the environment of every process that is run there."""
_ATTEMPTS = 20
_PAUSE_SECONDS = 0.25  # For a process that is being ended to stop writing.


def end_processes(folder: str) -> None:
    """Find those that have left their process group, as a daemon does. Only Linux shows their environments."""
    marker = os.fsencode(f"{MARKER}={folder}")
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if marker in environment.read_bytes().split(b"\0"):
                os.kill(int(environment.parent.name), signal.SIGKILL)


def make_writable(folder: str) -> None:
    """Some tests and tools leave read-only folders, which could not be emptied."""
    for parent, folders, _ in os.walk(folder):
        for name in folders:
            with suppress(OSError):
                if not os.path.islink(os.path.join(parent, name)):
                    os.chmod(os.path.join(parent, name), 0o700)


def _remove(folder: str) -> None:
    for _ in range(_ATTEMPTS):
        end_processes(folder)
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        make_writable(folder)
        time.sleep(_PAUSE_SECONDS)


def _main() -> None:
    folder = os.path.realpath(tempfile.mkdtemp(prefix="roma-copy-"))
    try:
        print(folder, flush=True)
        sys.stdin.read()
    finally:
        _remove(folder)


if __name__ == "__main__":
    _main()
