"""The operator's settings: defaults, then roma.toml, then the environment."""

import ipaddress
import json
import os
import re
import tomllib
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

import platformdirs
from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator, model_validator

from roma_engine import Limits, RomaError, Strict, ToolError
from roma_engine.errors import explain, unknown
from roma_engine.models.provider import ModelSettings
from roma_engine.values.spec import Atomizer, Verify
from roma_toolkits.formats.text import decode
from roma_toolkits.mcp_client import Policy

KINDS = ("think", "write", "search", "code")
ROLES = ("atomizer", "planner", "executor", "aggregator", "verifier")
LARGEST_FILE = 1_000_000  # Bytes.
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_PUBLIC_URL = re.compile(r"(https?://(?:[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?)(?:/mcp)?/?")
_PASSWORD = re.compile(r"://[^:/]*:(.+)@|[?&]password=([^&]+)")
_PLACEHOLDER = re.compile(r"[a-z]{1,10}")  # A local server's key may be any word, which answers must keep.
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)$")


class Shape(Strict):
    """The settings that a profile may change."""

    verify: Verify = "root"
    atomizer: Atomizer = "auto"
    toolkits: list[str] = Field(default_factory=lambda: ["files", "calculator", "code", "data", "web"])
    citations: bool = False
    reuse_calls: bool = False
    limits: Limits = Field(default_factory=Limits)
    models: dict[str, ModelSettings] = Field(default_factory=dict)

    @field_validator("models", mode="before")
    @classmethod
    def _known_roles(cls, models: Any) -> Any:
        for name in models if isinstance(models, dict) else ():
            if name not in (known := ("default", *ROLES, *KINDS)):
                raise ValueError(unknown("key", name, known))
        return models


class Profile(Shape):
    description: str = ""
    prompts: Path | None = Field(default=None, description="A folder of Markdown files that replace prompts.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_secure(url: str) -> str:
    parts = urlsplit(url)
    if not (parts.hostname and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname)))):
        raise ValueError("the issuer and its keys need an https:// address, unless they are on this machine")
    return url


def _origin(url: str) -> str:
    """As a browser writes it."""
    if not (match := _PUBLIC_URL.fullmatch(url.strip().lower())):
        raise ValueError("write a scheme and a host with no path, such as https://roma.example.com")
    return match[1].removesuffix(":443" if match[1].startswith("https") else ":80")


