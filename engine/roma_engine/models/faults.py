"""What a provider's error means: try again, ask differently, give up on the call, or stop the run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from roma_engine.support.retry_after import seconds_to_wait
from roma_engine.text.strings import excerpt

QUOTED_CHARACTERS = 1000
SEARCHED_CHARACTERS = 10_000  # Of an error's body, which may quote the whole request.
DEEPEST_CAUSE = 20
ECHO_CHARACTERS = 16  # A phrase is quoted from the prompt if this much on one side of it is in the prompt too.

_DUMP = re.compile(r"\nTraceback| Received Chunk=")  # LiteLLM's own, with field names such as `moderation`.
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|credit|balance|funds)|credit[_ ]balance|billing_hard_limit|no credit"
    r"|API usage limits|spending (limit|cap)|(spend|usage)_limit_(exceeded|reached)"
    r"|openrouter_(key_limit|workspace_budget|guardrail_budget)",
    re.I,
)
_CREDIT_IS_HELD = "openrouter_in_flight_budget"  # A 402 that passes once the calls in flight have ended.
_DAILY_QUOTA = re.compile(r"quotaId\W{1,8}[\w-]*PerDay")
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
_FUMBLED = re.compile(
    r"tool_use_failed|failed_generation|json_validate_failed"
    r"|(failed to (call|parse)|error parsing) (a )?(function|tool)",
    re.I,
)
NO_TOOLS = re.compile(
    r"support\w* (for )?(tool|function)(?!_choice)"
    r"|\b(tools?|functions?)( call\w*| use)?\W{0,3}(is |are )?(not |un)supported"
    r"|enable-auto-tool-choice|requires --jinja|(unsupported|unknown|unrecognized) (parameter|field)\W{1,4}tools\b",
    re.I,
)
_NO_FEATURE = re.compile(r"schema conversion failed|invalid JSON schema|can handle the requested parameters", re.I)
_TOO_LONG = re.compile(
    r"ContextWindowExceeded|context[_ ](length|size|window|limit)|prompt is too long|max_model_len"
    r"|exceeds the maximum number of tokens",
    re.I,
)
_WINDOW = re.compile(
    r"(?:context (?:length|window|size)(?: is| of)?(?: only)? \(?|n_ctx\W{1,4}|max_model_len\D{1,25}"
    r"|tokens > |tokens allowed \()(\d[\d,]{2,10})",
    re.I,
)
_RETRY_DELAY = re.compile(r"retryDelay\W{1,8}([\d.]+)s")  # Google puts the wait in the body, not in a header.
_NOT_CONNECTED = {"ConnectError", "ConnectTimeout", "ClientConnectorError", "ConnectionRefusedError", "gaierror"}
_DISCONNECTED = {"ServerDisconnectedError", "ConnectionResetError"}

REMEDIES = {
    "bad_key": "Set the provider's key in its environment variable, or as api_key under [models] in roma.toml",
    "no_credit": "Add credit with the provider, or raise the spending limit there",
    "unknown_model": "Correct the model's name, as provider/model, in roma.toml or ROMA_MODEL",
    "unreachable": "Check the network, and api_base under [models] in roma.toml",
}
"""The faults of a whole provider, which interrupt a run."""


@dataclass(frozen=True)
class Fault:
    code: str
    message: str
    retry_after: float | None = None
    window: int | None = None
    """The model's context window in tokens, if a refusal states it."""
    is_final: bool = False
    """No wait that a run can afford will mend it."""


def classify(error: Exception, prompt: str = "") -> Fault:
    """An error may quote the `prompt`, whose words say nothing about the account."""
    status = getattr(error, "status_code", None)
    message = excerpt(_DUMP.split(str(error))[0].replace("litellm.", "").strip(), QUOTED_CHARACTERS)
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if kinds & _NOT_CONNECTED and not kinds & _DISCONNECTED:
        return Fault("unreachable", message)
    if isinstance(error, TimeoutError) or status == 408:
        return Fault("timeout", "no reply came within timeout_seconds")

    details = f"{message} {_body(error)}"
    wait = _retry_after(error, details)
    if _CREDIT_IS_HELD in details:
        return Fault("rate_limited", message, wait)
    if status == 402 or _says(_NO_CREDIT, details, prompt):
        return Fault("no_credit", message)
    if status == 429:
        return Fault("rate_limited", message, wait, is_final=bool(_DAILY_QUOTA.search(details)))
    if "ContentPolicyViolationError" in kinds or _FLAGGED.search(message):
        return Fault("refused", message)
    if _FUMBLED.search(details):  # The model's slip, which some providers report as our fault.
        return Fault("provider_error", message)
    if NO_TOOLS.search(message) or _NO_FEATURE.search(message):  # These come with any status.
        return Fault("bad_request", message)
    if status in (401, 403) or _says(_NO_KEY, message, prompt):
        return Fault("bad_key", message)
    if _TOO_LONG.search(message):
        return Fault("too_long", message, window=_stated_window(details))
    if status == 404 or _says(_NO_MODEL, message, prompt):
        return Fault("unknown_model", message)
    if status in (400, 413, 422):
        return Fault("bad_request", message)
    return Fault("provider_error", message, wait)


def account_fault(output: str) -> str | None:
    """The code, if what a failed command printed is about its account."""
    if _NO_CREDIT.search(output):
        return "no_credit"
    if _NO_KEY.search(output):
        return "bad_key"
    return None


def _says(pattern: re.Pattern[str], text: str, prompt: str) -> bool:
    """Whether the provider says so in its own words."""
    return any(not _is_echo(match, prompt) for match in pattern.finditer(text))


def _is_echo(match: re.Match[str], prompt: str) -> bool:
    before = match.string[: match.start()][-ECHO_CHARACTERS:]
    after = match.string[match.end() :][:ECHO_CHARACTERS]
    if len(before) == ECHO_CHARACTERS and before + match[0] in prompt:
        return True
    return len(after) == ECHO_CHARACTERS and match[0] + after in prompt


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(DEEPEST_CAUSE):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _body(error: Exception) -> str:
    """The provider's own words. LiteLLM's message may leave out the code that tells no credit from a rate limit."""
    parts = []
    for cause in _causes(error):
        parts.append(str(getattr(cause, "body", None) or ""))
        with suppress(AttributeError, RuntimeError):  # It has no response, or one that was never read.
            parts.append(cause.response.text)  # type: ignore[attr-defined]
    return " ".join(part[:SEARCHED_CHARACTERS] for part in parts)


def _retry_after(error: Exception, details: str) -> float | None:
    for cause in _causes(error):
        headers = getattr(cause, "litellm_response_headers", None) or {}
        if value := headers.get("retry-after") or headers.get("Retry-After"):
            return seconds_to_wait(str(value))
    in_body = _RETRY_DELAY.search(details)
    return seconds_to_wait(in_body[1]) if in_body else None


def _stated_window(details: str) -> int | None:
    match = _WINDOW.search(details)
    return int(match[1].replace(",", "")) if match else None
