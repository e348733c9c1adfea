"""anydoc's Markdown has a merged cell in its first row only. Its model of the document tells which rows it spans."""

import re
from typing import TYPE_CHECKING

from roma_toolkits.formats.document import MARKDOWN_TABLE, markdown_cells

if TYPE_CHECKING:
    from anydoc import Table


def with_row_spans(text: str, tables: list["Table"]) -> str:
    """Repeat each such cell, so that every row reads alone. Nothing changes unless the tables can be paired."""
    tables = [table for table in tables if _has_content(table) and not _is_one_cell_layout(table)]
    if len(tables) != len(MARKDOWN_TABLE.findall(text + "\n")):
        return text
    remaining = iter(tables)
    return MARKDOWN_TABLE.sub(lambda written: _filled(written, next(remaining)), text + "\n").removesuffix("\n")


def _has_content(table: "Table") -> bool:
    return any(slot.cell and slot.cell.blocks for row in table.grid for slot in row)


def _is_one_cell_layout(table: "Table") -> bool:
    """This is written as plain text."""
    return table.kind == "layout" and sum(map(len, table.grid)) == 1


def _filled(written: re.Match[str], table: "Table") -> str:
    rows = [markdown_cells(line) for line in (written[1] + written[3]).removesuffix("\n").split("\n")]
    own_rows = rows if table.header_rows else rows[1:]  # An empty row stands in for a missing header.
    for row, slots in zip(own_rows, table.grid, strict=False):
        for column, slot in enumerate(slots[: len(row)]):
            if slot.origin_row is not None and slot.origin_col == column and not row[column].strip():
                row[column] = own_rows[slot.origin_row][column]
    first, *others = [f"|{'|'.join(row)}|\n" for row in rows]
    return "".join([first, written[2], *others])
