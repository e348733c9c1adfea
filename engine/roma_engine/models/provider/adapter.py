"""The only module that imports LiteLLM, and it does so late: loading it takes seconds."""

import json
import logging
import os
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import anyio

from roma_engine.models.provider.listing import Listing

# A provider may send keep-alives, and nothing else, while a model thinks. It may do so for this many timeouts.
TIMEOUTS_OF_KEEP_ALIVES = 4


@cache
def _litellm() -> Any:
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # Otherwise it reads .env from the working directory.
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")  # Otherwise it downloads price lists and tokenizers.
    import litellm

    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)  # Its log quotes requests; our errors say what matters.
    warnings.filterwarnings("ignore", r"coroutine '\w+\.acompletion\w*' was never awaited")  # A cancelled call.
    warnings.filterwarnings("ignore", r"Pydantic serializer warnings")  # Content in parts. The warning quotes it.
    warnings.filterwarnings("ignore", r"Items? .* on TypedDict class .* `ReadOnly` qualifier")  # Its own types.
    return litellm


async def close_connections() -> None:
    litellm: Any = sys.modules.get("litellm")
    if close := getattr(litellm, "close_litellm_async_clients", None):
        await close()
        litellm.in_memory_llm_clients_cache.flush_cache()  # Otherwise a later call is given a closed client.


def look_up(name: str) -> Listing:
    """What LiteLLM knows of a model. This blocks."""
    litellm = _litellm()
    known: dict[str, Any] = {}
    parameters = None
    with suppress(Exception):  # For a model or provider that it does not list, it raises errors of many classes.
        known = dict(litellm.get_model_info(name))
    with suppress(Exception):
        parameters = litellm.get_supported_openai_params(name)
    return Listing(known, entry=litellm.model_cost.get(known.get("key"), {}), parameters=parameters)


def introduce(name: str, provider: str) -> None:
    """List a model, so that LiteLLM does not ask its server about it, blocking the process, at every call."""
    _litellm().model_cost.setdefault(name, {"litellm_provider": provider, "mode": "chat"})


async def draw(arguments: dict[str, Any]) -> Any:
    """LiteLLM's ImageResponse."""
    return await _litellm().aimage_generation(**arguments)


async def speak(arguments: dict[str, Any]) -> bytes:
    response = await _litellm().aspeech(**arguments)
    return bytes(response.content)


@dataclass
class Exchange:
    """One request, and as much as came back. That is worth having after an error too, since it is billed."""

    response: Any = None
    """LiteLLM's ModelResponse."""
    chunks: list[Any] = field(default_factory=list)
    stream_ending: str = ""
    """The provider's own reason for ending a stream. LiteLLM's chunks say "stop" for any that it does not know."""
    _raw: object = None

    async def fetch(self, arguments: dict[str, Any], seconds: float) -> None:
        """Wait at most `seconds` for the whole reply."""
        try:
            with anyio.fail_after(seconds):
                self.response = await _litellm().acompletion(**arguments, timeout=seconds + 1, logger_fn=self._keep_raw)
        except Exception:
            if not self._recover_parts():
                raise

    async def stream(self, arguments: dict[str, Any], seconds: float) -> None:
        """Wait for as long as the reply takes, but through no silence longer than `seconds`."""
        patience = TIMEOUTS_OF_KEEP_ALIVES * seconds
        with anyio.fail_after(patience) as scope:
            stream = await _litellm().acompletion(**arguments, stream=True, timeout=seconds)
            self._watch_ending(getattr(stream, "completion_stream", None))
            try:
                async for chunk in stream:
                    self.chunks.append(chunk)
                    scope.deadline = anyio.current_time() + patience
            finally:
                with anyio.CancelScope(shield=True):
                    await stream.aclose()  # The provider goes on, and bills, for as long as the connection is open.
        self.stream_ending = self.stream_ending or getattr(stream, "received_finish_reason", None) or ""
        self.response = _litellm().stream_chunk_builder(self.chunks, messages=arguments["messages"])

    def body(self) -> dict[str, Any]:
        """The provider's own JSON, if a whole reply came."""
        body = self._raw
        if isinstance(body, str):
            with suppress(ValueError):
                body = json.loads(body)
        return body if isinstance(body, dict) else {}

    def _watch_ending(self, source: Any) -> None:
        """Where LiteLLM parses the events itself, the reason is gone before its stream sees it."""
        parse = getattr(source, "chunk_parser", None)
        if parse is None:
            return

        def note_and_parse(chunk: Any) -> Any:
            with suppress(LookupError, TypeError):
                self.stream_ending = chunk["choices"][0]["finish_reason"] or self.stream_ending
            return parse(chunk)

        source.chunk_parser = note_and_parse

    def _keep_raw(self, details: dict[str, Any]) -> None:
        self._raw = details.get("original_response") or self._raw

    def _recover_parts(self) -> bool:
        """LiteLLM rejects a reply from an `openai/` server whose content is a list of thinking and text parts."""
        body = self.body()
        try:
            message = body["choices"][0]["message"]
            parts = message["content"]
        except (LookupError, TypeError):
            return False
        if not isinstance(parts, list):
            return False
        texts = [part.get("text") or "" for part in parts if isinstance(part, dict) and part.get("type") == "text"]
        message["content"] = "".join(texts)
        self.response = _litellm().ModelResponse(choices=body["choices"], usage=body.get("usage"))
        return True
