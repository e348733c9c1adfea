"""Fills in `${NAME}`, `${env:NAME}` and `${NAME:-default}` from the environment."""

import os
import re
from collections.abc import Mapping
from typing import Any

PLAIN_NAMES = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
ANY_NAMES = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
"""Also matches what editors write, such as `${input:key}` and `${/}`."""


class UnsetVariable(Exception):
    def __init__(self, name: str, written: str) -> None:
        super().__init__(name)
        self.name = name
        self.written = written


class Variables:
    """`predefined` values win over the environment. A value that was filled in is not expanded again."""

    def __init__(self, pattern: re.Pattern[str] = PLAIN_NAMES, predefined: Mapping[str, str] | None = None) -> None:
        self._pattern = pattern
        self._predefined = predefined or {}
        self.used: list[tuple[str, str]] = []
        """The name and value of each variable that was filled in."""

    def expand(self, value: Any) -> Any:
        """A copy of a JSON or TOML value, with the variables in its strings filled in."""
        if isinstance(value, dict):
            return {key: self.expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(self._fill, value)
        return value

    def _fill(self, match: re.Match[str]) -> str:
        name, default = match.groups()
        value = self._predefined.get(name) or os.environ.get(name)
        if not value and default is not None:
            value = default
        if value is None:
            raise UnsetVariable(name, match[0])
        self.used.append((name, value))
        return value
