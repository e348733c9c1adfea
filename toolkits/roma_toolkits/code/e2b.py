"""A run's E2B sandbox: made when first needed, kept in step with the workspace, and shut down with the run."""

import base64
import hashlib
import importlib
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
from anyio.to_thread import run_sync

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.code.sync import FileState, Mirror

FOLDER = "/home/user/workspace"
IDLE_SECONDS = 600  # E2B ends the sandbox by itself after this long, even if this process is killed.
HOBBY_LIFETIME_SECONDS = 3_600  # The longest that E2B lets a sandbox live, by plan.
PRO_LIFETIME_SECONDS = 86_400
REQUEST_SECONDS = 60
MAX_OUTPUT = 1_000_000

_STOP_SECONDS = 10
_MAX_DEPTH = 20  # Of folders whose files are carried back.
_MAX_ERROR_CHARACTERS = 4_000
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_IGNORED_FOLDER = re.compile(r"/(\.git|\.venv|__pycache__|node_modules)/")

logger = logging.getLogger(__name__)


class Sandbox:
    """Programs take turns, each in a new interpreter. Files and installed packages stay."""

    def __init__(self, api_key: str, template: str | None, seconds: float) -> None:
        self._api_key = api_key
        self._template = template
        self._seconds = seconds
        self._remote: Any = None
        self._mirror = Mirror(self)
        self._lock = anyio.Lock()

    async def run(self, code: str, language: str, context: ToolContext) -> ToolResult:
        await run_sync(importlib.import_module, "e2b_code_interpreter")  # Slow, so not on the event loop.
        import httpx
        from e2b import exceptions

        async with self._lock:
            try:
                notes = await self._connect()
                notes += await self._mirror.push(context, code)
                result = await self._execute(code, language, context)
                notes += await self._mirror.pull(context)
            except exceptions.AuthenticationException:
                raise ToolError("E2B refused the key. The operator must correct E2B_API_KEY.") from None
            except (exceptions.SandboxException, exceptions.ServiceBusyException, httpx.HTTPError, OSError) as error:
                reason = context.mask(str(error))[:500] or type(error).__name__
                raise ToolError(f"E2B failed: {reason}. {self._remedy(error)}") from error
        text = "\n".join(line for line in [result.text, *notes] if line)
        return result.model_copy(update={"text": text or "The program printed nothing."})

    async def aclose(self) -> None:
        remote = self._remote
        self._remote = None
        if remote:
            with anyio.move_on_after(REQUEST_SECONDS, shield=True):
                try:
                    await remote.kill()
                except Exception as error:
                    logger.warning("An E2B sandbox could not be shut down, and will expire: %s", type(error).__name__)

    def _remedy(self, error: Exception) -> str:
        from e2b import exceptions

        status = getattr(error, "status_code", None)
        if self._remote is None:  # No sandbox could be made.
            if status == 404 or isinstance(error, exceptions.TemplateException | exceptions.NotFoundException):
                return "The operator must correct `template` under [tools.code] in roma.toml."
            if status == 400 and self._seconds > HOBBY_LIFETIME_SECONDS:
                return (
                    f"E2B's Hobby plan allows {HOBBY_LIFETIME_SECONDS:,} s. The operator must lower `timeout_seconds` "
                    "under [tools.code] in roma.toml."
                )
            if status in (400, 403):
                return "The operator must check the E2B account, and `template` under [tools.code] in roma.toml."
        return "Try again."

    def _lifetime(self) -> int:
        """Within the limit of the cheapest plan that allows a program its time."""
        longest = HOBBY_LIFETIME_SECONDS if self._seconds <= HOBBY_LIFETIME_SECONDS else PRO_LIFETIME_SECONDS
        return min(int(self._seconds) + IDLE_SECONDS, longest)

    async def _connect(self) -> list[str]:
        """Extend the sandbox's life or make a new one, and return a note if the last one was lost."""
        from e2b.exceptions import NotFoundException
        from e2b_code_interpreter import AsyncSandbox

        lifetime = self._lifetime()
        notes = []
        if self._remote:
            with suppress(NotFoundException):
                await self._remote.set_timeout(lifetime)
                return []
            self._remote = None
            notes.append("The last sandbox had expired, so packages must be installed again.")
        # A cancellation must not lose the id of a sandbox that is being billed.
        with anyio.fail_after(REQUEST_SECONDS, shield=True):
            self._remote = await AsyncSandbox.create(self._template, timeout=lifetime, api_key=self._api_key)
        self._mirror = Mirror(self)
        return notes

    async def _execute(self, code: str, language: str, context: ToolContext) -> ToolResult:
        printed, execution = await self._run_in_new_interpreter(code, language)
        printed = context.mask(printed)[:MAX_OUTPUT].rstrip("\n")
        if execution is None:
            limits = f"Stopped. The limits are {self._seconds:g} s and {MAX_OUTPUT:,} characters of output."
            return ToolResult(text=f"{printed}\n{limits}".strip(), is_error=True)

        lines = [printed]
        images = []
        for shown in execution.results:
            if shown.png or shown.jpeg:
                name, content = _chart_file(shown)
                images.append(await context.write(name, content))
                lines.append(f"Saved {name}.")
            elif shown.text:
                lines.append(context.mask(shown.text)[:MAX_OUTPUT])
        error = execution.error
        if error:
            lines.append(context.mask(_COLOUR_CODE.sub("", error.traceback))[-_MAX_ERROR_CHARACTERS:])
            lines.append(f"{error.name}: {context.mask(error.value)[:_MAX_ERROR_CHARACTERS]}")
        return ToolResult(text="\n".join(line for line in lines if line), is_error=bool(error), images=images)

    async def _run_in_new_interpreter(self, code: str, language: str) -> tuple[str, Any]:
        """What the program printed, and E2B's account of it, which is None if it was stopped at a limit."""
        await self._remote.files.make_dir(FOLDER)
        interpreter = await self._remote.create_code_context(cwd=FOLDER, language=language)
        limit = anyio.move_on_after(self._seconds)
        printed = []
        size = 0

        def collect(message: Any) -> None:
            nonlocal size
            printed.append(message.line)
            size += len(message.line)
            if size > MAX_OUTPUT:
                limit.cancel()

        execution = None
        try:
            with limit:
                timeout = self._seconds + REQUEST_SECONDS
                execution = await self._remote.run_code(
                    code, context=interpreter, on_stdout=collect, on_stderr=collect, timeout=timeout
                )
        finally:
            # Removing the interpreter is what stops a program that is still running.
            with anyio.move_on_after(_STOP_SECONDS, shield=True), suppress(Exception):
                await self._remote.remove_code_context(interpreter)
        return "".join(printed), execution

    # The methods below make the sandbox a `Disk` for its mirror.

    async def listing(self) -> Mapping[str, FileState]:
        from e2b import FileType
        from e2b.exceptions import FileNotFoundException

        try:
            entries = await self._remote.files.list(FOLDER, depth=_MAX_DEPTH)
        except FileNotFoundException:
            return {}
        return {
            entry.path.removeprefix(f"{FOLDER}/"): FileState(entry.size, entry.modified_time)
            for entry in entries
            if entry.type == FileType.FILE and not _IGNORED_FOLDER.search(entry.path)
        }

    async def read(self, name: str) -> bytes:
        return bytes(await self._remote.files.read(f"{FOLDER}/{name}", format="bytes"))

    async def write(self, name: str, content: bytes) -> None:
        await self._remote.files.write(f"{FOLDER}/{name}", content)

    async def remove(self, name: str) -> None:
        await self._remote.files.remove(f"{FOLDER}/{name}")


def _chart_file(shown: Any) -> tuple[str, bytes]:
    content = base64.b64decode(shown.png or shown.jpeg)
    suffix = "png" if shown.png else "jpg"
    return f"chart-{hashlib.sha256(content).hexdigest()[:8]}.{suffix}", content
