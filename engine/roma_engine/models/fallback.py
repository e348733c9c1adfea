"""A second model for the calls that the first cannot serve."""

from roma_engine.errors import Failure, Interruption
from roma_engine.models.protocol import Model, Reply, Request, Traits


class WithFallback:
    def __init__(self, first: Model, second: Model) -> None:
        self.name, self._first, self._second = first.name, first, second
        self.throttle = getattr(first, "throttle", None)

    async def traits(self) -> Traits:
        """What both can take, at the higher price, since either may answer."""
        both = await self._first.traits(), await self._second.traits()
        return Traits(
            prompt_characters=min(traits.prompt_characters for traits in both),
            max_tokens=min(traits.max_tokens for traits in both),
            most_tokens=min(traits.most_tokens for traits in both),
            native_tools=all(traits.native_tools for traits in both),
            vision=all(traits.vision for traits in both),
            input_price=max((traits.input_price for traits in both if traits.input_price is not None), default=None),
            output_price=max((traits.output_price for traits in both if traits.output_price is not None), default=None),
        )

    async def complete(self, request: Request) -> Reply:
        try:
            return await self._first.complete(request)
        except (Failure, Interruption) as fault:
            try:
                reply = await self._second.complete(request)
            except (Failure, Interruption) as other:  # What an operator can mend comes first.
                worse = fault if isinstance(fault, Interruption) else other
                raise type(worse)(worse.code, f"{fault} The fallback failed too: {other}") from None
            reply.model = self._second.name
            reply.notes.append(f"{self.name} failed ({fault.code}), so the fallback answered.")
            return reply
