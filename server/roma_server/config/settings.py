"""The operator's settings: defaults, then roma.toml, then the environment."""

import ipaddress
import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

import platformdirs
from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator, model_validator

from roma_engine import Limits, RomaError, Strict, ToolError
from roma_engine.errors import explain, unknown
from roma_engine.models.settings import MEDIA_PRICES, ModelSettings, check_fields, not_inherited
from roma_engine.support.variables import UnsetVariable, Variables
from roma_engine.values.spec import Atomizer, Verify
from roma_toolkits.agents.options import AgentOptions
from roma_toolkits.formats.text import decode
from roma_toolkits.mcp_client import Policy

KINDS = ("think", "write", "search", "code")
ROLES = ("atomizer", "planner", "executor", "aggregator", "verifier")
LARGEST_FILE = 1_000_000  # Bytes.
_PUBLIC_URL = re.compile(r"(https?://(?:[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?)(?:/mcp)?/?")
_PASSWORD = re.compile(r"://[^:/]*:(.+)@|[?&]password=([^&]+)")
# A local server takes any word as its key, such as "none". Hiding that word would damage answers.
_PLACEHOLDER = re.compile(r"[a-z]{1,10}")
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)$")
_SCOPE = r"^[!#-\[\]-~]+$"  # Printable ASCII but for the space, the quote and the backslash (RFC 6749).
_LIST_SEPARATORS = {
    "roots": os.pathsep,
    "repositories": os.pathsep,
    "toolkits": ",",
    "public_urls": ",",
    "admins": ",",
    "scopes": ",",
}
"""The settings whose variable may be a plain list, such as ROMA_TOOLKITS=files,web."""
_NEAR_MISS = 0.8  # How like a setting's name a variable must be, from 0 to 1, to count as a misspelling of it.


class Shape(Strict):
    """The settings that a profile may change."""

    verify: Verify = "root"
    atomizer: Atomizer = "auto"
    toolkits: list[str] = Field(default_factory=lambda: ["files", "calculator", "code", "data", "web", "report"])
    citations: bool = False
    reuse_calls: bool = False
    limits: Limits = Field(default_factory=Limits)
    models: dict[str, ModelSettings] = Field(default_factory=dict)

    @field_validator("models", mode="before")
    @classmethod
    def _known_roles(cls, models: Any) -> Any:
        known = ("default", *ROLES, *KINDS, *MEDIA_PRICES)
        if isinstance(models, dict):
            for name in models:
                if name not in known:
                    raise ValueError(unknown("key", name, known))
        return models

    @field_validator("models")
    @classmethod
    def _fitting_fields(cls, models: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
        for name, table in models.items():
            check_fields(name, table)
        return models

    @model_validator(mode="after")
    def _media_by_default(self) -> Self:
        """Setting a model for it turns the toolkit on, unless the toolkits are listed."""
        is_wanted = self.models.keys() & MEDIA_PRICES.keys() and "toolkits" not in self.model_fields_set
        if is_wanted and "media" not in self.toolkits:
            self.toolkits.append("media")
        return self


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
    if parts.hostname and parts.scheme == "https":
        return url
    if parts.hostname and parts.scheme == "http" and is_loopback(parts.hostname):
        return url
    raise ValueError("the issuer and its keys need an https:// address, unless they are on this machine")


def _origin(url: str) -> str:
    """The address as a browser writes it in the Origin header: in lower case, and without a default port."""
    match = _PUBLIC_URL.fullmatch(url.strip().lower())
    if not match:
        raise ValueError("write a scheme and a host with no path, such as https://roma.example.com")
    origin = match[1]
    default_port = ":443" if origin.startswith("https") else ":80"
    return origin.removesuffix(default_port)


def _agent_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,29}", name) or "__" in name or name == "human":
        raise ValueError("an agent's name is up to 30 letters, digits, - and single _, and is not human")
    return name


class OAuth(Strict):
    issuer: Annotated[str, AfterValidator(check_secure)]
    audience: str = Field(min_length=1)
    admins: list[str] = Field(default_factory=list, description="Values of the claim `sub`.")
    scopes: list[Annotated[str, Field(pattern=_SCOPE)]] = Field(default_factory=list)


class Quota(Strict):
    daily_cost_usd: float | None = Field(default=None, ge=0)
    max_concurrent_runs: int | None = Field(default=None, ge=0)


