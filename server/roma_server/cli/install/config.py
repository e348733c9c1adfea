"""Another program's settings file, changed with care: all that we do not set stays as it was."""

import json
import os
import re
import shutil
import tempfile
import time
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from roma_engine import RomaError
from roma_server.cli.install import jsonc
from roma_toolkits.formats.jsonc import loads

LARGEST_JSON = 100_000_000  # Bytes. Claude Code keeps its history in the same file.
LARGEST_TOML = 1_000_000
_BY_HAND = "The file was left as it is. To add the entry by hand, see it with --print."


class Config:
    """`values` is the file's meaning, with what has been assigned. Nothing is written before `save`."""

    def __init__(self, path: Path, *, toml: bool = False, blank: bool = False) -> None:
        self.path, self._toml = path, toml
        self._original = None if blank else self._read()
        self._encoding, text = self._decode(self._original or b"")
        newlines = set(re.findall(r"\r\n?|\n", text))
        self._newline = newlines.pop() if len(newlines) == 1 else "\n"  # A mixture stays as it is.
        text = text.replace(self._newline, "\n")
        self._mark = "\ufeff" if text.startswith("\ufeff") else ""
        self.text, self.changed = text.removeprefix("\ufeff"), False
        try:
            self.values = self._parse(self.text)
        except (ValueError, RecursionError) as error:
            raise RomaError(
                f"{path} is not valid {'TOML' if toml else 'JSON'}: {error}. Look there for a missing comma, bracket "
                f"or straight quote, or a single backslash. {_BY_HAND}"
            ) from None
        if not isinstance(self.values, dict):
            raise RomaError(f"{path} must hold a JSON object, {{...}}. {_BY_HAND}")

    def table(self, *keys: str) -> dict[str, Any]:
        """The object at the end of these keys, or an empty one if there is none."""
        found: dict[str, Any] = self.values
        for key in keys:
            if not isinstance(found := found.get(key) or {}, dict):
                raise RomaError(f"{key} in {self.path} must hold names with their values. {_BY_HAND}")
        return found

    def assign(self, keys: Sequence[str], value: Any) -> None:
        if self.table(*keys[:-1]).get(keys[-1]) == value:
            return
        meant = _with(self.values, keys, value)
        with suppress(ValueError, TypeError, TOMLKitError):
            text = (_assign_toml if self._toml else jsonc.assign)(self.text, keys, value)
            if self._parse(text) == meant:
                self.text, self.values, self.changed = text, meant, True
                return
        raise RomaError(f"{self.path} is laid out in a way that cannot be changed safely. {_BY_HAND}")

    def save(self) -> Path | None:
        """Replace the file in one step, keeping a link to it and its permissions. Returns the backup, if one is due."""
        if not self.changed:
            return None
        content = (self._mark + self.text.replace("\n", self._newline)).encode(self._encoding)
        target = self.path.resolve()
        if self._read() != self._original:
            raise RomaError(f"Another program has just changed {self.path}. Quit the host, then try again.")
        if self._original is not None and not os.access(target, os.W_OK):
            raise RomaError(f"{self.path} is read-only. {_BY_HAND}")
        try:
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            backup = None if self._original is None else self._back_up(self._original)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                _create(draft := Path(folder, target.name), content)
                if backup:
                    shutil.copymode(target, draft)
                draft.replace(target)
        except OSError as error:
            raise RomaError(f"Cannot write {self.path}: {error.strerror}. {_BY_HAND}") from error
        return backup

    def _back_up(self, content: bytes) -> Path:
        stem = f"{self.path}.{time.strftime('%Y%m%d-%H%M%S')}"
        names = (Path(f"{stem}{f'-{number}' if number else ''}.bak") for number in count())
        _create(backup := next(name for name in names if not os.path.lexists(name)), content)
        return backup

    def _read(self) -> bytes | None:
        largest = LARGEST_TOML if self._toml else LARGEST_JSON
        try:
            with self.path.open("rb") as file:
                content = file.read(largest + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise RomaError(f"Cannot read {self.path}: {error.strerror}. {_BY_HAND}") from error
        if len(content) > largest:
            raise RomaError(f"{self.path} is over {largest:,} bytes. {_BY_HAND}")
        return content

    def _decode(self, content: bytes) -> tuple[str, str]:
        """An encoding that gives the same bytes back, byte order mark included, and the text."""
        marked = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be", b"\xef\xbb": "utf-8"}.get(content[:2])
        for encoding in [marked] if marked else [json.detect_encoding(content), "cp1252"]:
            with suppress(UnicodeDecodeError):
                return encoding, content.decode(encoding)
        raise RomaError(f"{self.path} is not text that can be read. Save it as UTF-8. {_BY_HAND}")

    def _parse(self, text: str) -> Any:
        return tomllib.loads(text) if self._toml else loads(text)


def _with(table: dict[str, Any], keys: Sequence[str], value: Any) -> dict[str, Any]:
    return table | {keys[0]: _with(table.get(keys[0]) or {}, keys[1:], value) if keys[1:] else value}


def _assign_toml(text: str, keys: Sequence[str], value: Any) -> str:
    table: Any
    document = table = tomlkit.parse(text)
    while keys[1:] and keys[0] in table:
        table, keys = table[keys[0]], keys[1:]
    table.update(_with({}, keys, value))
    return re.sub(r"\n*\Z", "\n", document.as_string(), count=1)


def _create(path: Path, content: bytes) -> None:
    """A new file that only this user can read, since these files often hold keys."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
