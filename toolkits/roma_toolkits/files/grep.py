"""Search file names and lines for a regular expression. This runs in a worker process."""

import re
import unicodedata
from collections.abc import Iterator
from fnmatch import fnmatch

from roma_engine import Source, ToolError, ToolResult
from roma_toolkits.formats.pdfs import without_ligatures
from roma_toolkits.formats.text import PAGE_CHARACTERS, pages
from roma_toolkits.paths import AllowedPath, PathGuard

_EXCERPT_CHARACTERS = 300
_CHARACTERS_BEFORE_MATCH = 100
_MAX_CHARACTERS = PAGE_CHARACTERS - 400  # The hit that crosses this limit still fits on the page.


def grep(guard: PathGuard, pattern: str, path: str, glob: str) -> ToolResult:
    """An empty pattern lists the files whose names fit `glob`."""
    expression = _compile(pattern)
    start = guard.find(path).path if path else None
    files = (file for file in guard.walk(start) if _fits_glob(file.name, glob))
    unreadable: list[str] = []
    lines = []
    sources = {}
    size = 0
    for line, source in _hits(files, expression, unreadable):
        lines.append(line)
        if source:
            sources[source.uri] = source
        size += len(line) + 1
        if size > _MAX_CHARACTERS:
            lines.append("There may be more matches. Narrow the pattern, path or glob.")
            break
    if not lines:
        lines.append("No match.")
    if unreadable:
        lines.append(f"Files whose content could not be searched: {len(unreadable)}, such as {unreadable[0]}.")
    return ToolResult(text="\n".join(lines), sources=list(sources.values()))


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


def _hits(
    files: Iterator[AllowedPath], expression: re.Pattern[str], unreadable: list[str]
) -> Iterator[tuple[str, Source | None]]:
    """A line for each hit, with its source if it quotes the file. Files that are not text are added to `unreadable`."""
    for file in files:
        base_name = file.name.rpartition("/")[2]
        if expression.search(_normalized(base_name)):
            yield f"{file.name} (the name matches)", None
        try:
            document = file.document()
        except ToolError:
            unreadable.append(file.name)
            continue
        if expression.pattern:
            for line in _matching_lines(document.text, expression):
                yield f"{file.name}, {line}", file.source(document.title)


def _matching_lines(text: str, expression: re.Pattern[str]) -> Iterator[str]:
    first_line = 1
    for page_number, page in enumerate(pages(text), 1):
        for line_number, line in enumerate(_normalized(page).split("\n"), first_line):
            match = expression.search(line.replace("\xa0", " "))
            if line and match:
                start = max(0, match.start() - _CHARACTERS_BEFORE_MATCH)
                excerpt = line[start : start + _EXCERPT_CHARACTERS].strip()
                yield f"page {page_number}, line {line_number}: {excerpt}"
        first_line += page.count("\n")


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", without_ligatures(text))
