"""Any provider, through LiteLLM. This is the only module that imports it, and the only layer that retries."""

import json
import logging
import os
import random
import sys
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import anyio
from anyio import to_thread

from roma_engine.errors import Failure, Interruption
from roma_engine.models import wire
from roma_engine.models.faults import REMEDIES, Fault, classify
from roma_engine.models.protocol import CHARACTERS_A_TOKEN, Call, Reply, Request, Traits, estimate
from roma_engine.models.settings import MILLION, ModelSettings
from roma_engine.models.throttle import Throttle
from roma_engine.text.json_replies import values
from roma_engine.text.strings import scrub
from roma_engine.values.tasks import Usage

ATTEMPTS = {"rate_limited": 8, "provider_error": 3, "timeout": 3, "unreachable": 3}
MOST_ADAPTATIONS = 6
FIRST_BACKOFF_SECONDS = 0.5  # It doubles with each attempt.
LONGEST_RETRY_AFTER_SECONDS = 300  # A longer wait is a spent quota, and the run is better off interrupted.


@cache
def _import() -> Any:
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # Otherwise it reads .env from the working directory.
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")  # Otherwise it downloads price lists and tokenizers.
    import litellm

    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)  # Its log quotes requests; our errors say what matters.
    warnings.filterwarnings("ignore", r"coroutine '\w+\.acompletion\w*' was never awaited")  # A cancelled call.
    return litellm


async def close_connections() -> None:
    if close := getattr(sys.modules.get("litellm"), "close_litellm_async_clients", None):
        await close()


