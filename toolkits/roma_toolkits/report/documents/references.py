"""A document's reference list: its links and footnotes, numbered in the order in which they are first used."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from roma_engine import Source
from roma_toolkits.report.documents.blocks import Span
from roma_toolkits.report.output import printable

_WEB = re.compile(r"https?://", re.IGNORECASE)


class References:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.entries: list[list[Span]] = []
        self._numbers: dict[object, int] = {}
        for source in sources:  # Each keeps its number, even if two have one address.
            self.entries.append(_entry(source.title, source.uri))
            self._numbers.setdefault(source.uri, len(self.entries))

    def add_address(self, title: str, address: str) -> int:
        return self._add(address, _entry(title, address))

    def add_footnote(self, spans: list[Span]) -> int:
        return self._add(tuple(spans), spans)

    def _add(self, key: object, entry: list[Span]) -> int:
        if key not in self._numbers:
            self.entries.append(entry)
            self._numbers[key] = len(self.entries)
        return self._numbers[key]


def can_be_followed(address: str) -> bool:
    """Whether a reader can be given this as a link. A file of the run is not on the reader's machine."""
    return bool(_WEB.match(address)) or address.lower().startswith("mailto:")


def address_span(address: str) -> Span:
    """An address as a reader is shown it. A file is named without this machine's folders."""
    if can_be_followed(address):
        return Span(printable(address), link=printable(address))
    path, _, fragment = address.partition("#")
    path = unquote(path).removeprefix("workspace:")
    if path.startswith(("file:", "/")):
        path = PurePosixPath(path).name
    place = unquote(fragment).replace("=", " ").replace("&", ", ")
    return Span(printable(f"{path}, {place}" if place else path))


def _entry(title: str, address: str) -> list[Span]:
    shown = address_span(address)
    title = printable(" ".join(title.split()))
    if not title or title == address or shown.text.startswith(title):
        return [shown]
    separator = " " if title.endswith((".", "?", "!")) else ". "
    return [Span(title + separator), shown]
