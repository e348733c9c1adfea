"""Reads mcp.json as hosts write it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from dotenv import dotenv_values
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from roma_engine import RomaError, Strict
from roma_engine.support.variables import ANY_NAMES, UnsetVariable, Variables
from roma_engine.text.strings import mask
from roma_toolkits.formats import jsonc

FILE = "mcp.json"
MAX_BYTES = 5_000_000
MAX_COMPLAINTS = 5
SHORTEST_SECRET = 6  # Hiding a shorter value would damage ordinary text.
NEAR_MISS = 0.85  # How like one of our keys an unknown key must be, from 0 to 1, to count as a misspelling of it.
LONGEST_TIMEOUT_SECONDS = 3600  # Hosts differ in the unit of "timeout". A larger number is taken as milliseconds.

_EDITOR_ONLY = ("input:", "workspace", "config:", "command:")
_OPTION_WITH_VALUE = re.compile(r"([\w-]+)(?:=|: ?)(?!//)(.+)")  # --token=abc or "X-Key: abc", but no address.
_AUTH_SCHEME = re.compile(r"^(bearer|basic|token) +", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential|cookie|(?<![a-z])(pat|pass|pwd|sig)(?![a-z])", re.I)
_SECRET_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w=+-]{24,}")  # Long, with both digits and letters.
_SYNONYMS = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "transportType": "type",
    "envFile": "env_file",
    "environment": "env",
    "includeTools": "include",
    "excludeTools": "exclude",
    "disabledTools": "exclude",
}
"""Other hosts' names for our keys."""


class Policy(Strict):
    """The `[servers.NAME]` table of roma.toml."""

    approval: Literal["writes", "never", "always"] = "writes"
    read_only: list[str] = Field(default_factory=list)
    include: list[str] = Field(default_factory=lambda: ["*"])
    exclude: list[str] = Field(default_factory=list)
    timeout_seconds: float = Field(default=300, gt=0)
    start_seconds: float = Field(default=30, gt=0)
    max_concurrency: int = Field(default=64, ge=1)


_POLICY_KEYS = [key for key in Policy.model_fields if key not in ("approval", "read_only")]
"""Those that an entry of mcp.json may set too. Only roma.toml says what needs approval."""


class Launch(BaseModel):
    """The keys of an entry that say how to reach the server. Hosts add keys of their own, which are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    type: str = ""
    description: str = ""
    command: str = ""
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    env_file: str = ""
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = Field(default_factory=dict)

    @field_validator("env", "headers", mode="before")
    @classmethod
    def _booleans_as_text(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        converted = {}
        for name, value in values.items():
            if isinstance(value, bool):
                converted[name] = json.dumps(value)
            elif value is not None:
                converted[name] = value
        return converted


@dataclass(frozen=True)
class Entry:
    """One server, with its variables filled in."""

    name: str
    home: Path
    policy: Policy
    launch: Launch = field(repr=False)
    secrets: list[str] = field(repr=False)

    @property
    def folder(self) -> Path:
        """Where the command runs: never our own working directory, which is whatever the host happened to choose."""
        return self.home / os.path.expanduser(self.launch.cwd)

    @property
    def has_credentials(self) -> bool:
        named = any(name.lower() == "authorization" for name in self.launch.headers)
        return named or bool(urlsplit(self.launch.url).username)

    def redact(self, text: str) -> str:
        text = mask(self.secrets, text)
        for secret in self.secrets:  # Also those that are too short for `mask`.
            text = text.replace(secret, "[secret]")
        return text


class _Object(dict[str, Any]):
    """A JSON object that remembers which keys were written twice."""

    def __init__(self, pairs: Any) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs)
        self.repeated = [key for key, count in counts.items() if count > 1]


_LISTED_TWICE = object()
"""Stands for the entry of a server whose name has two."""


def read_entries(home: Path) -> dict[str, Any]:
    """Each server's entry as written, by name. A missing or empty file lists none."""
    path = home / FILE
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise RomaError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise RomaError(f"{path} is larger than {MAX_BYTES:,} bytes. Keep only its list of servers.")
    entries: dict[str, Any] = {}
    for table in _server_tables(path, _parse(path, content)):
        for name, value in table.items():
            conflicts = name in entries and entries[name] != value
            entries[name] = _LISTED_TWICE if conflicts or name in table.repeated else value
    return entries


