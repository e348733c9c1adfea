"""What a session has spent, from the several ways in which agents report it."""

import math

from acp import schema

from roma_engine import Usage
from roma_toolkits.agents.options import AgentOptions

MILLION = 1_000_000
CHARACTERS_A_TOKEN = 4


class Meter:
    """Agents write 0 for what they don't know, so 0 is never believed."""

    def __init__(self, options: AgentOptions) -> None:
        self._options = options
        self._of_turns = Usage()
        self._running_total = Usage()
        self._in_context = 0
        self._sent_characters = 0
        self._cost = 0.0

    def note_prompt(self, prompt: str) -> None:
        self._sent_characters += len(prompt)

    def note_turn(self, usage: schema.Usage) -> None:
        self._of_turns.add(_tokens(usage))

    def note_update(self, update: schema.UsageUpdate) -> None:
        self._in_context = max(self._in_context, update.used)
        if update.cumulative_usage:
            self._running_total = _tokens(update.cumulative_usage)
        if update.cost and update.cost.currency.upper() == "USD" and math.isfinite(update.cost.amount):
            self._cost = max(self._cost, update.cost.amount)

    def total(self) -> Usage:
        total = max(self._of_turns, self._running_total, key=lambda usage: usage.tokens).model_copy()
        input_price = self._options.input_usd_per_million
        output_price = self._options.output_usd_per_million
        if total.tokens and input_price is not None and output_price is not None:
            total.cost_usd = (total.input_tokens * input_price + total.output_tokens * output_price) / MILLION
        elif self._cost and input_price is None:
            total.cost_usd = self._cost
        else:
            total.unpriced_calls = 1
        if not total.tokens:  # The least that it can have read.
            total.input_tokens = max(self._in_context, self._sent_characters // CHARACTERS_A_TOKEN)
        return total


def _tokens(usage: schema.Usage | schema.CumulativeUsage) -> Usage:
    """Some agents leave the cached tokens out of the input, but none out of the total."""
    output = usage.output_tokens or 0
    return Usage(
        input_tokens=max(usage.total_tokens - output, usage.input_tokens or 0),
        output_tokens=output,
        cached_tokens=usage.cached_read_tokens or 0,
    )
