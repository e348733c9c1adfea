"""A model at a provider: one request, sent again in another form for as long as it is refused for its form."""

import math
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import anyio
from anyio import to_thread

from roma_engine.models.faults import Fault, classify
from roma_engine.models.health import Health
from roma_engine.models.protocol import Reply, Request, Traits, estimate
from roma_engine.models.provider import refusals, replies, wire
from roma_engine.models.provider.adapter import Exchange
from roma_engine.models.provider.listing import Listing, Prices
from roma_engine.models.provider.routes import route_for
from roma_engine.models.retries import Rates, Remote, Setback
from roma_engine.models.settings import CHARACTERS_A_PROMPT_TOKEN, REPLY_TOKENS, SMALLEST_WINDOW, ModelSettings
from roma_engine.models.throttle import Throttle
from roma_engine.text.strings import scrub, size
from roma_engine.values.tasks import Usage

MOST_ADAPTATIONS = 6
RELOAD_SECONDS = 5  # After a server could not be asked about its model.
CONNECT_SECONDS = 5
PROBE_SECONDS = (5, 60)  # The least and the most that a probe waits, whatever timeout_seconds is.
SEARCH_TOKENS = 30_000  # Reserved for the pages that a web search adds to the prompt.
SEARCH_QUERIES = 5  # Reserved too: one request may search several times.


