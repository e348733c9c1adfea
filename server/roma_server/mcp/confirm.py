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

ANSWER_SECONDS = 600
MODERN = "2026-07-28"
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
    elicitation = context.client_capabilities.elicitation if context.client_capabilities else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


async def confirm(
    context: Context[Any, Any], steps: list[Step], given: arguments.Approve
) -> bool | InputRequiredResult:
    """Whether the person confirmed; or, for a 2026 host, the question that it must put and then call again with."""
    message = "\n\n".join(_describe(Approval.model_validate_json(step.inputs), given) for step in steps)
    if (context.protocol_version or "") >= MODERN:
        # The key binds the reply to what was shown.
        key = "confirm-" + sha256(f"{given.run_id}{[step.id for step in steps]}{message}".encode()).hexdigest()[:16]
        if (reply := (context.input_responses or {}).get(key)) is None:
            question = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=_FORM))
            return InputRequiredResult(input_requests={key: question})
    else:
        try:
            with anyio.fail_after(ANSWER_SECONDS):
                reply = await context.session.elicit_form(message, _FORM, related_request_id=context.request_id)
        except (MCPError, TimeoutError):
            return False
    return isinstance(reply, ElicitResult) and reply.action == "accept" and (reply.content or {}).get("confirm") is True


def _describe(approval: Approval, given: arguments.Approve) -> str:
    goal = shorten(approval.goal, 500)
    if approval.kind in ("tool", "retry"):
        again = " again? It may already have taken effect." if approval.kind == "retry" else "?"
        return f"Call {approval.tool}{again}\n{shorten(json.dumps(approval.arguments, ensure_ascii=False), 4000)}"
    if approval.kind == "plan":
        lines = [f"- {shorten(subtask.goal, 200)}" for subtask in given.subtasks or approval.subtasks or ()]
        return shorten("\n".join([f"Run this plan for: {goal}", *(lines or ["- Do it in one piece."])]), 4000)
    lead = "Send this answer to" if approval.kind == "question" else "Accept this result for"
    return f"{lead}: {goal}\n{shorten(given.result or approval.result or '', 2000)}"
