"""A PDF's text, page by page, with its tables and its form fields. Everything here blocks."""

import io
import logging
from contextlib import suppress
from typing import Any

from roma_engine import ToolError
from roma_toolkits.formats.document import PDF_PAGE, Document, Unread, paged_document, storable
from roma_toolkits.formats.pdfs.drawing import Drawing
from roma_toolkits.formats.pdfs.layout import page_text, without_ligatures

__all__ = ["MAX_PDF_PAGES", "NOT_READ", "open_pdf", "read_pdf", "without_ligatures"]

MAX_PDF_PAGES = 5_000
NOT_READ = "(This page is a scan or a picture, and is unread.)"


def read_pdf(content: bytes, label: str) -> Document:
    """`label` names the file in errors."""
    reader = open_pdf(content, label)
    texts = []
    unread = []
    has_text = False
    for number, (page, printed) in enumerate(zip(reader.pages, _printed_numbers(reader), strict=True), 1):
        lines = [] if printed == str(number) else [f"(numbered {printed} in the document)"]
        try:
            drawing = Drawing()
            text = page_text(page, drawing).strip("\n")
            is_scan = drawing.is_scan(text, float(page.mediabox.width * page.mediabox.height))
        except MemoryError:
            raise
        except Exception:  # A damaged page makes pypdf raise nearly anything, and the others are still worth reading.
            unread.append(Unread(f"Page {number} of {label} is damaged, and is unread.", number))
            texts.append("(This page is damaged, and is unread.)")
            continue
        has_text = has_text or bool(text.strip())
        if text.strip() or not is_scan:
            lines.append(text or "(no text on this page)")
        if is_scan:
            unread.append(Unread(f"Page {number} of {label} is a scan or a picture, and is unread.", number, True))
            lines.append(NOT_READ)
        texts.append(storable("\n".join(lines)))

    form = storable(_form_text(reader))
    title = storable(str(reader.metadata.title or "")) if reader.metadata else ""
    document = paged_document(title.strip(), PDF_PAGE, texts, unread)
    return document._replace(text=document.text + form, is_illegible=not has_text and not form)


def open_pdf(content: bytes, label: str) -> Any:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    reader = PdfReader(io.BytesIO(content))
    if reader.is_encrypted and not reader.decrypt(""):
        raise ToolError(f"{label} is protected by a password. Save a copy without one.")
    if len(reader.pages) > MAX_PDF_PAGES:
        raise ToolError(f"{label} has more than {MAX_PDF_PAGES:,} pages. Split it.")
    return reader


def _printed_numbers(reader: Any) -> list[str]:
    """A book may number its front pages i, ii and so on, and start again at 1."""
    if "/PageLabels" in reader.root_object:
        with suppress(Exception):  # Damaged labels are no reason to refuse the pages.
            return [printed or str(number) for number, printed in enumerate(reader.page_labels, 1)]
    return [str(number) for number in range(1, len(reader.pages) + 1)]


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
