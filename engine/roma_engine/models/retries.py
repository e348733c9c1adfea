"""Getting one reply in spite of setbacks: repeats, pauses through an outage, and the turn to a fallback.

This is the only layer that retries. It decides what to send and when; a `Caller` pays for it and does the waiting.
"""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import anyio

from roma_engine.errors import Failure, Interruption
from roma_engine.models.faults import REMEDIES, Fault
from roma_engine.models.health import Health
from roma_engine.models.protocol import CHARACTERS_A_TOKEN, Message, Model, Reply, Request, Traits, reply_tokens
from roma_engine.models.throttle import Throttle, Ticket
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Usage

ATTEMPTS = {"rate_limited": 8, "provider_error": 3, "timeout": 3, "unreachable": 3}
"""For each fault that time may mend."""
MOST_ATTEMPTS = 8  # For all faults together. With its probes, a call that always fails stays within 12 requests.
MOST_REFITS = 3  # How often a prompt that is too long is written again.
FIRST_BACKOFF_SECONDS = 0.5  # It doubles with each attempt.
LONGEST_RETRY_AFTER_SECONDS = 300  # A longer wait is a spent quota, and the run is better off interrupted.
LOOK_SECONDS = 0.1  # How often the first of a run's paused calls looks for a change.
WINDOW_REMEDY = "Set context_tokens under [models] in roma.toml to the model's real window, or give it a larger one"
PROBE = Request(
    role="probe",
    messages=[Message(role="system", content="Be brief."), Message(role="user", content="<task>Say OK.</task>")],
    max_tokens=16,
)


class Setback(Exception):
    """One request failed. `spent` is what it is known to have cost all the same."""

    def __init__(self, fault: Fault, spent: Usage | None = None) -> None:
        super().__init__(fault.message)
        self.fault = fault
        self.spent = spent


@dataclass(frozen=True)
class Rates:
    """The most that a request can be charged: dollars a token, or None if unknown, and what comes on top."""

    input_price: float | None
    output_price: float | None
    fee: float = 0.0
    added_tokens: int = 0


