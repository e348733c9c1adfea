"""One model call as a step of the journal: a slot, a reservation, the call, and what it cost."""

from collections.abc import Awaitable, Callable

from roma_engine.errors import Failure, Interruption
from roma_engine.models.protocol import Host, Model, Reply, Request, Traits, as_prompt, estimate
from roma_engine.runtime.budget import Claim
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.text.strings import scrub

IMAGE_TOKENS = 5000  # More than providers charge for one image.
FRAMING_TOKENS = 16  # What a provider adds to each message.
TOOLS_TOKENS = 600  # What a provider adds to explain tool use.

Draft = Callable[[Traits, Step], Awaitable[Request]]
"""Writes the request. It runs only when the call is about to be made, so a queued call holds no prompt."""


async def call_model(at: Place, role: str, model: Model | Host, draft: Draft) -> Reply:
    run = at.run
    closing = role in ("aggregator", "verifier")

    async def ask_host(step: Step) -> None:
        prompt = as_prompt(await draft(await model.traits(), step))
        # Nothing can be held for days, so the requests still unanswered are taken to be as long as this one.
        tokens = estimate(len(prompt), "").input_tokens * (run.journal.unanswered + 1)
        with run.clock.limit(closing=closing):
            async with run.budget.reserve(Claim(tokens, 0), closing=closing):
                step.model, step.inputs = model.name, dump({"prompt": prompt})
                run.journal.unanswered += 1

    async def call(step: Step, model: Model) -> Reply:
        traits = await model.traits()
        throttle = getattr(model, "throttle", None)
        free = await run.services.model_slots.take_paced(run.id, at.task.rank, run.limits.max_concurrency, throttle)
        try:
            run.journal.check()
            with run.clock.limit(closing=closing):
                request = await draft(traits, step)
                step.model, step.inputs = model.name, dump({"messages": request.messages, "tools": request.tools})
                async with run.budget.reserve(_claim(request, step.inputs, traits), closing=closing) as (
                    granted,
                    spent,
                ):
                    request.max_tokens = granted.output_tokens
                    await run.journal.begin(step)
                    reply = await model.complete(request)
                    step.model, step.usage = (
                        reply.model or model.name,
                        reply.usage or estimate(len(step.inputs), reply.text),
                    )
                    spent.add(step.usage)
        except (Failure, Interruption) as error:
            if isinstance(error, Interruption):
                run.journal.halt(Interruption(error.code, scrub(str(error), run.secrets)))  # Before the slot is free.
            raise type(error)(error.code, scrub(str(error), run.secrets)) from None
        finally:  # Await nothing from here on: a cluster frees the reservation in the commit that records the step.
            free()
        reply.text = scrub(reply.text, run.secrets)
        return reply

    if not isinstance(model, Host):
        return await at.step(role, Reply, lambda step: call(step, model))
    return await run.journal.ask(at.new_step(role), Reply, ask_host)


def _claim(request: Request, inputs: str, traits: Traits) -> Claim:
    """A true upper bound, since no tokenizer makes more than one token of a byte."""
    extras = sum(FRAMING_TOKENS + IMAGE_TOKENS * len(message.images or ()) for message in request.messages)
    tokens = len(inputs.encode()) + extras + (TOOLS_TOKENS if request.tools else 0)
    return Claim(tokens, traits.max_tokens, traits.input_price or 0.0, traits.output_price or 0.0)
