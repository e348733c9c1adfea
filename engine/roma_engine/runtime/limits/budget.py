"""Tokens, dollars and time, over a whole tree. A call reserves the most that it could spend before it starts."""

import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import anyio

from roma_engine.errors import Failure
from roma_engine.values.spec import Limits
from roma_engine.values.tasks import Usage

WORKING_SHARE = 0.85  # The rest is held back for aggregation, so that a run which meets a limit still answers.
SHORTEST_REPLY_TOKENS = 256  # A call is not worth making with less room than this.


class Amount(NamedTuple):
    tokens: float
    cost: float


NOTHING = Amount(0, 0)


@dataclass(frozen=True)
class Claim:
    """The most that a call could spend. Prices are in dollars a token."""

    input_tokens: int
    output_tokens: int
    input_price: float = 0.0
    output_price: float = 0.0
    fee: float = 0.0
    """Dollars that do not depend on the tokens."""
    is_priced: bool = True
    """If not, `cost` is no bound: the call may be billed all the same."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float:
        return self.input_tokens * self.input_price + self.output_tokens * self.output_price + self.fee

    def as_usage(self) -> Usage:
        """A call that spent all of it."""
        is_known = self.is_priced or self.fee > 0
        return Usage(
            model_calls=1,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cost_usd=self.cost,
            unpriced_calls=0 if is_known else 1,
        )


@dataclass(frozen=True)
class Reservation:
    granted: Claim
    spent: Usage = field(default_factory=Usage)
    """The caller adds to this what the call really spent."""


class Budget(Protocol):
    """A `closing` call, the aggregator's or verifier's, may use the share that is held back from the others."""

    async def used(self) -> Amount:
        """What is spent or reserved."""

    def reserve(self, claim: Claim, *, closing: bool = False) -> AbstractAsyncContextManager[Reservation]:
        """Wait until the claim fits. Raises the Failure of a limit if it never can."""

    def count(self, usage: Usage) -> None:
        """Note what a nested agent has spent."""

    async def allot(self, call_id: str, branches: int) -> Amount:
        """Hold a share of what is free for a call's nested agent, leaving as much to each other branch of the run."""

    async def allot_rest(self, call_id: str, parts: int) -> Amount:
        """Wait until no other call is spending, and then hold one of so many parts of what is free."""

    async def hold(self, call_id: str, amount: Amount, *, is_working: bool) -> None:
        """Change what a call holds. Others wait for it only if it is working: a person may take days to answer it."""


class LocalBudget:
    """The budget of a run that one process works on."""

    def __init__(self, limits: Limits, spent: Usage, held: Mapping[str, Amount]) -> None:
        self._limits = limits
        self._spent = spent
        self._held = {call_id: amount for call_id, amount in held.items() if amount != NOTHING}
        self._working: set[str] = set()
        """The calls in `_held` that are worth waiting for."""
        self._claims: list[Claim] = []
        self._claim_ended = anyio.Event()

    async def used(self) -> Amount:
        return self._used()

    def count(self, usage: Usage) -> None:
        self._spent.add(usage)

    @asynccontextmanager
    async def reserve(self, claim: Claim, *, closing: bool = False) -> AsyncIterator[Reservation]:
        while not (granted := grant(claim, self._limits, self._used(), closing=closing, alone=self._is_quiet)):
            await self._claim_ended.wait()
        self._claims.append(granted)
        reservation = Reservation(granted)
        try:
            yield reservation
        finally:
            self._spent.add(reservation.spent)
            self._claims.remove(granted)
            self._announce_change()

    async def allot(self, call_id: str, branches: int) -> Amount:
        return await self._take_part(call_id, branches - len(self._held))

    async def allot_rest(self, call_id: str, parts: int) -> Amount:
        await self.hold(call_id, NOTHING, is_working=False)
        while not self._is_quiet:
            await self._claim_ended.wait()
        return await self._take_part(call_id, parts)

    async def hold(self, call_id: str, amount: Amount, *, is_working: bool) -> None:
        self._held.pop(call_id, None)
        self._working.discard(call_id)
        if amount != NOTHING:
            self._held[call_id] = amount
            if is_working:
                self._working.add(call_id)
        self._announce_change()

    async def _take_part(self, call_id: str, parts: int) -> Amount:
        amount = part_of_free(self._limits, self._used(), parts)
        await self.hold(call_id, amount, is_working=True)
        return amount

    @property
    def _is_quiet(self) -> bool:
        return not self._claims and not self._working

    def _announce_change(self) -> None:
        self._claim_ended.set()
        self._claim_ended = anyio.Event()

    def _used(self) -> Amount:
        reserved: list[Claim | Amount] = [*self._claims, *self._held.values()]
        tokens = self._spent.tokens + sum(each.tokens for each in reserved)
        cost = self._spent.cost_usd + sum(each.cost for each in reserved)
        return Amount(tokens, cost)


