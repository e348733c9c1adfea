"""Work that may run away, done in a process that can be killed. A thread could be neither stopped nor capped."""

import atexit
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar, TypeVarTuple, cast

import anyio
from anyio.lowlevel import RunVar

from roma_engine import ToolError

MAX_BUSY = 4
MAX_IDLE = 2
MAX_MEMORY = 3 * 1024**3

_WATCHDOG_GRACE_SECONDS = 2  # The server's own time limit should strike first.
_STATM_DATA_FIELD = 5  # In /proc/self/statm, the pages of data and stack.

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_idle: list["subprocess.Popen[bytes]"] = []
_slots = RunVar[anyio.Semaphore]("worker slots")


class _Reply(NamedTuple):
    value: Any = None
    error: str = ""
    is_bloated: bool = False


class _TooSlow(BaseException):
    """Not an Exception, which parsers swallow."""


async def isolated(function: Callable[[*Arguments], T], *arguments: *Arguments, seconds: float = 120) -> T:
    """Call a module-level function in a worker. Its failure, or too much time or memory, is a ToolError."""
    if _slots.get(None) is None:
        _slots.set(anyio.Semaphore(MAX_BUSY))
    async with _slots.get():
        process = await anyio.to_thread.run_sync(_take_worker)
        reply = None
        try:
            reply = await _ask(process, (function, arguments, seconds), seconds)
        finally:
            if reply and not reply.is_bloated and len(_idle) < MAX_IDLE:
                _idle.append(process)
            else:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(_stop, process)
    if reply.error:
        raise ToolError(reply.error)
    return cast(T, reply.value)


@contextmanager
def time_limit(seconds: float, name: str) -> Iterator[None]:
    """Inside a worker: make a ToolError of one file's excess, so that it does not stop the work on many.

    Windows has no such signal, and only the limit of the whole call holds there.
    """

    def ring(*_: object) -> None:
        raise _TooSlow

    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _TooSlow:
        raise ToolError(f"{name} takes over the limit of {seconds:g} s to read. Split it.") from None
    except (MemoryError, RecursionError):
        raise ToolError(f"{name} takes too much memory to read. Split it.") from None
    finally:
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_REAL, 0)


async def _ask(process: "subprocess.Popen[bytes]", request: object, seconds: float) -> _Reply:
    try:
        with anyio.fail_after(seconds):
            return await anyio.to_thread.run_sync(_exchange, process, request, abandon_on_cancel=True)
    except TimeoutError:
        raise ToolError(f"Stopped at the time limit of {seconds:g} s. Ask for something simpler.") from None
    except (EOFError, OSError, pickle.UnpicklingError):
        raise ToolError("The work crashed, probably for lack of memory. Ask for something smaller.") from None


def _take_worker() -> "subprocess.Popen[bytes]":
    """An idle worker that is still alive, or else a new one."""
    while True:
        try:
            process = _idle.pop()  # Other threads take workers too, so checking first would not be safe.
        except IndexError:
            return _start_worker()
        if process.poll() is None:
            return process
        _stop(process)


def _start_worker() -> "subprocess.Popen[bytes]":
    # -P keeps the working directory off the import path. Its own session keeps Ctrl-C from reaching it.
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _exchange(process: "subprocess.Popen[bytes]", request: object) -> _Reply:
    assert process.stdin and process.stdout
    # Pickled twice, so that the worker's listening thread only reads bytes and its main thread does the imports.
    pickle.dump(pickle.dumps(request), process.stdin)
    process.stdin.flush()
    return cast(_Reply, pickle.load(process.stdout))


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
        pages = int(sizes.read().split()[_STATM_DATA_FIELD])
    return pages * os.sysconf("SC_PAGE_SIZE") > MAX_MEMORY // 3


def serve() -> None:
    """The worker's side: answer requests until the server closes the pipe or dies."""
    # Replies get a private copy of stdout, and whatever a library prints goes to stderr.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _limit_memory()
    requests = queue.SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        function, arguments, seconds = pickle.loads(requests.get())
        # This watchdog needs no interpreter lock, so it also ends a regular expression whose server has died.
        faulthandler.dump_traceback_later(seconds + _WATCHDOG_GRACE_SECONDS, exit=True)
        reply = _pickled_reply(function, arguments)
        faulthandler.cancel_dump_traceback_later()
        replies.write(reply)
        replies.flush()


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The operator's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """Queue requests, and end the process when the pipe closes, even in the middle of some work."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _pickled_reply(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        value = function(*arguments)
        return pickle.dumps(_Reply(value, is_bloated=_is_bloated()))
    except MemoryError:
        return pickle.dumps(_Reply(error="Stopped at the memory limit. Ask for something smaller.", is_bloated=True))
    except Exception as error:
        message = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        return pickle.dumps(_Reply(error=message, is_bloated=_is_bloated()))
