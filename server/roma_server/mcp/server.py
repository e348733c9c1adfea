"""The MCP face."""

from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server.context import HandlerResult
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import GetPromptResult, InputRequiredResult, Prompt, ResourceTemplate, Tool
from pydantic import AnyUrl, ValidationError

from roma_engine import RomaError
from roma_engine.errors import explain, unknown
from roma_engine.storage.records import RunRecord
from roma_server.config import settings
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.contract.verbs import VERBS
from roma_server.mcp import app as mcp_app
from roma_server.mcp import confirm as confirming
from roma_server.mcp import prompts as mcp_prompts
from roma_server.mcp import resources as mcp_resources
from roma_server.mcp import tasks as mcp_tasks
from roma_server.mcp.subscriptions import Subscriptions, background
from roma_server.mcp.tools import INSTRUCTIONS, tool_list
from roma_server.mcp.wire import caller_of, tool_result
from roma_server.service import answers as answering
from roma_server.service.runs import Progress, Runs

QUIET_SECONDS = 10  # Hosts that see no progress for long give up on a call.


class RomaServer(MCPServer[Any]):
    """Tools are listed and checked here rather than by the SDK, whose schemas and coercions trouble some hosts."""

    def __init__(self, runs: Runs) -> None:
        super().__init__(
            "roma-mcp",
            instructions=INSTRUCTIONS,
            version=version("roma-mcp"),
            log_level="WARNING",
            extensions=[mcp_tasks.Tasks(runs), mcp_app.extension(runs)],
            lifespan=background,
        )
        self.runs = runs
        # Work that a request starts would inherit the SDK's span, and send leaf servers that in place of its own.
        self.middleware[:] = [layer for layer in self.middleware if type(layer).__name__ != "OpenTelemetryMiddleware"]
        # MCPServer has no public way to let these depend on who is asking.
        handle, subscriptions = self._lowlevel_server.add_request_handler, Subscriptions(runs)
        handle("resources/list", types.PaginatedRequestParams, partial(mcp_resources.page, runs, self.list_resources))
        handle("subscriptions/listen", types.SubscriptionsListenRequestParams, subscriptions.listen)
        handle("resources/subscribe", types.SubscribeRequestParams, subscriptions.subscribe)
        handle("resources/unsubscribe", types.UnsubscribeRequestParams, subscriptions.unsubscribe)

    async def list_resource_templates(self) -> list[ResourceTemplate]:
        return mcp_resources.TEMPLATES

    async def read_resource(
        self, uri: AnyUrl | str, context: Context[Any, Any] | None = None
    ) -> Iterable[ReadResourceContents] | InputRequiredResult:
        if context and (address := mcp_resources.Address.of(str(uri))):
            return [await mcp_resources.read(self.runs, caller_of(context.request_context), address)]
        return await super().read_resource(uri, context)

    async def list_prompts(self) -> list[Prompt]:
        return mcp_prompts.listed()

    async def get_prompt(
        self, name: str, arguments: dict[str, Any] | None = None, context: Context[Any, Any] | None = None
    ) -> GetPromptResult:
        return mcp_prompts.filled(name, arguments or {})

    async def list_tools(self) -> list[Tool]:
        return tool_list()

    async def call_tool(  # type: ignore[override]  # The Tasks extension adds a kind of result.
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> HandlerResult:
        assert context
        if name not in VERBS:
            raise ToolError(unknown("tool", name, VERBS))
        try:
            given = VERBS[name].takes.model_validate(arguments)
            return await self._call(given, caller_of(context.request_context), context)
        except ValidationError as error:
            raise ToolError(f"Wrong arguments for {name}: {explain(error)}") from None
        except RomaError as error:
            raise ToolError(str(error)) from None

    async def _call(self, given: arguments.Arguments, caller: Caller, context: Context[Any, Any]) -> HandlerResult:
        runs, started = self.runs, anyio.current_time()
        match given:
            case arguments.GetTrace():
                return tool_result(await runs.trace(caller, given))
            case arguments.Cancel():
                return tool_result(await runs.wait(caller, await runs.cancel(caller, given), 0))
            case arguments.Plan():
                run_id = await runs.solve(caller, given)
            case arguments.Rerun():
                run_id = await runs.rerun(caller, given)
            case arguments.Respond():
                run_id = await runs.respond(caller, given)
            case arguments.Approve():
                confirmed = await self._confirm(given, caller, context)
                if confirmed is False:
                    return tool_result(await runs.wait(caller, given.run_id, 0) | {"next": confirming.UNCONFIRMED})
                if confirmed is not True:
                    return confirmed
                run_id = await runs.approve(caller, given)
            case _:
                return tool_result(await runs.describe(caller))
        seconds = given.wait_seconds - (anyio.current_time() - started)
        if mcp_tasks.declared(context.request_context):
            return await mcp_tasks.result_or_task(runs, caller, run_id, seconds)
        return tool_result(await runs.wait(caller, run_id, seconds, _reporter(context)))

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
