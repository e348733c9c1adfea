"""All of a file's text: a PDF with its scans read, and a message with its attachments. This runs in a worker."""

import time
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from roma_engine import Gap, ToolError
from roma_toolkits.archives import all_inside
from roma_toolkits.formats.document import Document, Unread
from roma_toolkits.formats.kinds.containers import ARCHIVES, CONTAINERS
from roma_toolkits.formats.pdfs.scans import Ocr, find_tessdata, with_ocr
from roma_toolkits.formats.text import check_legible
from roma_toolkits.isolated import time_limit
from roma_toolkits.paths import AllowedPath

OcrLanguage = Annotated[str, Field(pattern=r"^(\w+(\+\w+)*)?$")]

SCAN_ADVICE = "The operator can install roma-mcp[ocr] and Tesseract's data for `ocr_language`."
_SMALL_ARCHIVE_BYTES = 2_000_000  # A larger archive reads as its list of files alone.
_NAMED_CHARACTERS = 900


class Reader(NamedTuple):
    ocr_language: str
    """Empty for no OCR."""
    home: Path
    file_seconds: float = 0
    """For parsing one file. With 0, only the worker's limit holds."""
    ocr_deadline: float = 0

    def with_ocr_time(self, seconds: float) -> "Reader":
        return self._replace(ocr_deadline=time.time() + seconds)

    @property
    def tessdata(self) -> str | None:
        return find_tessdata(self.ocr_language) if self.ocr_language else None

    def read(self, file: AllowedPath, as_written: bool = False) -> Document:
        """A file in which nothing is legible is a ToolError."""
        document = self.read_even_scans(file, as_written)
        self.check_legible(document, file)
        return document

    def read_even_scans(self, file: AllowedPath, as_written: bool = False, only_page: int = 0) -> Document:
        """`only_page` keeps OCR to that page."""
        document = self._read_alone(file, as_written, only_page)
        if file.suffix in CONTAINERS:
            return self._with_members(document, file)
        return document

    def check_legible(self, document: Document, file: AllowedPath) -> None:
        if document.is_illegible and document.unread and (self.tessdata or not document.unread[0].is_scan):
            raise ToolError(f"No page of {file.name} was read. {document.unread[0].reason}")
        check_legible(document, file.name, SCAN_ADVICE)

    def _read_alone(self, file: AllowedPath, as_written: bool = False, only_page: int = 0) -> Document:
        with time_limit(self.file_seconds, file.name):
            document = file.document(as_written)
        if any(gap.is_scan for gap in document.unread) and (tessdata := self.tessdata):
            ocr = Ocr(self.ocr_language, tessdata, self.home / "ocr", self.ocr_deadline)
            document = with_ocr(document, file.content(), file.name, ocr, only_page)
            return document._replace(text=file.mask(document.text))
        return document

    def _with_members(self, document: Document, container: AllowedPath) -> Document:
        with time_limit(self.file_seconds, container.name):
            inside = all_inside(container)
        if container.suffix in ARCHIVES and sum(member.size() for member in inside) > _SMALL_ARCHIVE_BYTES:
            return document
        blocks = [document.text]
        unread = list(document.unread)
        for member in inside:
            try:
                inner = self._read_alone(member)
                self.check_legible(inner, member)
            except ToolError as error:
                inner = Document("", f"(Unread: {error})", unread=(Unread(str(error)),))
            blocks.append(f"[File {member.name}]\n{inner.text}")
            unread += [gap._replace(page=0) for gap in inner.unread]
        return document._replace(text="\n\n".join(blocks), unread=tuple(unread))


def unread_gap(name: str, reason: str, is_shown: bool = False) -> Gap:
    """A tool does not know its node, so the gap names the file instead.

    What `is_shown` as an image is a gap only until a model sees it.
    """
    return Gap(node_id="", goal=name, code="unseen" if is_shown else "unread", reason=reason)


def some_reasons(reasons: list[str]) -> str:
    """As many as fit in a footer."""
    shown = ""
    for count, reason in enumerate(reasons):
        if shown and len(shown) + len(reason) > _NAMED_CHARACTERS:
            return f"{shown}There are {len(reasons) - count:,} more, which files__items names."
        shown += f"{reason[:_NAMED_CHARACTERS]} "
    return shown.rstrip()
