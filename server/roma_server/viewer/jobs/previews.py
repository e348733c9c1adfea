"""A file in a form that the page can show without running or fetching anything that is in it."""

from collections.abc import Callable
from pathlib import PurePosixPath

from anyio import to_thread

from roma_engine import ToolError
from roma_engine.text.strings import shorten
from roma_server.contract.results import Json
from roma_server.viewer.jobs import documents
from roma_server.viewer.jobs.documents import PICTURE_TYPES, data_url
from roma_server.viewer.jobs.rows import MOST_ROWS, shown_cell
from roma_server.viewer.markdown import elements
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.kinds import office
from roma_toolkits.formats.sheets.workbooks import WORKBOOKS
from roma_toolkits.isolated import isolated

LONGEST_TEXT = 200_000  # Characters.
LONGEST_PATCH = 2_000_000  # Bytes.
LARGEST_SHOWN = 30_000_000  # Bytes of a picture, a recording or a document.
READING_SECONDS = 60

_SOUND_TYPES = {".mp3": "audio/mpeg", ".wav": "audio/wav"}
_HTML = (".html", ".htm")
_READERS: dict[str, Callable[[bytes, str], Json]] = {
    **dict.fromkeys(office.SUFFIXES, documents.office_preview),
    **dict.fromkeys(WORKBOOKS, documents.workbook_preview),
    **dict.fromkeys((".csv", ".tsv"), documents.delimited_preview),
    **dict.fromkeys(_HTML, documents.html_preview),
}


async def preview(content: bytes, name: str, page: int) -> Json:
    """It has `bytes`, perhaps a `note`, and one of `image`, `sound`, `pages`, `rendered`, `sheets`, `patch` or `text`.

    What is `rendered` from markup has that as `text` too. `page` is where a PDF's `pages` begin.
    """
    try:
        shown = await _preview(content, name, page)
    except ToolError as error:
        shown = {"note": str(error)}
    return {"bytes": len(content), **shown}


async def _preview(content: bytes, name: str, page: int) -> Json:
    suffix = PurePosixPath(name).suffix.lower()
    if not content:
        return {"note": "This file is empty."}
    if suffix in (".patch", ".diff"):
        return patch_preview(content)
    if suffix not in (*PICTURE_TYPES, *_SOUND_TYPES, *_READERS, ".pdf"):
        return await to_thread.run_sync(_text_preview, content, suffix)
    if len(content) > LARGEST_SHOWN:
        return {"note": f"This file is over {LARGEST_SHOWN // 10**6} MB, which is too large to show. Download it."}
    if suffix in PICTURE_TYPES:
        return {"image": data_url(PICTURE_TYPES[suffix], content)}
    if suffix in _SOUND_TYPES:
        return {"sound": data_url(_SOUND_TYPES[suffix], content)}
    if suffix == ".pdf":
        return await isolated(documents.pdf_preview, content, name, page, seconds=READING_SECONDS)
    shown = await isolated(_READERS[suffix], content, name, seconds=READING_SECONDS)
    if suffix in _HTML:
        shown["text"] = shorten(await to_thread.run_sync(decode, content), LONGEST_TEXT)
    for sheet in shown.get("sheets", ()):
        sheet["omitted"] = max(len(sheet["rows"]) - MOST_ROWS, 0)
        sheet["rows"] = [list(map(shown_cell, row)) for row in sheet["rows"][:MOST_ROWS]]
    return shown


def patch_preview(content: bytes) -> Json:
    if len(content) <= LONGEST_PATCH:
        return {"patch": content.decode(errors="backslashreplace")}
    whole_lines = content[:LONGEST_PATCH].rpartition(b"\n")[0]
    note = f"Only the first {LONGEST_PATCH // 10**6} MB of this patch are shown. Download it to see all of it."
    return {"patch": whole_lines.decode(errors="backslashreplace"), "note": note}


def _text_preview(content: bytes, suffix: str) -> Json:
    try:
        text = decode(content)
    except ToolError:
        return {"note": "This is not a text file."}
    start = shorten(text, LONGEST_TEXT)
    shown: Json = {"text": start}
    if suffix in (".md", ".markdown"):
        shown["rendered"] = elements(start)
    if start != text:
        shown["note"] = f"Only the first {LONGEST_TEXT:,} characters are shown. Download it to see all of it."
    return shown
