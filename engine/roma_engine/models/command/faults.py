"""What a program's error means."""

import re

from roma_engine.models.faults import account_fault

_USAGE_LIMIT = re.compile(
    r"(hit|reached) your .{0,40}limit|usage limit|quota exceeded|exhausted your .{0,20}(quota|capacity)", re.IGNORECASE
)
_NO_LOGIN = re.compile(
    r"missing environment variable|please run /login|set an auth method|(sign|log) in again|token has expired",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(
    r"issue with the selected model|model.{0,100}(not ?found|does not exist|is not supported)", re.IGNORECASE
)
_RATE_LIMIT = re.compile(r"rate.?limit|too many requests", re.IGNORECASE)
_OVERLOADED = re.compile(r"overloaded|high demand|at capacity|service unavailable", re.IGNORECASE)
_NOT_CONNECTED = re.compile(
    r"(unable to|cannot) connect|connection (refused|failed)|error sending request|fetch failed", re.IGNORECASE
)

REMEDIES = {
    "bad_key": "Run that program yourself, and sign in or mend its key",
    "no_credit": "Add credit to that program's account, or wait until its limit resets",
    "unknown_model": "Give model as that program spells it, under [models] in roma.toml",
    "rate_limited": "Wait, or lower max_concurrency under [limits] in roma.toml",
    "unreachable": "Check the network, and that the program answers when you run it yourself",
}
"""The faults that every call would meet, which interrupt a run."""

LASTING = ("bad_key", "no_credit", "unknown_model")
"""Those that another attempt cannot cure."""


class ProgramError(Exception):
    """The program gave no reply. `code` says why, as the code of a gap or an interruption."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def reported(message: str, status: int | None = None) -> ProgramError:
    """An error in the program's own words, with the provider's HTTP status if it gave that."""
    return ProgramError(_classify(message, status), message)


def account_code(message: str) -> str | None:
    """The code, if the message is about the program's account."""
    if _USAGE_LIMIT.search(message):
        return "no_credit"
    if _NO_LOGIN.search(message):
        return "bad_key"
    return account_fault(message)


def _classify(message: str, status: int | None) -> str:
    if code := account_code(message):
        return code
    if status == 402:
        return "no_credit"
    if status in (401, 403):
        return "bad_key"
    if status == 404 or _NO_MODEL.search(message):
        return "unknown_model"
    if status == 429 or _RATE_LIMIT.search(message):
        return "rate_limited"
    if status in (502, 503, 529) or _OVERLOADED.search(message) or _NOT_CONNECTED.search(message):
        return "unreachable"
    if status in (400, 413, 422) or "invalid_request_error" in message:
        return "bad_request"
    return "provider_error"
