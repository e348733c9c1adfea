"""Running a command on one input, so that no process of it is left behind."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from roma_engine.errors import Failure
from roma_engine.support.tether import tethered

LONGEST_OUTPUT = 10_000_000  # Bytes.
LINGER_SECONDS = 1  # How long the command's children, or a command that is being stopped, may go on writing.


@dataclass(frozen=True)
class Output:
    status: int
    stdout: str
    stderr: str


async def run(
    command: list[str],
    stdin: str,
    *,
    folder: Path,
    environment: Mapping[str, str],
    should_stop: Callable[[str], bool],
) -> Output:
    """`should_stop` sees each line of both streams, and ends the command early by returning True."""
    stdout = bytearray()
    stderr = bytearray()
    async with await anyio.open_process(
        tethered(command, linger_seconds=LINGER_SECONDS),
        cwd=folder,
        env=environment,
        start_new_session=sys.platform != "win32",
    ) as process:
        async with anyio.create_task_group() as reading:

            def watch(line: str) -> None:
                if should_stop(line):
                    _cancel_soon(reading.cancel_scope)

            reading.start_soon(_cancel_after_exit, process, reading.cancel_scope)
            async with anyio.create_task_group() as streams:
                streams.start_soon(_send, process, stdin)
                streams.start_soon(_collect, process, process.stdout, stdout, watch)
                streams.start_soon(_collect, process, process.stderr, stderr, watch)
            await process.wait()
            reading.cancel_scope.cancel()
        if process.returncode is None:
            _kill(process)
    if max(len(stdout), len(stderr)) > LONGEST_OUTPUT:
        raise Failure("provider_error", f"{Path(command[0]).name} printed more than {LONGEST_OUTPUT:,} bytes.")
    return Output(await process.wait(), _text(stdout), _text(stderr))


def _cancel_soon(scope: anyio.CancelScope) -> None:
    scope.deadline = min(scope.deadline, anyio.current_time() + LINGER_SECONDS)


async def _cancel_after_exit(process: Process, reading: anyio.CancelScope) -> None:
    """A child that the command left behind may hold its pipes open, and `wait` would then wait for that too."""
    while process.returncode is None:  # noqa: ASYNC110 - there is no event for the exit alone
        await anyio.sleep(LINGER_SECONDS)
    _cancel_soon(reading)


async def _send(process: Process, text: str) -> None:
    assert process.stdin
    with suppress(anyio.BrokenResourceError, OSError):  # It exited without reading; its status says why.
        await process.stdin.send(text.encode())
        await process.stdin.aclose()


async def _collect(
    process: Process, stream: ByteReceiveStream | None, into: bytearray, watch: Callable[[str], None]
) -> None:
    assert stream
    line_start = 0
    async for chunk in stream:
        into += chunk
        if len(into) > LONGEST_OUTPUT:
            _kill(process)
            return
        if b"\n" in chunk:
            line_end = into.rindex(b"\n")
            for line in into[line_start:line_end].split(b"\n"):
                watch(_text(line))
            line_start = line_end + 1


def _kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()


def _text(content: bytearray) -> str:
    return content.decode(errors="replace").strip()
