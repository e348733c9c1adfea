"""Work that may run away, done in a process that can be killed. A thread could be neither stopped nor capped."""

import atexit
import faulthandler
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple, cast

import anyio
from anyio.lowlevel import RunVar

from roma_engine import ToolError

MAX_BUSY = 4
MAX_IDLE = 2
MAX_MEMORY = 3 << 30

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_idle: list["subprocess.Popen[bytes]"] = []
_slots = RunVar[anyio.Semaphore]("worker slots")


async def isolated(function: Callable[[*Arguments], T], *arguments: *Arguments, seconds: float = 120) -> T:
    """Call a module-level function in a worker. Its failure, or too much time or memory, is a ToolError."""
    if _slots.get(None) is None:
        _slots.set(anyio.Semaphore(MAX_BUSY))
    async with _slots.get():
        process, reusable = await anyio.to_thread.run_sync(_take), False
        try:
            with anyio.fail_after(seconds):
                request = (function, arguments, seconds)
                reply = await anyio.to_thread.run_sync(_exchange, process, request, abandon_on_cancel=True)
            error, value, bloated = reply
            reusable = not bloated and len(_idle) < MAX_IDLE
        except TimeoutError:
            raise ToolError(f"Stopped at the time limit of {seconds:g} s. Ask for something simpler.") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ToolError("The work crashed, probably for lack of memory. Ask for something smaller.") from None
        finally:
            if reusable:
                _idle.append(process)
            else:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(_stop, process)
    if error:
        raise ToolError(error)
    return cast(T, value)


def _take() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (process := _idle.pop()).poll() is not None:
            _stop(process)
        return process
    # -P keeps the working directory off the import path. Its own session keeps Ctrl-C from reaching it.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _exchange(process: "subprocess.Popen[bytes]", request: object) -> Any:
    assert process.stdin and process.stdout
    pickle.dump(pickle.dumps(request), process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


def _is_bloated() -> bool:
    """Allocators keep what large work has freed, and that would count against the next call's limit."""
    if sys.platform != "linux":
        return False
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[5]) * os.sysconf("SC_PAGE_SIZE") > MAX_MEMORY // 3


def serve() -> None:
    """The worker's side: answer requests until the server closes the pipe or dies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The operator's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    requests = queue.SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, arguments, seconds = pickle.loads(requests.get())
        # This watchdog needs no interpreter lock, so it also ends a regular expression whose server has died.
        faulthandler.dump_traceback_later(seconds + 2, exit=True)
        try:
            reply = pickle.dumps(("", function(*arguments), _is_bloated()))
        except MemoryError:
            reply = pickle.dumps(("Stopped at the memory limit. Ask for something smaller.", None, True))
        except Exception as error:
            message = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            reply = pickle.dumps((message, None, _is_bloated()))
        faulthandler.cancel_dump_traceback_later()
        replies.write(reply)
        replies.flush()
