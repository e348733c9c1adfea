"""Bytes as people save them, turned into text that a model can read. Everything here blocks: keep it off the loop."""

import codecs
import io
import logging
import math
import re
import unicodedata
from contextlib import suppress
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from roma_engine import ToolError

PAGE_CHARACTERS = 6_800  # With a heading and a footer, a page stays under the size at which the engine cuts results.
MAX_PDF_PAGES = 5_000
MAX_PDF_COLUMN = 200  # Text may be placed far off the page.

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257", "mac_roman", "cp850")
_OTHER = [
    "cp1251",
    "koi8_r",
    "cp866",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "cp932",
    "euc_jp",
    "gbk",
    "cp950",
    "cp949",
]
# A reading whose accented letters all belong to one language is likelier than one that mixes them.
_ALPHABETS = (
    "äöüßé àâæçéèêëîïôœùûü áéíñóúüºª áàâãçéêíóôõúºª àèéìòù åäöé åæøé áéíóúýðþæö "
    "ąćęłńóśźż áčďéěíňóřšťúůýžľôä áéíóöőúüű ăâîşţ čćđšž çğıöşüâi̇ ąčęėįšųūž āčēģīķļņšūž õäöüšž"
)
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_DECLARED = re.compile(rb"<(?:meta|\?xml)[^>]{0,200}?(?:charset|encoding)\s*=\s*[\"']?([\w-]+)", re.I)
_LIGATURES = re.compile("[\ufb00-\ufb06]")
_RAISED = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")


class Document(NamedTuple):
    """A file's title, which may be empty, and its text. A PDF's text has a line `[PDF page n]` before each page."""

    title: str
    text: str


class _Piece(NamedTuple):
    """Text that a PDF sets in one go, with its place and font size in points."""

    text: str
    x: float
    y: float
    size: float


def extract(content: bytes, name: str = "", media_type: str = "") -> Document:
    """Read a PDF, an HTML page or text. Anything else is a ToolError."""
    label = name or "The content"
    kind = media_type.partition(";")[0].strip().lower()
    head = content[:1024]
    if head.lstrip().startswith(b"%PDF-") or (b"%PDF-" in head and "pdf" in kind + name[-4:].lower()):
        return _pdf(content, label)
    charset = re.search(r"charset\s*=\s*[\"']?([\w-]+)", media_type, re.I)
    declared = _DECLARED.search(content[:4096])
    try:
        text = decode(content, charset[1] if charset else declared[1].decode() if declared else "")
    except ToolError:
        raise ToolError(f"{label} is binary. Only text, HTML and PDF can be read: save it as one of those.") from None
    if kind in ("text/html", "application/xhtml+xml") or (
        not kind.startswith("text/")
        and (name.lower().endswith((".html", ".htm", ".xhtml")) or re.match(r"\s*<(!doctype html|html)", text, re.I))
    ):
        return _html(text)
    heading = re.match(r"\s*# +(.{1,200})", text)
    return Document(heading[1].strip() if heading and name.lower().endswith((".md", ".markdown")) else "", text)


def decode(content: bytes, charset: str = "") -> str:
    """Text in any usual encoding, with `\\n` line ends. `charset` is a hint. Binary content is a ToolError."""
    text = _decode(content, charset).lstrip("\ufeff").rstrip("\x1a\x00")
    sample = text[:8192]
    if len(_CONTROLS.findall(sample)) > len(sample) // 50:
        raise ToolError("The content is binary, not text.")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def without_ligatures(text: str) -> str:
    return _LIGATURES.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)


def pages(text: str, size: int = PAGE_CHARACTERS) -> list[str]:
    """Cut text into pages, if possible at the end of a line, sentence or word. Joined, they give the text back."""
    parts, start = [], 0
    while len(text) - start > size:
        earliest, latest = start + size * 3 // 4, start + size
        breaks = (at + len(mark) for mark in ("\n", ". ", " ") if (at := text.rfind(mark, earliest, latest)) >= 0)
        end = next(breaks, latest)
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def page(text: str, number: int) -> str:
    """One page of the text, counted from 1, with a footer if there are others."""
    parts = pages(text)
    if not 1 <= number <= len(parts):
        raise ToolError(f"There is no page {number}. Choose a page from 1 to {len(parts)}.")
    return text if len(parts) == 1 else f"{parts[number - 1].rstrip()}\n\n[page {number} of {len(parts)}]"