class ProviderModel(Remote):
    def __init__(self, settings: ModelSettings, throttle: Throttle | None = None, health: Health | None = None) -> None:
        super().__init__(
            settings.model, throttle or Throttle(settings.rpm, settings.tpm), health or Health(settings.model)
        )
        self._settings = settings
        self._route = route_for(settings)
        self.reports_cost = self._route.reports_cost
        self._prices = Prices(settings, Listing(), is_local=False)
        self._traits = Traits()
        self._refused: set[str] = set()
        self._longest_reply: int | None = None
        """If a refusal has stated it."""
        self._loading = anyio.Lock()
        self._load_at = -math.inf

    async def listing(self) -> Listing:
        await self.traits()
        return self._route.listing

    async def traits(self) -> Traits:
        if anyio.current_time() >= self._load_at:
            async with self._loading:
                if anyio.current_time() >= self._load_at:
                    await self._load()
        return self._traits

    async def _load(self) -> None:
        route = self._route
        is_complete = await route.load()
        self._load_at = math.inf if is_complete else anyio.current_time() + RELOAD_SECONDS
        self._prices = Prices(self._settings, route.listing, is_local=route.is_local)
        self._fit_window()

    def _fit_window(self) -> None:
        route = self._route
        settings = self._settings.model_copy(update={"context_tokens": route.window})
        traits = settings.traits(route.listing.known, native_tools=route.takes_tools)
        input_price, output_price = self._prices.highest(0) or (None, None)
        self._traits = replace(traits, input_price=input_price, output_price=output_price)

    def rates(self, request: Request, prompt_tokens: int) -> Rates:
        added = 2 * size(request.reply_schema) if request.reply_schema else 0  # Closing a schema lengthens it.
        fee = 0.0
        if request.web_search:
            added += SEARCH_TOKENS
            fee = SEARCH_QUERIES * (self._prices.search or 0.0)
        input_price, output_price = self._prices.highest(prompt_tokens + added) or (None, None)
        return Rates(input_price, output_price, fee, added)

    async def send(self, request: Request) -> Reply:
        await self.traits()
        if not self.health.address.was_reached:
            await self._check_address()
        guessed = wire.refused_earlier(request, self._route.name)
        adaptations = 0
        while True:
            refused = self._refused | guessed
            fitted = request.model_copy(update={"max_tokens": self._allowance(request)})
            written = await self._write(fitted, refused)
            try:
                reply = await self._exchange(fitted, written, refused)
            except Setback as setback:
                self._learn_window(setback.fault)
                adaptations += 1
                if setback.fault.code != "bad_request" or adaptations > MOST_ADAPTATIONS:
                    raise
                if not self._adapt(setback.fault.message, fitted, written, refused, guessed):
                    raise
                await self.admit(fitted)
            else:
                return self._finished(reply, written, guessed)

    # The request

    async def _check_address(self) -> None:
        """An address that swallows connections would otherwise take `timeout_seconds` to show itself."""
        if self._route.address is None or getproxies().keys() - {"no"}:
            return
        with anyio.move_on_after(CONNECT_SECONDS) as scope, suppress(OSError, ValueError):  # LiteLLM reports these.
            parts = urlsplit(self._route.address)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            if parts.hostname:
                await (await anyio.connect_tcp(parts.hostname, port)).aclose()
        if scope.cancelled_caught and not self.health.address.was_reached:
            raise Setback(Fault("unreachable", f"{self.name}: no connection was made in {CONNECT_SECONDS} s"))

    def _allowance(self, request: Request) -> int:
        """A reply that is longer than usual gets only the room that its prompt leaves."""
        wanted = min(request.max_tokens, self._longest_reply or request.max_tokens)
        window = self._route.window
        if window is None or wanted <= self._traits.max_tokens:
            return wanted
        left = window - _characters(request) // CHARACTERS_A_PROMPT_TOKEN
        return max(min(wanted, left), self._traits.max_tokens)

    async def _write(self, request: Request, refused: set[str]) -> wire.Written:
        if any(message.images for message in request.messages):
            return await to_thread.run_sync(wire.write, request, self._route, refused)
        return wire.write(request, self._route, refused)

    def _streams(self, request: Request, refused: set[str]) -> bool:
        if request.web_search:  # LiteLLM keeps the sources and the search fee only of a whole reply.
            return False
        if self._settings.stream is not None:
            return self._settings.stream
        if "stream" in refused:
            return False
        return "whole_replies" in refused or (self._route.streams_by_default and request.max_tokens > REPLY_TOKENS)

    async def _exchange(self, request: Request, written: wire.Written, refused: set[str]) -> Reply:
        streams = self._streams(request, refused)
        if streams and "stream_options" not in refused:
            written.parameters["stream_options"] = {"include_usage": True}
        arguments = wire.merged(
            {"max_retries": 0, "drop_params": True},
            written.parameters,
            self._route.connection(request, refused),
            self._search_arguments() if request.web_search else {},
            deepcopy(self._settings.options),
        )
        seconds = self._settings.timeout_seconds
        if request.role == "probe":
            seconds = min(max(seconds, PROBE_SECONDS[0]), PROBE_SECONDS[1])

        exchange = Exchange()
        try:
            await (exchange.stream if streams else exchange.fetch)(arguments, seconds)
            reply = replies.read(exchange)
        except Exception as error:  # LiteLLM lets through the errors of every library beneath it.
            return self._failed(error, exchange, request)
        reply.usage = self._usage(exchange, request)
        if request.web_search:
            reply.sources = replies.sources(exchange.response)
        return reply

    def _search_arguments(self) -> dict[str, Any]:
        arguments = self._route.search()
        if arguments is None:
            raise Setback(Fault("no_search", f"{self.name}: the provider has no web search of its own"))
        return arguments

    # Refusals

    def _failed(self, error: Exception, exchange: Exchange, request: Request) -> Reply:
        """Raises a Setback, unless the error only says that the model wrote nothing usable."""
        spent = replies.spent_in_vain(exchange, _characters(request), self._prices)
        if "finished with MALFORMED" in str(error):
            return Reply(
                broken=True, usage=spent or replies.priced(estimate(_characters(request), ""), self._prices, None)
            )
        fault = classify(error, "\n".join(message.content for message in request.messages))
        message = scrub(fault.message, self._settings.secrets(every_option=True))
        raise Setback(replace(fault, message=f"{self.name}: {message}"), spent) from None

    def _learn_window(self, fault: Fault) -> None:
        assumed = (
            self._route.window or self._traits.prompt_characters // CHARACTERS_A_PROMPT_TOKEN + self._traits.max_tokens
        )
        if fault.window and SMALLEST_WINDOW <= fault.window < assumed:
            self._route.window = fault.window
            self._fit_window()

    def _adapt(
        self, complaint: str, request: Request, written: wire.Written, refused: set[str], guessed: set[str]
    ) -> bool:
        """Note what the provider refused. False if that changes nothing."""
        complaint = complaint.removeprefix(f"{self.name}: ")
        if limit := refusals.stated_reply_limit(complaint, request.max_tokens):
            self._longest_reply = limit
            return True
        refusal = refusals.diagnose(complaint, written.parameters, streamed=self._streams(request, refused))
        if refusal is None or refusal.what in refused:
            return False
        (self._refused if refusal.is_clear else guessed).add(refusal.what)
        return True

    # The reply

    def _finished(self, reply: Reply, written: wire.Written, guessed: set[str]) -> Reply:
        reply.notes = written.notes
        if written.format and not reply.calls:
            reply.text = written.format.restore(reply.text)
        if reply.carry or guessed or any(call.carry for call in reply.calls):
            memo = {"model": self._route.name, "prefix": written.prefix, "refused": sorted(guessed)}
            reply.carry = {**(reply.carry or {}), wire.MEMO: {name: value for name, value in memo.items() if value}}
        return reply

    def _usage(self, exchange: Exchange, request: Request) -> Usage:
        """The provider's bill comes first, then the prices that are set, and then LiteLLM's list."""
        response = exchange.response
        prices = self._prices
        usage = replies.tokens_used(response, _characters(request))
        bill = replies.bill(getattr(response, "usage", None))
        is_listed = bool(self._route.listing.entry)
        if exchange.chunks and not self._route.reports_cost and (is_listed or not bill):
            bill = None  # LiteLLM writes its own reckoning into the usage of a stream.
        if bill is not None:
            self.reports_cost = True
            return replies.priced(usage, prices, bill)

        reckoned = response._hidden_params.get("response_cost") if is_listed and not prices.are_set else None
        usage = replies.priced(usage, prices, reckoned or None)
        if request.web_search and prices.search is None:
            usage.unpriced_calls = 1
        elif request.web_search and not reckoned:
            usage.cost_usd += prices.search or 0.0
        return usage


def _characters(request: Request) -> int:
    characters = sum(len(tool.description) + size(tool.parameters) for tool in request.tools)
    for message in request.messages:
        characters += len(message.content) + sum(size(call.arguments) for call in message.calls or ())
    return characters
