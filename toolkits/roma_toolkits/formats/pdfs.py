"""A PDF's text, with its tables' columns kept apart and its form fields. Everything here blocks."""

import io
import logging
import math
import re
import unicodedata
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from roma_engine import ToolError
from roma_toolkits.formats.document import Document, paged_document

MAX_PDF_PAGES = 5_000
MAX_PDF_COLUMN = 200  # Text may be placed far off the page.

_WIDE_CHARACTER = 0.6  # A generous width for one character, as a share of the font size.
_CELL_GAP_CHARACTERS = 2  # A wider gap than this parts two cells rather than two words.
_SMALL_PRINT = 0.9  # A superscript's font is smaller than this share of the font before it.
_SHORT_NUMBER = re.compile(r"[-−]?\d[\d,]{0,7} ?")
_LIGATURES = re.compile("[\ufb00-\ufb06]")
_SUPERSCRIPTS = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")


class _Piece(NamedTuple):
    """Text that a PDF sets in one go, with its position and font size in points."""

    text: str
    x: float
    y: float
    size: float


def read_pdf(content: bytes, label: str) -> Document:
    """`label` names the file in errors."""
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        reader = PdfReader(io.BytesIO(content))
        if reader.is_encrypted and not reader.decrypt(""):
            raise ToolError(f"{label} is protected by a password. Save a copy without one.")
        if len(reader.pages) > MAX_PDF_PAGES:
            raise ToolError(f"{label} has more than {MAX_PDF_PAGES:,} pages. Split it.")
        texts = [_page_text(page).strip("\n") for page in reader.pages]
        title = str(reader.metadata.title or "") if reader.metadata else ""
    except ToolError:
        raise
    except Exception as error:  # A damaged file makes pypdf raise nearly anything.
        raise ToolError(f"{label} is a damaged PDF ({error}). Export it again.") from error

    form = _form_text(reader)
    if not any(texts) and not form:
        raise ToolError(f"{label} has no text, so it is probably a scan. Run OCR on it first.")
    unread = [(number, f"Page {number} of {label} has no text.") for number, text in enumerate(texts, 1) if not text]
    document = paged_document(title.strip(), "PDF page", [text or "(no text on this page)" for text in texts], unread)
    whole = document.text + form
    return document._replace(text=whole.encode(errors="replace").decode())  # A broken font can give lone surrogates.


def without_ligatures(text: str) -> str:
    return _LIGATURES.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)


def _page_text(page: Any) -> str:
    """A page in reading order, with superscripts and tables kept. pypdf's layout mode would mix columns of prose."""
    lines: list[list[_Piece]] = [[]]
    visited = []

    def visit(text: str, page_matrix: list[float], text_matrix: list[float], _font: Any, size: float) -> None:
        visited.append(text)
        x = text_matrix[4] * page_matrix[0] + text_matrix[5] * page_matrix[2] + page_matrix[4]
        y = text_matrix[4] * page_matrix[1] + text_matrix[5] * page_matrix[3] + page_matrix[5]
        size = abs(size) * math.hypot(*text_matrix[2:4]) * math.hypot(*page_matrix[2:4])
        for index, part in enumerate(without_ligatures(text).split("\n")):
            if index > 0:
                lines.append([])
            if part:
                lines[-1].append(_Piece(part, x, y, size))

    plain: str = page.extract_text(visitor_text=visit)
    visible = [piece for line in lines for piece in line if piece.text.strip() and piece.size >= 1]
    if not visible or "".join(visited) != plain:  # The positions do not account for the whole text.
        return without_ligatures(plain).strip()
    left_margin = min(piece.x for piece in visible)
    character_width = median(piece.size for piece in visible) / 2
    return "\n".join(_line_text(line, left_margin, character_width) for line in lines)


def _line_text(line: list[_Piece], left_margin: float, character_width: float) -> str:
    """A line with a wide gap is a table's row, whose cells are moved under their columns so that empty ones show."""
    is_row = any(_is_cell_gap(left, right) for left, right in pairwise(line))
    text = ""
    previous = None
    for piece in line:
        if previous and _is_superscript(piece, previous, text):
            text += piece.text.translate(_SUPERSCRIPTS)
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


def _form_text(reader: Any) -> str:
    """The filled fields, which are no part of any page's text."""
    lines = []
    try:
        for name, field in (reader.get_fields() or {}).items():
            if "/V" not in field:
                continue
            value = field["/V"]
            label = field.get("/TU") or name
            if value and isinstance(value, str | list):
                lines.append(f"{label}: {value}")
    except Exception:  # pypdf may raise anything here too, but the pages are still worth reading.
        lines = ["Note: The fields are damaged and cannot be read."]
    if not lines:
        return ""
    return "\n\n[PDF form fields]\n" + "\n".join(lines)
