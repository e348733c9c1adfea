"""One model call as a step of the journal. Each attempt at it takes a slot and a reservation, and waits hold neither.

What an attempt cost without giving the reply, a timeout or a probe, is a step of its own below the call: `spent`,
`spent2` and so on. So it is counted even if the call itself is never recorded.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio

from roma_engine.errors import Failure, Interruption, first_cause
from roma_engine.models.fallback import WithFallback
from roma_engine.models.health import Health
from roma_engine.models.protocol import Host, Model, Reply, Request, Traits, as_prompt, estimate, reply_tokens
from roma_engine.models.retries import PROBE, Rates, Remote, Setback, get_reply
from roma_engine.runtime.journal import dump
from roma_engine.runtime.limits.budget import Claim, Reservation
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.text.strings import scrub
from roma_engine.values.tasks import Usage

IMAGE_TOKENS = 5000  # More than providers charge for one image.
FRAMING_TOKENS = 16  # What a provider adds to each message.
TOOLS_TOKENS = 600  # What a provider adds to explain tool use.
FRESH_SECONDS = 0.1  # A request that has waited longer since it was written may lack a person's latest guidance.
CLOSING_ROLES = ("aggregator", "verifier")  # They may spend the share of the budget that is held back.

Draft = Callable[[Traits, Step], Awaitable[Request]]
"""Writes the request. It runs only when the call is about to be made, so a queued call holds no prompt. It runs
again, with smaller traits, if the provider finds the prompt too long, and if guidance comes while the call waits."""


async def call_model(at: Place, role: str, model: Model | Host, draft: Draft) -> Reply:
    if isinstance(model, Host):
        return await at.run.journal.ask(at.new_step(role), Reply, partial(_write_host_request, at, model, draft))
    return await at.step(role, Reply, partial(_call, at, model, draft))


async def _write_host_request(at: Place, host: Host, draft: Draft, step: Step) -> None:
    run = at.run
    closing = step.role in CLOSING_ROLES
    prompt = as_prompt(await draft(await host.traits(), step))
    # The host may take days to answer, and no reservation lasts that long. So each request only checks that the budget
    # has room for itself and for those that are still unanswered, supposing that they are as long as it is.
    tokens = estimate(len(prompt), "").input_tokens * (run.journal.unanswered + 1)
    with run.clock.limit(closing=closing):
        async with run.budget.reserve(Claim(tokens, 0), closing=closing):
            step.model = host.name
            step.inputs = dump({"prompt": prompt})
            run.journal.unanswered += 1


async def _call(at: Place, model: Model, draft: Draft, step: Step) -> Reply:
    """From the end of the last attempt until the step is recorded, nothing may be awaited. A cluster frees the
    reservation in the commit that records the step, and a halt must come before the next call in the queue starts."""
    run = at.run
    models = model.models if isinstance(model, WithFallback) else (model,)
    try:
        reply = await get_reply(models, _Caller(at, model, draft, step))
    except (Failure, Interruption) as error:
        raise type(error)(error.code, scrub(str(error), run.secrets)) from None
    reply.text = scrub(reply.text, run.secrets)
    return reply


class _Surcharges:
    """For each model, the most by which a bill in this run has exceeded what its known prices allowed for."""

    def __init__(self, run: Run) -> None:
        self.highest: dict[str, float] = {}
        self._first_calls: dict[str, anyio.Lock] = defaultdict(anyio.Lock)

    @asynccontextmanager
    async def alone_until_billed(self, model: Model, traits: Traits) -> AsyncIterator[None]:
        """If only bills tell what a model costs, nothing can be reserved until the first has come."""
        if traits.input_price is None and getattr(model, "reports_cost", False) and model.name not in self.highest:
            async with self._first_calls[model.name]:
                if model.name not in self.highest:
                    yield
                    return
        yield

    def note(self, model: Model, cost: float, claim: Claim) -> None:
        self.highest[model.name] = max(self.highest.get(model.name, 0.0), cost - claim.cost)


class _Caller:
    """A run's side of `get_reply`."""

    def __init__(self, at: Place, model: Model, draft: Draft, step: Step) -> None:
        self.outage_seconds = at.run.limits.outage_seconds
        self._at = at
        self._run = at.run
        self._model = model
        self._draft = draft
        self._step = step
        self._closing = step.role in CLOSING_ROLES
        self._surcharges = at.run.cached(_Surcharges)
        self._request: Request | None = None
        self._drafted_for: Traits | None = None
        self._drafted_at = 0.0
        self._steers_checked = 0
        self._halvings = 0
        self._spent_steps = 0
        self._in_vain: Usage | None = None
        """What the latest request cost without giving the reply, until that is recorded."""

    async def attempt(self, model: Model, *, is_repeat: bool) -> Reply | None:
        run = self._run
        traits = await self._traits()
        throttle = model.throttle if isinstance(model, Remote) else None
        async with self._surcharges.alone_until_billed(model, await model.traits()):
            slots = run.services.model_slots
            free_slot = await slots.take_paced(run.id, self._at.task.rank, run.limits.max_concurrency, throttle)
            try:
                self.raise_if_stopped()
                if isinstance(model, Remote) and model.health.state != "up":
                    return None
                with run.clock.limit(closing=self._closing):
                    return await self._ask(model, traits, is_repeat)
            except (Setback, Failure) as error:
                await self._record_in_vain(model, str(error))
                raise
            finally:
                free_slot()

    async def probe(self, model: Remote) -> None:
        """It takes no slot: other providers' calls may hold them all."""
        self.raise_if_stopped()
        claim = await self._claim(model, PROBE, dump(PROBE.messages), PROBE.max_tokens)
        try:
            async with self._run.budget.reserve(claim, closing=self._closing) as reservation:
                reply = await self._send(model, PROBE, reservation, is_repeat=True)
                self._spend_in_vain(reservation, reply.usage)
        except Setback as setback:
            await self._record_in_vain(model, str(setback))
            raise
        await self._record_in_vain(model, "A small request showed that the provider is up.")

    async def make_room(self) -> None:
        if await self._traits() == self._drafted_for:  # The refusal taught nothing about the window.
            self._halvings += 1

    async def back_off(self, seconds: float) -> None:
        with self._run.clock.limit(closing=self._closing):
            await anyio.sleep(seconds)

    @asynccontextmanager
    async def paused(self, health: Health) -> AsyncIterator[None]:
        run = self._run
        with run.clock.stopped():
            leave_queue = await run.services.model_slots.queue_for(health, run.id, self._at.task.rank)
            try:
                yield
            finally:
                leave_queue()

    def raise_if_stopped(self) -> None:
        self._run.journal.raise_if_halted()

    async def _traits(self) -> Traits:
        traits = await self._model.traits()
        if not self._halvings:
            return traits
        reply = max(traits.max_tokens >> self._halvings, 1)
        prompt = traits.prompt_characters >> self._halvings
        return replace(traits, prompt_characters=prompt, max_tokens=reply, most_tokens=reply)

    async def _ask(self, model: Model, traits: Traits, is_repeat: bool) -> Reply | None:
        """None if the request must be written again first."""
        run = self._run
        step = self._step
        if self._request is None or traits != self._drafted_for:
            self._drafted_at = anyio.current_time()
            self._request = await self._draft(traits, step)
            self._drafted_for = traits
            step.inputs = dump({"messages": self._request.messages, "tools": self._request.tools})
        request = self._request
        step.model = model.name

        claim = await self._claim(model, request, step.inputs, reply_tokens(traits, request.wants_longer_reply))
        surcharge = self._surcharges.highest.get(model.name, 0.0)
        async with run.budget.reserve(replace(claim, fee=claim.fee + surcharge), closing=self._closing) as reservation:
            request.max_tokens = reservation.granted.output_tokens
            await run.journal.begin(step)
            if await self._lacks_guidance():
                self._request = None
                return None
            reply = await self._send(model, request, reservation, is_repeat=is_repeat)
            step.model = reply.model or model.name
            step.usage = reply.usage or estimate(len(step.inputs), reply.text)
            reservation.spent.add(step.usage)
        self._surcharges.note(model, step.usage.cost_usd, claim)
        if self._halvings:
            reply.notes.append("The provider found the prompt too long, so it was written again in less room.")
        return reply

    async def _lacks_guidance(self) -> bool:
        """Whether some came while the written request waited for the budget, or for the provider to come back."""
        if anyio.current_time() - self._drafted_at < FRESH_SECONDS:
            return False
        steers = await self._run.store.steers(self._run.id)
        if len(steers) == self._steers_checked:  # Some requests, such as a search, never take guidance.
            return False
        self._steers_checked = len(steers)
        meant = [steer for steer in steers if steer.label(self._at.task.id, self._at.path)]
        return any(steer.mark not in self._step.inputs for steer in meant)

    async def _send(self, model: Model, request: Request, reservation: Reservation, *, is_repeat: bool) -> Reply:
        """The provider may well finish, and bill, a request that we stop waiting for. That counts at its reserve."""
        if not isinstance(model, Remote):
            try:
                return await _complete(model, request)
            except Failure as failure:
                if failure.code == "timeout":
                    self._spend_in_vain(reservation, reservation.granted.as_usage())
                raise
        ticket = await model.admit(request)
        try:
            return await model.send_admitted(request, ticket, is_repeat=is_repeat)
        except Setback as setback:
            timed_out = setback.fault.code == "timeout"
            self._spend_in_vain(reservation, reservation.granted.as_usage() if timed_out else setback.spent)
            raise
        except anyio.get_cancelled_exc_class():  # By max_seconds, or else the run itself is ending.
            self._spend_in_vain(reservation, reservation.granted.as_usage())
            raise

    def _spend_in_vain(self, reservation: Reservation, usage: Usage | None) -> None:
        self._in_vain = usage
        if usage:
            reservation.spent.add(usage)

    async def _record_in_vain(self, model: Model, reason: str) -> None:
        usage = self._in_vain
        if usage is None:
            return
        self._in_vain = None

        async def record(step: Step) -> Usage:
            step.model = model.name
            step.inputs = dump({"reason": scrub(reason, self._run.secrets)})
            step.usage = usage
            return usage

        await self._run.journal.step_within_call(self._next_spent_place().new_step("spent"), record)

    def _next_spent_place(self) -> Place:
        while True:
            self._spent_steps += 1
            place = self._at / (f"spent{self._spent_steps}" if self._spent_steps > 1 else "spent")
            if not place.is_done:
                return place

    async def _claim(self, model: Model, request: Request, inputs: str, output_tokens: int) -> Claim:
        """A true upper bound, since no tokenizer makes more than one token of a byte."""
        tokens = len(inputs.encode())
        for message in request.messages:
            tokens += FRAMING_TOKENS + IMAGE_TOKENS * len(message.images or ())
        if request.tools:
            tokens += TOOLS_TOKENS
        if isinstance(model, Remote):
            rates = model.rates(request, tokens)
        else:
            traits = await model.traits()
            rates = Rates(traits.input_price, traits.output_price)
        return Claim(
            input_tokens=tokens + rates.added_tokens,
            output_tokens=output_tokens,
            input_price=rates.input_price or 0.0,
            output_price=rates.output_price or 0.0,
            fee=rates.fee,
            is_priced=rates.input_price is not None and rates.output_price is not None,
        )


async def _complete(model: Model, request: Request) -> Reply:
    """A caller's own model may raise anything. That stops the run, which resumes once the model is mended."""
    try:
        return await model.complete(request)
    except Exception as caught:
        error = first_cause(caught)
        if isinstance(error, Failure | Interruption):
            raise error from None
        code = "unreachable" if isinstance(error, ConnectionError | TimeoutError) else "model_error"
        message = f"The model {model.name} raised {type(error).__name__}: {error}. Mend that, then resume the run."
        raise Interruption(code, message) from None
