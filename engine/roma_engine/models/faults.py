"""What a provider's error means: try again, ask differently, give up on the call, or stop the run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from roma_engine.support.retry_after import seconds_to_wait
from roma_engine.text.strings import shorten

_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|credit|balance|funds)|credit balance|billing_hard_limit|no credit"
    r"|API usage limits|spending limit",
    re.I,
)
_NO_KEY = re.compile(
    r"api[_ -]?key.{0,60}(must be set|not valid|invalid|missing|not set|expired)|not logged in"
    r"|missing.{0,40}(api[_ -]?key|credential)|(incorrect|invalid) (x-)?api[_ -]?key",
    re.I,
)
_NO_MODEL = re.compile(
    r"LLM Provider NOT provided|model_not_found|(invalid|unknown|not a valid) model"
    r"|model\b.{0,100}(not found|does not exist|decommissioned)",
    re.I,
)
_FLAGGED = re.compile(r"flagged|moderation|content[_ ](policy|filter)", re.I)
_FUMBLED = re.compile(r"tool_use_failed|failed_generation|failed to (call|parse) (a )?(function|tool)", re.I)
_NO_TOOLS = re.compile(r"support\w* (for )?(tool|function)", re.I)
_TOO_LONG = re.compile(r"ContextWindowExceeded|context[_ ](length|size|window)", re.I)
_RETRY_DELAY = re.compile(r"retryDelay\W{1,8}([\d.]+)s")  # Google puts the wait in the body, not in a header.
_NOT_CONNECTED = ("ConnectError", "ConnectTimeout", "ClientConnectorError", "ConnectionRefusedError", "gaierror")

REMEDIES = {
    "bad_key": "Set the provider's key in its environment variable, or as api_key under [models] in roma.toml",
    "no_credit": "Add credit with the provider",
    "unknown_model": "Correct the model's name, as provider/model, in roma.toml or ROMA_MODEL",
    "unreachable": "Check the network, and api_base under [models] in roma.toml",
}
"""The faults of a whole provider, which interrupt a run."""


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    retry_after: float | None = None


def classify(error: Exception) -> Fault:
    status = getattr(error, "status_code", None)
    message = shorten(str(error).partition("\nTraceback")[0].replace("litellm.", "").strip(), 1000)
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if isinstance(error, TimeoutError):
        return Fault("timeout", "no reply came within timeout_seconds")
    if kinds.intersection(_NOT_CONNECTED) and not kinds & {"ServerDisconnectedError", "ConnectionResetError"}:
        return Fault("unreachable", message)
    # LiteLLM's message leaves out the provider's own code, and only that tells a spent balance from a rate limit.
    codes = " ".join(str(getattr(cause, "code", "")) for cause in _causes(error))
    if status == 402 or _NO_CREDIT.search(f"{message} {codes}"):
        return Fault("no_credit", message)
    if status == 429:
        return Fault("rate_limited", message, _retry_after(error))
    if "ContentPolicyViolationError" in kinds or _FLAGGED.search(message):
        return Fault("refused", message)
    if _FUMBLED.search(message):  # The model's slip, which some providers report as our fault.
        return Fault("provider_error", message)
    if _NO_TOOLS.search(message):
        return Fault("bad_request", message)
    if status in (401, 403) or _NO_KEY.search(message):
        return Fault("bad_key", message)
    if _TOO_LONG.search(message):
        return Fault("too_long", message)
    if status == 404 or _NO_MODEL.search(message):
        return Fault("unknown_model", message)
    if status in (400, 413, 422):
        return Fault("bad_request", message)
    return Fault("timeout" if status == 408 else "provider_error", message, _retry_after(error))


def account_fault(output: str) -> str | None:
    """The code, if what a failed command printed is about its account."""
    if _NO_CREDIT.search(output):
        return "no_credit"
    if _NO_KEY.search(output):
        return "bad_key"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _retry_after(error: Exception) -> float | None:
    headers = getattr(error, "litellm_response_headers", None) or {}
    value = str(headers.get("retry-after") or headers.get("Retry-After") or "")
    in_body = _RETRY_DELAY.search(str(error))
    if not value and in_body:
        value = in_body[1]
    return seconds_to_wait(value)
