"""Asking a host on stdio which folders it has open.

It is asked at each call that needs to know. That follows changes in both eras, though only one can announce them.
"""

from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import anyio
from anyio import to_thread
from mcp import MCPError
from mcp.server.mcpserver import Context
from mcp.types import InputRequiredResult, ListRootsRequest, ListRootsResult, NotificationParams
from pydantic import ValidationError

from roma_server.config import settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.mcp.wire import PROTOCOL_2026, RequestContext
from roma_server.service.inputs import project

ANSWER_SECONDS = 5  # A host answers without asking its user, so this is ample.
SILENCE_SECONDS = 300  # How long a host that did not answer is left alone, so that not every call waits for it.
_KEY = "roots"


class HostRoots:
    def __init__(self) -> None:
        self._started_in = _working_folder()
        self._named: list[Path] = []
        """The host's latest answer."""
        self._unanswered_since: float | None = None

    async def add_to(
        self, caller: Caller, given: arguments.Arguments, context: Context[Any, Any]
    ) -> Caller | InputRequiredResult:
        """The caller with its project; or, for a 2026 host, the question that it must answer and call again with."""
        if not (_needs_project(given) and project.may_have_project(settings.load(), caller)):
            return caller
        is_second_round = context.request_state is not None or context.input_responses is not None
        if is_second_round:
            self._take((context.input_responses or {}).get(_KEY))
        elif _has_roots(context) and not self._is_silent():
            self._note_question()
            if (context.protocol_version or "") >= PROTOCOL_2026:
                return InputRequiredResult(input_requests={_KEY: ListRootsRequest()}, request_state=_KEY)
            await self._ask_in_session(context)
        return await to_thread.run_sync(project.with_project, caller, self._named, self._started_in)

    def _is_silent(self) -> bool:
        if self._unanswered_since is None:
            return False
        return ANSWER_SECONDS <= anyio.current_time() - self._unanswered_since < SILENCE_SECONDS

    def _note_question(self) -> None:
        now = anyio.current_time()
        if self._unanswered_since is None or now - self._unanswered_since >= SILENCE_SECONDS:
            self._unanswered_since = now

    async def hear_of_change(self, request: RequestContext, params: NotificationParams) -> None:
        """A host that announces a change is worth asking again."""
        self._unanswered_since = None

    async def _ask_in_session(self, context: Context[Any, Any]) -> None:
        with anyio.move_on_after(ANSWER_SECONDS):
            try:
                self._take(await context.session.send_request(ListRootsRequest(), ListRootsResult))
            except (MCPError, ValidationError):
                self._take(None)

    def _take(self, reply: object) -> None:
        self._unanswered_since = None
        roots = reply.roots if isinstance(reply, ListRootsResult) else []
        self._named = [_path_of(str(root.uri)) for root in roots]


def _needs_project(given: arguments.Arguments) -> bool:
    if isinstance(given, arguments.Plan):
        return not given.run_id
    return isinstance(given, arguments.Rerun | arguments.Describe)


def _has_roots(context: Context[Any, Any]) -> bool:
    """Asking a host that has not declared them fails the whole call."""
    capabilities = context.client_capabilities
    return capabilities is not None and capabilities.roots is not None


def _path_of(uri: str) -> Path:
    parts = urlsplit(uri)
    if parts.netloc:  # Another machine's folder must not pass for the one with that path here.
        return Path(f"//{parts.netloc}{unquote(parts.path)}")
    return Path(url2pathname(parts.path))


def _working_folder() -> Path | None:
    try:
        return Path.cwd()
    except OSError:  # It has been deleted.
        return None