def _decode(content: bytes, charset: str) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return content.decode(encoding, "replace")
    head = content[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 8:
        with suppress(UnicodeError):
            return content.decode("utf-16-le" if odd > even else "utf-16-be")
    with suppress(UnicodeError):
        return content.decode()
    if len(_CONTROLS.findall(head.decode("latin-1"))) > len(head) // 50:
        return head.decode("latin-1")
    with suppress(LookupError, UnicodeError):
        # What declares itself Latin-1 is nearly always Windows-1252, as browsers assume.
        return content.decode("cp1252" if codecs.lookup(charset).name == "iso8859-1" else charset)
    mended = content.decode(errors="surrogateescape")
    strays = re.compile("[\udc80-\udcff]+")
    sample = mended[:1_000_000]
    if len(re.findall("[^\x00-\x7f\udc80-\udcff]", sample)) >= 2 * sum(map(len, strays.findall(sample))):
        return strays.sub(lambda run: run[0].encode(errors="surrogateescape").decode("cp1252", "replace"), mended)
    return content.decode(_legacy_encoding(content), "replace")


def _legacy_encoding(content: bytes) -> str:
    """Statistical detectors misjudge short Western text, so they decide only when it is plainly another script."""
    sample = b"\n".join([line[:2000] for line in content[:5_000_000].splitlines() if not line.isascii()][:200])
    high = len(re.findall(rb"[\x80-\xff]", sample))
    latin = min(_LATIN, key=lambda encoding: _oddness(sample.decode(encoding, "replace")))
    if sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample))) > high / 2 or (
        _oddness(sample.decode(latin, "replace")) > high / 3 > 2
    ):
        from charset_normalizer import from_bytes

        if best := from_bytes(sample, cp_isolation=_OTHER).best():
            return best.encoding
    return latin


def _oddness(text: str) -> float:
    score, letters = 0.0, []
    for match in re.finditer("[^\x00-\x7f]", text):
        before, character, after = (
            text[match.start() - 1 : match.start()],
            match[0],
            text[match.end() : match.end() + 1],
        )
        if character.isalpha() and character not in "µƒˆˇ":
            letters.append(character.lower())
            score += character.isupper() and before.islower()
            score += character.islower() and not before.isalpha() and after.isupper()
            score += (not before.isalpha() and not after.isalpha() and character not in "àèéåºª") / 2
        elif character not in "’–—…\xa0´" and before.isalpha() and after.isalpha():
            score += 2
        elif character not in "’‘“”„«»–—…•·\xa0€£¥§°©®™±×µ²³½¼¾¿¡" or unicodedata.category(character) == "Cc":
            score += 1.5
        elif character in "£¥³¼¾" and (after.isalpha() or before.isalpha()):
            score += 1
    foreign = min(sum(letter not in alphabet for letter in letters) for alphabet in _ALPHABETS.split())
    return score + foreign / 3


def _pdf(content: bytes, label: str) -> Document:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        reader = PdfReader(io.BytesIO(content))
        if reader.is_encrypted and not reader.decrypt(""):
            raise ToolError(f"{label} is protected by a password. Save a copy without one.")
        if len(reader.pages) > MAX_PDF_PAGES:
            raise ToolError(f"{label} has more than {MAX_PDF_PAGES:,} pages. Split it.")
        texts = [_pdf_page(sheet).strip("\n") for sheet in reader.pages]
        title = str(reader.metadata.title or "") if reader.metadata else ""
    except ToolError:
        raise
    except Exception as error:  # A damaged file makes pypdf raise nearly anything.
        raise ToolError(f"{label} is a damaged PDF ({error}). Export it again.") from error
    form = _pdf_form(reader)
    if not any(texts) and not form:
        raise ToolError(f"{label} has no text, so it is probably a scan. Run OCR on it first.")
    text = "\n\n".join(f"[PDF page {n}]\n{text or '(no text on this page)'}" for n, text in enumerate(texts, 1))
    return Document(title.strip(), (text + form).encode(errors="replace").decode())


def _pdf_page(sheet: Any) -> str:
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
    return "\n".join(_pdf_line(line, left, character) for line in lines)


def _pdf_line(line: list[_Piece], left: float, character: float) -> str:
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


def _pdf_form(reader: Any) -> str:
    """The filled fields, which are no part of any page's text."""
    try:
        fields = (reader.get_fields() or {}).items()
        values = [(field.get("/TU") or name, field["/V"]) for name, field in fields if "/V" in field]
    except Exception:  # As for the whole file, but the pages are still worth reading.
        values = [("Note", "The fields are damaged and cannot be read.")]
    lines = [f"\n{name}: {value}" for name, value in values if value and isinstance(value, str | list)]
    return "\n\n[PDF form fields]" + "".join(lines) if lines else ""


def _html(markup: str) -> Document:
    import trafilatura

    markup = re.sub(r"^\s*<\?xml[^>]*>", "", markup)
    tree = trafilatura.load_html(markup if re.search("<html", markup, re.I) else f"<html><body>{markup}</body></html>")
    if tree is None:
        return Document("", markup)
    title = " ".join((tree.findtext(".//title") or "").split())
    text = trafilatura.extract(tree, output_format="markdown", include_tables=True, favor_recall=True)
    return Document(title, text or trafilatura.html2txt(markup))
