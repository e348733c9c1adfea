"""What an agent's error, or its reason for stopping, means for the run."""

import json

from acp import RequestError

from roma_engine import Failure, Interruption
from roma_engine.models.command.faults import REMEDIES, reported
from roma_engine.text.strings import excerpt

QUOTED_CHARACTERS = 1000
_PROTOCOL_CODES = {-32000: "bad_key", -32003: "no_credit", -32004: "unreachable"}
_REMEDIES = REMEDIES | {
    "bad_key": "Run that agent yourself and sign in, or give its key in env under [agents.{name}] in roma.toml",
    "unknown_model": "Choose another model in that agent's own settings",
    "rate_limited": "Wait, or lower max_concurrency under [agents.{name}] in roma.toml",
}
_STOPS = {
    "max_tokens": ("cut_off", "stopped at its token limit"),
    "max_turn_requests": ("cut_off", "stopped at its limit of turns"),
    "refusal": ("refused", "refused the task"),
}


def from_error(name: str, error: RequestError) -> Failure | Interruption:
    message = f"{error} {json.dumps(error.data, ensure_ascii=False)}" if error.data else str(error)
    code = _PROTOCOL_CODES.get(error.code) or reported(message, error.code).code  # Gemini gives an HTTP status.
    message = f"The agent {name} failed: {excerpt(message, QUOTED_CHARACTERS)}"
    if code in _REMEDIES:
        return Interruption(code, f"{_REMEDIES[code].format(name=name)}. ({message})")
    return Failure("agent_error", message)


def from_stop(name: str, reason: object, text: str) -> Failure:
    code, what = _STOPS.get(str(reason), ("agent_error", f"stopped with the reason {reason!r}"))
    said = f" It said: {excerpt(text, QUOTED_CHARACTERS, from_end=True)}" if text else ""
    return Failure(code, f"The agent {name} {what}, so none of its changes are kept.{said}")
