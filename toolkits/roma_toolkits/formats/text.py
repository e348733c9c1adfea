"""Any kind of file as text, and text as pages that a model can read. Everything here blocks."""

import os
import re

from roma_engine import ToolError
from roma_toolkits.formats.document import Document
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.kinds import office
from roma_toolkits.formats.kinds.containers import CONTAINERS, read_container
from roma_toolkits.formats.kinds.html import read_html
from roma_toolkits.formats.kinds.notebooks import read_notebook
from roma_toolkits.formats.parsing import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE, open_zip, parsing
from roma_toolkits.formats.pdfs import read_pdf
from roma_toolkits.formats.sheets.workbooks import WORKBOOKS, workbook_text

__all__ = ["PAGE_CHARACTERS", "Document", "decode", "document_page", "extract", "page", "pages"]

IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
PAGE_CHARACTERS = 6_800  # With a heading and a footer, a page stays under the size at which the engine cuts results.

_PDF_SIGNATURE = b"%PDF-"
_PDF_SIGNATURE_WINDOW = 1024  # PDF readers accept the signature anywhere in this many first bytes.
_HTML_START = re.compile(r"\s*<(!doctype html|html)", re.I)
_MARKDOWN_TITLE = re.compile(r"\s*# +(.{1,200})")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.I)
_OFFICE_SIGNATURES = (ZIP_SIGNATURE, OLD_OFFICE_SIGNATURE, b"{\\rtf")
_NEVER_EMPTY = (".pdf", ".eml", *office.SUFFIXES, *WORKBOOKS)  # Even a blank one has some bytes.
_ENCRYPTED_OFFICE = "EncryptedPackage".encode("utf-16-le")
_REMEDIES = {
    ".parquet": "is a table, not text. Query it with the data toolkit, or list it by row.",
    ".msg": "is in Outlook's own format. Save it as .eml.",
    **dict.fromkeys((".7z", ".rar", ".tar", ".gz", ".tgz"), "is an archive other than zip. Unpack it first."),
    **dict.fromkeys((".pages", ".numbers", ".key"), "is in Apple's own format. Export it for Office, or as a PDF."),
    **dict.fromkeys(IMAGES, "is an image. A model that can see may look at it with files__read."),
}


def extract(content: bytes, name: str = "", media_type: str = "") -> Document:
    """Read any kind of file that has text. Anything else is a ToolError.

    `media_type` is the Content-Type of content from the web, with its charset if it has one.
    """
    document = read_document(content, name, media_type)
    check_legible(document, name or "The content")
    return document


def read_document(content: bytes, name: str, media_type: str = "", as_written: bool = False) -> Document:
    """As `extract`, but a scan is a document with unread pages. `as_written` keeps the markup of HTML and notebooks."""
    label = name or "The content"
    suffix = os.path.splitext(name)[1].lower()
    if not content and suffix in _NEVER_EMPTY:
        raise ToolError(f"{label} is empty, with 0 bytes. Save or download it again.")
    with parsing(label):
        if _is_pdf(content, name.lower(), media_type.lower()):
            return read_pdf(content, label)
        if suffix in CONTAINERS and not media_type:  # On the web, no path leads to the files in one.
            return read_container(content, label)
        if content.startswith(_OFFICE_SIGNATURES):
            return _read_office(content, label, suffix)
        return _read_text(content, label, suffix, media_type, as_written)


def check_legible(document: Document, label: str, advice: str = "Run OCR on it first.") -> None:
    if document.is_illegible:
        raise ToolError(f"{label} has no text, so it is probably a scan. {advice}")


