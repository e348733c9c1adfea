"""Who is asking, and what came with the request."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from starlette.requests import Request

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_DEPTH_DIGITS = 9  # Far past any depth that is allowed, and quick to convert.
_LARGEST_LIMIT = 1e18  # Anything larger, or not a number, limits nothing.


@dataclass(frozen=True)
class Caller:
    """Who is asking, and what came with the request. The default is the operator, on their own machine."""

    name: str = ""
    admin: bool = True
    any_file: bool = False
    """May name files outside `roots`, as a person at the command line may."""
    project: tuple[Path, ...] = ()
    """The real paths of the folders that are open in a host on stdio."""
    project_note: str = ""
    """How those were chosen, or why there are none."""
    on_shared_server: bool = False
    """Came over HTTP to a server that asks for a token."""
    chain_depth: int = 0
    """How many roma-mcp runs this call is nested in."""
    chain_limits: dict[str, float] = field(default_factory=dict)
    """What is left of the budget of the run above."""
    traceparent: str | None = None
    is_host: bool = False
    """Results go into a model's conversation, as opposed to a program that takes them apart."""

    @property
    def only_runs_of(self) -> str | None:
        """Whose runs this caller may list. None is everyone's."""
        return None if self.admin else self.name


def caller_of_request(request: "Request | None", meta: Mapping[str, Any] | None = None) -> Caller:
    """Whom the HTTP guard admitted, or without HTTP the operator. `meta` is an MCP request's `_meta`."""
    meta = meta or {}
    admitted: Caller = request.scope["roma.caller"] if request else Caller()
    chain = _as_dict(meta.get("roma/chain"))
    traceparent = meta.get("traceparent")
    if request and not traceparent:
        traceparent = request.headers.get("traceparent")
    return replace(
        admitted,
        chain_depth=max(_depth(chain.get("depth")), _depth(os.environ.get("ROMA_CHAIN_DEPTH"))),
        chain_limits=_limits(_as_dict(chain.get("limits"))),
        traceparent=traceparent if _TRACEPARENT.fullmatch(str(traceparent)) else None,
    )


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _depth(value: object) -> int:
    text = str(value)
    return int(text[:_DEPTH_DIGITS]) if text.isdecimal() else 0


def _limits(asked: Mapping[str, Any]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for name in ("max_tokens", "max_cost_usd", "max_seconds"):
        amount = asked.get(name)
        if isinstance(amount, int | float) and abs(amount) < _LARGEST_LIMIT:
            limits[name] = max(amount, 0)
    if "max_tokens" in limits:
        limits["max_tokens"] = int(limits["max_tokens"])
    return limits
