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

MAX_PDF_PAGES = 5_000
MAX_PDF_COLUMN = 200  # Text may be placed far off the page.
_LIGATURES = re.compile("[\ufb00-\ufb06]")
_RAISED = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")


class _Piece(NamedTuple):
    """Text that a PDF sets in one go, with its place and font size in points."""

    text: str
    x: float
    y: float
    size: float


def read_pdf(content: bytes, label: str) -> tuple[str, str]:
    """The title and the text."""
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        reader = PdfReader(io.BytesIO(content))
        if reader.is_encrypted and not reader.decrypt(""):
            raise ToolError(f"{label} is protected by a password. Save a copy without one.")
        if len(reader.pages) > MAX_PDF_PAGES:
            raise ToolError(f"{label} has more than {MAX_PDF_PAGES:,} pages. Split it.")
        texts = [_page(sheet).strip("\n") for sheet in reader.pages]
        title = str(reader.metadata.title or "") if reader.metadata else ""
    except ToolError:
        raise
    except Exception as error:  # A damaged file makes pypdf raise nearly anything.
        raise ToolError(f"{label} is a damaged PDF ({error}). Export it again.") from error
    form = _form(reader)
    if not any(texts) and not form:
        raise ToolError(f"{label} has no text, so it is probably a scan. Run OCR on it first.")
    text = "\n\n".join(f"[PDF page {n}]\n{text or '(no text on this page)'}" for n, text in enumerate(texts, 1))
    return (title.strip(), (text + form).encode(errors="replace").decode())


def _page(sheet: Any) -> str:
    """A page in reading order, with superscripts and tables kept. pypdf's layout mode would mix columns of prose."""
    lines: list[list[_Piece]] = [[]]
    seen = []

    def visit(text: str, page: list[float], own: list[float], _font: Any, size: float) -> None:
        x, y = (own[4] * page[axis] + own[5] * page[2 + axis] + page[4 + axis] for axis in (0, 1))
        size = abs(size) * math.hypot(*own[2:4]) * math.hypot(*page[2:4])
        seen.append(text)
        for index, part in enumerate(without_ligatures(text).split("\n")):
            lines.extend([[]] if index else [])
            lines[-1] += [_Piece(part, x, y, size)] if part else []

    plain: str = sheet.extract_text(visitor_text=visit)
    pieces = [piece for line in lines for piece in line if piece.text.strip() and piece.size >= 1]
    if not pieces or "".join(seen) != plain:
        return without_ligatures(plain).strip()
    left, character = min(piece.x for piece in pieces), median(piece.size for piece in pieces) / 2
    return "\n".join(_line(line, left, character) for line in lines)


def _line(line: list[_Piece], left: float, character: float) -> str:
    """A line with a wide gap is a table's row, whose cells are moved under their columns so that empty ones show."""
    pairs = list(pairwise(line))
    is_row = any(b.text[0] == " " and b.x - a.x > (len(a.text.strip()) + 2) * a.size * 0.6 for a, b in pairs)
    text = ""
    for before, piece in zip([None, *line], line, strict=False):
        is_small = before and piece.size < before.size * 0.9 and re.fullmatch(r"[-−]?\d[\d,]{0,7} ?", piece.text)
        if before and is_small and (piece.y > before.y or text[-1:].isdigit()):
            text += piece.text.translate(_RAISED)
        elif is_row and (not before or piece.text[0] == " "):
            column = int(min(MAX_PDF_COLUMN, (piece.x - left) / character))
            text = (text and f"{text} ").ljust(column) + piece.text.lstrip()
        else:
            text += piece.text
    return text.rstrip()


def _form(reader: Any) -> str:
    """The filled fields, which are no part of any page's text."""
    try:
        fields = (reader.get_fields() or {}).items()
        values = [(field.get("/TU") or name, field["/V"]) for name, field in fields if "/V" in field]
    except Exception:  # As for the whole file, but the pages are still worth reading.
        values = [("Note", "The fields are damaged and cannot be read.")]
    lines = [f"\n{name}: {value}" for name, value in values if value and isinstance(value, str | list)]
    return "\n\n[PDF form fields]" + "".join(lines) if lines else ""


def without_ligatures(text: str) -> str:
    return _LIGATURES.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
