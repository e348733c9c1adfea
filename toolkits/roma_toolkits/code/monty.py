"""One Python program in pydantic-monty, with the leaf's tools as async functions."""

import importlib
import math
import re
import zlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync
from pydantic_core import to_jsonable_python

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.code.replay import CLOCK_FUNCTIONS, Surroundings
from roma_toolkits.paths import MAX_FILE_BYTES

MAX_CALLS = 1_000
MAX_OUTPUT = 1_000_000
MAX_VALUE = 10_000_000


def functions(context: ToolContext) -> dict[str, str]:
    """Tool names, by the Python name that a program calls them with."""
    return {re.sub(r"\W|^(?=\d)", "_", name): name for name in context.tools} | {
        name: name for name in context.tools if name.isidentifier()
    }


def calls_tools(code: str, context: ToolContext) -> bool:
    return not functions(context).keys().isdisjoint(re.findall(r"\w+", code))


async def run(code: str, context: ToolContext, seconds: float, memory_mb: int) -> ToolResult:
    """Each program has a process of its own, so one that waits for a person holds up no other."""
    monty = await run_sync(importlib.import_module, "pydantic_monty")
    limits = {"max_feed_duration_secs": seconds, "max_memory": memory_mb << 20, "max_suspensions": 10_000_000}
    # A resumed program must draw the same random numbers to make the same calls.
    policy = {"sleep": "call_host", "random_start": {"seed": zlib.crc32(context.id.encode())}}
    printed = monty.CollectString(MAX_OUTPUT)
    value, error = None, ""
    async with _scratch() as folder:
        surroundings = Surroundings(code, context, folder, calls_tools=calls_tools(code, context))
        await surroundings.sync()
        policy["datetime"] = "call_host" if surroundings.keeps_clock else "system"
        program = _Program(context, surroundings, seconds)
        options = {"mode": "read-write", "write_bytes_limit": MAX_FILE_BYTES, "memory_usage_limit": memory_mb << 20}
        with monty.MountDir(host_path=folder, virtual_path="/workspace", **options) as mount:
            try:
                async with (
                    monty.AsyncMonty(max_processes=1) as pool,
                    pool.checkout(limits=limits, os_policy=policy) as s,
                ):
                    # Monty asks for the callables only as names: the calls come back to `drive`.
                    lookup = {name: _named(name) for name in program.functions}
                    start = partial(s.feed_start, code, external_lookup=lookup, print_callback=printed, mount=mount)
                    value = await program.drive(start)
            except monty.MontyError as failure:
                error = failure.display() if hasattr(failure, "display") else f"The sandbox stopped: {failure}"
            except TimeoutError:
                error = "TimeoutError: time limit exceeded"
        await surroundings.finish()
    if re.search(r"^(TimeoutError|MemoryError|The sandbox stopped)", error, re.M):
        error += f"\nThe limits are {seconds:g} s, {memory_mb} MB of memory and {MAX_OUTPUT:,} bytes of output."
    elif re.search(r"^(ModuleNotFound|Import)Error", error, re.M):
        error += "\nThis sandbox has only part of the standard library, and no packages."
    shown, data = await run_sync(_present, value)
    lines = [printed.output.rstrip("\n"), shown, error, *dict.fromkeys(surroundings.changes)]
    return ToolResult(
        text="\n".join(filter(None, lines)) or "The program printed nothing.",
        is_error=bool(error),
        data=data,
        sources=list({source.uri: source for result in program.results for source in result.sources}.values()),
        images=[image for result in program.results for image in result.images],
        gaps=[gap for result in program.results for gap in result.gaps],
    )


