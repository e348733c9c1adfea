"""A second model for the calls that the first cannot serve."""

from roma_engine.models.protocol import Host, Model, Reply, Request, Traits
from roma_engine.models.retries import DirectCaller, get_reply


class WithFallback:
    def __init__(self, first: Model, second: Model) -> None:
        self.name = first.name
        self.models = (first, second)

    async def traits(self) -> Traits:
        """What both can take, at the higher price, since either may answer."""
        both = [await model.traits() for model in self.models]
        return Traits(
            prompt_characters=min(traits.prompt_characters for traits in both),
            max_tokens=min(traits.max_tokens for traits in both),
            most_tokens=min(traits.most_tokens for traits in both),
            native_tools=all(traits.native_tools for traits in both),
            vision=all(traits.vision for traits in both),
            input_price=_highest([traits.input_price for traits in both]),
            output_price=_highest([traits.output_price for traits in both]),
        )

    async def complete(self, request: Request) -> Reply:
        return await get_reply(self.models, DirectCaller(request))


def members(model: Model | Host) -> tuple[Model | Host, ...]:
    """The models that may answer for this one."""
    return model.models if isinstance(model, WithFallback) else (model,)


def _highest(prices: list[float | None]) -> float | None:
    return max((price for price in prices if price is not None), default=None)
