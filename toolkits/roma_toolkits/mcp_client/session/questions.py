"""Turns a server's elicitation into a `question` approval of the call that caused it."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
from jsonschema import Draft202012Validator
from mcp import types

from roma_engine import Approval, ToolContext

MAX_TRIES = 3
SETTLE_SECONDS = 2.0
_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


class Call:
    """A request in flight. Its clock stands still while a person is being asked."""

    def __init__(self, context: ToolContext | None, seconds: float) -> None:
        self.context = context
        self.clock = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        self.status = 0
        """The HTTP status of the latest response to it."""
        self.asks: set[anyio.CancelScope] = set()
        self.answers: dict[str, types.ElicitResult] = {}
        self.replay: dict[str, types.ElicitResult] = {}
        """Answers to give again, unasked, because the server forgot them."""
        self._asked = 0
        self._pauses = 0
        self._left = seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._left, self.clock.deadline = self.clock.deadline - anyio.current_time(), math.inf
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.clock.deadline = anyio.current_time() + self._left

    async def ask(self, server: str, params: types.ElicitRequestParams) -> types.ElicitResult:
        assert self.context
        question = _question(server, params)
        # The text is part of the name, so that a repeated call never gets the recorded answer to another question.
        digest = hashlib.sha256(question.model_dump_json().encode()).hexdigest()[:12]
        if digest in self.replay:
            return self.replay.pop(digest)
        for _ in range(MAX_TRIES):
            self._asked += 1
            decision = await self.context.ask(f"question{self._asked}-{digest}", question)
            if decision.decision != "approve":
                return types.ElicitResult(action="decline")
            try:
                content = _content(params, decision.result or "")
            except ValueError as error:
                question = question.model_copy(update={"note": f"That answer did not fit: {error}. {question.note}"})
            else:
                self.answers[digest] = types.ElicitResult(action="accept", content=content)
                return self.answers[digest]
        return types.ElicitResult(action="cancel")


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


async def answer(server: str, calls: list[Call], params: types.ElicitRequestParams) -> types.ElicitResult | str:
    """The person's answer, or why nobody can be asked. `calls` is the live list of the connection's requests.

    Over legacy stdio and SSE a question does not say which call it belongs to. Any call of the right run will do,
    since the answer goes back to the question and not to the call; a call of another run will not.
    """
    known = current_call.get()
    suspects = [call for call in calls if call.context and (call is known or known not in calls)]
    with ExitStack() as clocks:
        for call in suspects:
            clocks.enter_context(call.paused())
        with anyio.move_on_after(SETTLE_SECONDS):
            while sum(call in calls for call in suspects) > 1:  # noqa: ASYNC110
                await anyio.sleep(0.05)
        while live := [call for call in suspects if call in calls]:
            if len({call.context.folder for call in live if call.context}) > 1:
                return f"Several runs are calling. Set max_concurrency = 1 under [servers.{server}] in roma.toml."
            call = min(live, key=lambda call: len(call.asks))
            with anyio.CancelScope() as scope:  # Cancelled if that call ends first.
                call.asks.add(scope)
                try:
                    return await call.ask(server, params)
                finally:
                    call.asks.discard(scope)
    return "Questions can be answered only during a tool call."


def _question(server: str, params: types.ElicitRequestParams) -> Approval:
    note = f"Asked by the MCP server {server!r}."
    if isinstance(params, types.ElicitRequestURLParams):
        return Approval(kind="question", goal=params.message, note=f"{note} Answer 'done' after you visit {params.url}")
    fields = _fields(params)
    if len(fields) > 1:
        return Approval(kind="question", goal=params.message, note=note, output_schema=params.requested_schema)
    for name, field in fields.items():
        note += f" Answer with the value of {name!r}: {json.dumps(field, ensure_ascii=False)}"
    return Approval(kind="question", goal=params.message, note=note if fields else f"{note} Answer 'yes', or reject.")


def _fields(params: types.ElicitRequestFormParams) -> dict[str, Any]:
    return dict(params.requested_schema.get("properties") or {})


def _content(params: types.ElicitRequestParams, text: str) -> dict[str, Any] | None:
    if isinstance(params, types.ElicitRequestURLParams):
        return None
    fields = _fields(params)
    if not fields and _YES_OR_NO.get(text.strip().lower()) is False:
        raise ValueError("to say no, reject the question")
    content: Any = text.strip() if fields else ""
    with suppress(ValueError):
        content = json.loads(content or "{}")
    if len(fields) == 1 and not (isinstance(content, dict) and content.keys() <= fields.keys()):
        ((name, field),) = fields.items()
        if field.get("type") == "string":
            content = text.strip()
        elif field.get("type") == "boolean":
            content = _YES_OR_NO.get(text.strip().lower(), content)
        content = {name: content}
    if not isinstance(content, dict):
        raise ValueError("it must be a JSON object")
    defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    content = defaults | {name: value for name, value in content.items() if name in fields and value is not None}
    # Only the fields are checked, since a schema's references could name any address.
    for name, value in content.items():
        rules = {key: rule for key, rule in fields[name].items() if "$ref" not in json.dumps({key: rule})}
        for error in Draft202012Validator(rules).iter_errors(value):
            raise ValueError(f"{name}: {error.message}")
    if missing := [name for name in params.requested_schema.get("required") or () if name not in content]:
        raise ValueError(f"{missing[0]} is required")
    return dict(content)
