"""Reads mcp.json as hosts write it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from dotenv import dotenv_values
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from roma_engine import RomaError, Strict
from roma_toolkits.formats import jsonc

FILE = "mcp.json"
MAX_BYTES = 5_000_000

_VARIABLE = re.compile(r"\$\{([^{}]+)\}")
_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential|cookie|(?<![a-z])(pat|pass|pwd|sig)(?![a-z])", re.I)
_SECRET_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w=+-]{24,}")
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


class Policy(Strict):
    """The `[servers.NAME]` table of roma.toml."""

    approval: Literal["writes", "never", "always"] = "writes"
    include: list[str] = Field(default_factory=lambda: ["*"])
    exclude: list[str] = Field(default_factory=list)
    timeout_seconds: float = Field(default=300, gt=0)
    start_seconds: float = Field(default=30, gt=0)
    max_concurrency: int = Field(default=64, ge=1)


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
    def _spell_out(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: json.dumps(v) if isinstance(v, bool) else v for k, v in values.items() if v is not None}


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
        for secret in self.secrets:
            text = text.replace(secret, "[secret]")
        return text


class _Object(dict[str, Any]):
    """A JSON object that remembers which keys were written twice."""

    def __init__(self, pairs: Any) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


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
    document = _parse(path, content)
    if isinstance(document, dict) and isinstance(document.get("mcp"), dict) and "command" not in document["mcp"]:
        document = document["mcp"]  # VS Code's settings.json
    shape = f'{path} must look like {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}.'
    if not isinstance(document, _Object):
        raise RomaError(shape)
    keys = [key for key in ("mcpServers", "servers") if key in document]
    tables = [document[key] for key in keys if document[key] is not None] if keys else [document]
    if not all(isinstance(table, _Object) for table in tables):
        raise RomaError(shape)
    if not keys and not all(isinstance(v, dict) and {"command", "url"} & v.keys() for v in document.values()):
        raise RomaError(shape)
    if repeated := [key for key in keys if key in document.repeated]:
        raise RomaError(f"{path} has {repeated[0]!r} twice. Merge the two.")
    entries: dict[str, Any] = {}
    for table in tables:
        for name, value in table.items():
            twice = name in table.repeated or entries.get(name, value) != value
            entries[name] = ValueError("it is listed twice. Rename or remove one") if twice else value
    return entries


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
        if (fault := str(error)).startswith("Invalid \\"):
            raise RomaError(f"{path}: {fault}. Write each backslash twice, or use forward slashes.") from None
    raise RomaError(f"{path} is not valid JSON: {fault}. Look there for a missing comma, bracket or straight quote.")


def parse_entry(name: str, written: Any, home: Path, policy: Policy | None = None) -> Entry | None:
    """The entry, or None if it is disabled. What `policy` sets wins over the entry's own keys."""
    try:
        return _entry(name, written, home, policy or Policy())
    except ValidationError as error:
        fault = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
    except ValueError as error:
        fault = str(error)
    except RecursionError:
        fault = "it is nested too deeply"
    raise RomaError(f"The server {name!r} in {FILE} cannot be used: {fault}.")


def _entry(name: str, written: Any, home: Path, policy: Policy) -> Entry | None:
    if isinstance(written, ValueError):
        raise written
    if not isinstance(written, dict):
        raise ValueError('it must be an object with a "command" or a "url"')
    if str(written.get("disabled")).lower() in ("true", "1") or str(written.get("enabled")).lower() in ("false", "0"):
        return None
    keys = {_SYNONYMS.get(key, key): value for key, value in written.items() if value is not None}
    limits = [key for key in Policy.model_fields if key != "approval"]
    known = [*Launch.model_fields, *limits, "disabled"]
    for key in keys.keys() - known:
        if meant := get_close_matches(str(key)[:100].lower().strip(), known, n=1, cutoff=0.85):
            raise ValueError(f"it has the key {key!r}, which should probably be {meant[0]!r}")
    if isinstance(timeout := keys.get("timeout"), int | float) and timeout > 0:
        # Some hosts count seconds, up to an hour, and others milliseconds.
        keys.setdefault("timeout_seconds", timeout / 1000 if timeout > 3600 else timeout)
    policy = Policy(**{key: keys[key] for key in limits if key in keys} | policy.model_dump(exclude_unset=True))

    used: list[tuple[str, str]] = []
    launch = Launch(**{key: _expand(keys[key], used) for key in Launch.model_fields if key in keys})
    if launch.env_file:
        launch.env = _read_env(home / os.path.expanduser(launch.env_file)) | launch.env
    _check(launch)
    secrets = {secret for secret in _secrets(launch, used) if len(secret) >= 6}
    return Entry(name, home.absolute(), policy, launch, sorted(secrets, key=len, reverse=True))


def _check(launch: Launch) -> None:
    launch.command, launch.url, launch.type = launch.command.strip(), launch.url.strip(), launch.type.strip().lower()
    launch.headers = {name.strip(): value.strip() for name, value in launch.headers.items()}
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


def _expand(value: Any, used: list[tuple[str, str]]) -> Any:
    if isinstance(value, list):
        return [_expand(item, used) for item in value]
    if isinstance(value, dict):
        return {key: _expand(item, used) for key, item in value.items()}
    if not isinstance(value, str):
        return value

    def fill(match: re.Match[str]) -> str:
        name, has_default, default = match[1].removeprefix("env:").partition(":-")
        editor = {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}
        found = editor.get(name) or os.environ.get(name)
        if has_default:
            found = found or default
        if found is None and name.startswith(("input:", "workspace", "config:", "command:")):
            raise ValueError(f"only an editor can fill in {match[0]}. Write the value, or ${{VARIABLE}}, in its place")
        if found is None:
            raise ValueError(f"the variable {name} is not set. Set it where roma-mcp starts, or write the value")
        used.append((name, found))
        return found

    return _VARIABLE.sub(fill, value)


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
    options = [(name, value) for name, value in zip(launch.args, launch.args[1:], strict=False) if name[:1] == "-"]
    options += [
        (pair[1], pair[2]) for arg in launch.args if (pair := re.fullmatch(r"([\w-]+)(?:=|: ?)(?!//)(.+)", arg))
    ]
    query = parse_qsl(urlsplit(launch.url).query)
    for name, value in [*used, *launch.env.items(), *launch.headers.items(), *query, *options]:
        if _SECRET_NAME.search(name) and not value.startswith("--") and not os.path.isabs(value):
            yield from (value, re.sub(r"(?i)^(bearer|basic|token) +", "", value))
    for value in [*launch.env.values(), *launch.headers.values(), *urlsplit(launch.url).path.split("/")]:
        if _SECRET_VALUE.fullmatch(value):
            yield value
    for value in [launch.url, *launch.args, *launch.env.values()]:
        for password in re.findall(r"://[^/:@\s]*:([^/@\s]+)@", value):
            yield from (password, unquote(password))
