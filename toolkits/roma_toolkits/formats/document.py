"""What any file is once it has been read."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Document(NamedTuple):
    title: str
    """Empty if the file states none."""
    text: str
    page_lines: tuple[int, ...] = ()
    """The line on which each of the document's own pages starts, from 1. Empty if its kind has no pages."""
    unread: tuple[tuple[int, str], ...] = ()
    """What the text lacks: the page (0 for none) and a sentence."""
    is_reduced: bool = False
    """The file is markup, and `text` is its main text. Its lines are not those of the file."""

    def own_pages(self) -> list[str]:
        """Joined, they give the text back."""
        lines = self.text.split("\n")
        starts = [line - 1 for line in self.page_lines]
        pages = ["\n".join(lines[start:end]) + "\n" for start, end in pairwise(starts)]
        return [*pages, "\n".join(lines[starts[-1] :])]


def paged_document(title: str, label: str, pages: Sequence[str], unread: Sequence[tuple[int, str]] = ()) -> Document:
    """A document in which a line such as `[PDF page 3]` starts each page."""
    blocks = [f"[{label} {number}]\n{page}" for number, page in enumerate(pages, 1)]
    page_lines = []
    line = 1
    for block in blocks:
        page_lines.append(line)
        line += block.count("\n") + 2
    return Document(title, "\n\n".join(blocks), tuple(page_lines), tuple(unread))
