"""Search file names and lines for a regular expression. This runs in a worker process."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import accumulate
from typing import Any, NamedTuple

from roma_engine import Gap, Source, ToolError, ToolResult
from roma_toolkits.archives import split_at_container, unpacked
from roma_toolkits.files.reader import Reader, some_reasons
from roma_toolkits.files.reading import OCR_SECONDS_SHARE, page_source
from roma_toolkits.files.selection import select
from roma_toolkits.formats.pdfs import without_ligatures
from roma_toolkits.formats.text import PAGE_CHARACTERS, Document, pages
from roma_toolkits.paths import AllowedPath, PathGuard, Skipped

MAX_DATA_MATCHES = 50_000

_EXCERPT_CHARACTERS = 300
_CHARACTERS_BEFORE_MATCH = 100
_MAX_CHARACTERS = PAGE_CHARACTERS - 1_000  # The last hit and the footer still fit on the page.


class _Hit(NamedTuple):
    line: str
    record: dict[str, Any]
    source: Source | None = None
    """Only a hit that quotes the file has one."""


def grep(guard: PathGuard, reader: Reader, pattern: str, path: str, glob: str, page: int, seconds: float) -> ToolResult:
    """An empty pattern lists the files whose names fit `glob`. The data has the matches of all pages."""
    expression = _compile(pattern)
    reader = reader.with_ocr_time(seconds * OCR_SECONDS_SHARE)
    files = _files(guard, path, glob)
    problems: list[str] = []
    shown = []
    records: list[Any] = []
    total = 0
    last_page = 1
    size = 0
    for hit in _hits(files, reader, expression, problems):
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
        lines.append(f"Not searched, in whole or part ({len(problems)}): {some_reasons(problems)}")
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


def _files(guard: PathGuard, path: str, glob: str) -> Iterator[AllowedPath]:
    """A glob may fit an archive, or files in it."""
    if split_at_container(guard, path):
        found = iter(select(guard, path, Skipped()))
    elif guard.project and path in (".", "./"):
        found = guard.walk()
    else:
        found = guard.walk(guard.find(path).path if path else None)
    for outer in found:
        is_wanted = _fits_glob(outer.name, glob)
        yield from (file for file in unpacked([outer]) if is_wanted or _fits_glob(file.name, glob))


def _fits_glob(name: str, glob: str) -> bool:
    """Whether the glob fits the whole path or its end, ignoring case."""
    name = name.lower()
    glob = glob.lower().removeprefix("**/")
    return fnmatch(name, glob) or fnmatch(name, f"*/{glob}")


def _hits(
    files: Iterator[AllowedPath], reader: Reader, expression: re.Pattern[str], problems: list[str]
) -> Iterator[_Hit]:
    """What cannot be searched is added to `problems`."""
    for file in files:
        if expression.search(_normalized(file.base_name)):
            yield _Hit(f"{file.name} (the name matches)", {"path": file.name, "line": None, "text": file.base_name})
        if not expression.pattern:
            continue
        try:
            document = reader.read(file)
        except ToolError as error:
            problems.append(str(error))
            continue
        problems += [gap.reason for gap in document.unread]
        yield from _hits_in(file, document, expression)


def _hits_in(file: AllowedPath, document: Document, expression: re.Pattern[str]) -> Iterator[_Hit]:
    for page, line, excerpt in _matching_lines(document.text, expression):
        own_page = document.page_of(line)
        record = {"path": file.name, "line": None if document.is_reduced else line, "text": excerpt}
        place = f"page {page}" if document.is_reduced else f"page {page}, line {line}"
        if own_page:
            record["pdf_page"] = own_page
            place = f"{document.page_label} {own_page}, line {line}"
        yield _Hit(f"{file.name}, {place}: {excerpt}", record, page_source(file, document, own_page))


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
