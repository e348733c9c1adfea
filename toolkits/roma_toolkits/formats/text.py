"""Text, HTML and PDF files as pages that a model can read. Everything here blocks: keep it off the event loop."""

import re

from roma_engine import ToolError
from roma_toolkits.formats.document import Document
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.pdfs import read_pdf

__all__ = ["PAGE_CHARACTERS", "Document", "decode", "extract", "page", "pages"]

PAGE_CHARACTERS = 6_800  # With a heading and a footer, a page stays under the size at which the engine cuts results.

_PDF_SIGNATURE = b"%PDF-"
_PDF_SIGNATURE_WINDOW = 1024  # PDF readers accept the signature anywhere in this many first bytes.
_HTML_START = re.compile(r"\s*<(!doctype html|html)", re.I)
_MARKDOWN_TITLE = re.compile(r"\s*# +(.{1,200})")


def extract(content: bytes, name: str = "", media_type: str = "", as_written: bool = False) -> Document:
    """Read a PDF, an HTML page or text. Anything else is a ToolError. `as_written` keeps a page's markup."""
    label = name or "The content"
    name = name.lower()
    media_type = media_type.partition(";")[0].strip().lower()
    if _is_pdf(content, name, media_type):
        return read_pdf(content, label)
    try:
        text = decode(content)
    except ToolError:
        raise ToolError(f"{label} is binary. Only text, HTML and PDF can be read: save it as one of those.") from None
    if not as_written and _is_html(text, name, media_type):
        return _read_html(text)
    heading = _MARKDOWN_TITLE.match(text)
    if heading and name.endswith((".md", ".markdown")):
        return Document(heading[1].strip(), text)
    return Document("", text)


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


def _is_html(text: str, name: str, media_type: str) -> bool:
    if media_type in ("text/html", "application/xhtml+xml"):
        return True
    if media_type.startswith("text/"):
        return False
    return name.endswith((".html", ".htm", ".xhtml")) or bool(_HTML_START.match(text))


def _read_html(markup: str) -> Document:
    import trafilatura

    # lxml refuses a string that declares an encoding, and trafilatura refuses a fragment.
    markup = re.sub(r"^\s*<\?xml[^>]*>", "", markup)
    is_fragment = not re.search("<html", markup, re.I)
    tree = trafilatura.load_html(f"<html><body>{markup}</body></html>" if is_fragment else markup)
    if tree is None:
        return Document("", markup)
    title = " ".join((tree.findtext(".//title") or "").split())
    text = trafilatura.extract(tree, output_format="markdown", include_tables=True, favor_recall=True)
    return Document(title, text or trafilatura.html2txt(markup), is_reduced=True)
