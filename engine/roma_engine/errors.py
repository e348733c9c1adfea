"""Errors, split by who must act."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class RomaError(Exception):
    """The caller or operator must act. The message names the cause and the remedy."""


class NotFound(RomaError):
    """No such run, node or file, as far as this caller may know."""


class StoreError(RomaError):
    """The database cannot be read or written."""


class DiskFull(StoreError):
    """A write found no room. It may succeed once there is some, so what it was to store is worth keeping."""


class ToolError(Exception):
    """A tool call failed. The message goes back to the model, so it says what would be right."""


class OutcomeUnknown(ToolError):
    """A tool call was sent but no reply came, so it may or may not have taken effect."""


class Failure(Exception):
    """One step failed for good. The journal records it, and it becomes its node's gap."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Interruption(Exception):
    """Nothing can succeed until the operator mends something. The run stops and can resume."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Say that a name is unknown, and which one was probably meant."""
    names = list(known)
    if nearest := get_close_matches(name[:200], names, n=1, cutoff=0.5):
        return f"Unknown {what} {name[:200]!r}. Did you mean {nearest[0]!r}?"
    return f"Unknown {what} {name[:200]!r}. Choose from: {', '.join(names[:30]) or '(there are none)'}."


def explain(error: ValidationError) -> str:
    """Pydantic's complaints in one line, without the offending values, which may be secret."""
    complaints = []
    for detail in error.errors(include_input=False)[:10]:
        place = ".".join(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ")
        complaints.append(f"{place}: {message}" if place else message)
    return "; ".join(complaints)


def first_cause(error: BaseException) -> BaseException:
    """The exception that task groups have wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
