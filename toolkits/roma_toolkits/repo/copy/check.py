"""Running the check's command in a working copy, for a limited time, so that no process of it is left."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import Process
from anyio.to_thread import run_sync

from roma_engine.support.tether import tethered
from roma_engine.values.patches import CheckOutcome
from roma_toolkits.repo.copy.environment import moved
from roma_toolkits.repo.copy.working_copy import Copy

KEPT_BYTES = 100_000  # Of the output's start, and as many of its end.
POLL_SECONDS = 0.02
DRAIN_SECONDS = 1  # For the last output to be read, once the command has ended.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Output:
    def __init__(self) -> None:
        self._start = bytearray()
        self._end = bytearray()
        self._is_cut = False

    async def collect(self, process: Process) -> None:
        assert process.stdout
        async for chunk in process.stdout:
            room = KEPT_BYTES - len(self._start)
            self._start += chunk[:room]
            self._end += chunk[room:]
            if len(self._end) > KEPT_BYTES:
                del self._end[:-KEPT_BYTES]
                self._is_cut = True

    def text(self) -> str:
        content = self._start + self._end
        if self._is_cut:  # Cut at line ends, so that no half of a secret is left.
            content = (
                self._start.rpartition(b"\n")[0] + b"\n[Output is left out here.]\n" + self._end.partition(b"\n")[2]
            )
        return _COLOUR.sub("", content.decode(errors="replace")).replace("\0", "")


async def run_check(copy: Copy, original: Path, command: str, seconds: float) -> CheckOutcome:
    shell = ["cmd", "/c"] if os.name == "nt" else ["/bin/sh", "-c"]
    output = _Output()
    process = await anyio.open_process(
        tethered([*shell, moved(command, original, copy.folder)]),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        cwd=copy.folder,
        env=copy.environment,
        start_new_session=sys.platform != "win32",
    )
    try:
        async with anyio.create_task_group() as reading:
            reading.start_soon(output.collect, process)
            with anyio.move_on_after(seconds):
                while process.returncode is None:  # noqa: ASYNC110 - `wait` would also wait for whoever holds the pipe
                    await anyio.sleep(POLL_SECONDS)
            status = process.returncode
            await _end(process, copy)
            reading.cancel_scope.deadline = anyio.current_time() + DRAIN_SECONDS
    finally:
        with anyio.CancelScope(shield=True):
            await _end(process, copy)
            with anyio.move_on_after(DRAIN_SECONDS):
                await process.aclose()

    text = output.text().replace(f"{copy.folder}{os.sep}", "").replace(str(copy.folder), ".")
    if status is None:
        ending = f"was stopped after {seconds:g} seconds (check_seconds under [tools.repo] in roma.toml)"
        return CheckOutcome(passed=False, ending=ending, output=text)
    return CheckOutcome(passed=status == 0, ending=f"exited with status {status}", output=text)


async def _end(process: Process, copy: Copy) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.kill()  # The tether's watcher then ends the whole group.
    await run_sync(copy.end_processes)
