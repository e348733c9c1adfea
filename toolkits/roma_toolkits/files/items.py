"""Files as the items of a for_each: whole, or by page, row or chunk. The listing runs in a worker process."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from roma_engine import Gap, Item, ToolError, ToolResult
from roma_toolkits.archives import Member, members, unpacked
from roma_toolkits.data.kinds import NoTable
from roma_toolkits.data.rows import read_rows
from roma_toolkits.files.reader import Reader, unread_gap
from roma_toolkits.files.reading import OCR_SECONDS_SHARE, numbered
from roma_toolkits.files.selection import natural_order, select
from roma_toolkits.formats.document import Document
from roma_toolkits.formats.images import check_image
from roma_toolkits.formats.notes import note_line
from roma_toolkits.formats.text import IMAGES, pages
from roma_toolkits.isolated import isolated, time_limit
from roma_toolkits.paths import AllowedPath, PathGuard, Skipped

CHUNK_CHARACTERS = 8_000
MAX_ITEMS = 100_000
MAX_CHARACTERS = 100_000_000
MAX_BYTES = 5_000_000_000

_MAX_CRASHES = 10  # The listing starts again after each.
_NAMES_SHOWN = 5
_NOTES_SHOWN = 10

Unit = Literal["file", "page", "row", "chunk"]


@dataclass(frozen=True)
class Request:
    path: str
    by: Unit
    size: int
    line_numbers: bool
    seconds: float
    as_written: bool = False
    """Whether HTML keeps its markup even without line numbers."""
    crashed: tuple[str, ...] = ()
    """The files that ended a worker, and are not tried again."""


@dataclass
class _Listing:
    items: list[Item] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    characters: int = 0


async def list_in_worker(guard: PathGuard, reader: Reader, request: Request) -> ToolResult:
    """A file that crashes its parser costs only its own items."""
    deadline = time.monotonic() + request.seconds
    with TemporaryDirectory(prefix="roma-items-") as folder:
        current = Path(folder, "current")
        while True:
            current.write_bytes(b"")
            try:
                return await isolated(list_items, guard, reader, request, current, seconds=request.seconds)
            except ToolError:
                name = os.fsdecode(current.read_bytes())
                seconds_left = deadline - time.monotonic()
                if not name or seconds_left <= 0 or len(request.crashed) >= _MAX_CRASHES:
                    raise
                request = replace(request, crashed=(*request.crashed, name), seconds=seconds_left)


def list_items(guard: PathGuard, reader: Reader, request: Request, current: Path = Path(os.devnull)) -> ToolResult:
    """While a file is being read, `current` holds its name."""
    skipped = Skipped()
    reader = reader.with_ocr_time(request.seconds * OCR_SECONDS_SHARE)
    files = list(unpacked(select(guard, request.path, skipped), attachments=request.by == "row"))
    files.sort(key=lambda file: natural_order(file.name))
    _check_limit(len(files), MAX_ITEMS, "files")
    _check_limit(sum(file.size() for file in files), MAX_BYTES, "bytes")

    listing = _Listing()
    for file in files:
        current.write_bytes(os.fsencode(file.name))
        items = _items_or_error(file, reader, request, listing)
        current.write_bytes(b"")
        for item in items:
            listing.items.append(item)
            listing.characters += len(item.content or "")
        _check_limit(len(listing.items), MAX_ITEMS, "items")
        _check_limit(listing.characters, MAX_CHARACTERS, "characters")
    for folder in skipped.closed_folders:
        listing.gaps.append(unread_gap(folder, f"The folder {folder} cannot be opened."))
    return ToolResult(
        text=_summary(listing, request.by, len(files), skipped),
        items=listing.items,
        data=[item.value for item in listing.items],
        gaps=listing.gaps,
    )


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ToolError(f"That is over the limit of {limit:,} {unit} for one listing. Narrow the path or the glob.")


def _items_or_error(file: AllowedPath, reader: Reader, request: Request, listing: _Listing) -> list[Item]:
    if file.name in request.crashed:
        return [_item(file, error=f"{file.name} crashes its parser. Save it again, or split it.")]
    try:
        if file.suffix in IMAGES and request.by != "row":
            return [_image(file)]
        if request.by != "row":
            document = reader.read(file, as_written=request.as_written or request.line_numbers)
            return list(_texts(file, document, request, listing))
        with time_limit(reader.file_seconds, file.name):
            return list(_rows(file, listing))
    except ToolError as error:
        return [_item(file, error=str(error))]


def _item(file: AllowedPath, fragment: str = "", error: str = "", **fields: Any) -> Item:
    name = f"{file.name}#{fragment}" if fragment else file.name
    return Item(name=name, value=name, fields={"path": file.name, "file": file.base_name, **fields}, error=error)


def _image(file: AllowedPath) -> Item:
    """The digest is how a refresh knows whether it has changed."""
    if isinstance(file, Member) or not file.in_workspace:
        raise ToolError(f"{file.name} is an image. To have a model look at it, give it or its folder in `files`.")
    content = file.content()
    check_image(file.name, content)
    item = _item(file)
    item.image = file.name
    item.content = f"The attached image ({sha256(content).hexdigest()[:12]})."
    return item


def _texts(file: AllowedPath, document: Document, request: Request, listing: _Listing) -> Iterator[Item]:
    """A page that is unread is an item with an error. Any other unread part is a gap, and is marked in the text."""
    has_own_pages = request.by == "page" and bool(document.page_lines)
    if has_own_pages:
        parts = document.own_pages()
    elif request.by == "page":
        parts = pages(document.text)
    elif request.by == "chunk":
        parts = chunks(document.text, request.size)
    else:
        parts = [document.text]

    unread_pages = {gap.page for gap in document.unread}
    page_errors = {}
    for gap in document.unread:
        if has_own_pages and gap.page:
            page_errors[gap.page] = gap.reason
        else:
            listing.gaps.append(unread_gap(file.name, gap.reason))
    line = 1
    for number, part in enumerate(parts, 1):
        if request.by == "file":
            item = _item(file)
        else:
            item = _item(file, f"{request.by}={number}", start_line=line)
            item.fields[request.by] = number
        if document.page_lines:
            item.fields["page_count"] = len(document.page_lines)
        if request.by == "chunk" and document.page_lines:
            item.fields["page"] = document.page_of(line)
        if not has_own_pages:
            last_page = document.page_of(line + part.rstrip("\n").count("\n"))
            item.is_partial = any(document.page_of(line) <= page <= last_page or not page for page in unread_pages)
        if number in page_errors:
            item.error = page_errors[number]
        else:
            item.content = numbered(part, line) if request.line_numbers else part
        line += part.count("\n")
        yield item


def chunks(text: str, size: int) -> list[str]:
    """Cut after a paragraph, else a line, else a sentence or a word. Joined, the chunks give the text back."""
    parts = []
    start = 0
    while len(text) - start > size:
        end = _chunk_end(text, start, size)
        parts.append(text[start:end])
        start = end
    parts.append(text[start:])
    return parts


def _chunk_end(text: str, start: int, size: int) -> int:
    middle = start + size // 2
    for separator, earliest in (("\n\n", middle), ("\n", start + 1), (". ", middle), (" ", middle)):
        position = text.rfind(separator, earliest, start + size)
        if position >= 0:
            return position + len(separator)
    return start + size


def _rows(file: AllowedPath, listing: _Listing) -> Iterator[Item]:
    try:
        tables = read_rows(file, MAX_ITEMS)
    except NoTable:
        if file.suffix != ".eml" or not members(file):
            raise
        listing.notes.append(f"{file.name} has no table of its own, so only its attachments are listed")
        return
    for table in tables:
        label = f"{file.name} ({table.title})" if len(tables) > 1 else file.name
        listing.notes += [f"{label}: {note}" for note in table.notes]
        if not table.records:
            listing.notes.append(f"{label} has a header and no rows")
        for number, (record, cells) in enumerate(zip(table.records, table.cells, strict=True), 1):
            if len(tables) > 1:
                item = _item(file, f"sheet={table.title}&row={number}", sheet=table.title, row=number)
            else:
                item = _item(file, f"row={number}", row=number)
            item.value = record
            item.content = json.dumps(cells, ensure_ascii=False, separators=(",", ":"))
            yield item


def _summary(listing: _Listing, by: Unit, file_count: int, skipped: Skipped) -> str:
    names = [item.name for item in listing.items]
    lines = [
        f"Items: {len(names):,}, by {by}. Files: {file_count:,}. Characters: {listing.characters:,}.",
        f"First: {_some(names)}",
    ]
    errors = [item.error for item in listing.items if item.error]
    if errors:
        lines.append(f"Listed with an error, as they cannot be read ({len(errors):,}): {_some(errors, ' ')}")
    if listing.gaps:
        lines.append(f"Unread parts ({len(listing.gaps):,}): {_some([gap.reason for gap in listing.gaps], ' ')}")
    if skipped.hidden:
        lines.append(
            f"Skipped as hidden, lock files or node_modules ({len(skipped.hidden):,}): {_some(skipped.hidden)}"
        )
    if skipped.ignored:
        lines.append(f"Skipped as ignored by git ({len(skipped.ignored):,}): {_some(skipped.ignored)}")
    if skipped.links:
        lines.append(
            f"Skipped as links that are broken or lead outside ({len(skipped.links):,}): {_some(skipped.links)}"
        )
    lines += map(note_line, listing.notes[:_NOTES_SHOWN])
    if len(listing.notes) > _NOTES_SHOWN:
        lines.append(note_line(f"There are {len(listing.notes) - _NOTES_SHOWN:,} more notes on these files"))
    return "\n".join(lines)


def _some(texts: list[str], separator: str = ", ") -> str:
    shown = separator.join(texts[:_NAMES_SHOWN]) or "(none)"
    return f"{shown} …" if len(texts) > _NAMES_SHOWN else shown
