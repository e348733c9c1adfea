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
SETTLE_SECONDS = 2.0  # For other calls to end, and so leave only the one that a question belongs to.
SETTLE_POLL_SECONDS = 0.05
_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


class Call:
    """A request in flight. Its clock stands still while a person is being asked."""

    def __init__(self, context: ToolContext | None, seconds: float) -> None:
        self.context = context
        self.clock = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        self.status = 0
        """The HTTP status of the latest response to it."""
        self.media_type = ""
        """That response's Content-Type."""
        self.open_questions: set[anyio.CancelScope] = set()
        self.answers: dict[str, types.ElicitResult] = {}
        self.replay: dict[str, types.ElicitResult] = {}
        """Answers to give again, unasked, because the server forgot them."""
        self._asked = 0
        self._pauses = 0
        self._seconds_left = seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._seconds_left = self.clock.deadline - anyio.current_time()
            self.clock.deadline = math.inf
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.clock.deadline = anyio.current_time() + self._seconds_left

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
    candidates = _candidates(calls)

    def in_flight() -> list[Call]:
        return [call for call in candidates if call in calls]

    with ExitStack() as clocks:
        for call in candidates:
            clocks.enter_context(call.paused())
        with anyio.move_on_after(SETTLE_SECONDS):
            while len(in_flight()) > 1:  # noqa: ASYNC110
                await anyio.sleep(SETTLE_POLL_SECONDS)
        while live := in_flight():
            workspaces = {call.context.folder for call in live if call.context}  # Each run has its own.
            if len(workspaces) > 1:
                return f"Several runs are calling. Set max_concurrency = 1 under [servers.{server}] in roma.toml."
            call = min(live, key=lambda call: len(call.open_questions))
            with anyio.CancelScope() as scope:  # Cancelled if that call ends first.
                call.open_questions.add(scope)
                try:
                    return await call.ask(server, params)
                finally:
                    call.open_questions.discard(scope)
    return "Questions can be answered only during a tool call."


def _candidates(calls: list[Call]) -> list[Call]:
    """The calls that may have caused the question that is being handled."""
    known = current_call.get()
    if known and known in calls:
        calls = [known]
    return [call for call in calls if call.context]


def _question(server: str, params: types.ElicitRequestParams) -> Approval:
    note = f"Asked by the MCP server {server!r}."
    if isinstance(params, types.ElicitRequestURLParams):
        return Approval(kind="question", goal=params.message, note=f"{note} Answer 'done' after you visit {params.url}")
    fields = _fields(params)
    if len(fields) > 1:
        return Approval(kind="question", goal=params.message, note=note, output_schema=params.requested_schema)
    if not fields:
        note += " Answer 'yes', or reject."
    for name, field in fields.items():
        note += f" Answer with the value of {name!r}: {json.dumps(field, ensure_ascii=False)}"
    return Approval(kind="question", goal=params.message, note=note)


def _fields(params: types.ElicitRequestFormParams) -> dict[str, Any]:
    return dict(params.requested_schema.get("properties") or {})


def _content(params: types.ElicitRequestParams, text: str) -> dict[str, Any] | None:
    """The person's answer as the form's values. A ValueError says why it does not fit."""
    if isinstance(params, types.ElicitRequestURLParams):
        return None
    fields = _fields(params)
    given = _parse_answer(fields, text.strip())
    content = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    content |= {name: value for name, value in given.items() if name in fields and value is not None}
    for name, value in content.items():
        _check_field(name, fields[name], value)
    for name in params.requested_schema.get("required") or ():
        if name not in content:
            raise ValueError(f"{name} is required")
    return content


def _parse_answer(fields: dict[str, Any], text: str) -> dict[str, Any]:
    """A form with one field may be answered with the bare value. A larger one needs a JSON object."""
    if not fields:
        if _YES_OR_NO.get(text.lower()) is False:
            raise ValueError("to say no, reject the question")
        return {}
    value: Any = text
    with suppress(ValueError):
        value = json.loads(text or "{}")
    if len(fields) > 1:
        if not isinstance(value, dict):
            raise ValueError("it must be a JSON object")
        return value

    if isinstance(value, dict) and value.keys() <= fields.keys():
        return value
    [(name, field)] = fields.items()
    if field.get("type") == "string":
        return {name: text}
    if field.get("type") == "boolean":
        return {name: _YES_OR_NO.get(text.lower(), value)}
    return {name: value}


def _check_field(name: str, schema: dict[str, Any], value: Any) -> None:
    # Rules with a reference are skipped, since the validator would fetch whatever address it names.
    rules = {key: rule for key, rule in schema.items() if "$ref" not in json.dumps({key: rule})}
    error = next(Draft202012Validator(rules).iter_errors(value), None)
    if error:
        raise ValueError(f"{name}: {error.message}")
