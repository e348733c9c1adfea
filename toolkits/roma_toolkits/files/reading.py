"""One page or some lines of a file. The reading runs in a worker process."""

import hashlib
from typing import NamedTuple

from anyio.to_thread import run_sync

from roma_engine import Source, ToolContext, ToolError, ToolResult
from roma_toolkits.files.reader import SCAN_ADVICE, Reader, some_reasons, unread_gap
from roma_toolkits.formats import text
from roma_toolkits.formats.document import Document
from roma_toolkits.formats.pdfs.scans import page_image
from roma_toolkits.paths import RESULTS, AllowedPath

OCR_SECONDS_SHARE = 0.5  # Of a call's time. The rest is for parsing, and for the page that OCR has begun.

_MAX_PAGE_SOURCES = 12  # More of a document's own pages than this, in one read, share one source.
_MAX_IMAGES = 4


class Reading(NamedTuple):
    result: ToolResult
    images: tuple[bytes, ...] = ()
    """Of the scanned pages in it."""


async def deliver(reading: Reading, context: ToolContext) -> ToolResult:
    for image in reading.images:
        suffix = ".png" if image.startswith(b"\x89PNG") else ".jpg"
        reading.result.images.append(await save_image(image, suffix, context))
    return reading.result


async def save_image(content: bytes, suffix: str, context: ToolContext) -> str:
    """A result can only show images that are in the workspace."""
    digest = await run_sync(hashlib.sha256, content)
    return await context.write(f"{RESULTS}/image-{digest.hexdigest()[:16]}{suffix}", content)


def read_page(file: AllowedPath, reader: Reader, number: int, own_page: int, seconds: float) -> Reading:
    """Page `number` of the text: of all of it, or of one of the document's own pages."""
    document = reader.with_ocr_time(seconds * OCR_SECONDS_SHARE).read_even_scans(file, only_page=own_page)
    if own_page:
        shown = _own_page(document, file, own_page, number)
        pages = range(own_page, own_page + 1)
    else:
        shown, pages = text.document_page(document, number)
    unread = [gap for gap in document.unread if gap.page in pages or not gap.page]
    scans = [gap.page for gap in unread if gap.is_scan and gap.page]
    images = {page: image for page in scans[:_MAX_IMAGES] if (image := page_image(file.content(), file.name, page))}
    if not images:
        reader.check_legible(document, file)

    lines = [shown or f"({file.name} is empty.)"]
    if unread:
        lines.append(f"Unread: {some_reasons([gap.reason for gap in unread])}")
    if images:
        lines.append(f"A model that can see is shown page {', '.join(map(str, images))}. `pdf_page` shows any other.")
    if scans and not reader.tessdata:
        lines.append(SCAN_ADVICE)
    gaps = [unread_gap(file.name, gap.reason, is_shown=gap.page in images) for gap in unread]
    result = ToolResult(text="\n".join(lines), sources=_sources(file, document, pages, number, own_page), gaps=gaps)
    return Reading(result, tuple(images.values()))


def read_lines(
    file: AllowedPath, reader: Reader, first: int, last: int | None, page: int, seconds: float
) -> ToolResult:
    """Numbered lines. A range that does not fit on one page has several."""
    document = reader.with_ocr_time(seconds * OCR_SECONDS_SHARE).read(file, as_written=True)
    lines = document.text.removesuffix("\n").split("\n")
    if first > len(lines):
        raise ToolError(f"{file.name} ends at line {len(lines):,}. Choose an earlier start_line.")
    if last is not None and last < first:
        raise ToolError("end_line is before start_line. Swap them.")
    last = min(last or len(lines), len(lines))
    chosen = "\n".join(lines[first - 1 : last]) + "\n"
    shown = text.page(numbered(chosen, first).removesuffix("\n"), page)
    pages = range(document.page_of(first), document.page_of(last) + 1)
    if document.page_lines:
        shown = f"[From {document.page_label} {pages[0]}]\n{shown}"
    return ToolResult(
        text=f"{shown}\n[lines {first} to {last} of {len(lines)}]",
        sources=[page_source(file, document, pages[0] if len(pages) == 1 else 0)],
        gaps=[unread_gap(file.name, gap.reason) for gap in document.unread if gap.page in pages],
    )


def numbered(part: str, first: int) -> str:
    """Each line of a text behind its number."""
    *lines, rest = part.split("\n")
    whole_lines = "".join(f"{number}: {line}\n" for number, line in enumerate(lines, first))
    return f"{whole_lines}{first + len(lines)}: {rest}" if rest else whole_lines


def page_source(file: AllowedPath, document: Document, page: int) -> Source:
    """One of the document's own pages, or with 0 all of it. PDF viewers open such an address at that page."""
    count = len(document.page_lines)
    return file.source(document.title, f"page={page}" if page and count > 1 else "", count)


def _own_page(document: Document, file: AllowedPath, own_page: int, number: int) -> str:
    count = len(document.page_lines)
    if not count:
        raise ToolError(f"{file.name} has no pages of its own, as a PDF or slides have. Leave `pdf_page` out.")
    if own_page > count:
        raise ToolError(f"{file.name} has no page {own_page}. Choose a pdf_page from 1 to {count}.")
    body = document.own_pages()[own_page - 1].partition("\n")[2].rstrip()
    return f"[{document.page_label} {own_page}] (of {count})\n{text.page(body, number)}"


def _sources(file: AllowedPath, document: Document, pages: range, number: int, own_page: int) -> list[Source]:
    is_whole = len(document.text) <= text.PAGE_CHARACTERS and not own_page
    if is_whole:
        return [page_source(file, document, 0)]
    if 0 < len(pages) <= _MAX_PAGE_SOURCES:
        return [page_source(file, document, page) for page in pages]
    return [file.source(document.title, f"part={number}", len(document.page_lines))]
