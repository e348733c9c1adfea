"""Tokens, dollars and time, over a whole tree. A call reserves the most that it could spend before it starts."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import anyio

from roma_engine.errors import Failure
from roma_engine.values.spec import Limits
from roma_engine.values.tasks import Usage

LIMIT_CODES = ("max_tokens", "max_cost_usd", "max_seconds", "max_nodes")
WORKING_SHARE = 0.85  # The rest is held back for aggregation, so that a run which meets a limit still answers.
SHORTEST_REPLY = 256  # In tokens. A call is not worth making with less room than this.


@dataclass(frozen=True)
class Claim:
    """The most that a call could spend. Prices are in dollars a token."""

    input_tokens: int
    output_tokens: int
    input_price: float = 0.0
    output_price: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float:
        return self.input_tokens * self.input_price + self.output_tokens * self.output_price


def grant(claim: Claim, limits: Limits, tokens: float, cost: float, *, closing: bool, alone: bool) -> Claim | None:
    """Judge a claim, given the tokens and dollars spent or reserved. None means: wait for calls in flight.

    When there is none to wait for, the reply is shortened to what fits, or the call is refused.
    """
    share = 1.0 if closing else WORKING_SHARE
    room = {"max_tokens": limits.max_tokens * share - tokens - claim.input_tokens, "max_cost_usd": math.inf}
    if claim.cost:
        dollars = limits.max_cost_usd * share - cost - claim.input_tokens * claim.input_price
        room["max_cost_usd"] = dollars / claim.output_price if claim.output_price else math.copysign(math.inf, dollars)
    limit = min(room, key=room.__getitem__)
    if room[limit] >= claim.output_tokens:
        return claim
    if not alone:
        return None
    if room[limit] < SHORTEST_REPLY:
        raise exhausted(limits, limit)
    return Claim(claim.input_tokens, int(room[limit]), claim.input_price, claim.output_price)


def passed(limits: Limits, spent: Usage) -> Failure | None:
    """The limit, if any, whose working share has been spent."""
    amounts = {"max_tokens": spent.input_tokens + spent.output_tokens, "max_cost_usd": spent.cost_usd}
    over = (name for name, amount in amounts.items() if amount > getattr(limits, name) * WORKING_SHARE)
    return next((exhausted(limits, name) for name in over), None)


def exhausted(limits: Limits, limit: str) -> Failure:
    return Failure(limit, f"The run met its limit {limit} = {getattr(limits, limit):,}.")


class Budget:
    """The tokens and dollars of a run that one process works on."""

    def __init__(self, limits: Limits, spent: Usage) -> None:
        self.limits, self.spent = limits, spent
        self._claims: list[Claim] = []
        self._settled = anyio.Event()

    async def used(self) -> tuple[float, float]:
        """Tokens and dollars, spent or reserved."""
        return self._used()

    def _used(self) -> tuple[float, float]:
        tokens = self.spent.input_tokens + self.spent.output_tokens + sum(claim.tokens for claim in self._claims)
        return tokens, self.spent.cost_usd + sum(claim.cost for claim in self._claims)

    @asynccontextmanager
    async def reserve(self, claim: Claim, *, closing: bool = False) -> AsyncIterator[tuple[Claim, Usage]]:
        """Yields what was granted, and a usage to which the caller adds what it really spent."""
        while not (granted := grant(claim, self.limits, *self._used(), closing=closing, alone=not self._claims)):
            await self._settled.wait()
        self._claims.append(granted)
        usage = Usage()
        try:
            yield granted, usage
        finally:
            self.spent.add(usage)
            self._claims.remove(granted)
            self._settled.set()
            self._settled = anyio.Event()


class Clock:
    """The seconds that a run has worked. It stands still while the whole run waits."""

    def __init__(self, limits: Limits, seconds: float) -> None:
        self._limits, self._before = limits, seconds
        self._since: float | None = anyio.current_time()
        self._calls: dict[anyio.CancelScope, bool] = {}

    @property
    def seconds(self) -> float:
        return self._before + (0 if self._since is None else anyio.current_time() - self._since)

    def left(self, *, closing: bool = False) -> float:
        return self._limits.max_seconds * (1.0 if closing else WORKING_SHARE) - self.seconds

    def pause(self, paused: bool) -> None:
        self._before, self._since = self.seconds, None if paused else anyio.current_time()
        for scope, closing in self._calls.items():
            scope.deadline = math.inf if paused else anyio.current_time() + self.left(closing=closing)

    @contextmanager
    def limit(self, *, closing: bool = False) -> Iterator[None]:
        """Refuse or cut short a call when the run's time is up."""
        if (left := self.left(closing=closing)) > 0:
            with anyio.move_on_after(left) as scope:
                self._calls[scope] = closing
                try:
                    yield
                    return
                finally:
                    del self._calls[scope]
        raise exhausted(self._limits, "max_seconds")