class Settings(Shape):
    roots: list[Path] = Field(default_factory=list)
    host_roots: bool = Field(default=True, description="On stdio, with no roots: read the host's open project.")
    repositories: list[Path] = Field(default_factory=list, description="Where a shared server may change code.")
    confirm_approvals: bool = True
    claim_seconds: float = Field(default=300, gt=0, le=86_400)
    worker_bytes: int = Field(default=300_000, ge=1)  # About 75,000 tokens, which leaves room for its own tools.
    token: SecretStr | None = None
    public_urls: list[Annotated[str, AfterValidator(_origin)]] = Field(default_factory=list)
    oauth: OAuth | None = None
    quotas: dict[str, Quota] = Field(default_factory=dict)
    database_url: SecretStr | None = None
    storage_url: str | None = None
    cluster: bool = False
    servers: dict[str, Policy] = Field(default_factory=dict)
    agents: dict[Annotated[str, AfterValidator(_agent_name)], AgentOptions] = Field(default_factory=dict)
    tools: dict[str, dict[str, Any]] = Field(default_factory=dict)
    profiles: dict[str, Profile] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _absolute_roots(self) -> Self:
        """A relative root is taken from ROMA_HOME, never from the working directory."""
        self.roots = [(home() / root.expanduser()).resolve() for root in self.roots]
        self.repositories = [(home() / folder.expanduser()).resolve() for folder in self.repositories]
        return self

    def secrets(self) -> tuple[str, ...]:
        """Every value that must not reach a trace, a prompt or an error."""
        secrets = []
        if self.token:
            secrets.append(self.token.get_secret_value())
        if self.database_url:
            url = self.database_url.get_secret_value()
            secrets += [url, *_passwords(url)]
        secrets += [key for key in self._api_keys() if not _PLACEHOLDER.fullmatch(key)]
        return tuple(secrets)

    def _api_keys(self) -> Iterator[str]:
        for shape in (self, *self.profiles.values()):
            for model in shape.models.values():
                yield from model.secrets()
        for name, value in os.environ.items():
            if _SECRET_NAME.search(name) and not os.path.isabs(value):  # The path of a key file is no secret.
                yield value


def _passwords(url: str) -> list[str]:
    """The password in a database's address, as written and decoded."""
    match = _PASSWORD.search(url)
    if not match:
        return []
    password = match[1] or match[2]
    return [password, unquote(password)]


def home() -> Path:
    chosen = os.environ.get("ROMA_HOME")
    if chosen:
        return Path(chosen).expanduser().resolve()
    return platformdirs.user_data_path("roma-mcp", appauthor=False)


def load() -> Settings:
    path = home() / "roma.toml"
    from_file = _from_file(path)
    from_environment = _from_environment()
    try:
        return Settings.model_validate(merge(from_file, from_environment))
    except ValidationError as error:
        places = f"{path} or the ROMA_ variables" if from_environment else path
        raise RomaError(f"Wrong settings in {places}: {explain(error)}") from None


def merge(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """Merge nested tables key by key. Where both have a value, `upper` wins."""
    dropped = not_inherited(lower, upper)
    merged = {key: value for key, value in lower.items() if key not in dropped}
    for key, value in upper.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merge(merged[key], value)
        else:
            merged[key] = value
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


def _from_file(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        values: dict[str, Any] = Variables().expand(read_toml(path))
    except UnsetVariable as unset:
        raise RomaError(f"{path} uses ${{{unset.name}}}, which is not set. Set it where roma-mcp is started.") from None
    return values


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
        return tomllib.loads(text.replace("\xa0", " "))  # Text copied from a web page has no-break spaces.
    except tomllib.TOMLDecodeError as error:
        hint = "Put text in straight quotes, and Windows paths in single ones."
        raise RomaError(f"{path} is not valid TOML: {error}. {hint}") from None


def _from_environment() -> dict[str, Any]:
    """ROMA_LIMITS__MAX_DEPTH is `max_depth` under `[limits]`, and ROMA_MODEL is `model` under `[models.default]`."""
    found: dict[str, Any] = {}
    known = ["model", "home", *Settings.model_fields]
    for variable, text in sorted(os.environ.items()):
        if not variable.startswith("ROMA_") or variable == "ROMA_HOME" or not text:
            continue
        keys = variable.removeprefix("ROMA_").lower().split("__")
        if keys[0] not in known:
            _refuse_near_miss(variable, keys[0], known)
            continue
        if keys == ["model"]:
            keys = ["models", "default", "model"]
        value = _parse_variable(variable, keys[-1], text)
        for key in reversed(keys):
            value = {key: value}
        found = merge(found, value)
    return found


def _refuse_near_miss(variable: str, key: str, known: list[str]) -> None:
    """Other programs may use the prefix ROMA_ too, so an unknown variable is an error only if it resembles ours."""
    meant = get_close_matches(key, known, n=1, cutoff=_NEAR_MISS)
    meant += [name for name in known if key.startswith(f"{name}_max")]  # ROMA_LIMITS_MAX_DEPTH lacks an underscore.
    if meant:
        raise RomaError(f"Unknown variable {variable}. Did you mean ROMA_{meant[0].upper()}? Nest with __.")


def _parse_variable(variable: str, key: str, text: str) -> Any:
    is_secret = key in ("token", "api_key")  # A secret may start with any character.
    if text.startswith(("[", "{")) and not is_secret:
        try:
            return json.loads(text)
        except ValueError as error:
            raise RomaError(f'{variable} is not valid JSON: {error}. Write a list as ["a", "b"].') from None
    if key in _LIST_SEPARATORS:
        items = text.split(_LIST_SEPARATORS[key])
        return [item.strip() for item in items if item.strip()]
    return text
