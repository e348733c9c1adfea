"""The settings of one model, and which of them a role inherits."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import Field, JsonValue, SecretStr, field_validator

from roma_engine.models.protocol import Traits
from roma_engine.values.tasks import Strict

MILLION = 1_000_000
SMALLEST_WINDOW = 1024  # Tokens, as are the next four.
UNKNOWN_WINDOW = 32_000
LARGEST_WINDOW = 128_000  # Answers get worse and dearer beyond it, so a larger one must be asked for.
REPLY_TOKENS = 8192
REASONING_REPLY_TOKENS = 32_000  # Reasoning counts as output, and providers advise at least 25,000.
CHARACTERS_A_PROMPT_TOKEN = 3  # It leaves a margin for text that is denser than English prose.

MEDIA_PRICES = {"image": "usd_per_image", "speech": "usd_per_million_characters"}
"""The tables of the models that make media, each with the setting for its price."""

_MEDIA_FIELDS = ("model", "api_base", "api_key", "timeout_seconds", "options")
_OF_ONE_PROVIDER = frozenset(
    {*MEDIA_PRICES.values(), "api_base", "api_key", "options", "input_usd_per_million", "output_usd_per_million"}
)
_RESERVED_OPTIONS = {
    "model": "model",
    "api_base": "api_base",
    "base_url": "api_base",
    "api_key": "api_key",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "num_ctx": "context_tokens",
    "stream": "stream",
    "timeout": "timeout_seconds",
    "fallbacks": "fallback",
}
"""Options that would get around the budget or the retries, each with the setting to use in its place."""
_ENGINE_OPTIONS = ("messages", "tools", "n", "num_retries", "max_retries")
_SECRET_OPTION = re.compile(r"key|token|secret|password|credential|auth|cookie", re.IGNORECASE)


class ModelSettings(Strict):
    """One `[models.NAME]` table."""

    model: str = Field(default="host", min_length=1)
    command: list[str] | None = Field(default=None, min_length=1)
    cli: Literal["claude", "codex", "gemini", "opencode"] | None = None
    api_base: str | None = None
    api_key: SecretStr | None = None
    temperature: float | None = Field(default=None, ge=0)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    context_tokens: int | None = Field(default=None, ge=SMALLEST_WINDOW)
    timeout_seconds: float = Field(default=300, gt=0)
    stream: bool | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict, repr=False)
    vision: bool | None = None
    input_usd_per_million: float | None = Field(default=None, ge=0)
    output_usd_per_million: float | None = Field(default=None, ge=0)
    usd_per_image: float | None = Field(default=None, ge=0)
    usd_per_million_characters: float | None = Field(default=None, ge=0)
    rpm: int | None = Field(default=None, ge=1)
    tpm: int | None = Field(default=None, ge=1)
    fallback: str | None = None

    @field_validator("options")
    @classmethod
    def _no_reserved_options(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in options:
            if name in _RESERVED_OPTIONS:
                raise ValueError(f"{name} cannot be an option; set {_RESERVED_OPTIONS[name]} beside options")
            if name in _ENGINE_OPTIONS:
                raise ValueError(f"{name} cannot be an option, because each call sets it")
        return options

    @property
    def is_program(self) -> bool:
        return bool(self.command or self.cli)

    def secrets(self, *, every_option: bool = False) -> list[str]:
        """The key, and the options whose names say that they hold a credential.

        Any option may be secret. But hiding a plain word would damage answers, so `every_option` is only for errors.
        """
        secrets = list(_secret_options(self.options, is_secret=every_option))
        if self.api_key:
            secrets.append(self.api_key.get_secret_value())
        return secrets

    def traits(self, known: Mapping[str, Any], *, native_tools: bool) -> Traits:
        """The sizes that these settings give, filled in from an entry of LiteLLM's model list."""
        whole_window = self.context_tokens or known.get("max_input_tokens") or UNKNOWN_WINDOW
        window = self.context_tokens or min(whole_window, LARGEST_WINDOW)
        reasons = known.get("supports_reasoning") or self.reasoning_effort not in (None, "none")
        usual_reply = REASONING_REPLY_TOKENS if reasons else REPLY_TOKENS
        longest_reply = known.get("max_output_tokens") or window // 2
        max_tokens = self.max_tokens or min(longest_reply, usual_reply, window // 4)
        if max_tokens >= whole_window:  # It would leave no room for the prompt.
            max_tokens = window // 2
        prompt_tokens = max(window - max_tokens, window // 2)
        return Traits(
            prompt_characters=CHARACTERS_A_PROMPT_TOKEN * prompt_tokens,
            max_tokens=max_tokens,
            most_tokens=max_tokens if self.max_tokens else min(longest_reply, whole_window),
            native_tools=native_tools,
            vision=bool(known.get("supports_vision")) if self.vision is None else self.vision,
        )


def check_fields(table: str, settings: ModelSettings) -> None:
    """Refuse a setting that means nothing to this table's sort of model."""
    if table in MEDIA_PRICES:
        if settings.model == "host":
            raise ValueError(f"[models.{table}] needs a model, as provider/model")
        misplaced = settings.model_fields_set - {*_MEDIA_FIELDS, MEDIA_PRICES[table]}
    else:
        misplaced = settings.model_fields_set & set(MEDIA_PRICES.values())
    if misplaced:
        raise ValueError(f"[models.{table}] has no use for {', '.join(sorted(misplaced))}")


def provider_of(model: str) -> str:
    """Who serves a model, as far as its name tells. LiteLLM takes some names without a prefix."""
    prefix, slash, _ = model.partition("/")
    if slash:
        return "ollama" if prefix == "ollama_chat" else prefix
    if model.startswith("claude-"):
        return "anthropic"
    if re.match(r"(ft:)?(gpt-|chatgpt-|o\d)", model):
        return "openai"
    return re.split(r"[-.]", model)[0]


def not_inherited(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> set[str]:
    """The fields of the table `lower` that do not carry over to `upper`, because that names another model."""
    if upper.get("cli"):
        dropped = {"model", "command"}
    elif isinstance(upper.get("command"), list):
        dropped = {"cli"}
    elif isinstance(upper.get("model"), str):
        dropped = {"command", "cli"}
    else:
        return set()
    # A `command` uses no key, address or price, so any that stand beside it are meant for the model that replaces it.
    if _served_by(lower) not in (None, "command", _served_by(upper)):
        dropped |= _OF_ONE_PROVIDER
    return dropped


def _served_by(table: Mapping[str, Any]) -> str | None:
    if table.get("cli"):
        return f"cli:{table['cli']}"
    if table.get("command"):
        return "command"
    model = table.get("model", "host")
    return None if model == "host" else provider_of(str(model))


def _secret_options(value: JsonValue, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _secret_options(inner, is_secret=is_secret or bool(_SECRET_OPTION.search(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from _secret_options(inner, is_secret=is_secret)
    elif is_secret and isinstance(value, str):
        yield value
        yield re.sub(r"^(Bearer|Basic) ", "", value)
