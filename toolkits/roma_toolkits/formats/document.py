"""What any file is once it has been read."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

PDF_PAGE = "PDF page"
SLIDE = "Slide"
SUPERSCRIPTS = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
MARKDOWN_TABLE = re.compile(r"(?m)^(\|.*\n)(\|[ :|-]*-[ :|-]*\n)((?:\|.*\n)*)")  # Its first row, rule and other rows.

_CELL_END = re.compile(r"(?<!\\)\|")


class Unread(NamedTuple):
    """Something that a document's text lacks."""

    reason: str
    page: int = 0
    is_scan: bool = False
    is_waiting: bool = False
    """OCR ran out of time, and would read it in a later call."""


class Document(NamedTuple):
    title: str
    """Empty if the file states none."""
    text: str
    page_label: str = ""
    """What its own pages are called. A line such as `[PDF page 3]` starts each. Empty if it has none."""
    page_lines: tuple[int, ...] = ()
    """The line on which each of its own pages starts, from 1."""
    unread: tuple[Unread, ...] = ()
    is_reduced: bool = False
    """The file is HTML or a notebook, and `text` lacks its markup, so its lines are not those of the file."""
    is_illegible: bool = False
    """No page of it has any text."""

    def own_pages(self) -> list[str]:
        """Joined, they give the text back."""
        lines = self.text.split("\n")
        starts = [line - 1 for line in self.page_lines]
        pages = ["\n".join(lines[start:end]) + "\n" for start, end in pairwise(starts)]
        return [*pages, "\n".join(lines[starts[-1] :])]

    def page_of(self, line: int) -> int:
        """The own page that a line is on, or 0 if the document has none."""
        return bisect_right(self.page_lines, line)


def paged_document(title: str, label: str, pages: Sequence[str], unread: Sequence[Unread] = ()) -> Document:
    blocks = [f"[{label} {number}]\n{page}" for number, page in enumerate(pages, 1)]
    page_lines = []
    line = 1
    for block in blocks:
        page_lines.append(line)
        line += block.count("\n") + 2
    return Document(title, "\n\n".join(blocks), label, tuple(page_lines), tuple(unread))


def storable(text: str) -> str:
    """JSON, e-mail and broken fonts can all give half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def markdown_cells(row: str) -> list[str]:
    """Each cell as it is written, with its escapes."""
    return _CELL_END.split(row.strip().removeprefix("|").removesuffix("|"))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row stands where Markdown has its header, whatever it holds."""
    width = max(map(len, rows))
    lines = []
    for row in rows:
        cells = [cell.replace("|", "\\|").replace("\n", "<br>") for cell in row]
        lines.append(f"| {' | '.join(cells + [''] * (width - len(row)))} |")
    lines.insert(1, f"|{' --- |' * width}")
    return "\n".join(lines)