def _server_tables(path: Path, document: Any) -> list[_Object]:
    """The objects that map servers' names to their entries. Hosts keep them in different places."""
    wrong_shape = RomaError(f'{path} must look like {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}.')
    if not isinstance(document, _Object):
        raise wrong_shape
    section = document.get("mcp")
    if isinstance(section, _Object) and "command" not in section:  # VS Code's settings.json, not a server named mcp.
        document = section

    keys = [key for key in ("mcpServers", "servers") if key in document]
    if not keys:  # The entries may stand at the top level.
        for value in document.values():
            if not isinstance(value, dict) or not ("command" in value or "url" in value):
                raise wrong_shape
        return [document]

    tables = [document[key] for key in keys if document[key] is not None]
    if not all(isinstance(table, _Object) for table in tables):
        raise wrong_shape
    for key in keys:
        if key in document.repeated:
            raise RomaError(f"{path} has {key!r} twice. Merge the two.")
    return tables


def _parse(path: Path, content: bytes) -> Any:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise RomaError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    try:
        return jsonc.loads(text.strip("\ufeff\x1a"), object_pairs_hook=_Object)
    except RecursionError:
        fault = "it is nested too deeply"
    except ValueError as error:
        fault = str(error)
        if fault.startswith("Invalid \\"):
            raise RomaError(f"{path}: {fault}. Write each backslash twice, or use forward slashes.") from None
    raise RomaError(f"{path} is not valid JSON: {fault}. Look there for a missing comma, bracket or straight quote.")


def parse_entry(name: str, written: Any, home: Path, policy: Policy | None = None) -> Entry | None:
    """The entry, or None if it is disabled. What `policy` sets wins over the entry's own keys."""
    try:
        return _entry(name, written, home, policy or Policy())
    except ValidationError as error:
        fault = _complaints(error)
    except UnsetVariable as unset:
        fault = _explain_unset(unset)
    except ValueError as error:
        fault = str(error)
    except RecursionError:
        fault = "it is nested too deeply"
    raise RomaError(f"The server {name!r} in {FILE} cannot be used: {fault}.")


def _complaints(error: ValidationError) -> str:
    complaints = []
    for detail in error.errors()[:MAX_COMPLAINTS]:
        place = ".".join(map(str, detail["loc"]))
        complaints.append(f"{place}: {detail['msg']}")
    return "; ".join(complaints)


def _explain_unset(unset: UnsetVariable) -> str:
    if unset.name.startswith(_EDITOR_ONLY):
        return f"only an editor can fill in {unset.written}. Write the value, or ${{VARIABLE}}, in its place"
    return f"the variable {unset.name} is not set. Set it where roma-mcp starts, or write the value"


def _entry(name: str, written: Any, home: Path, policy: Policy) -> Entry | None:
    if written is _LISTED_TWICE:
        raise ValueError("it is listed twice. Rename or remove one")
    if not isinstance(written, dict):
        raise ValueError('it must be an object with a "command" or a "url"')
    if _is_disabled(written):
        return None
    values = {_SYNONYMS.get(key) or key: value for key, value in written.items() if value is not None}
    _refuse_misspelt_keys(values)
    policy = _policy(values, policy)

    variables = Variables(ANY_NAMES, {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep})
    launch = Launch(**{key: variables.expand(values[key]) for key in Launch.model_fields if key in values})
    if launch.env_file:
        launch.env = _read_env(home / os.path.expanduser(launch.env_file)) | launch.env
    _normalise(launch)
    _check(launch)

    secrets = {secret for secret in _secrets(launch, variables.used) if len(secret) >= SHORTEST_SECRET}
    longest_first = sorted(secrets, key=len, reverse=True)  # One secret may contain another.
    return Entry(name, home.absolute(), policy, launch, longest_first)