class Remote(ABC):
    """A model at a provider. A subclass makes single requests, and gets retries, pauses and budgets from here."""

    reports_cost = False
    """Whether its replies come with a bill."""

    def __init__(self, name: str, throttle: Throttle, health: Health) -> None:
        self.name = name
        self.throttle = throttle
        self.health = health

    @abstractmethod
    async def traits(self) -> Traits: ...

    @abstractmethod
    def rates(self, request: Request, prompt_tokens: int) -> Rates: ...

    @abstractmethod
    async def send(self, request: Request) -> Reply:
        """Raises Setback."""

    async def admit(self, request: Request) -> Ticket:
        characters = sum(len(message.content) for message in request.messages)
        return await self.throttle.admit(characters // CHARACTERS_A_TOKEN + request.max_tokens)

    async def send_admitted(self, request: Request, ticket: Ticket, *, is_repeat: bool) -> Reply:
        """Send, and tell the throttle and the model's health how it went."""
        try:
            reply = await self.send(request)
        except Setback as setback:
            code = setback.fault.code
            if code == "rate_limited":
                self.throttle.refused(ticket, slow_down=not is_repeat)
            if code not in ("unreachable", "timeout"):
                self.health.address.was_reached = True
            raise
        if reply.usage:
            ticket.tokens = reply.usage.tokens
        self.health.succeeded(ticket.sent)
        return reply

    async def complete(self, request: Request) -> Reply:
        return await get_reply([self], DirectCaller(request))


class Caller(Protocol):
    """Whoever wants the reply."""

    @property
    def outage_seconds(self) -> float: ...

    async def attempt(self, model: Model, *, is_repeat: bool) -> Reply | None:
        """Make the request once. None if it was not sent after all, as when the model's calls are paused."""

    async def probe(self, model: Remote) -> None:
        """Send PROBE."""

    async def make_room(self) -> None:
        """Ask for less next time: the request did not fit the window."""

    async def back_off(self, seconds: float) -> None: ...

    def paused(self, health: Health) -> AbstractAsyncContextManager[None]:
        """Around any wait for a model that is not up."""

    def raise_if_stopped(self) -> None: ...


class DirectCaller:
    """A call outside any run, such as a check of the settings. It has no budget, and waits out no outage."""

    outage_seconds = 0.0

    def __init__(self, request: Request) -> None:
        self._request = request.model_copy()

    async def attempt(self, model: Model, *, is_repeat: bool) -> Reply:
        request = self._request
        request.max_tokens = request.max_tokens or reply_tokens(await model.traits(), request.wants_longer_reply)
        if not isinstance(model, Remote):
            return await model.complete(request)
        return await model.send_admitted(request, await model.admit(request), is_repeat=is_repeat)

    async def probe(self, model: Remote) -> None:
        await model.send_admitted(PROBE, await model.admit(PROBE), is_repeat=True)

    async def make_room(self) -> None:
        self._request.max_tokens //= 2

    async def back_off(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def paused(self, health: Health) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def raise_if_stopped(self) -> None:
        """Nothing stops it but cancellation."""


async def get_reply(models: Sequence[Model], caller: Caller) -> Reply:
    """The reply of the first of these models that can give one. Raises Failure or Interruption."""
    candidates = [_Candidate(model, caller) for model in models]
    first = candidates[0]
    waited = 0.0
    if len(candidates) > 1:
        await first.probe_if_due()  # Nobody waits for a model that has a fallback, so nobody else would.
    while True:
        for candidate in candidates:
            if reply := await candidate.ask():
                if candidate is not first:
                    reply.model = candidate.model.name
                    reply.notes.append(f"{first.model.name} failed ({first.excuse().code}), so the fallback answered.")
                return reply
        down = [candidate for candidate in candidates if candidate.error is None]
        began = anyio.current_time()
        if not down or not await _wait_out(down, caller, until=began + caller.outage_seconds - waited):
            raise _joined([candidate.excuse() for candidate in candidates])
        waited += anyio.current_time() - began


async def _wait_out(down: Sequence["_Candidate"], caller: Caller, *, until: float) -> bool:
    """Probe until one of these models is up. False if none is in time."""
    healths = [candidate.health for candidate in down]
    if not any(health.address.was_reached for health in healths):
        until = 0.0
    async with caller.paused(healths[0]):
        while True:
            caller.raise_if_stopped()
            for candidate in down:
                await candidate.probe_if_due()
            if any(health.state != "down" for health in healths):
                return True
            if anyio.current_time() >= until:
                break
            await anyio.sleep(LOOK_SECONDS)
    for health in healths:
        health.probe_soon()  # When the run is resumed.
    return False


def _joined(errors: Sequence[Failure | Interruption]) -> Failure | Interruption:
    """What an operator can mend comes first."""
    worst = next((error for error in errors if isinstance(error, Interruption)), errors[-1])
    return type(worst)(worst.code, " The fallback failed too: ".join(map(str, errors)))


class _Candidate:
    """One call's attempts at one model."""

    def __init__(self, model: Model, caller: Caller) -> None:
        self.model = model
        self.health = model.health if isinstance(model, Remote) else Health(model.name)
        self.error: Failure | Interruption | None = None
        """Why the model will not be asked again."""
        self._caller = caller
        self._tried: Counter[str] = Counter()
        self._failed_probes = self.health.failed_probes
        self._verdict: Failure | None = None
        """The attempts are used up. This becomes the error unless the model turns out to be down."""

    async def ask(self) -> Reply | None:
        """None if the model is down, or if there is an `error`."""
        while self.error is None and await self._is_up():
            self._forgive_outage()
            if self._verdict:
                self.error = self._verdict
                break
            try:
                if reply := await self._caller.attempt(self.model, is_repeat=self._tried["rate_limited"] > 0):
                    return reply
            except Setback as setback:
                await self._respond_to(setback.fault)
            except (Failure, Interruption) as error:
                if error.code in LIMIT_CODES:
                    raise
                self.error = error
        return None

    def excuse(self) -> Failure | Interruption:
        if self.error:
            return self.error
        fault = self.health.fault
        if not self.health.address.was_reached:
            remedy = "Check the network, and api_base and timeout_seconds under [models] in roma.toml"
            return Interruption(fault.code, f"The provider has never answered. {remedy}. ({fault.message})")
        code = "unreachable" if fault.code == "unreachable" else "outage"
        return Interruption(
            code,
            f"The provider failed for every call, for longer than outage_seconds = {self._caller.outage_seconds:g}. "
            f"Nothing is lost: resume the run once it is back. ({fault.message})",
        )

    async def probe_if_due(self) -> None:
        if not (self.health.is_probe_due and isinstance(self.model, Remote)):
            return
        with self.health.probing():
            try:
                await self._caller.probe(self.model)
            except Setback as setback:
                # Any other refusal shows that the provider is there, and the calls will meet it themselves.
                if setback.fault.code in ATTEMPTS and not is_hopeless(setback.fault):
                    self.health.probe_failed(setback.fault)
                    return
            self.health.probe_succeeded()

    async def _is_up(self) -> bool:
        if self.health.state == "doubted":
            async with self._caller.paused(self.health):
                await self._settle_doubt()
        return self.health.state == "up"

    async def _settle_doubt(self) -> None:
        await self.probe_if_due()
        while self.health.state == "doubted":  # Another run is probing.
            self._caller.raise_if_stopped()
            await anyio.sleep(LOOK_SECONDS)
            await self.probe_if_due()

    def _forgive_outage(self) -> None:
        if self._failed_probes != self.health.failed_probes:
            self._failed_probes = self.health.failed_probes
            self._tried.clear()
            self._verdict = None

    async def _respond_to(self, fault: Fault) -> None:
        self._tried[fault.code] += 1
        attempts = self._tried[fault.code]
        if fault.code == "too_long" and attempts <= MOST_REFITS:
            await self._caller.make_room()
            return
        if fault.code not in ATTEMPTS or is_hopeless(fault):
            self.error = as_error(fault)
            return

        is_wrong_address = fault.code == "unreachable" and not self.health.address.was_reached
        if not is_wrong_address:
            self.health.failed(fault)
        attempts_left = min(ATTEMPTS[fault.code] - attempts, MOST_ATTEMPTS - self._tried.total())
        if attempts_left <= 0:
            if is_wrong_address:
                self.error = as_error(fault)
            else:
                self._verdict = Failure(fault.code, f"{fault.message} (after {self._tried.total()} attempts)")
            return

        if self.health.state != "down":  # Otherwise the pause is the wait.
            await self._caller.back_off(backoff_seconds(fault, attempts))
        if attempts_left == 1 and not is_wrong_address:
            # The probe goes before the last attempt. One made after it would miss an outage that has just ended.
            self.health.doubt()


def is_hopeless(fault: Fault) -> bool:
    return fault.is_final or (fault.retry_after or 0) > LONGEST_RETRY_AFTER_SECONDS


def as_error(fault: Fault) -> Failure | Interruption:
    if fault.code in REMEDIES:
        return Interruption(fault.code, f"{REMEDIES[fault.code]}. ({fault.message})")
    if fault.is_final:
        return Interruption(fault.code, f"The day's quota is spent. Resume the run when it renews. ({fault.message})")
    if is_hopeless(fault):
        return Interruption(fault.code, f"The provider asks for a wait of {fault.retry_after:.0f} s. ({fault.message})")
    if fault.code == "too_long":
        return Failure(fault.code, f"The prompt does not fit. {WINDOW_REMEDY}. ({fault.message})")
    return Failure(fault.code, fault.message)


def backoff_seconds(fault: Fault, attempts: int) -> float:
    """With jitter, so that calls which failed together do not return together."""
    if fault.retry_after is not None:
        return fault.retry_after * random.uniform(1, 1.1)
    return FIRST_BACKOFF_SECONDS * 2.0 ** (attempts - 1) * random.uniform(0.75, 1.25)
