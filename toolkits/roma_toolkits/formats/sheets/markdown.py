"""The tables in a document's Markdown, as Word files, slides and HTML pages give them."""

import re

from roma_toolkits.formats.document import MARKDOWN_TABLE, markdown_cells
from roma_toolkits.formats.sheets.grids import from_grid
from roma_toolkits.formats.sheets.rows import Row, resized
from roma_toolkits.formats.sheets.sheet import Sheet

_ESCAPED = re.compile(r"\\([^\w\s]|_)")
_EMPHASISED = re.compile(r"(\*{1,3})([^*]+)\1")


def from_markdown(text: str) -> dict[str, Sheet]:
    """The tables by their position, from 1."""
    sheets = {}
    for number, table in enumerate(MARKDOWN_TABLE.finditer(text + "\n"), 1):
        grid = [_cells(line) for line in (table[1] + table[3]).removesuffix("\n").split("\n")]
        width = max(map(len, grid))
        sheets[str(number)] = from_grid([resized(row, width) for row in grid])
    return sheets


def _cells(line: str) -> Row:
    cells = []
    for cell in markdown_cells(line):
        emphasised = _EMPHASISED.fullmatch(cell.strip())
        plain = emphasised[2] if emphasised else cell.strip()
        cells.append(_ESCAPED.sub(r"\1", plain.replace("<br>", "\n")))
    return cells