class _Program:
    """Answers what a running program asks of its host. Its clock stands still while it waits for a tool."""

    def __init__(self, context: ToolContext, surroundings: Surroundings, seconds: float) -> None:
        self.functions = functions(context)
        self._context, self._surroundings = context, surroundings
        self._seconds = seconds
        self._calls = 0
        self._done: dict[int, anyio.Event] = {}
        self._outcomes: dict[int, Any] = {}
        self._results: dict[int, ToolResult] = {}
        self._sleeps: dict[int, float] = {}

    @property
    def results(self) -> list[ToolResult]:
        return [self._results[number] for number in sorted(self._results)]

    async def drive(self, step: Any) -> Any:
        """Run to the end. Calls under way are finished even if the program fails, so that their outcome is known."""
        from pydantic_monty import MontyComplete, MontyError

        try:
            async with anyio.create_task_group() as calls:
                try:
                    while not isinstance(snapshot := await self._timed(step), MontyComplete):
                        step = await self._answer(snapshot, calls)
                    return snapshot.output
                except (MontyError, TimeoutError) as error:
                    failure = error
        except ExceptionGroup as group:  # The engine must see its own errors, such as a limit that was met.
            raise group.exceptions[0] from None
        raise failure

    async def _timed(self, step: Any) -> Any:
        start = anyio.current_time()
        with anyio.fail_after(self._seconds + 0.5):  # Monty's own limit goes first, as it comes with a traceback.
            outcome = await step()
        self._seconds -= anyio.current_time() - start
        if self._seconds < 0:
            raise TimeoutError
        return outcome

    async def _answer(self, snapshot: Any, calls: TaskGroup) -> Any:
        if pending := getattr(snapshot, "pending_call_ids", None):
            # Results are handed over in the order of the calls, so that a resumed program repeats that order.
            number = min(pending)
            if number in self._sleeps:
                await self._timed(partial(anyio.sleep_until, self._sleeps.pop(number)))
                return partial(snapshot.resume, {number: {"return_value": None}})
            await self._done.pop(number).wait()
            await self._surroundings.sync()
            return partial(snapshot.resume, {number: self._outcomes.pop(number)})
        name = getattr(snapshot, "function_name", "")
        if name in CLOCK_FUNCTIONS:
            return partial(snapshot.resume, {"return_value": self._surroundings.clock(name, snapshot.args)})
        if name in ("time.sleep", "asyncio.sleep"):
            self._surroundings.slept(snapshot.args[0])
        if name == "time.sleep":
            await self._timed(partial(anyio.sleep, snapshot.args[0]))
            return partial(snapshot.resume, {"return_value": None})
        if name == "asyncio.sleep":
            self._sleeps[snapshot.call_id] = anyio.current_time() + snapshot.args[0]
            return partial(snapshot.resume, {"future": ...})
        if name == "Path.stat":
            await self._timed(self._surroundings.clear_times)
        if name not in self.functions or snapshot.is_os_function:
            return snapshot.resume_auto
        try:
            arguments = await run_sync(self._arguments, name, snapshot.args, snapshot.kwargs)
        except (TypeError, RuntimeError) as error:
            return partial(snapshot.resume, {"exception": error})
        await self._surroundings.sync()
        self._done[snapshot.call_id] = done = anyio.Event()
        calls.start_soon(self._call, snapshot.call_id, self.functions[name], arguments, done)
        return partial(snapshot.resume, {"future": ...})

    def _arguments(self, name: str, values: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise RuntimeError(f"A program can make at most {MAX_CALLS:,} tool calls.")
        parameters = list(self._context.tools[self.functions[name]].parameters.get("properties", ()))
        positional = dict(zip(parameters, values, strict=False))
        if len(values) > len(parameters) or positional.keys() & keywords.keys():
            raise TypeError(f"Call it as {name}({', '.join(parameters)}).")
        if not _fits(positional | keywords):
            raise RuntimeError(f"The arguments of {name} are too large.")
        try:
            return dict(to_jsonable_python(positional | keywords))
        except ValueError:
            raise TypeError(f"The arguments of {name} must be JSON values.") from None

    async def _call(self, number: int, name: str, arguments: dict[str, Any], done: anyio.Event) -> None:
        try:
            result = await self._context.call(name, arguments)
        except ToolError as error:
            result = ToolResult(text=str(error), is_error=True)
        if result.is_error:
            self._outcomes[number] = {"exception": RuntimeError(f"{name}: {result.text}")}
        else:
            self._results[number] = result
            self._outcomes[number] = {"return_value": result.text if result.data is None else result.data}
        done.set()


@asynccontextmanager
async def _scratch() -> AsyncIterator[Path]:
    folder = await run_sync(partial(TemporaryDirectory, prefix="roma-code-", ignore_cleanup_errors=True))
    try:
        yield Path(folder.name)
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(folder.cleanup)


def _named(name: str) -> Any:
    function = partial(str)
    function.__name__ = name  # type: ignore[attr-defined]
    return function


def _fits(value: Any) -> bool:
    """A list that holds another many times over is small in the sandbox, but not once it is written out."""
    room, pending = MAX_VALUE, [value]
    while pending and room > 0:
        item = pending.pop()
        item = getattr(item, "attributes", item)
        if isinstance(item, str | bytes):
            room -= len(item)
        elif isinstance(item, int):
            room -= item.bit_length() // 3
        elif isinstance(item, Iterable):
            parts = [*item, *item.values()] if isinstance(item, dict) else list(islice(item, MAX_VALUE // 10))
            room -= 10 * len(parts)
            pending += parts
    return room > 0


def _present(value: Any) -> tuple[str, Any]:
    """A program's last expression as text and, where it is one, as a JSON value."""
    if value is None:
        return "", None
    text = None
    with suppress(ValueError, RecursionError):
        text = (value if isinstance(value, str) else repr(value)) if _fits(value) else None
    if text is None:
        return "The result is too large to show. Write it to a file.", None
    if "<coroutine external_future" in text:
        return f"{text}\nTools are async: put `await` before each call.", None
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        return text, None
    try:
        return text, to_jsonable_python(value, inf_nan_mode="null")
    except ValueError:
        return text, None
