"""What is known of a model before it is called: what it takes, and what it charges."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from roma_engine.models.settings import MILLION, ModelSettings

_INPUT_PRICE = re.compile(r"(?:input_cost_per_token|cache_creation_input_token_cost)(?:_above_(\d+)k_tokens)?")
_OUTPUT_PRICE = re.compile(r"output_cost_per_(?:reasoning_)?token(?:_above_(\d+)k_tokens)?")


@dataclass(frozen=True)
class Listing:
    known: Mapping[str, Any] = field(default_factory=dict)
    """Limits and abilities. LiteLLM guesses them for a new name of a known family."""
    entry: Mapping[str, Any] = field(default_factory=dict)
    """The model's own entry in LiteLLM's list, if it has one. Only this has prices: the guess for those is 0."""
    parameters: Collection[str] | None = None
    """The parameters that LiteLLM passes on, if it says. It drops the others without a word."""

    def takes(self, parameter: str) -> bool:
        return self.parameters is None or parameter in self.parameters


class _Tier(NamedTuple):
    above: int
    """The price holds for a call whose prompt has more tokens than this."""
    price: float


class Prices:
    """Dollars a token. A price is known if it is set, listed, or that of a model on the user's own machine."""

    def __init__(self, settings: ModelSettings, listing: Listing, *, is_local: bool) -> None:
        entry = listing.entry
        self.are_set = settings.input_usd_per_million is not None or settings.output_usd_per_million is not None
        self.search: float | None = max((entry.get("search_context_cost_per_query") or {}).values(), default=None)
        """Dollars a query."""
        self._input = _tiers(settings.input_usd_per_million, entry, _INPUT_PRICE, is_local)
        self._output = _tiers(settings.output_usd_per_million, entry, _OUTPUT_PRICE, is_local)

    def highest(self, prompt_tokens: int) -> tuple[float, float] | None:
        """The most that a token of input and one of output cost, in a call with a prompt up to this long."""
        if not (self._input and self._output):
            return None
        return _highest(self._input, prompt_tokens), _highest(self._output, prompt_tokens)


def _highest(tiers: list[_Tier], prompt_tokens: int) -> float:
    reached = [tier.price for tier in tiers if tier.above < prompt_tokens]
    return max(reached, default=min(tiers).price)


def _tiers(given: float | None, entry: Mapping[str, Any], key: re.Pattern[str], is_local: bool) -> list[_Tier]:
    if given is not None:
        return [_Tier(0, given / MILLION)]
    if is_local:
        return [_Tier(0, 0.0)]
    tiers = _listed(entry, key, above=0)
    for band in entry.get("tiered_pricing") or ():
        tiers += _listed(band, key, above=int(band.get("range", [0])[0]))
    return tiers


def _listed(prices: Mapping[str, Any], key: re.Pattern[str], *, above: int) -> list[_Tier]:
    tiers = []
    for name, price in prices.items():
        match = key.fullmatch(name)
        if match and price is not None:
            tiers.append(_Tier(int(match[1]) * 1000 if match[1] else above, price))
    return tiers