def part_of_free(limits: Limits, used: Amount, parts: int) -> Amount:
    """One of so many equal parts of the working share that is neither spent nor reserved."""
    parts = max(parts, 1)
    tokens = max(limits.max_tokens * WORKING_SHARE - used.tokens, 0)
    cost = max(limits.max_cost_usd * WORKING_SHARE - used.cost, 0)
    return Amount(tokens // parts, cost / parts)


def grant(claim: Claim, limits: Limits, used: Amount, *, closing: bool, alone: bool) -> Claim | None:
    """Judge a claim. None means: wait for the calls in flight, which may spend less than they reserved.

    If the call is `alone`, with none to wait for, its reply is shortened to what fits, or it is refused.
    """
    share = _share(closing)
    affordable_output = {
        "max_tokens": limits.max_tokens * share - used.tokens - claim.input_tokens,
        "max_cost_usd": _output_tokens_for(limits.max_cost_usd * share - used.cost, claim),
    }
    tightest = min(affordable_output, key=lambda limit: affordable_output[limit])
    room = affordable_output[tightest]
    if room >= claim.output_tokens:
        return claim
    if not alone:
        return None
    if room < SHORTEST_REPLY_TOKENS:
        raise exhausted(limits, tightest)
    return replace(claim, output_tokens=int(room))


def _output_tokens_for(dollars: float, claim: Claim) -> float:
    """How long a reply these dollars buy, once the prompt is paid for."""
    if claim.is_priced and not claim.cost:
        return math.inf
    dollars -= claim.input_tokens * claim.input_price + claim.fee
    if claim.output_price:
        return dollars / claim.output_price
    return math.inf if dollars >= 0 else -math.inf


def passed(limits: Limits, spent: Usage) -> Failure | None:
    """The limit, if any, whose working share has been spent."""
    if spent.tokens > limits.max_tokens * WORKING_SHARE:
        return exhausted(limits, "max_tokens")
    if spent.cost_usd > limits.max_cost_usd * WORKING_SHARE:
        return exhausted(limits, "max_cost_usd")
    return None


def exhausted(limits: Limits, limit: str) -> Failure:
    return Failure(limit, f"The run met its limit {limit} = {getattr(limits, limit):,}.")


def _share(closing: bool) -> float:
    return 1.0 if closing else WORKING_SHARE


class Clock:
    """The seconds that a run has worked. It stands still while the whole run waits, and during an outage."""

    def __init__(self, limits: Limits, seconds: float) -> None:
        self._limits = limits
        self._counted = seconds
        self._running_since: float | None = anyio.current_time()
        self._is_idle = False
        self._stops = 0
        self._calls: dict[anyio.CancelScope, bool] = {}
        """The calls in flight, and whether each is a closing one."""

    @property
    def seconds(self) -> float:
        if self._running_since is None:
            return self._counted
        return self._counted + anyio.current_time() - self._running_since

    def left(self, *, closing: bool = False) -> float:
        return self._limits.max_seconds * _share(closing) - self.seconds

    def pause(self, paused: bool) -> None:
        self._is_idle = paused
        self._update()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """While a call waits for a provider to come back."""
        self._stops += 1
        self._update()
        try:
            yield
        finally:
            self._stops -= 1
            self._update()

    def _update(self) -> None:
        stands_still = self._is_idle or self._stops > 0
        if stands_still == (self._running_since is None):
            return
        self._counted = self.seconds
        self._running_since = None if stands_still else anyio.current_time()
        for scope, closing in self._calls.items():
            scope.deadline = self._deadline(closing)

    def _deadline(self, closing: bool) -> float:
        if self._running_since is None:
            return math.inf
        return anyio.current_time() + self.left(closing=closing)

    @contextmanager
    def limit(self, *, closing: bool = False) -> Iterator[None]:
        """Refuse or cut short a call when the run's time is up."""
        if self.left(closing=closing) <= 0:
            raise exhausted(self._limits, "max_seconds")
        with anyio.CancelScope(deadline=self._deadline(closing)) as scope:
            self._calls[scope] = closing
            try:
                yield
            finally:
                del self._calls[scope]
        if scope.cancelled_caught:
            raise exhausted(self._limits, "max_seconds")
