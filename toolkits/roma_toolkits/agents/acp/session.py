"""One session with an agent. What the agent sends is queued, and the engine takes it as events, in order.

The library's typed client drops the usage that agents put in a turn's result, so this uses its plain connection.
No file or terminal methods are offered: an agent uses its own tools, in its own copy.
"""

import asyncio
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import anyio
from acp import PROTOCOL_VERSION, WIRE_VALIDATION_CONTEXT, RequestError, schema
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from roma_engine import Failure, Interruption
from roma_engine.errors import explain
from roma_engine.tools.agent import Answer, Event, Permission, Spending
from roma_toolkits.agents.acp import faults
from roma_toolkits.agents.acp.actions import action_of, merged
from roma_toolkits.agents.acp.meter import Meter
from roma_toolkits.agents.acp.process import AgentProcess
from roma_toolkits.agents.options import AgentOptions
from roma_toolkits.agents.presets import Preset

OPENING_SECONDS = 90  # A program may first have to be fetched.
CLOSING_SECONDS = 1
LOOK_SECONDS = 1  # How often to look whether the process is still there. A child of it may hold its pipes open.
LONGEST_ANSWER = 2_000_000  # Characters.
_ASKING_MODE = "default"  # What most agents call the mode in which they ask.
_PLANNING_MODE = "plan"  # It allows less, so an agent may enter it by itself.

Model = TypeVar("Model", bound=BaseModel)