def _read_office(content: bytes, label: str, suffix: str) -> Document:
    """The content tells the kind, since a name may be missing or wrong."""
    import anydoc

    if content.startswith(OLD_OFFICE_SIGNATURE) and _ENCRYPTED_OFFICE in content:
        raise ToolError(f"{label} is protected by a password. Save a copy without one.")
    if content.startswith(ZIP_SIGNATURE):
        open_zip(content, label).close()
    kind = anydoc.format_from_bytes(content)
    if kind in ("xlsx", "ods") or (kind is None and suffix in WORKBOOKS):
        return Document("", workbook_text(content, label))
    kind = kind or (anydoc.format_from_extension(suffix) if suffix in office.SUFFIXES else None)
    if kind is None:
        raise _binary(label, suffix)
    return office.read_office(content, kind, label)


def _read_text(content: bytes, label: str, suffix: str, media_type: str, as_written: bool) -> Document:
    charset = _CHARSET.search(media_type)
    try:
        text = decode(content, charset[1] if charset else "")
    except ToolError:
        raise _binary(label, suffix) from None
    if suffix == ".ipynb" and not as_written and text.lstrip().startswith("{"):
        return read_notebook(text)
    if not as_written and _is_markup(text, suffix, media_type.partition(";")[0].strip().lower()):
        return read_html(text, label, is_web_page=bool(media_type))
    heading = _MARKDOWN_TITLE.match(text)
    if heading and suffix in (".md", ".markdown"):
        return Document(heading[1].strip(), text)
    return Document("", text)


def _binary(label: str, suffix: str) -> ToolError:
    remedy = _REMEDIES.get(suffix, "is binary, and of no kind that can be read. Save it as text, a PDF or for Office.")
    return ToolError(f"{label} {remedy}")


def pages(text: str, size: int = PAGE_CHARACTERS) -> list[str]:
    """Cut text into pages. Joined, they give the text back."""
    parts = []
    start = 0
    while len(text) - start > size:
        end = _page_end(text, start, size)
        parts.append(text[start:end])
        start = end
    parts.append(text[start:])
    return parts


def page(text: str, number: int) -> str:
    """One page of the text, counted from 1, with a footer if there are others."""
    parts = pages(text)
    if not 1 <= number <= len(parts):
        raise ToolError(f"There is no page {number}. Choose a page from 1 to {len(parts)}.")
    if len(parts) == 1:
        return text
    return f"{parts[number - 1].rstrip()}\n\n[page {number} of {len(parts)}]"


def document_page(document: Document, number: int) -> tuple[str, range]:
    """One page of the text, and which of the document's own pages it has."""
    shown = page(document.text, number)
    if not document.page_lines:
        return shown, range(0)
    parts = pages(document.text)
    first_line = 1 + sum(part.count("\n") for part in parts[: number - 1])
    first = document.page_of(first_line)
    last = document.page_of(first_line + parts[number - 1].rstrip("\n").count("\n"))
    if first_line != document.page_lines[first - 1]:
        shown = f"[{document.page_label} {first}] (continued)\n{shown}"
    return shown, range(first, last + 1)


def _page_end(text: str, start: int, size: int) -> int:
    """The end of a line, else of a sentence, else of a word, in the last quarter of the page."""
    earliest = start + size * 3 // 4
    latest = start + size
    for separator in ("\n", ". ", " "):
        position = text.rfind(separator, earliest, latest)
        if position >= 0:
            return position + len(separator)
    return latest


def _is_pdf(content: bytes, name: str, media_type: str) -> bool:
    head = content[:_PDF_SIGNATURE_WINDOW]
    if head.lstrip().startswith(_PDF_SIGNATURE):
        return True
    return _PDF_SIGNATURE in head and ("pdf" in media_type or name.endswith("pdf"))


def _is_markup(text: str, suffix: str, media_type: str) -> bool:
    if media_type in ("text/html", "application/xhtml+xml"):
        return True
    if media_type.startswith("text/"):
        return False
    if suffix == ".xls":  # Web applications export an HTML table under this name.
        return "<table" in text.lower() and "<worksheet" not in text.lower()
    return suffix in (".html", ".htm", ".xhtml") or bool(_HTML_START.match(text))
