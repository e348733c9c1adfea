"""One Python program in pydantic-monty, with the leaf's tools as async functions."""

import importlib
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync
from pydantic_core import to_jsonable_python

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.code.replay import CLOCK_FUNCTIONS, ReplayedEnvironment
from roma_toolkits.code.values import is_small_enough, present
from roma_toolkits.paths import MAX_FILE_BYTES

MAX_CALLS = 1_000
MAX_OUTPUT = 1_000_000

_MAX_SUSPENSIONS = 10_000_000  # Every file operation and look at the clock suspends the program.
_GRACE_SECONDS = 0.5  # Monty's own time limit should strike first, as it comes with a traceback.

Step = Callable[[], Awaitable[Any]]
"""Runs the program until it ends or needs its host, and returns monty's snapshot of it."""


def tool_names(context: ToolContext) -> dict[str, str]:
    """Tool names, by the Python name that a program calls them with."""
    names: dict[str, str] = {}
    for name in context.tools:
        python_name = re.sub(r"\W|^(?=\d)", "_", name)
        # A tool that really has this name wins over one that is renamed to it.
        names[python_name] = python_name if python_name in context.tools else name
        if name.isidentifier():
            names[name] = name
    return names


def calls_tools(code: str, context: ToolContext) -> bool:
    words = set(re.findall(r"\w+", code))
    return any(name in words for name in tool_names(context))


async def run(code: str, context: ToolContext, seconds: float, memory_mb: int) -> ToolResult:
    """Each program has a process of its own, so one that waits for a person holds up no other."""
    monty = await run_sync(importlib.import_module, "pydantic_monty")  # Slow, so not on the event loop.
    printed = monty.CollectString(MAX_OUTPUT)
    value = None
    error = ""
    async with _temporary_folder() as folder:
        environment = ReplayedEnvironment(code, context, folder, calls_tools=calls_tools(code, context))
        await environment.sync()
        program = _Program(context, environment, seconds)
        try:
            value = await program.run(monty, code, folder, memory_mb * 1024**2, printed)
        except monty.MontyError as failure:
            error = failure.display() if hasattr(failure, "display") else f"The sandbox stopped: {failure}"
        except TimeoutError:
            error = "TimeoutError: time limit exceeded"
        await environment.finish()

    shown, data = await run_sync(present, value)
    changes = dict.fromkeys(environment.changes)
    lines = [printed.output.rstrip("\n"), shown, error, _advice(error, seconds, memory_mb), *changes]
    sources = {source.uri: source for result in program.results for source in result.sources}
    return ToolResult(
        text="\n".join(line for line in lines if line) or "The program printed nothing.",
        is_error=bool(error),
        data=data,
        sources=list(sources.values()),
        images=[image for result in program.results for image in result.images],
        gaps=[gap for result in program.results for gap in result.gaps],
    )


def _advice(error: str, seconds: float, memory_mb: int) -> str:
    if re.search(r"^(TimeoutError|MemoryError|The sandbox stopped)", error, re.M):
        return f"The limits are {seconds:g} s, {memory_mb} MB of memory and {MAX_OUTPUT:,} bytes of output."
    if re.search(r"^(ModuleNotFound|Import)Error", error, re.M):
        return "This sandbox has only part of the standard library, and no packages."
    return ""


