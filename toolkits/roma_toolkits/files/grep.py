"""Search file names and lines for a regular expression. This runs in a worker process."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import accumulate
from typing import Any, NamedTuple

from roma_engine import Gap, Source, ToolError, ToolResult
from roma_toolkits.formats.pdfs import without_ligatures
from roma_toolkits.formats.text import PAGE_CHARACTERS, Document, pages
from roma_toolkits.paths import AllowedPath, PathGuard

MAX_DATA_MATCHES = 50_000

_EXCERPT_CHARACTERS = 300
_CHARACTERS_BEFORE_MATCH = 100
_MAX_CHARACTERS = PAGE_CHARACTERS - 1_000  # The last hit and the footer still fit on the page.
_PROBLEMS_SHOWN = 3


class _Hit(NamedTuple):
    line: str
    record: dict[str, Any]
    source: Source | None = None
    """Only a hit that quotes the file has one."""


def grep(guard: PathGuard, pattern: str, path: str, glob: str, page: int) -> ToolResult:
    """An empty pattern lists the files whose names fit `glob`. The data has the matches of all pages."""
    expression = _compile(pattern)
    start = guard.find(path).path if path else None
    files = (file for file in guard.walk(start) if _fits_glob(file.name, glob))
    problems: list[str] = []
    shown = []
    records: list[Any] = []
    total = 0
    last_page = 1
    size = 0
    for hit in _hits(files, expression, problems):
        if size > _MAX_CHARACTERS:
            last_page += 1
            size = 0
        size += len(hit.line) + 1
        total += 1
        if last_page == page:
            shown.append(hit)
        if total <= MAX_DATA_MATCHES:
            records.append(hit.record)
    if not 1 <= page <= last_page:
        raise ToolError(f"There is no page {page}. Choose a page from 1 to {last_page}.")

    lines = [hit.line for hit in shown] or ["No match."]
    if last_page > 1:
        lines.append(f"[page {page} of {last_page}: {len(shown)} of {total} matches. `page` gives the others.]")
    if problems:
        lines.append(f"Not searched, in whole or part ({len(problems)}): {' '.join(problems[:_PROBLEMS_SHOWN])}")
    sources = {hit.source.uri: hit.source for hit in shown if hit.source}
    result = ToolResult(text="\n".join(lines), data=records, sources=list(sources.values()))
    if total > len(records):
        reason = f"The data has the first {len(records):,} of {total:,} matches. Narrow the pattern, path or glob."
        result.gaps.append(Gap(node_id="", goal=pattern, code="unread", reason=reason))
    return result


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_normalized(pattern), re.I)
    except re.error as error:
        raise ToolError(f"The pattern is not a regular expression: {error}. Put \\ before a literal sign.") from None


def _fits_glob(name: str, glob: str) -> bool:
    """Whether the glob fits the whole path or its end, ignoring case."""
    name = name.lower()
    glob = glob.lower().removeprefix("**/")
    return fnmatch(name, glob) or fnmatch(name, f"*/{glob}")


def _hits(files: Iterator[AllowedPath], expression: re.Pattern[str], problems: list[str]) -> Iterator[_Hit]:
    """What cannot be searched is added to `problems`."""
    for file in files:
        if expression.search(_normalized(file.base_name)):
            yield _Hit(f"{file.name} (the name matches)", {"path": file.name, "line": None, "text": file.base_name})
        if not expression.pattern:
            continue
        try:
            document = file.document()
        except ToolError as error:
            problems.append(str(error))
            continue
        problems += [reason for _, reason in document.unread]
        yield from _hits_in(file, document, expression)


def _hits_in(file: AllowedPath, document: Document, expression: re.Pattern[str]) -> Iterator[_Hit]:
    source = file.source(document.title)
    for page, line, excerpt in _matching_lines(document.text, expression):
        record = {"path": file.name, "line": None if document.is_reduced else line, "text": excerpt}
        place = f"page {page}" if document.is_reduced else f"page {page}, line {line}"
        yield _Hit(f"{file.name}, {place}: {excerpt}", record, source)


def _matching_lines(text: str, expression: re.Pattern[str]) -> Iterator[tuple[int, int, str]]:
    """The page, line and excerpt of each match. A line is searched whole, though it may span pages."""
    page_ends = list(accumulate(map(len, pages(text))))
    offset = 0
    for number, written in enumerate(text.split("\n"), 1):
        line = _normalized(written)
        match = expression.search(line.replace("\xa0", " "))
        if line and match:
            start = max(0, match.start() - _CHARACTERS_BEFORE_MATCH)
            page = bisect_right(page_ends, offset + min(match.start(), len(written) - 1)) + 1
            yield page, number, line[start : start + _EXCERPT_CHARACTERS].strip()
        offset += len(written) + 1


def _normalized(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", without_ligatures(text))
