"""A picture or a spoken line as a step of the journal: a slot, a reservation, the request, and what it cost.

The file is kept in the workspace under a name that follows from the order. So a run pays for an order once, even when
a tool is called again after a later line has failed.
"""

from itertools import count

import anyio
from pydantic import BaseModel

from roma_engine.errors import Failure, Interruption, ToolError
from roma_engine.models.provider.media import MediaModel, Order
from roma_engine.models.retries import ATTEMPTS, Setback, as_error, backoff_seconds, is_hopeless
from roma_engine.runtime.journal import dump
from roma_engine.runtime.limits.budget import Claim
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import REFERENCES
from roma_engine.support.json_values import call_key
from roma_engine.text.strings import scrub
from roma_engine.values.spec import LIMIT_CODES


class _Made(BaseModel):
    digest: str


async def generate(call: Place, order: Order) -> bytes:
    run = call.run
    at = call / f"{order.kind}-{call_key(order.kind, order)}"
    model = run.services.media.get(order.kind)
    if not at.is_done:
        if model is None:
            raise ToolError(f"No {order.kind} model is set. Name one under [models.{order.kind}] in roma.toml.")
        kept = anyio.Path(run.workspace.path(_file_name(model, order)))
        if await kept.is_file():
            return await kept.read_bytes()

    async def make(step: Step) -> _Made:
        assert model
        return await _make_in_slot(at, model, order, step)

    try:
        made = await at.step(order.kind, _Made, make)
    except Failure as failure:
        if failure.code in LIMIT_CODES:
            raise
        raise ToolError(str(failure)) from None  # Other words may do, as when a filter has refused these.
    return await run.workspace.blobs.get(run.id, made.digest)


def _file_name(model: MediaModel, order: Order) -> str:
    return f"{REFERENCES}/media/{call_key(model.name, [order, model.options])}"


async def _make_in_slot(at: Place, model: MediaModel, order: Order, step: Step) -> _Made:
    run = at.run
    step.model = model.name
    step.inputs = dump(scrub({name: value for name, value in order._asdict().items() if value}, run.secrets))
    free_slot = await run.services.model_slots.take(run.id, at.task.rank, run.limits.max_concurrency)
    try:
        return await _make_with_retries(at, model, order, step)
    except Failure as failure:
        raise Failure(failure.code, scrub(f"{model.name}: {failure}", run.secrets)) from None
    except Interruption as interruption:
        masked = Interruption(interruption.code, scrub(f"{model.name}: {interruption}", run.secrets))
        run.journal.halt(masked)  # Before the slot is free, or the next call in the queue would start.
        raise masked from None
    finally:
        free_slot()


async def _make_with_retries(at: Place, model: MediaModel, order: Order, step: Step) -> _Made:
    for attempts in count(1):
        try:
            return await _make_within_budget(at, model, order, step)
        except Setback as setback:
            fault = setback.fault
        if step.usage:  # It was billed, or may have been. A repeat would be too.
            raise Failure(fault.code, fault.message)
        if attempts >= ATTEMPTS.get(fault.code, 1) or is_hopeless(fault):
            break
        await anyio.sleep(backoff_seconds(fault, attempts))
    raise as_error(fault)


async def _make_within_budget(at: Place, model: MediaModel, order: Order, step: Step) -> _Made:
    run = at.run
    quote = await model.quote(order)
    claim = Claim(quote.tokens, 0, fee=quote.cost_usd, is_priced=not quote.unpriced_calls)
    async with run.budget.reserve(claim) as reservation:
        await run.journal.begin(step)
        try:
            content, step.usage = await model.make(order)
        except Setback as setback:
            step.usage = quote if setback.fault.code == "timeout" else setback.spent
            raise
        finally:
            if step.usage:
                reservation.spent.add(step.usage)
        if not content:
            raise Failure("bad_reply", "The provider sent an empty file.")
        name = await run.workspace.write(step, _file_name(model, order), content)
    return _Made(digest=str(step.files[name]))