class _Program:
    """Answers what a running program asks of its host. Waiting for a tool does not count against its time."""

    def __init__(self, context: ToolContext, environment: ReplayedEnvironment, seconds: float) -> None:
        self._context = context
        self._environment = environment
        self._tool_names = tool_names(context)
        self._seconds_left = seconds
        self._calls = 0
        # These are all keyed by monty's call id.
        self._done: dict[int, anyio.Event] = {}
        self._outcomes: dict[int, Any] = {}
        self._results: dict[int, ToolResult] = {}
        self._wake_times: dict[int, float] = {}

    @property
    def results(self) -> list[ToolResult]:
        return [self._results[call_id] for call_id in sorted(self._results)]

    async def run(self, monty: Any, code: str, folder: Path, memory: int, printed: Any) -> Any:
        """Run the code with `folder` as its working directory, and return its last expression."""
        limits = {
            "max_feed_duration_secs": self._seconds_left,
            "max_memory": memory,
            "max_suspensions": _MAX_SUSPENSIONS,
        }
        policy = {
            "sleep": "call_host",
            "datetime": "call_host" if self._environment.keeps_clock else "system",
            # A resumed program must draw the same random numbers to make the same calls.
            "random_start": {"seed": zlib.crc32(self._context.id.encode())},
        }
        functions = {name: _placeholder(name) for name in self._tool_names}
        with monty.MountDir(
            host_path=folder,
            virtual_path="/workspace",
            mode="read-write",
            write_bytes_limit=MAX_FILE_BYTES,
            memory_usage_limit=memory,
        ) as mount:
            async with (
                monty.AsyncMonty(max_processes=1) as pool,
                pool.checkout(limits=limits, os_policy=policy) as session,
            ):
                return await self._drive(
                    partial(session.feed_start, code, external_lookup=functions, print_callback=printed, mount=mount)
                )

    async def _drive(self, step: Step) -> Any:
        """Run to the end. Calls under way are finished even if the program fails, so that their outcome is known."""
        from pydantic_monty import MontyComplete, MontyError

        try:
            async with anyio.create_task_group() as calls:
                try:
                    while True:
                        snapshot = await self._timed(step)
                        if isinstance(snapshot, MontyComplete):
                            return snapshot.output
                        step = await self._answer(snapshot, calls)
                except (MontyError, TimeoutError) as error:
                    failure = error
        except ExceptionGroup as group:  # The engine must see its own errors, such as a limit that was met.
            raise group.exceptions[0] from None
        raise failure

    async def _timed(self, step: Step) -> Any:
        """Do something that counts against the program's time."""
        start = anyio.current_time()
        with anyio.fail_after(self._seconds_left + _GRACE_SECONDS):
            outcome = await step()
        self._seconds_left -= anyio.current_time() - start
        if self._seconds_left < 0:
            raise TimeoutError
        return outcome

    async def _answer(self, snapshot: Any, calls: TaskGroup) -> Step:
        """Do what the suspended program asks for, and return the step that resumes it."""
        if getattr(snapshot, "pending_call_ids", None):
            return await self._await_oldest_call(snapshot)
        name = getattr(snapshot, "function_name", "")
        if name in CLOCK_FUNCTIONS:
            return partial(snapshot.resume, {"return_value": self._environment.clock(name, snapshot.args)})
        if name in ("time.sleep", "asyncio.sleep"):
            return await self._sleep(snapshot)
        if name in self._tool_names and not snapshot.is_os_function:
            return await self._start_call(snapshot, calls)
        if name == "Path.stat":
            await self._timed(self._environment.clear_times)
        return partial(snapshot.resume_auto)

    async def _await_oldest_call(self, snapshot: Any) -> Step:
        """Results are handed over in the order of the calls, so that a resumed program repeats that order."""
        call_id = min(snapshot.pending_call_ids)
        if call_id in self._wake_times:
            await self._timed(partial(anyio.sleep_until, self._wake_times.pop(call_id)))
            return partial(snapshot.resume, {call_id: {"return_value": None}})
        await self._done.pop(call_id).wait()
        await self._environment.sync()
        return partial(snapshot.resume, {call_id: self._outcomes.pop(call_id)})

    async def _sleep(self, snapshot: Any) -> Step:
        seconds = snapshot.args[0]
        self._environment.slept(seconds)
        if snapshot.function_name == "asyncio.sleep":
            self._wake_times[snapshot.call_id] = anyio.current_time() + seconds
            return partial(snapshot.resume, {"future": ...})
        await self._timed(partial(anyio.sleep, seconds))
        return partial(snapshot.resume, {"return_value": None})

    async def _start_call(self, snapshot: Any, calls: TaskGroup) -> Step:
        name = snapshot.function_name
        try:
            arguments = await run_sync(self._arguments, name, snapshot.args, snapshot.kwargs)
        except (TypeError, RuntimeError) as error:
            return partial(snapshot.resume, {"exception": error})
        await self._environment.sync()
        done = anyio.Event()
        self._done[snapshot.call_id] = done
        calls.start_soon(self._call, snapshot.call_id, self._tool_names[name], arguments, done)
        return partial(snapshot.resume, {"future": ...})

    def _arguments(self, name: str, values: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise RuntimeError(f"A program can make at most {MAX_CALLS:,} tool calls.")
        tool = self._context.tools[self._tool_names[name]]
        parameters = list(tool.parameters.get("properties", ()))
        positional = dict(zip(parameters, values, strict=False))
        if len(values) > len(parameters) or positional.keys() & keywords.keys():
            raise TypeError(f"Call it as {name}({', '.join(parameters)}).")
        arguments = positional | keywords
        if not is_small_enough(arguments):
            raise RuntimeError(f"The arguments of {name} are too large.")
        try:
            return dict(to_jsonable_python(arguments))
        except ValueError:
            raise TypeError(f"The arguments of {name} must be JSON values.") from None

    async def _call(self, call_id: int, name: str, arguments: dict[str, Any], done: anyio.Event) -> None:
        try:
            result = await self._context.call(name, arguments)
        except ToolError as error:
            result = ToolResult(text=str(error), is_error=True)
        if result.is_error:
            self._outcomes[call_id] = {"exception": RuntimeError(f"{name}: {result.text}")}
        else:
            self._results[call_id] = result
            self._outcomes[call_id] = {"return_value": result.text if result.data is None else result.data}
        done.set()


@asynccontextmanager
async def _temporary_folder() -> AsyncIterator[Path]:
    folder = await run_sync(partial(TemporaryDirectory, prefix="roma-code-", ignore_cleanup_errors=True))
    try:
        yield Path(folder.name)
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(folder.cleanup)


def _placeholder(name: str) -> Any:
    """Monty wants a callable for each tool, but uses only its name: the calls come back to `_Program`."""
    function = partial(str)
    function.__name__ = name  # type: ignore[attr-defined]
    return function
