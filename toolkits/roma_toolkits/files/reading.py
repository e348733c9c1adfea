"""One page or some lines of a file. This runs in a worker process."""

from roma_engine import Gap, ToolError, ToolResult
from roma_toolkits.formats import text
from roma_toolkits.paths import AllowedPath

_TABLES = (".xlsx", ".xlsm", ".parquet")


def read_page(file: AllowedPath, number: int) -> ToolResult:
    if file.suffix in _TABLES:
        raise ToolError(f"{file.name} is a table, not text. Query it with the data toolkit.")
    document = file.document()
    fragment = f"part={number}" if len(document.text) > text.PAGE_CHARACTERS else ""
    shown = text.page(document.text, number) or f"({file.name} is empty.)"
    return ToolResult(text=shown, sources=[file.source(document.title, fragment)])


def read_lines(file: AllowedPath, first: int, last: int | None, page: int) -> ToolResult:
    """Numbered lines. A range that does not fit on one page has several."""
    document = file.document(as_written=True)
    lines = document.text.removesuffix("\n").split("\n")
    if first > len(lines):
        raise ToolError(f"{file.name} ends at line {len(lines):,}. Choose an earlier start_line.")
    if last is not None and last < first:
        raise ToolError("end_line is before start_line. Swap them.")
    last = min(last or len(lines), len(lines))
    chosen = "\n".join(lines[first - 1 : last]) + "\n"
    shown = text.page(numbered(chosen, first).removesuffix("\n"), page)
    return ToolResult(text=f"{shown}\n[lines {first} to {last} of {len(lines)}]", sources=[file.source(document.title)])


def numbered(part: str, first: int) -> str:
    """Each line of a text behind its number."""
    *lines, rest = part.split("\n")
    whole_lines = "".join(f"{number}: {line}\n" for number, line in enumerate(lines, first))
    return f"{whole_lines}{first + len(lines)}: {rest}" if rest else whole_lines


def unread_gap(name: str, reason: str) -> Gap:
    """A tool does not know its node, so the gap names the file instead."""
    return Gap(node_id="", goal=name, code="unread", reason=reason)
