"""Making the calls of one reply, so that they take effect in the order in which they were written."""

from collections.abc import Mapping, Sequence
from functools import partial

from roma_engine.calls.consent import Outcome
from roma_engine.calls.repeats import Repeats
from roma_engine.calls.tool import use_tool
from roma_engine.errors import Failure
from roma_engine.models.protocol import Call
from roma_engine.runtime.activity import Gate
from roma_engine.runtime.run import Place
from roma_engine.text.validation import violation
from roma_engine.tools.protocol import Tool
from roma_engine.values.tasks import Approval, Source


async def use_tools(
    at: Place, calls: Sequence[Call], allowed: Mapping[str, Tool], sources: Sequence[Source]
) -> list[Outcome]:
    """Read-only calls that follow one another run together. Any other call runs alone, in its turn.

    Every call that needs consent asks for it at once, so that a person can decide on all of them together.
    """
    results: dict[int, Outcome | Failure] = {}
    finished = [Gate() for _ in calls]
    changes = [call.name in allowed and allowed[call.name].effects != "none" for call in calls]

    async def make(index: int) -> Outcome | Failure:
        call = calls[index]
        place = at / f"tool{index + 1}"
        earlier = [other for other in range(index) if changes[index] or changes[other]]
        if earlier and not _has_gone_out(place):
            await _ask_consent_ahead(place, call, allowed.get(call.name))
            for other in earlier:
                if other not in results:
                    await finished[other].wait(at.run.activity)
                if isinstance(results[other], Failure):
                    return results[other]
        return await use_tool(place, call.name, call.arguments, allowed, sources)

    async def branch(index: int) -> None:
        try:
            results[index] = await make(index)
        except Failure as failure:  # Raising it here would cancel the other calls in flight.
            results[index] = failure
        finished[index].open()

    async with at.run.activity.branches() as start:
        for index in range(len(calls)):
            start(partial(branch, index))

    outcomes = []
    for _, result in sorted(results.items()):
        if isinstance(result, Failure):
            raise result
        outcomes.append(result)
    return outcomes


def _has_gone_out(place: Place) -> bool:
    """A call that an earlier owner of the run began has had its turn, and may be waiting for an answer of its own."""
    return place.is_known or any(path != "consent" for path in place.paths_below())


async def _ask_consent_ahead(place: Place, call: Call, tool: Tool | None) -> None:
    """Ask at the place where `use_tool` will look for the decision."""
    if tool is None or not tool.needs_approval or isinstance(call.arguments, str):
        return
    try:  # Spare people a call that cannot work.
        if violation(call.arguments, tool.parameters):
            return
    except Exception:  # A server's schema may be nonsense in any way. The call will ask in its turn.
        return
    request = Approval(kind="tool", goal=place.task.goal, tool=call.name, arguments=call.arguments)
    consent = place / "consent"
    if consent.is_known or not await Repeats(place, request).earlier():  # A repeat has a question of its own.
        await consent.ask(request)
