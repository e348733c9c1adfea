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
_BOM = "\ufeff"
_ENCODING_BY_FIRST_BYTES = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be", b"\xef\xbb": "utf-8"}
_BY_HAND = "The file was left as it is. To add the entry by hand, see it with --print."


class Config:
    """`values` is the file's meaning, with what has been assigned. Nothing is written before `save`."""

    def __init__(self, path: Path, *, toml: bool = False, blank: bool = False) -> None:
        """`blank` starts from an empty text, whatever the file holds."""
        self.path = path
        self.changed = False
        self._toml = toml
        self._original = None if blank else self._read()
        self._encoding, text = self._decode(self._original or b"")
        newlines = set(re.findall(r"\r\n?|\n", text))
        self._newline = newlines.pop() if len(newlines) == 1 else "\n"  # A mixture stays as it is.
        text = text.replace(self._newline, "\n")
        self._bom = _BOM if text.startswith(_BOM) else ""
        self.text = text.removeprefix(_BOM)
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
            found = found.get(key) or {}
            if not isinstance(found, dict):
                raise RomaError(f"{key} in {self.path} must hold names with their values. {_BY_HAND}")
        return found

    def assign(self, keys: Sequence[str], value: Any) -> None:
        """Edit the text. The edit is kept only if, parsed again, it differs in this value alone."""
        if self.table(*keys[:-1]).get(keys[-1]) == value:
            return
        expected = _with_value(self.values, keys, value)
        edit = _assign_toml if self._toml else jsonc.assign
        with suppress(ValueError, TypeError, TOMLKitError):
            text = edit(self.text, keys, value)
            if self._parse(text) == expected:
                self.text = text
                self.values = expected
                self.changed = True
                return
        raise RomaError(f"{self.path} is laid out in a way that cannot be changed safely. {_BY_HAND}")

    def assign_default(self, keys: Sequence[str], value: Any) -> None:
        """Assign the value unless the user has chosen one."""
        if keys[-1] not in self.table(*keys[:-1]):
            self.assign(keys, value)

    def extend(self, keys: Sequence[str], items: Sequence[str]) -> None:
        """Add to a list those of the items that it lacks."""
        present = self.table(*keys[:-1]).get(keys[-1]) or []
        if not isinstance(present, list):
            raise RomaError(f"{keys[-1]} in {self.path} must be a list. {_BY_HAND}")
        self.assign(keys, present + [item for item in items if item not in present])

    def save(self) -> Path | None:
        """Replace the file in one step, keeping a link to it and its permissions. Returns the backup, if one is due."""
        if not self.changed:
            return None
        content = (self._bom + self.text.replace("\n", self._newline)).encode(self._encoding)
        target = self.path.resolve()
        if self._read() != self._original:
            raise RomaError(f"Another program has just changed {self.path}. Quit the host, then try again.")
        if self._original is not None and not os.access(target, os.W_OK):
            raise RomaError(f"{self.path} is read-only. {_BY_HAND}")
        try:
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            backup = None if self._original is None else self._back_up(self._original)
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                draft = Path(folder, target.name)
                _create(draft, content)
                if backup:
                    shutil.copymode(target, draft)
                draft.replace(target)
        except OSError as error:
            raise RomaError(f"Cannot write {self.path}: {error.strerror}. {_BY_HAND}") from error
        return backup

    def _back_up(self, content: bytes) -> Path:
        stem = f"{self.path}.{time.strftime('%Y%m%d-%H%M%S')}"
        backup = Path(f"{stem}.bak")
        numbers = count(1)
        while os.path.lexists(backup):
            backup = Path(f"{stem}-{next(numbers)}.bak")
        _create(backup, content)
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
        marked = _ENCODING_BY_FIRST_BYTES.get(content[:2])
        candidates = [marked] if marked else [json.detect_encoding(content), "cp1252"]
        for encoding in candidates:
            with suppress(UnicodeDecodeError):
                return encoding, content.decode(encoding)
        raise RomaError(f"{self.path} is not text that can be read. Save it as UTF-8. {_BY_HAND}")

    def _parse(self, text: str) -> Any:
        return tomllib.loads(text) if self._toml else loads(text)


def _with_value(table: dict[str, Any], keys: Sequence[str], value: Any) -> dict[str, Any]:
    """A copy of the table with the value at the end of these keys."""
    key, *inner_keys = keys
    if inner_keys:
        value = _with_value(table.get(key) or {}, inner_keys, value)
    return table | {key: value}


def _assign_toml(text: str, keys: Sequence[str], value: Any) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    while len(keys) > 1 and keys[0] in table:
        table = table[keys[0]]
        keys = keys[1:]
    table.update(_with_value({}, keys, value))
    return document.as_string().rstrip("\n") + "\n"


def _create(path: Path, content: bytes) -> None:
    """A new file that only this user can read, since these files often hold keys."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
