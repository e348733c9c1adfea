"""Each provider's quirks. `Route` is what holds for a provider of which nothing special is known."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from anyio import to_thread

from roma_engine.models.protocol import Request
from roma_engine.models.provider import adapter
from roma_engine.models.provider.formats import Dialect
from roma_engine.models.provider.images import MEGABYTE, ImageLimits
from roma_engine.models.provider.listing import Listing
from roma_engine.models.settings import ModelSettings, provider_of

OLLAMA_WINDOW = 16_384  # Tokens. Ollama allots memory for the whole window, so the default is modest.
OLLAMA_ASK_SECONDS = 5
_ONE_SEARCH = {"search_context_size": "low"}


class Route:
    address_variables: tuple[str, ...] = ()
    """The variables with which LiteLLM can be pointed at another address."""
    streams = False
    """Whether streaming is known to work at the provider's own address."""
    reports_cost = False
    is_local = False
    forbids_calls = True
    """Whether it heeds `tool_choice`. If not, the tools are withheld when the model must answer."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.name = settings.model
        self.listing = Listing()
        self.window = settings.context_tokens
        """In tokens, if it is set or the server has told it."""

    async def load(self) -> bool:
        """Find out about the model. False if that should be tried again later."""
        self.listing = await to_thread.run_sync(adapter.look_up, self.name, abandon_on_cancel=True)
        return True

    @property
    def address(self) -> str | None:
        """Where requests go, if not to the provider's own address."""
        chosen = [self.settings.api_base, *map(os.environ.get, self.address_variables)]
        return next(filter(None, chosen), None)

    @property
    def streams_by_default(self) -> bool:
        return self.streams and self.address is None

    @property
    def is_claude(self) -> bool:
        return "claude" in self.name

    @property
    def marks_cache(self) -> bool:
        return self.is_claude and bool(self.listing.known.get("cache_creation_input_token_cost"))

    @property
    def binds_reasoning(self) -> bool:
        """Whether reasoning is refused once anything before it in the conversation has changed."""
        return self.is_claude and bool(self.listing.known.get("supports_adaptive_thinking"))

    @property
    def image_limits(self) -> ImageLimits:
        if not self.is_claude:
            return ImageLimits()
        is_in_a_cloud = self.name.startswith(("bedrock", "vertex_ai"))
        return ImageLimits(3_750_000 if is_in_a_cloud else 7_500_000, request_bytes=22 * MEGABYTE, side_pixels=8000)

    @property
    def takes_tools(self) -> bool:
        return self.listing.takes("tools") and self.listing.known.get("supports_function_calling") is not False

    @property
    def takes_effort(self) -> bool:
        return self.listing.takes("reasoning_effort")

    @property
    def dialect(self) -> Dialect | None:
        """The schemas that it takes for a reply. An unlisted model is tried, and may refuse."""
        entry = self.listing.entry
        if not self.listing.takes("response_format"):
            return None
        if self.is_claude:  # For an older Claude, LiteLLM would force a call of a made-up tool.
            return "closed" if entry.get("supports_native_structured_output") else None
        return "any" if not entry or entry.get("supports_response_schema") else None

    @property
    def takes_schema_with_tools(self) -> bool:
        """Most servers apply a schema to the whole output, so that no tool can be called."""
        return self.dialect in ("closed", "strict")

    def connection(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        """LiteLLM's arguments that say where the request goes, and those that only this provider has."""
        key = self.settings.api_key.get_secret_value() if self.settings.api_key else None
        return {"model": self.name, "api_base": self.settings.api_base or None, "api_key": key or None}

    def search(self) -> dict[str, Any] | None:
        """The arguments that turn on the provider's web search, if it has one."""
        return {"web_search_options": dict(_ONE_SEARCH)} if self.listing.takes("web_search_options") else None


class Anthropic(Route):
    @property
    def streams_by_default(self) -> bool:
        """Whatever speaks this API streams, because Anthropic's own clients insist on it for long replies."""
        return True

    @property
    def marks_cache(self) -> bool:
        return self.is_claude


class OpenAI(Route):
    """OpenAI itself, by chat completions or Responses, and every server that imitates it."""

    address_variables = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
    streams = True

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        name = settings.model.removeprefix("openai/")
        self._asks_for_responses = name.startswith("responses/")
        self._model = name.removeprefix("responses/")
        self._is_openais = bool(re.match(r"(ft:)?(gpt-\d|o\d)", self._model))
        self.name = f"openai/{self._model}"
        self.reports_cost = "openrouter.ai" in (self.address or "")

    @property
    def _reasons(self) -> bool:
        return self._is_openais and bool(self.listing.known.get("supports_reasoning"))

    @property
    def takes_effort(self) -> bool:
        return self._reasons or not self.listing.entry

    @property
    def dialect(self) -> Dialect | None:
        usual = super().dialect
        return "strict" if usual and self._is_openais else usual

    def connection(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        arguments = super().connection(request, refused)
        arguments["allowed_openai_params"] = ["reasoning_effort", "tool_choice"]
        if self.address and not arguments["api_key"] and "OPENAI_API_KEY" not in os.environ:
            arguments["api_key"] = "none"  # A local server needs no key, but the client library insists on one.
        if self._uses_responses(request, refused):
            arguments["model"] = f"openai/responses/{self._model}"
            if self._reasons:  # The reasoning comes back with the reply, so OpenAI need not store the conversation.
                arguments |= {"store": False, "include": ["reasoning.encrypted_content"]}
        return arguments

    def search(self) -> dict[str, Any] | None:
        return {"tools": [{"type": "web_search"}]} if self._searches_by_tool else super().search()

    @property
    def _searches_by_tool(self) -> bool:
        return (self._is_openais or self._asks_for_responses) and "search" not in self._model

    def _uses_responses(self, request: Request, refused: Collection[str]) -> bool:
        """Only Responses carries reasoning from turn to turn. Behind another address it may be missing."""
        if self._asks_for_responses or "chat_completions" in refused:
            return True
        if request.web_search:
            return self._searches_by_tool
        return self._reasons and self.address is None


class Gemini(Route):
    address_variables = ("GEMINI_API_BASE",)
    streams = True

    @property
    def image_limits(self) -> ImageLimits:
        return ImageLimits(request_bytes=14 * MEGABYTE)  # A request with inline data may have 20 MB.

    @property
    def takes_schema_with_tools(self) -> bool:
        return not re.search(r"gemini-[12]\b|gemma", self.name)


class OpenRouter(Route):
    address_variables = ("OPENROUTER_API_BASE",)
    streams = True
    reports_cost = True

    @property
    def marks_cache(self) -> bool:
        return self.is_claude

    @property
    def dialect(self) -> Dialect | None:
        """That of the model's maker, to whom the schema is passed on."""
        if self.is_claude:
            return "closed"
        return "strict" if re.search(r"/openai/(gpt-\d|o\d)", self.name) else "any"

    def search(self) -> dict[str, Any] | None:
        return {"extra_body": {"plugins": [{"id": "web"}]}}


class Ollama(Route):
    """It drops the oldest messages of a prompt that outgrows its window, so each request states the window."""

    address_variables = ("OLLAMA_API_BASE",)
    forbids_calls = False

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._model = settings.model.partition("/")[2]
        self.name = f"ollama_chat/{self._model}"  # LiteLLM's `ollama/` has no native tools, and no turns.
        self.is_local = not self._model.endswith(("-cloud", ":cloud")) and "ollama.com" not in (self.address or "")

    async def load(self) -> bool:
        await to_thread.run_sync(adapter.introduce, self.name, "ollama_chat", abandon_on_cancel=True)
        shown = await self._show()
        lengths = [value for key, value in shown.get("model_info", {}).items() if key.endswith(".context_length")]
        in_modelfile = re.search(r"num_ctx\s+(\d+)", shown.get("parameters", ""))
        usual = int(in_modelfile[1]) if in_modelfile else OLLAMA_WINDOW
        self.window = min([self.settings.context_tokens or usual, *lengths])
        if abilities := shown.get("capabilities"):
            known = {
                "supports_function_calling": "tools" in abilities,
                "supports_vision": "vision" in abilities,
                "supports_reasoning": "thinking" in abilities,
            }
            self.listing = replace(self.listing, known=known)
        return bool(shown)

    async def _show(self) -> dict[str, Any]:
        import httpx  # Not at start-up.

        address = (self.address or "http://localhost:11434").rstrip("/").removesuffix("/api/chat")
        key = self.settings.api_key.get_secret_value() if self.settings.api_key else None
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with httpx.AsyncClient(timeout=OLLAMA_ASK_SECONDS, headers=headers) as client:
                reply = await client.post(f"{address}/api/show", json={"model": self._model})
            shown = reply.raise_for_status().json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError):  # The request itself will say what is wrong.
            return {}
        return shown if isinstance(shown, dict) else {}

    @property
    def takes_effort(self) -> bool:
        return self.listing.known.get("supports_reasoning") is not False

    def connection(self, request: Request, refused: Collection[str]) -> dict[str, Any]:
        return super().connection(request, refused) | {"num_ctx": self.window, "extra_body": {"truncate": False}}

    def search(self) -> dict[str, Any] | None:
        return None


class OnThisMachine(Route):
    is_local = True


_ROUTES: dict[str, type[Route]] = {
    "anthropic": Anthropic,
    "openai": OpenAI,
    "gemini": Gemini,
    "openrouter": OpenRouter,
    "ollama": Ollama,
    "lm_studio": OnThisMachine,
    "llamafile": OnThisMachine,
}


def route_for(settings: ModelSettings) -> Route:
    return _ROUTES.get(provider_of(settings.model), Route)(settings)
