"""One page's text in reading order, with its superscripts and the rows and columns of its tables."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from roma_toolkits.formats.document import SUPERSCRIPTS
from roma_toolkits.formats.pdfs.drawing import Drawing, position

MAX_PDF_COLUMN = 200  # Text may be placed far off the page.

_WIDE_CHARACTER = 0.6  # A generous width for one character, as a share of the font size.
_CELL_GAP_CHARACTERS = 2  # A wider gap than this parts two cells rather than two words.
_SMALL_PRINT = 0.9  # A superscript's font is smaller than this share of the font before it.
_SAME_BASELINE = 0.25  # As a share of the font size.
_MIN_TORN_CELLS = 3
_MIN_TORN_ROWS = 5
_WORDS_PER_CELL = 4
_SHORT_NUMBER = re.compile(r"[-−]?\d[\d,]{0,7} ?")
_LIGATURES = re.compile("[\ufb00-\ufb06]")


class _Piece(NamedTuple):
    """Text that a PDF sets in one go, with its position and font size in points."""

    text: str
    x: float
    y: float
    size: float


def without_ligatures(text: str) -> str:
    return _LIGATURES.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)


def page_text(page: Any, drawing: Drawing) -> str:
    """A page in reading order, with superscripts and tables kept. pypdf's layout mode would mix columns of prose."""
    lines: list[list[_Piece]] = [[]]
    visited = []

    def visit(text: str, page_matrix: list[float], text_matrix: list[float], _font: Any, size: float) -> None:
        visited.append(text)
        x, y, size = position(page_matrix, text_matrix, size)
        for index, part in enumerate(without_ligatures(text).split("\n")):
            if index > 0:
                lines.append([])
            if part:
                lines[-1].append(_Piece(part, x, y, size))

    plain: str = page.extract_text(
        visitor_text=visit, visitor_operand_before=drawing.before, visitor_operand_after=drawing.after
    )
    visible = [piece for line in lines for piece in line if piece.text.strip() and piece.size >= 1]
    if not visible or "".join(visited) != plain:  # The positions do not account for the whole text.
        return without_ligatures(plain).strip()
    left_margin = min(piece.x for piece in visible)
    character_width = median(piece.size for piece in visible) / 2
    by_baseline = _by_baseline(visible)
    if _has_torn_table(by_baseline, without_ligatures(plain)):
        return "\n".join(_row_text(line, left_margin, character_width) for line in by_baseline)
    return "\n".join(_line_text(line, left_margin, character_width) for line in lines)


def _by_baseline(pieces: list[_Piece]) -> list[list[_Piece]]:
    """The page's lines as the eye sees them, whatever the order in which they were drawn."""
    lines: list[list[_Piece]] = []
    for piece in sorted(pieces, key=lambda piece: -piece.y):
        if not lines or lines[-1][0].y - piece.y > piece.size * _SAME_BASELINE:
            lines.append([])
        lines[-1].append(piece)
    return [sorted(line, key=lambda piece: piece.x) for line in lines]


def _has_torn_table(lines: list[list[_Piece]], plain: str) -> bool:
    """Whether most lines are rows of short cells that were not drawn in a row. Columns of prose have longer pieces."""
    drawn = "".join(plain.split())
    torn = Counter[int]()
    for line in lines:
        words = [word for piece in line for word in piece.text.split()]
        if len(line) >= _MIN_TORN_CELLS and len(words) <= _WORDS_PER_CELL * len(line) and "".join(words) not in drawn:
            torn[len(line)] += 1
    alike = max(torn.values(), default=0)
    return alike >= _MIN_TORN_ROWS and alike > len(lines) / 2


def _row_text(cells: list[_Piece], left_margin: float, character_width: float) -> str:
    text = ""
    for cell in cells:
        column = int(min(MAX_PDF_COLUMN, (cell.x - left_margin) / character_width))
        text = text.ljust(column) + cell.text.strip() + "  "
    return text.rstrip()


def _line_text(line: list[_Piece], left_margin: float, character_width: float) -> str:
    """A line with a wide gap is a table's row, whose cells are moved under their columns so that empty ones show."""
    is_row = any(_is_cell_gap(left, right) for left, right in pairwise(line))
    text = ""
    previous = None
    for piece in line:
        if previous and _is_superscript(piece, previous, text):
            text += piece.text.translate(SUPERSCRIPTS)
        elif is_row and (previous is None or piece.text.startswith(" ")):
            column = int(min(MAX_PDF_COLUMN, (piece.x - left_margin) / character_width))
            if text:
                text += " "
            text = text.ljust(column) + piece.text.lstrip()
        else:
            text += piece.text
        previous = piece
    return text.rstrip()


def _is_cell_gap(left: _Piece, right: _Piece) -> bool:
    reach = (len(left.text.strip()) + _CELL_GAP_CHARACTERS) * left.size * _WIDE_CHARACTER
    return right.text.startswith(" ") and right.x - left.x > reach


def _is_superscript(piece: _Piece, previous: _Piece, text_before: str) -> bool:
    """Small digits that are raised, or that would otherwise run into the number before them."""
    if piece.size >= previous.size * _SMALL_PRINT or not _SHORT_NUMBER.fullmatch(piece.text):
        return False
    return piece.y > previous.y or text_before[-1:].isdigit()
