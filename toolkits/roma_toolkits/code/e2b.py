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
from roma_toolkits.code.sync import Mirror

FOLDER = "/home/user/workspace"
IDLE_SECONDS = 600  # E2B ends the sandbox by itself after this long, even if this process is killed.
REQUEST_SECONDS = 60
MAX_OUTPUT = 1_000_000

logger = logging.getLogger(__name__)


class Sandbox:
    """Programs take turns, each in a new interpreter. Files and installed packages stay."""

    def __init__(self, api_key: str, template: str | None, seconds: float) -> None:
        self._api_key, self._template, self._seconds = api_key, template, seconds
        self._remote: Any = None
        self._mirror = Mirror(self)
        self._turn = anyio.Lock()

    async def run(self, code: str, language: str, context: ToolContext) -> ToolResult:
        await run_sync(importlib.import_module, "e2b_code_interpreter")
        import httpx
        from e2b import exceptions

        async with self._turn:
            try:
                lines = await self._connect() + await self._mirror.push(context)
                result = await self._execute(code, language, context)
                lines = [result.text, *lines, *await self._mirror.pull(context)]
            except exceptions.AuthenticationException:
                raise ToolError("E2B refused the key. The operator must correct E2B_API_KEY.") from None
            except (exceptions.SandboxException, exceptions.ServiceBusyException, httpx.HTTPError, OSError) as error:
                raise ToolError(f"E2B failed: {str(error)[:500] or type(error).__name__}. Try again.") from error
        return result.model_copy(update={"text": "\n".join(filter(None, lines)) or "The program printed nothing."})

    async def aclose(self) -> None:
        remote, self._remote = self._remote, None
        if remote:
            with anyio.move_on_after(REQUEST_SECONDS, shield=True):
                try:
                    await remote.kill()
                except Exception as error:
                    logger.warning("An E2B sandbox could not be shut down, and will expire: %s", type(error).__name__)

    async def _connect(self) -> list[str]:
        from e2b.exceptions import NotFoundException
        from e2b_code_interpreter import AsyncSandbox

        lifetime, expired = int(self._seconds) + IDLE_SECONDS, self._remote is not None
        if self._remote:
            with suppress(NotFoundException):
                await self._remote.set_timeout(lifetime)
                return []
        # A cancellation must not lose the id of a sandbox that is being billed.
        with anyio.fail_after(REQUEST_SECONDS, shield=True):
            self._remote = await AsyncSandbox.create(self._template, timeout=lifetime, api_key=self._api_key)
        self._mirror = Mirror(self)
        return ["The last sandbox had expired, so packages must be installed again."] if expired else []

    async def _execute(self, code: str, language: str, context: ToolContext) -> ToolResult:
        await self._remote.files.make_dir(FOLDER)
        kernel = await self._remote.create_code_context(cwd=FOLDER, language=language)
        printed: list[str] = []
        size, execution = 0, None
        try:
            with anyio.move_on_after(self._seconds) as limit:

                def collect(message: Any) -> None:
                    nonlocal size
                    printed.append(message.line)
                    if (size := size + len(message.line)) > MAX_OUTPUT:
                        limit.cancel()

                execution = await self._remote.run_code(
                    code, context=kernel, on_stdout=collect, on_stderr=collect, timeout=self._seconds + REQUEST_SECONDS
                )
        finally:
            # Removing the interpreter is what stops a program that is still running.
            with anyio.move_on_after(10, shield=True), suppress(Exception):
                await self._remote.remove_code_context(kernel)
        lines, images = ["".join(printed)[:MAX_OUTPUT].rstrip("\n")], []
        if execution is None:
            lines.append(f"Stopped. The limits are {self._seconds:g} s and {MAX_OUTPUT:,} characters of output.")
            return ToolResult(text="\n".join(lines).strip(), is_error=True)
        for shown in execution.results:
            if picture := shown.png or shown.jpeg:
                content = base64.b64decode(picture)
                name = f"chart-{hashlib.sha256(content).hexdigest()[:8]}.{'png' if shown.png else 'jpg'}"
                images.append(await context.write(name, content))
                lines.append(f"Saved {name}.")
            else:
                lines.append((shown.text or "")[:MAX_OUTPUT])
        if error := execution.error:
            lines += [re.sub(r"\x1b\[[\d;]*m", "", error.traceback)[-4000:], f"{error.name}: {error.value[:4000]}"]
        return ToolResult(text="\n".join(filter(None, lines)), is_error=bool(error), images=images)

    async def listing(self) -> Mapping[str, tuple[int, object]]:
        from e2b import FileType
        from e2b.exceptions import FileNotFoundException

        try:
            entries = await self._remote.files.list(FOLDER, depth=20)
        except FileNotFoundException:
            return {}
        return {
            entry.path.removeprefix(f"{FOLDER}/"): (entry.size, entry.modified_time)
            for entry in entries
            if entry.type == FileType.FILE and not re.search(r"/(\.git|\.venv|__pycache__|node_modules)/", entry.path)
        }

    async def read(self, name: str) -> bytes:
        return bytes(await self._remote.files.read(f"{FOLDER}/{name}", format="bytes"))

    async def write(self, name: str, content: bytes) -> None:
        await self._remote.files.write(f"{FOLDER}/{name}", content)

    async def remove(self, name: str) -> None:
        await self._remote.files.remove(f"{FOLDER}/{name}")
