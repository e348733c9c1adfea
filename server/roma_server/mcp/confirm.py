"""Asking the person, through the host's own dialog, whether an approval really comes from them."""

import json
from hashlib import sha256
from typing import Any

import anyio
from mcp import MCPError
from mcp.server.mcpserver import Context
from mcp.types import ElicitRequest, ElicitRequestFormParams, ElicitResult, InputRequiredResult

from roma_engine import Approval
from roma_engine.storage.records import Step
from roma_engine.text.strings import shorten
from roma_server.contract import arguments
from roma_server.mcp.wire import PROTOCOL_2026

ANSWER_SECONDS = 600
_LONGEST_DETAILS = 4000  # Characters of a plan or a call's arguments in the dialog.
UNCONFIRMED = (
    "The user did not confirm this in the host's dialog, so it is still pending: ask them what they want. If no dialog "
    "appeared, they can run `roma-mcp approve`, or set confirm_approvals = false in roma.toml."
)
# Some hosts accept an empty form unseen, so only this field, set to true, counts.
_FORM = {
    "type": "object",
    "properties": {"confirm": {"type": "boolean", "title": "Approve", "description": "Tick to approve."}},
    "required": ["confirm"],
}


def can_ask(context: Context[Any, Any]) -> bool:
    """Whether the host shows forms. One that declares elicitation without naming a mode does."""
    capabilities = context.client_capabilities
    if capabilities is None or capabilities.elicitation is None:
        return False
    return capabilities.elicitation.form is not None or capabilities.elicitation.url is None


async def confirm(
    context: Context[Any, Any], steps: list[Step], given: arguments.Approve
) -> bool | InputRequiredResult:
    """Whether the person confirmed; or, for a 2026 host, the question that it must put and then call again with."""
    message = "\n\n".join(_question(Approval.model_validate_json(step.inputs), given) for step in steps)
    if (context.protocol_version or "") < PROTOCOL_2026:
        return await _ask_in_session(context, message)

    # The key is a digest of what was shown, so that a reply cannot confirm anything else.
    shown = f"{given.run_id}{[step.id for step in steps]}{message}"
    key = "confirm-" + sha256(shown.encode()).hexdigest()[:16]
    reply = (context.input_responses or {}).get(key)
    if reply is None:
        question = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=_FORM))
        return InputRequiredResult(input_requests={key: question})
    return _is_confirmed(reply)


async def _ask_in_session(context: Context[Any, Any], message: str) -> bool:
    try:
        with anyio.fail_after(ANSWER_SECONDS):
            reply = await context.session.elicit_form(message, _FORM, related_request_id=context.request_id)
    except (MCPError, TimeoutError):
        return False
    return _is_confirmed(reply)


def _is_confirmed(reply: object) -> bool:
    if not isinstance(reply, ElicitResult) or reply.action != "accept":
        return False
    return (reply.content or {}).get("confirm") is True


def _question(approval: Approval, given: arguments.Approve) -> str:
    """What the dialog says of one approval, with the caller's edits."""
    goal = shorten(approval.goal, 500)
    if approval.kind in ("tool", "retry"):
        call = shorten(json.dumps(approval.arguments, ensure_ascii=False), _LONGEST_DETAILS)
        if approval.kind == "retry":
            return f"Call {approval.tool} again? It may already have taken effect.\n{call}"
        return f"Call {approval.tool}?\n{call}"
    if approval.rows is not None:
        estimate = json.dumps(approval.estimate, ensure_ascii=False)
        return shorten(f"Go on with the items of: {goal}\nEstimate: {estimate}\n{approval.note}", _LONGEST_DETAILS)
    if approval.kind == "plan":
        subtasks = given.subtasks or approval.subtasks or []
        listed = "\n".join(f"- {shorten(subtask.goal, 200)}" for subtask in subtasks) or "- Do it in one piece."
        return shorten(f"Run this plan for: {goal}\n{listed}", _LONGEST_DETAILS)
    result = shorten(given.result or approval.result or "", 2000)
    if approval.kind == "question":
        return f"Send this answer to: {goal}\n{result}"
    return f"Accept this result for: {goal}\n{result}"
