"""Models that draw a picture or speak a text: one request, and what it costs."""

import base64
import io
import os
import re
import wave
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import anyio
from anyio import to_thread

from roma_engine.models.faults import Fault, classify
from roma_engine.models.protocol import CHARACTERS_A_TOKEN
from roma_engine.models.provider import adapter
from roma_engine.models.retries import Setback
from roma_engine.models.settings import MILLION, ModelSettings
from roma_engine.text.strings import scrub
from roma_engine.values.tasks import Usage

# What is supposed before a provider has answered. Each is on the dear side of the usual.
IMAGE_TOKENS = 8192
IMAGE_PIXELS = 2048 * 2048
CHARACTERS_A_SECOND = 4  # Slow Japanese or Chinese. English has about fifteen.

LARGEST_DOWNLOAD = 50 * MILLION  # Bytes.
_PRICE_OF_AN_IMAGE = re.compile(r"(in|out)put_cost_per_image(_[\d.]+K?)?")


class Order(NamedTuple):
    kind: Literal["image", "speech"]
    text: str
    voice: str = ""
    form: str = ""
    """Of speech: mp3 or wav."""


class MediaModel:
    def __init__(self, settings: ModelSettings) -> None:
        self.name = settings.model
        self.options = settings.options
        self._settings = settings

    async def quote(self, order: Order) -> Usage:
        """The most that the order should cost. Tokens count too, so that a limit binds where there is no price."""
        prices = await self._prices()
        if order.kind == "image":
            return _usage(order, self._image_price(order, prices), output_tokens=IMAGE_TOKENS)
        return _usage(order, self._speech_price(order, prices, len(order.text) / CHARACTERS_A_SECOND))

    async def make(self, order: Order) -> tuple[bytes, Usage]:
        """The file, and what it cost. Raises Setback."""
        spent = None
        try:
            with anyio.fail_after(self._settings.timeout_seconds):
                if order.kind == "speech":
                    return await self._speak(order)
                response = await adapter.draw(self._arguments() | {"prompt": order.text})
                spent = await self._image_usage(order, response)
                return await _picture_in(response), spent
        except Exception as error:  # LiteLLM lets through the errors of every library beneath it.
            if spent is None:
                fault = classify(error, order.text)
                message = scrub(fault.message, self._settings.secrets(every_option=True))
                raise Setback(replace(fault, message=message)) from None
            reason = f"The provider answered, but no image could be had from its reply ({type(error).__name__})."
            raise Setback(Fault("bad_reply", reason), spent) from None

    async def _speak(self, order: Order) -> tuple[bytes, Usage]:
        request = {"input": order.text, "voice": order.voice, "response_format": order.form}
        sound = await adapter.speak(self._arguments() | request)
        seconds = _seconds_of(sound) or len(order.text) / CHARACTERS_A_SECOND
        return sound, _usage(order, self._speech_price(order, await self._prices(), seconds))

    def _arguments(self) -> dict[str, Any]:
        settings = self._settings
        key = settings.api_key.get_secret_value() if settings.api_key else None
        if not key and settings.api_base and self.name.startswith("openai/") and "OPENAI_API_KEY" not in os.environ:
            key = "none"  # A local server needs no key, but the client library insists on one.
        connection = {"model": self.name, "api_base": settings.api_base, "api_key": key}
        return {**settings.options, **connection, "timeout": settings.timeout_seconds + 1, "max_retries": 0}

    async def _prices(self) -> Mapping[str, Any]:
        listing = await to_thread.run_sync(adapter.look_up, self.name, abandon_on_cancel=True)
        return listing.entry

    def _image_price(self, order: Order, prices: Mapping[str, Any]) -> float | None:
        if self._settings.usd_per_image is not None:
            return self._settings.usd_per_image
        ways = [price for name, price in prices.items() if _PRICE_OF_AN_IMAGE.fullmatch(name)]
        ways.append(IMAGE_TOKENS * prices.get("output_cost_per_image_token", 0))
        ways.append(IMAGE_PIXELS * max(prices.get("input_cost_per_pixel", 0), prices.get("output_cost_per_pixel", 0)))
        if not any(ways):
            return None
        return float(max(ways) + len(order.text.encode()) * prices.get("input_cost_per_token", 0))

    async def _image_usage(self, order: Order, response: Any) -> Usage:
        usage = await self.quote(order)
        counted = response.usage
        if counted and counted.output_tokens:
            usage.input_tokens = counted.input_tokens or 0
            usage.output_tokens = counted.output_tokens
        billed = response._hidden_params.get("response_cost")  # It is 0 where LiteLLM knows no price.
        if billed and self._settings.usd_per_image is None:
            usage.cost_usd = billed
            usage.unpriced_calls = 0
        return usage

    def _speech_price(self, order: Order, prices: Mapping[str, Any], seconds: float) -> float | None:
        if self._settings.usd_per_million_characters is not None:
            return len(order.text) * self._settings.usd_per_million_characters / MILLION
        by_length = len(order.text) * prices.get("input_cost_per_character", 0)
        return float(by_length + seconds * prices.get("output_cost_per_second", 0)) or None


def _usage(order: Order, cost: float | None, output_tokens: int = 0) -> Usage:
    return Usage(
        model_calls=1,
        input_tokens=len(order.text) // CHARACTERS_A_TOKEN + 1,
        output_tokens=output_tokens,
        cost_usd=cost or 0.0,
        unpriced_calls=int(cost is None),
    )


def _seconds_of(sound: bytes) -> float | None:
    """Only a WAV file tells. One that was streamed has no true length in its header, so its bytes are counted."""
    with suppress(wave.Error, EOFError, ZeroDivisionError), wave.open(io.BytesIO(sound)) as file:
        bytes_a_second: int = file.getframerate() * file.getsampwidth() * file.getnchannels()
        return len(sound) / bytes_a_second
    return None


async def _picture_in(response: Any) -> bytes:
    """Some providers send the picture, and some an address where it lies for a while."""
    picture = response.data[0]
    if picture.b64_json:
        return base64.b64decode(picture.b64_json)
    if picture.url.startswith("data:"):
        return base64.b64decode(picture.url.partition(",")[2])

    import httpx

    content = bytearray()
    async with httpx.AsyncClient(timeout=None) as client, client.stream("GET", picture.url) as download:
        download.raise_for_status()
        async for chunk in download.aiter_bytes():
            content += chunk
            if len(content) > LARGEST_DOWNLOAD:
                raise OverflowError
    return bytes(content)