def _is_disabled(written: dict[str, Any]) -> bool:
    disabled = str(written.get("disabled")).lower()
    enabled = str(written.get("enabled")).lower()
    return disabled in ("true", "1") or enabled in ("false", "0")


def _refuse_misspelt_keys(values: dict[str, Any]) -> None:
    known = [*Launch.model_fields, *_POLICY_KEYS, "disabled"]
    for key in values.keys() - known:
        meant = get_close_matches(str(key)[:100].lower().strip(), known, n=1, cutoff=NEAR_MISS)
        if meant:
            raise ValueError(f"it has the key {key!r}, which should probably be {meant[0]!r}")


def _policy(values: dict[str, Any], overrides: Policy) -> Policy:
    own = {key: values[key] for key in _POLICY_KEYS if key in values}
    timeout = values.get("timeout")
    if isinstance(timeout, int | float) and timeout > 0:
        seconds = timeout / 1000 if timeout > LONGEST_TIMEOUT_SECONDS else timeout
        own.setdefault("timeout_seconds", seconds)
    return Policy(**(own | overrides.model_dump(exclude_unset=True)))


def _normalise(launch: Launch) -> None:
    launch.command = launch.command.strip()
    launch.url = launch.url.strip()
    launch.type = launch.type.strip().lower()
    launch.headers = {name.strip(): value.strip() for name, value in launch.headers.items()}


def _check(launch: Launch) -> None:
    if bool(launch.command) == bool(launch.url):
        raise ValueError('it needs either a "command" or a "url"')
    types = ("stdio", "local") if launch.command else ("http", "sse", "streamablehttp", "remote")
    if launch.type and re.sub("[-_]", "", launch.type) not in types:
        right = '"stdio" with a "command"' if launch.command else '"http" or "sse" with a "url"'
        raise ValueError(f"its type is {launch.type!r}, but must be {right}")
    if launch.url and not re.match(r"https?://[^/\s]", launch.url, re.I):
        raise ValueError('its "url" must start with http:// or https://')
    for name, value in launch.headers.items():
        if not re.fullmatch(r"[\w.-]+", name, re.A) or not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f"its header {name!r} must be one line of ASCII")


def _read_env(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise ValueError(f"its envFile {path} does not exist")
    try:
        values = dotenv_values(path, encoding=json.detect_encoding(path.read_bytes()))
    except (OSError, UnicodeDecodeError):
        raise ValueError(f"its envFile {path} cannot be read. Check its permissions, and save it as UTF-8") from None
    return {name: value for name, value in values.items() if value is not None}


def _secrets(launch: Launch, used: list[tuple[str, str]]) -> Iterator[str]:
    """Values that look secret. Hiding every value would cut folder names and words like "production" from results."""
    url = urlsplit(launch.url)
    named = [*used, *launch.env.items(), *launch.headers.items(), *parse_qsl(url.query), *_options(launch.args)]
    for name, value in named:
        is_option_or_path = value.startswith("--") or os.path.isabs(value)
        if _SECRET_NAME.search(name) and not is_option_or_path:
            yield value
            yield _AUTH_SCHEME.sub("", value)
    for value in [*launch.env.values(), *launch.headers.values(), *url.path.split("/")]:
        if _SECRET_VALUE.fullmatch(value):
            yield value
    for value in [launch.url, *launch.args, *launch.env.values()]:
        for password in _PASSWORD_IN_URL.findall(value):
            yield password
            yield unquote(password)


def _options(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """The names and values in a command line, whether written as two arguments or as one."""
    for name, value in pairwise(arguments):
        if name.startswith("-"):
            yield name, value
    for argument in arguments:
        match = _OPTION_WITH_VALUE.fullmatch(argument)
        if match:
            yield match[1], match[2]
