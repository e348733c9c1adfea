"""The MCP face."""

from collections.abc import Iterable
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
from roma_server.mcp import confirm, sdk
from roma_server.mcp.features import prompts, resources, tasks
from roma_server.mcp.features.app import ViewerApp
from roma_server.mcp.features.subscriptions import Subscriptions, background
from roma_server.mcp.roots import HostRoots
from roma_server.mcp.tools import INSTRUCTIONS, tool_list
from roma_server.mcp.wire import RequestContext, caller_of, progress_message, tool_result
from roma_server.service.replies.fitting import clipped
from roma_server.service.runs import Runs

QUIET_SECONDS = 10  # Hosts that see no progress for long give up on a call.
LONGEST_ERROR = 8000  # Bytes. An error may quote what the caller sent.


class RomaServer(MCPServer[Any]):
    """Tools are listed and checked here rather than by the SDK, whose schemas and coercions trouble some hosts."""

    def __init__(self, runs: Runs, host_roots: HostRoots | None = None) -> None:
        """`host_roots` is only for stdio, where the host and this server share a user and a machine."""
        super().__init__(
            "roma-mcp",
            instructions=INSTRUCTIONS,
            version=version("roma-mcp"),
            log_level="WARNING",
            extensions=[tasks.Tasks(runs), ViewerApp(runs)],
            lifespan=background,
        )
        self.runs = runs
        self._host_roots = host_roots
        if host_roots:
            sdk.listen(self, "notifications/roots/list_changed", host_roots.hear_of_change)
        # Work that a request starts would inherit the SDK's span, and send leaf servers that in place of its own.
        sdk.remove_tracing(self)
        subscriptions = Subscriptions(runs)
        sdk.handle(self, "resources/list", types.PaginatedRequestParams, self._list_resources_of_caller)
        sdk.handle(self, "subscriptions/listen", types.SubscriptionsListenRequestParams, subscriptions.listen)
        sdk.handle(self, "resources/subscribe", types.SubscribeRequestParams, subscriptions.subscribe)
        sdk.handle(self, "resources/unsubscribe", types.UnsubscribeRequestParams, subscriptions.unsubscribe)

    async def _list_resources_of_caller(
        self, request: RequestContext, params: types.PaginatedRequestParams
    ) -> types.ListResourcesResult:
        """The first page starts with the resources that belong to no run."""
        page = await resources.list_page(self.runs, caller_of(request), params.cursor)
        if not params.cursor:
            page.resources = [*await self.list_resources(), *page.resources]
        return page

    async def list_resource_templates(self) -> list[ResourceTemplate]:
        return resources.TEMPLATES

    async def read_resource(
        self, uri: AnyUrl | str, context: Context[Any, Any] | None = None
    ) -> Iterable[ReadResourceContents] | InputRequiredResult:
        address = resources.Address.parse(str(uri))
        if context and address:
            return [await resources.read(self.runs, caller_of(context.request_context), address)]
        return await super().read_resource(uri, context)

    async def list_prompts(self) -> list[Prompt]:
        return prompts.list_prompts()

    async def get_prompt(
        self, name: str, arguments: dict[str, Any] | None = None, context: Context[Any, Any] | None = None
    ) -> GetPromptResult:
        return prompts.get_prompt(name, arguments or {})

    async def list_tools(self) -> list[Tool]:
        return tool_list()

    async def call_tool(  # type: ignore[override]  # The Tasks extension adds a kind of result.
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> HandlerResult:
        assert context
        if name not in VERBS:
            raise ToolError(clipped(unknown("tool", name, VERBS), LONGEST_ERROR))
        try:
            given = VERBS[name].takes.model_validate(arguments)
            return await self._call(given, caller_of(context.request_context), context)
        except ValidationError as error:
            raise ToolError(clipped(f"Wrong arguments for {name}: {explain(error)}", LONGEST_ERROR)) from None
        except RomaError as error:
            raise ToolError(clipped(str(error), LONGEST_ERROR)) from None

    async def _call(self, given: arguments.Arguments, caller: Caller, context: Context[Any, Any]) -> HandlerResult:
        runs = self.runs
        started = anyio.current_time()
        if self._host_roots:
            placed = await self._host_roots.add_to(caller, given, context)
            if isinstance(placed, InputRequiredResult):
                return placed
            caller = placed
        match given:
            case arguments.GetTrace():
                return tool_result(await runs.trace(caller, given))
            case arguments.Work():
                return tool_result(await runs.work(caller, given))
            case arguments.Cancel():
                run_id = await runs.cancel(caller, given)
                return tool_result(await runs.wait(caller, run_id, 0))
            case arguments.Plan():
                run_id = await runs.solve(caller, given)
            case arguments.Rerun():
                run_id = await runs.rerun(caller, given)
            case arguments.Steer():
                run_id = await runs.steer(caller, given)
            case arguments.Respond():
                run_id = await runs.respond(caller, given)
            case arguments.Approve():
                confirmed = await self._confirm(given, caller, context)
                if isinstance(confirmed, InputRequiredResult):
                    return confirmed
                if not confirmed:
                    unchanged = await runs.wait(caller, given.run_id, 0)
                    return tool_result({**unchanged, "next": confirm.UNCONFIRMED})
                run_id = given.run_id.strip()
                if dropped := await runs.approve(caller, given):
                    return tool_result(await runs.wait(caller, run_id, given.wait_seconds, dropped=dropped))
            case _:
                return tool_result(await runs.describe(caller))

        seconds_left = given.wait_seconds - (anyio.current_time() - started)
        if tasks.is_declared(context.request_context):
            return await tasks.result_or_task(runs, caller, run_id, seconds_left)
        return tool_result(await runs.wait(caller, run_id, seconds_left, _ProgressReporter(context).report))

    async def _confirm(
        self, given: arguments.Approve, caller: Caller, context: Context[Any, Any]
    ) -> bool | InputRequiredResult:
        """Have the person confirm an approval in the host's dialog. It is True also where no dialog is called for."""
        if given.decision != "approve":
            return True
        if caller.chain_depth:  # The roma-mcp above this one has asked the person already.
            return True
        if not (settings.load().confirm_approvals and confirm.can_ask(context)):
            return True
        steps = await self.runs.approvals_meant(caller, given)
        if not steps:
            return True
        given.approval_ids = [step.id for step in steps]  # Nothing that appears meanwhile is approved with these.
        return await confirm.confirm(context, steps, given)


class _ProgressReporter:
    """Sends a progress notification when a node finishes, and a heartbeat when none has for a while."""

    def __init__(self, context: Context[Any, Any]) -> None:
        self._context = context
        self._done = -1
        self._heartbeats = 0
        self._sent_at = 0.0

    async def report(self, run: RunRecord) -> None:
        now = anyio.current_time()
        if run.done > self._done:
            self._heartbeats = 0
        elif now - self._sent_at > QUIET_SECONDS:
            self._heartbeats += 1
        else:
            return
        self._done = run.done
        self._sent_at = now
        # The protocol wants each value above the last, so heartbeats add a fraction that grows but stays below 1.
        fraction = self._heartbeats / (self._heartbeats + 100)
        await self._context.report_progress(run.done + fraction, run.nodes, progress_message(run))
