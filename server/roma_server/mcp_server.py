"""The MCP face."""

import json
import os
import re
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, TextContent, Tool
from pydantic import ValidationError

from roma_engine import RomaError
from roma_engine.errors import explain, unknown
from roma_engine.storage.records import RunRecord
from roma_server import answering, arguments, confirming, settings
from roma_server.arguments import Caller
from roma_server.mcp_tools import INSTRUCTIONS, VERBS, tool_list
from roma_server.runs import Progress, Runs, State

QUIET_SECONDS = 10  # Hosts that see no progress for long give up on a call.
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class RomaServer(MCPServer[Any]):
    """Tools are listed and checked here rather than by the SDK, whose schemas and coercions trouble some hosts."""

    def __init__(self, runs: Runs) -> None:
        super().__init__("roma-mcp", instructions=INSTRUCTIONS, version=version("roma-mcp"), log_level="WARNING")
        self.runs = runs

    async def list_tools(self) -> list[Tool]:
        return tool_list()

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        assert context
        if name not in VERBS:
            raise ToolError(unknown("tool", name, VERBS))
        try:
            result = await self._call(
                VERBS[name][0].model_validate(arguments), caller_of(context.request_context), context
            )
        except ValidationError as error:
            raise ToolError(f"Wrong arguments for {name}: {explain(error)}") from None
        except RomaError as error:
            raise ToolError(str(error)) from None
        return result if isinstance(result, InputRequiredResult) else tool_result(result)

    async def _call(
        self, given: arguments.Arguments, caller: Caller, context: Context[Any, Any]
    ) -> State | InputRequiredResult:
        runs, started = self.runs, anyio.current_time()
        match given:
            case arguments.GetTrace():
                return await runs.trace(caller, given)
            case arguments.Cancel():
                return await runs.wait(caller, await runs.cancel(caller, given), 0)
            case arguments.Plan():
                run_id = await runs.solve(caller, given)
            case arguments.Rerun():
                run_id = await runs.rerun(caller, given)
            case arguments.Respond():
                run_id = await runs.respond(caller, given)
            case arguments.Approve():
                confirmed = await self._confirm(given, caller, context)
                if confirmed is False:
                    return await runs.wait(caller, given.run_id, 0) | {"next": confirming.UNCONFIRMED}
                if confirmed is not True:
                    return confirmed
                run_id = await runs.approve(caller, given)
            case _:
                return await runs.describe()
        return await runs.wait(
            caller, run_id, given.wait_seconds - (anyio.current_time() - started), _reporter(context)
        )

    async def _confirm(
        self, given: arguments.Approve, caller: Caller, context: Context[Any, Any]
    ) -> bool | InputRequiredResult:
        """A roma-mcp above this one in a chain has asked the person already."""
        current = settings.load()
        if (
            given.decision != "approve"
            or caller.chain_depth
            or not (current.confirm_approvals and confirming.can_ask(context))
        ):
            return True
        steps = await answering.decide(self.runs.wiring, current, await self.runs.get(caller, given.run_id), given)
        if not steps:
            return True
        given.approval_ids = [step.id for step in steps]  # Nothing that appears meanwhile is approved with these.
        return await confirming.confirm(context, steps, given)


def tool_result(result: State) -> CallToolResult:
    """Some hosts read only the text, and some only the structured content."""
    text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    if "text" in result:
        text = result["text"] + (f"\nnext_cursor: {result['next_cursor']}" if result["next_cursor"] else "")
    return CallToolResult(content=[TextContent(type="text", text=text)], structured_content=result)


def caller_of(request_context: Any) -> Caller:
    """Whom the HTTP guard admitted, or on stdio the operator, with what the request's `_meta` says."""
    request, meta = request_context.request, request_context.meta or {}
    caller: Caller = request.scope["roma.caller"] if request else Caller()
    chain = meta["roma/chain"] if isinstance(meta.get("roma/chain"), dict) else {}
    wishes = chain["limits"] if isinstance(chain.get("limits"), dict) else {}
    depths = [str(depth) for depth in (chain.get("depth"), os.environ.get("ROMA_CHAIN_DEPTH"))]
    parent = str(meta.get("traceparent") or (request and request.headers.get("traceparent")))
    return replace(
        caller,
        chain_depth=max((int(depth[:9]) for depth in depths if depth.isdecimal()), default=0),
        chain_limits={
            name: max(int(amount) if name == "max_tokens" else amount, 0)
            for name in ("max_tokens", "max_cost_usd", "max_seconds")
            if isinstance(amount := wishes.get(name), int | float) and abs(amount) < 1e18
        },
        traceparent=parent if _TRACEPARENT.fullmatch(parent) else None,
    )


def _reporter(context: Context[Any, Any]) -> Progress:
    done, beats, sent = -1, 0, 0.0

    async def report(run: RunRecord) -> None:
        nonlocal done, beats, sent
        if run.done > done or anyio.current_time() - sent > QUIET_SECONDS:
            beats = 0 if run.done > done else beats + 1
            done, sent = run.done, anyio.current_time()
            # The protocol wants each value above the last, so a beat with no news creeps towards the next node.
            await context.report_progress(
                done + beats / (beats + 100), run.nodes, f"{done} of {run.nodes} nodes done ({run.id})"
            )

    return report