class AcpSession:
    def __init__(self, process: AgentProcess, folder: Path, options: AgentOptions, preset: Preset) -> None:
        self._name = process.name
        self._process = process
        self._folder = folder
        self._preset = preset
        self._timeout_seconds = options.timeout_seconds
        self._seconds_left = options.timeout_seconds
        self._meter = Meter(options)
        self._id = ""
        self._mode: str | None = None
        self._events: asyncio.Queue[Event | Failure | Interruption] = asyncio.Queue()
        self._turn: asyncio.Task[None] | None = None
        self._calls: dict[str, schema.ToolCallUpdate] = {}
        self._decisions: dict[int, asyncio.Future[bool]] = {}
        self._permission_ids = count()
        self._text = ""
        """The latest message. Those before an action are remarks on the way."""
        self._has_acted_since = False
        self._has_refused = False
        self._connection = Connection(self._receive, process.stdin, process.stdout)

    # Opening and closing

    async def open(self) -> None:
        try:
            with anyio.fail_after(OPENING_SECONDS):
                await self._open()
        except TimeoutError:
            problem = f"The agent {self._name} opened no session in {OPENING_SECONDS} s. Does its command speak ACP?"
            raise Interruption("agent_unavailable", problem) from None
        except Failure as failure:  # It has not seen the task yet, so every task would meet this.
            raise Interruption("agent_unavailable", f"{failure} Check its command in roma.toml.") from None

    async def _open(self) -> None:
        offer = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}}
        version = (await self._request("initialize", offer)).get("protocolVersion")
        if version != PROTOCOL_VERSION:
            raise Failure("agent_error", f"The agent {self._name} speaks ACP {version}, and not {PROTOCOL_VERSION}.")
        parameters: dict[str, Any] = {"cwd": str(self._folder), "mcpServers": []}
        if self._preset.session_options:
            parameters["_meta"] = self._preset.session_options
        opened = self._read(schema.NewSessionResponse, await self._request("session/new", parameters))
        self._id = opened.session_id
        await self._set_mode(opened)

    async def _set_mode(self, opened: schema.NewSessionResponse) -> None:
        offered = [mode.id for mode in opened.modes.available_modes] if opened.modes else []
        mode = self._preset.mode or (_ASKING_MODE if _ASKING_MODE in offered else None)
        if mode is None:
            return
        setting = next((option.id for option in opened.config_options or () if option.category == "mode"), None)
        try:
            if mode in offered:
                await self._request("session/set_mode", {"sessionId": self._id, "modeId": mode})
            elif setting:
                choice = {"sessionId": self._id, "configId": setting, "value": mode}
                await self._request("session/set_config_option", choice)
            else:
                raise Failure("agent_error", f"It offers: {', '.join(offered) or 'no modes'}.")
        except Failure as failure:
            problem = f"The agent {self._name} cannot be put in the mode {mode!r}, so it might act without asking."
            raise Interruption("agent_unavailable", f"{problem} It was given no task. {failure}") from None
        self._mode = mode

    async def close(self) -> None:
        if self._turn and not self._turn.done():
            with anyio.move_on_after(CLOSING_SECONDS, shield=True), suppress(OSError):
                await self._connection.send_notification("session/cancel", {"sessionId": self._id})
            self._turn.cancel()
        with anyio.move_on_after(CLOSING_SECONDS, shield=True), suppress(OSError):
            await self._connection.close()

    # What the engine calls

    def send(self, prompt: str) -> None:
        self._text = ""
        self._has_refused = False
        self._meter.note_prompt(prompt)
        self._events.put_nowait(Spending(self._meter.total()))
        self._turn = asyncio.create_task(self._take_turn(prompt))

    async def next_event(self) -> Event:
        """Only the time spent here counts against the agent's limit, so a person may take as long as they like."""
        while self._seconds_left > 0:
            had_ended = self._process.has_ended
            event = None
            started = anyio.current_time()
            with anyio.move_on_after(LOOK_SECONDS):
                event = await self._events.get()
            self._seconds_left -= anyio.current_time() - started
            if isinstance(event, Exception):
                raise event
            if event:
                return event
            if had_ended:
                raise await self._crash()
        limit = f"{self._timeout_seconds:g} seconds (timeout_seconds under [agents.{self._name}] in roma.toml)"
        raise Failure("timeout", f"The agent {self._name} was stopped after {limit}.")

    def decide(self, permission: Permission, *, allow: bool) -> None:
        self._has_refused |= not allow
        decision = self._decisions.pop(permission.id)
        if not decision.done():  # The agent may have withdrawn its request.
            decision.set_result(allow)

    # What is sent

    async def _take_turn(self, prompt: str) -> None:
        try:
            parameters = {"sessionId": self._id, "prompt": [{"type": "text", "text": prompt}]}
            result = await self._request("session/prompt", parameters)
            with suppress(ValidationError):  # It reported none.
                self._meter.note_turn(schema.Usage.model_validate(result.get("usage")))
            self._events.put_nowait(Spending(self._meter.total()))
            reason = result.get("stopReason")
            text = self._text.strip()
            if reason != "end_turn" and not (reason == "cancelled" and self._has_refused):
                raise faults.from_stop(self._name, reason, text)
            self._events.put_nowait(Answer(text, ended_on_action=self._has_acted_since or reason == "cancelled"))
        except (Failure, Interruption) as error:
            self._events.put_nowait(error)

    async def _request(self, method: str, parameters: dict[str, Any]) -> dict[str, Any]:
        try:
            result = await self._connection.send_request(method, parameters)
        except RequestError as error:
            raise faults.from_error(self._name, error) from None
        except OSError:
            raise await self._crash() from None
        return result if isinstance(result, dict) else {}

    async def _crash(self) -> Failure:
        return Failure("agent_error", f"The agent {self._name} {await self._process.last_words()}")

    # What is received

    async def _receive(self, method: str, parameters: Any, is_notification: bool) -> dict[str, Any] | None:
        if method == "session/request_permission":
            return await self._ask(_parsed(schema.RequestPermissionRequest, parameters))
        if not is_notification:
            raise RequestError.method_not_found(method)
        if method == "session/update":
            with suppress(ValidationError):  # A kind of update that is newer than the library.
                self._update(_parsed(schema.SessionNotification, parameters).update)
        return None

    def _update(self, update: BaseModel) -> None:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._add_text(text)
            case schema.ToolCallStart() | schema.ToolCallProgress():
                fields = {name: getattr(update, name) for name in schema.ToolCallUpdate.model_fields}
                self._note_call(schema.ToolCallUpdate.model_construct(**fields))
            case schema.UsageUpdate():
                self._meter.note_update(update)
                self._events.put_nowait(Spending(self._meter.total()))
            case schema.CurrentModeUpdate(current_mode_id=mode):
                if self._turn and self._mode and mode not in (self._mode, _PLANNING_MODE):
                    problem = f"The agent {self._name} was stopped, as it left the mode {self._mode!r} for {mode!r}."
                    self._events.put_nowait(Failure("agent_error", problem))

    def _add_text(self, text: str) -> None:
        if self._has_acted_since and text.strip():
            self._text = ""
            self._has_acted_since = False
        if len(self._text) + len(text) > LONGEST_ANSWER:
            problem = f"The agent {self._name} was stopped, as its answer passed {LONGEST_ANSWER:,} characters."
            self._events.put_nowait(Failure("cut_off", problem))
        else:
            self._text += text

    def _note_call(self, update: schema.ToolCallUpdate) -> None:
        earlier = self._calls.get(update.tool_call_id)
        call = self._merge(update)
        if earlier is None or earlier.status != call.status:
            self._events.put_nowait(action_of(call, self._folder))

    def _merge(self, update: schema.ToolCallUpdate) -> schema.ToolCallUpdate:
        earlier = self._calls.get(update.tool_call_id)
        self._has_acted_since |= earlier is None
        self._calls[update.tool_call_id] = merged(earlier, update)
        return self._calls[update.tool_call_id]

    async def _ask(self, request: schema.RequestPermissionRequest) -> dict[str, Any]:
        """Nothing is ever allowed for good, since that would cover actions that nobody has seen."""
        call = self._merge(request.tool_call).model_copy(update={"status": "pending"})
        options = {option.kind: option.option_id for option in reversed(request.options)}
        is_allowed = False
        if "allow_once" in options:
            permission = Permission(next(self._permission_ids), action_of(call, self._folder))
            decision = asyncio.get_running_loop().create_future()
            self._decisions[permission.id] = decision
            self._events.put_nowait(permission)
            is_allowed = await decision
        chosen = options.get("allow_once" if is_allowed else "reject_once")
        if chosen is None:
            return {"outcome": {"outcome": "cancelled"}}
        return {"outcome": {"outcome": "selected", "optionId": chosen}}

    def _read(self, kind: type[Model], result: object) -> Model:
        try:
            return _parsed(kind, result)
        except ValidationError as error:
            raise Failure("agent_error", f"The agent {self._name} does not follow ACP: {explain(error)}.") from None


def _parsed(kind: type[Model], message: object) -> Model:
    return kind.model_validate(message, context=WIRE_VALIDATION_CONTEXT)