class ProviderModel:
    def __init__(self, settings: ModelSettings, throttle: Throttle | None = None) -> None:
        self.name = settings.model
        self._settings = settings
        self.throttle = throttle or Throttle(settings.rpm, settings.tpm)
        self._quirks = wire.Quirks()
        self._known: dict[str, Any] = {}
        self._traits: Traits | None = None
        self._loading = anyio.Lock()

    async def traits(self) -> Traits:
        if self._traits is None:
            async with self._loading:
                self._traits = self._traits or await to_thread.run_sync(self._load, abandon_on_cancel=True)
        return self._traits

    def _load(self) -> Traits:
        litellm = _import()
        with suppress(Exception):  # For a model that it does not list, LiteLLM raises errors of many classes.
            self._known = dict(litellm.get_model_info(self.name, api_base=self._settings.api_base))
        traits = self._settings.traits(
            self._known, native_tools=self._known.get("supports_function_calling") is not False
        )
        settings = self._settings
        return replace(
            traits,
            input_price=self._price(
                settings.input_usd_per_million, "input_cost_per_token", "cache_creation_input_token_cost"
            ),
            output_price=self._price(
                settings.output_usd_per_million, "output_cost_per_token", "output_cost_per_reasoning_token"
            ),
        )

    def _price(self, given: float | None, *keys: str) -> float | None:
        if given is not None:
            return given / MILLION
        return max((self._known[key] for key in keys if self._known.get(key) is not None), default=None)

    async def complete(self, request: Request) -> Reply:
        await self.traits()
        tried: Counter[str] = Counter()
        characters = sum(len(message.content) for message in request.messages)
        while True:
            sent = await self._arguments(request)
            ticket = await self.throttle.admit(characters // CHARACTERS_A_TOKEN + request.max_tokens)
            try:
                with anyio.fail_after(self._settings.timeout_seconds):
                    response = await _import().acompletion(**sent, **self._connection())
                reply = self._read(response, characters)
            except Exception as error:  # LiteLLM lets through the errors of every library beneath it.
                fault = classify(error)
            else:
                assert reply.usage
                ticket.tokens = reply.usage.input_tokens + reply.usage.output_tokens
                reply.notes = self._quirks.notes(request)
                return reply
            tried[fault.code] += 1
            if fault.code == "rate_limited":
                self.throttle.refused(ticket, slow_down=tried[fault.code] == 1)
            adaptable = fault.code == "bad_request" and tried[fault.code] <= MOST_ADAPTATIONS
            if not (adaptable and self._quirks.learn(fault.message, sent)):
                await self._back_off(fault, tried[fault.code])

    async def _arguments(self, request: Request) -> dict[str, Any]:
        def build() -> dict[str, Any]:
            marks = bool(self._known.get("cache_creation_input_token_cost")) and "claude" in self.name
            return wire.arguments(request, self._quirks, temperature=self._settings.temperature, mark_cache=marks)

        return await to_thread.run_sync(build) if any(message.images for message in request.messages) else build()

    def _connection(self) -> dict[str, Any]:
        settings = self._settings
        key = settings.api_key.get_secret_value() if settings.api_key else None
        if not key and settings.api_base and self.name.startswith("openai/") and "OPENAI_API_KEY" not in os.environ:
            key = "none"  # A local server needs no key, but the client library insists on one.
        limits = {"timeout": settings.timeout_seconds + 1, "max_retries": 0, "drop_params": True}
        return {"model": self.name, "api_base": settings.api_base, "api_key": key, **limits}

    async def _back_off(self, fault: Fault, attempt: int) -> None:
        """Wait before the next attempt, or raise if there is to be none."""
        key = self._settings.api_key
        message = f"{self.name}: {scrub(fault.message, [key.get_secret_value()] if key else [])}"
        if (fault.retry_after or 0) > LONGEST_RETRY_AFTER_SECONDS:
            raise Interruption(fault.code, f"The provider asks for a wait of {fault.retry_after:.0f} s. ({message})")
        if attempt >= ATTEMPTS.get(fault.code, 1):
            if remedy := REMEDIES.get(fault.code):
                raise Interruption(fault.code, f"{remedy}. ({message})")
            raise Failure(fault.code, f"{message} (after {attempt} attempts)" if attempt > 1 else message)
        backoff = FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.75, 1.25)
        await anyio.sleep(backoff if fault.retry_after is None else fault.retry_after * random.uniform(1, 1.1))

    def _read(self, response: Any, characters: int) -> Reply:
        choice = response.choices[0]
        message = choice.message
        calls = [
            Call(id=call.id or "", name=scrub(call.function.name or ""), arguments=_parse(call.function.arguments))
            for call in message.tool_calls or ()
        ]
        carry = {
            name: kept for name in ("thinking_blocks", "reasoning_content") if (kept := getattr(message, name, None))
        }
        return Reply(
            text=scrub(message.content or ""),
            calls=calls,
            cut_off=choice.finish_reason == "length",
            broken=choice.finish_reason in ("error", "malformed_function_call"),
            refused=choice.finish_reason == "content_filter",
            carry=scrub(json.loads(json.dumps(carry, default=dict))) if calls and carry else None,
            usage=self._usage(response, characters),
        )

    def _usage(self, response: Any, characters: int) -> Usage:
        counted = getattr(response, "usage", None)
        if not getattr(counted, "prompt_tokens", 0):
            usage = estimate(characters, response.choices[0].message.content or "")
        else:
            assert counted
            cached = getattr(counted.prompt_tokens_details, "cached_tokens", 0) or 0
            tokens = {"input_tokens": counted.prompt_tokens, "output_tokens": counted.completion_tokens or 0}
            usage = Usage(model_calls=1, cached_tokens=cached, unpriced_calls=1, **tokens)
        assert self._traits
        input_price, output_price = self._traits.input_price, self._traits.output_price
        if input_price is not None and output_price is not None:
            listed = self._settings.input_usd_per_million is None and self._settings.output_usd_per_million is None
            billed = response._hidden_params.get("response_cost") if listed else None
            usage.cost_usd = billed or usage.input_tokens * input_price + usage.output_tokens * output_price
            usage.unpriced_calls = 0
        return usage


def _parse(arguments: str | None) -> dict[str, Any] | str:
    text = scrub(arguments or "").strip() or "{}"
    return next((value for value in values(text) if isinstance(value, dict)), text)