class OAuth(Strict):
    issuer: Annotated[str, AfterValidator(check_secure)]
    audience: str = Field(min_length=1)
    admins: list[str] = Field(default_factory=list, description="Values of the claim `sub`.")
    scopes: list[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")]] = Field(default_factory=list)


class Quota(Strict):
    daily_cost_usd: float | None = Field(default=None, ge=0)
    max_concurrent_runs: int | None = Field(default=None, ge=0)


class Settings(Shape):
    roots: list[Path] = Field(default_factory=list)
    confirm_approvals: bool = True
    token: SecretStr | None = None
    public_urls: list[Annotated[str, AfterValidator(_origin)]] = Field(default_factory=list)
    oauth: OAuth | None = None
    quotas: dict[str, Quota] = Field(default_factory=dict)
    database_url: SecretStr | None = None
    storage_url: str | None = None
    cluster: bool = False
    servers: dict[str, Policy] = Field(default_factory=dict)
    tools: dict[str, dict[str, Any]] = Field(default_factory=dict)
    profiles: dict[str, Profile] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _absolute_roots(self) -> Self:
        """A relative root is taken from ROMA_HOME, never from the working directory."""
        self.roots = [(home() / root.expanduser()).resolve() for root in self.roots]
        return self

    def secrets(self) -> tuple[str, ...]:
        """Every value that must not reach a trace, a prompt or an error."""
        models = [model for shape in (self, *self.profiles.values()) for model in shape.models.values()]
        keys = [model.api_key.get_secret_value() for model in models if model.api_key]
        keys += [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and not os.path.isabs(value)]
        found = _PASSWORD.search(self.database_url.get_secret_value()) if self.database_url else None
        passwords = [found[1] or found[2]] if found else []
        return (
            *(secret.get_secret_value() for secret in (self.token, self.database_url) if secret),
            *passwords,
            *map(unquote, passwords),
            *(key for key in keys if not _PLACEHOLDER.fullmatch(key)),
        )


def home() -> Path:
    chosen = os.environ.get("ROMA_HOME")
    return Path(chosen).expanduser().resolve() if chosen else platformdirs.user_data_path("roma-mcp", appauthor=False)


def load() -> Settings:
    path = home() / "roma.toml"
    from_file, from_environment = _expand(_read(path), path), _environment()
    try:
        return Settings.model_validate(merge(from_file, from_environment))
    except ValidationError as error:
        places = f"{path} or the ROMA_ variables" if from_environment else path
        raise RomaError(f"Wrong settings in {places}: {explain(error)}") from None


def merge(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    merged = {
        key: value for key, value in lower.items() if not (key == "command" and isinstance(upper.get("model"), str))
    }
    for key, value in upper.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def read_text(path: Path) -> str:
    """A small text file, as any editor saves it."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise RomaError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > LARGEST_FILE:
        raise RomaError(f"{path} is over {LARGEST_FILE:,} bytes. Is it the right file?")
    try:
        return decode(content)
    except ToolError:
        raise RomaError(f"{path} is not a text file. Is it the right file?") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path) if path.exists() else ""
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
        return tomllib.loads(text.replace("\xa0", " "))  # Text copied from a web page has no-break spaces.
    except tomllib.TOMLDecodeError as error:
        hint = "Put text in straight quotes, and Windows paths in single ones."
        raise RomaError(f"{path} is not valid TOML: {error}. {hint}") from None


def _expand(value: Any, path: Path) -> Any:
    def lookup(match: re.Match[str]) -> str:
        found = os.environ.get(match[1]) or (os.environ.get(match[1]) if match[2] is None else match[2])
        if found is None:
            raise RomaError(f"{path} uses ${{{match[1]}}}, which is not set. Set it where roma-mcp is started.")
        return found

    if isinstance(value, dict):
        return {key: _expand(inner, path) for key, inner in value.items()}
    if isinstance(value, list):
        return [_expand(inner, path) for inner in value]
    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else value


def _environment() -> dict[str, Any]:
    """ROMA_LIMITS__MAX_DEPTH is `max_depth` under `[limits]`, and ROMA_MODEL is `model` under `[models.default]`."""
    found: dict[str, Any] = {}
    known = ["model", "home", *Settings.model_fields]
    for variable, text in sorted(os.environ.items()):
        if not variable.startswith("ROMA_") or variable == "ROMA_HOME" or not text:
            continue
        keys = variable.removeprefix("ROMA_").lower().split("__")
        if keys[0] not in known:  # Others may use the prefix too, so only a near miss is an error.
            if nearest := get_close_matches(keys[0], known, n=1, cutoff=0.8) or [
                k for k in known if keys[0].startswith(f"{k}_max")
            ]:
                raise RomaError(f"Unknown variable {variable}. Did you mean ROMA_{nearest[0].upper()}? Nest with __.")
            continue
        value: Any = _parse(variable, keys[-1], text)
        for key in reversed(["models", "default", "model"] if keys == ["model"] else keys):
            value = {key: value}
        found = merge(found, value)
    return found


def _parse(variable: str, key: str, text: str) -> Any:
    if text[0] in "[{" and key not in ("token", "api_key"):
        try:
            return json.loads(text)
        except ValueError as error:
            raise RomaError(f'{variable} is not valid JSON: {error}. Write a list as ["a", "b"].') from None
    separator = {"roots": os.pathsep, "toolkits": ",", "public_urls": ",", "admins": ",", "scopes": ","}.get(key)
    return [item.strip() for item in text.split(separator) if item.strip()] if separator else text
