"""Scanned pages as text or as images. OCR needs the `ocr` extra and Tesseract's data for the language."""

import glob
import hashlib
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from roma_engine import ToolError
from roma_toolkits.formats.document import Document, Unread, paged_document
from roma_toolkits.formats.parsing import parsing
from roma_toolkits.formats.pdfs import MAX_PDF_PAGES, NOT_READ, open_pdf

_OCR_DPI = 200
_IMAGE_DPI = 110
_TESSDATA_FOLDERS = (
    f"{glob.escape(sys.base_prefix)}/share/tessdata",
    "/usr/share/tesseract-ocr/*/tessdata",
    "/usr/share/tesseract/tessdata",
    "/usr/share/tessdata",
    "/usr/local/share/tessdata",
    "/opt/homebrew/share/tessdata",
    "C:/Program Files/Tesseract-OCR/tessdata",
)


@dataclass(frozen=True)
class Ocr:
    """OCR for one tool call. It is slow, so it stops at `deadline`, and a later call goes on from the cache."""

    language: str
    tessdata: str
    cache: Path
    deadline: float
    """As `time.time` counts, which holds across processes."""

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.time(), 0)


@cache
def find_tessdata(language: str) -> str | None:
    """The folder with the data for `eng` or `eng+deu`, if OCR can run. Given none, liteparse would download it."""
    if not find_spec("liteparse"):
        return None
    folders = [folder for pattern in _TESSDATA_FOLDERS for folder in glob.glob(pattern)]
    for folder in [os.environ.get("TESSDATA_PREFIX"), *folders]:
        if folder and all(Path(folder, f"{name}.traineddata").is_file() for name in language.split("+")):
            return folder
    return None


def with_ocr(document: Document, content: bytes, label: str, ocr: Ocr, only_page: int = 0) -> Document:
    """The document, with text in place of its scanned pages."""
    pages = [page.partition("\n")[2].removesuffix("\n\n") for page in document.own_pages()]
    digest = hashlib.sha256(content).hexdigest()
    unread = []
    for gap in document.unread:
        if not gap.is_scan or only_page not in (0, gap.page):
            unread.append(gap)
            continue
        try:
            with parsing(f"Page {gap.page} of {label}"):
                text = _page_by_ocr(content, gap.page, ocr, ocr.cache / f"{digest}-{ocr.language}-{gap.page}")
        except ToolError as error:
            unread.append(Unread(str(error), gap.page))
            continue
        if text is None:
            reason = f"Page {gap.page} of {label} is a scan that OCR had no time for. Ask again to go on."
            unread.append(gap._replace(reason=reason, is_waiting=True))
        elif not text:
            unread.append(gap._replace(reason=f"Page {gap.page} of {label} is a picture in which OCR found no text."))
        else:
            pages[gap.page - 1] = pages[gap.page - 1].replace(NOT_READ, f"(Read by OCR, which can err.)\n{text}")
    read = paged_document(document.title, document.page_label, pages, unread)
    return read._replace(is_illegible=document.is_illegible and len(unread) == len(document.unread))


def _page_by_ocr(content: bytes, number: int, ocr: Ocr, cached: Path) -> str | None:
    """None if there is no time left."""
    if cached.exists():
        return cached.read_text(encoding="utf-8")
    if not ocr.seconds_left:
        return None
    from liteparse import LiteParse

    parser = LiteParse(
        ocr_language=ocr.language,
        tessdata_path=ocr.tessdata,
        target_pages=str(number),
        max_pages=MAX_PDF_PAGES,
        dpi=_OCR_DPI,
        num_workers=1,
        quiet=True,
    )
    text: str = parser.parse(content).text.strip()
    ocr.cache.mkdir(0o700, parents=True, exist_ok=True)
    draft = cached.with_suffix(f".{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(cached)
    return text


def page_image(content: bytes, label: str, number: int) -> bytes | None:
    """A PNG or JPEG of the page. Without the extra, only that of a page which is one JPEG, as many scans are."""
    with suppress(ToolError), parsing(label):  # The page is named as unread in any case.
        return _rendered(content, label, number)
    return None


def _rendered(content: bytes, label: str, number: int) -> bytes | None:
    if find_spec("liteparse"):
        from liteparse import LiteParse

        parser = LiteParse(
            ocr_enabled=False,
            extract_screenshots=True,
            target_pages=str(number),
            max_pages=MAX_PDF_PAGES,
            dpi=_IMAGE_DPI,
            quiet=True,
        )
        return bytes(parser.parse(content).screenshots[0].image_bytes)
    page = open_pdf(content, label).pages[number - 1]
    if "/Resources" not in page or "/XObject" not in page["/Resources"]:
        return None
    pictures = [picture.get_object() for picture in page["/Resources"]["/XObject"].values()]
    if len(pictures) == 1 and "/DCTDecode" in pictures[0].get("/Filter", ""):
        return bytes(pictures[0].get_data())
    return None
