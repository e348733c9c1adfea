"""One model call as a step of the journal: a slot, a reservation, the call, and what it cost."""

from collections.abc import Awaitable, Callable
from functools import partial

from roma_engine.errors import Failure, Interruption, first_cause
from roma_engine.models.protocol import Host, Model, Reply, Request, Traits, as_prompt, estimate, reply_tokens
from roma_engine.runtime.budget import Claim
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.text.strings import scrub

IMAGE_TOKENS = 5000  # More than providers charge for one image.
FRAMING_TOKENS = 16  # What a provider adds to each message.
TOOLS_TOKENS = 600  # What a provider adds to explain tool use.
CLOSING_ROLES = ("aggregator", "verifier")  # They may spend the share of the budget that is held back.

Draft = Callable[[Traits, Step], Awaitable[Request]]
"""Writes the request. It runs only when the call is about to be made, so a queued call holds no prompt."""


async def call_model(at: Place, role: str, model: Model | Host, draft: Draft) -> Reply:
    if isinstance(model, Host):
        return await at.run.journal.ask(at.new_step(role), Reply, partial(_write_host_request, at, model, draft))
    return await at.step(role, Reply, partial(_call_in_slot, at, model, draft))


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


async def _call_in_slot(at: Place, model: Model, draft: Draft, step: Step) -> Reply:
    run = at.run
    traits = await model.traits()
    throttle = getattr(model, "throttle", None)
    free_slot = await run.services.model_slots.take_paced(run.id, at.task.rank, run.limits.max_concurrency, throttle)
    try:
        reply = await _call_within_budget(at, model, traits, draft, step)
    except Failure as failure:
        raise Failure(failure.code, scrub(str(failure), run.secrets)) from None
    except Interruption as interruption:
        masked = Interruption(interruption.code, scrub(str(interruption), run.secrets))
        run.journal.halt(masked)  # Before the slot is free, or the next call in the queue would start.
        raise masked from None
    finally:  # Await nothing from here on: a cluster frees the reservation in the commit that records the step.
        free_slot()
    reply.text = scrub(reply.text, run.secrets)
    return reply


async def _call_within_budget(at: Place, model: Model, traits: Traits, draft: Draft, step: Step) -> Reply:
    run = at.run
    closing = step.role in CLOSING_ROLES
    run.journal.raise_if_halted()
    with run.clock.limit(closing=closing):
        request = await draft(traits, step)
        step.model = model.name
        step.inputs = dump({"messages": request.messages, "tools": request.tools})
        async with run.budget.reserve(_claim(request, step.inputs, traits), closing=closing) as reservation:
            request.max_tokens = reservation.granted.output_tokens
            await run.journal.begin(step)
            reply = await _complete(model, request)
            step.model = reply.model or model.name
            step.usage = reply.usage or estimate(len(step.inputs), reply.text)
            reservation.spent.add(step.usage)
    return reply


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


def _claim(request: Request, inputs: str, traits: Traits) -> Claim:
    """A true upper bound, since no tokenizer makes more than one token of a byte."""
    tokens = len(inputs.encode())
    for message in request.messages:
        tokens += FRAMING_TOKENS + IMAGE_TOKENS * len(message.images or ())
    if request.tools:
        tokens += TOOLS_TOKENS
    return Claim(
        tokens, reply_tokens(traits, request.wants_longer_reply), traits.input_price or 0.0, traits.output_price or 0.0
    )
