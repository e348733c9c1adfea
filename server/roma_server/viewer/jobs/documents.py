"""Documents as trees of elements, pictures of pages, or rows. These run in a worker, since anyone may have made a file.

A tree keeps a document's structure, and the pictures that are inside the file. Its scripts, its styles and all that it
would fetch are left behind.
"""

import io
import math
import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from roma_server.viewer.markdown import DEEPEST, Element
from roma_toolkits.formats.delimited import split
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.parsing import ZIP_SIGNATURE, open_zip, parsing
from roma_toolkits.formats.pdfs import open_pdf
from roma_toolkits.formats.pdfs.scans import page_image

if TYPE_CHECKING:
    import anydoc

PAGES_AT_ONCE = 4
PICTURE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",  # As the source of an image, an SVG can run no script and fetch nothing.
}

_KEPT_TAGS = re.compile(r"p|h[1-6]|[uo]l|li|blockquote|pre|code|em|strong|s|su[bp]|[hb]r|table|thead|tbody|t[rhd]|a")
_TAGS_SHOWN_AS = {"b": "strong", "i": "em", "del": "s", "figcaption": "p", "tfoot": "tbody"}
_BLOCK_TAGS = ("div", "section", "article", "main", "header", "footer", "nav", "aside", "figure", "dl", "dt", "dd")
_UNSEEN_TAGS = ("head", "title", "script", "style", "template", "svg", "iframe", "object")
_STYLE_TAGS = {"bold": "strong", "italic": "em", "strike": "s", "code": "code"}
_LAYOUT_NOTE = "This is the document's content, without its own fonts and layout."

Preview = dict[str, Any]
Child = Element | str


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def _picture(source: str, description: str) -> Element:
    if source.startswith("data:image/"):
        return ["img", {"src": source, "alt": description}]
    return ["em", {}, f"(A picture that is not shown: {description or 'it has no description'})"]


def pdf_preview(content: bytes, name: str, first: int) -> Preview:
    shown: Preview = {"pages": []}
    with parsing(name):
        pages = open_pdf(content, name).pages
        for number in range(first, min(first + PAGES_AT_ONCE, len(pages) + 1)):
            page = {"number": number, "text": pages[number - 1].extract_text().encode(errors="replace").decode()}
            if image := page_image(content, name, number):
                page["image"] = data_url("image/png" if image.startswith(b"\x89PNG") else "image/jpeg", image)
            shown["pages"].append(page)
        shown["page_count"] = len(pages)
    if not find_spec("liteparse"):
        shown["note"] = "This is the text of its pages. To see the pages themselves, install roma-mcp[ocr]."
    return shown


# Tables


def delimited_preview(content: bytes, name: str) -> Preview:
    grid, _ = split(decode(content))
    return {"sheets": [_sheet(name, grid)]}


def workbook_preview(content: bytes, name: str) -> Preview:
    from python_calamine import CalamineWorkbook

    sheets = []
    with parsing(name):
        if content.startswith(ZIP_SIGNATURE):
            open_zip(content, name).close()
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for title in workbook.sheet_names:
            grid = [list(map(_workbook_cell, row)) for row in workbook.get_sheet_by_name(title).to_python()]
            sheets.append(_sheet(title, grid))
    return {"sheets": sheets}


def _workbook_cell(value: object) -> object:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _sheet(name: str, grid: Sequence[Sequence[Any]]) -> Preview:
    """The first row names the columns."""
    width = max(map(len, grid), default=0)
    padded = [[*row, *[""] * (width - len(row))] for row in grid]
    columns = [{"name": str(title)} for title in padded[0]] if padded else []
    return {"name": name, "columns": columns, "rows": padded[1:]}


# HTML


def html_preview(content: bytes, name: str) -> Preview:
    from lxml import html

    parser = html.HTMLParser(encoding="utf-8", huge_tree=True)  # A picture's data is one very long attribute.
    with parsing(name):
        root = html.document_fromstring(decode(content).encode(), parser)
    return {"rendered": _html_children(root, depth=0), "note": _LAYOUT_NOTE}


def _html_children(parent: Any, depth: int) -> list[Child]:
    children: list[Child] = [parent.text or ""]
    for child in parent:
        is_comment = not isinstance(child.tag, str)
        if not is_comment and child.tag not in _UNSEEN_TAGS:
            children += _html_element(child, depth + 1)
        children.append(child.tail or "")
    return [child for child in children if child]


def _html_element(element: Any, depth: int) -> list[Child]:
    """What stands for it: an element, or only its children."""
    if element.tag == "img":
        return [_picture(element.get("src", ""), element.get("alt", ""))]
    if depth > DEEPEST:
        return [str(element.text_content())]
    children = _html_children(element, depth)
    if element.tag in _BLOCK_TAGS:
        return [["div", {}, *children]]
    tag = _TAGS_SHOWN_AS.get(element.tag, element.tag)
    if not _KEPT_TAGS.fullmatch(tag):
        return children
    attributes = {name: value for name, value in element.items() if name in ("href", "start", "colspan", "rowspan")}
    return [[tag, attributes, *children]]


# Word, PowerPoint, OpenDocument, RTF and EPUB


def office_preview(content: bytes, name: str) -> Preview:
    import anydoc

    with parsing(name):
        if content.startswith(ZIP_SIGNATURE):
            open_zip(content, name).close()
        kind = anydoc.format_from_bytes(content) or anydoc.format_from_extension(PurePosixPath(name).suffix)
        document = anydoc.to_document(content, kind)
        return {"rendered": _OfficeTree(document).elements(), "note": _LAYOUT_NOTE}


class _OfficeTree:
    def __init__(self, document: "anydoc.Document") -> None:
        self._document = document
        self._note_numbers = {note.id: number for number, note in enumerate(document.notes, 1)}
        self._pictures = {
            asset.id: data_url(asset.media_type, asset.data)
            for asset in document.assets
            if asset.media_type in PICTURE_TYPES.values()
        }

    def elements(self) -> list[Element]:
        body = self._blocks(self._document.blocks)
        notes = [["li", {}, *self._blocks(note.blocks)] for note in self._document.notes]
        if notes:
            body += [["hr", {}], ["ol", {}, *notes]]
        return body

    def _blocks(self, blocks: Iterable["anydoc.Block"] | None) -> list[Element]:
        return [self._block(block) for block in blocks or ()]

    def _block(self, block: "anydoc.Block") -> Element:
        if block.table:
            return self._table(block.table)
        if block.list:
            items = [["li", {}, *self._blocks(item.blocks)] for item in block.list.items]
            if block.list.marker == "bullet":
                return ["ul", {}, *items]
            return ["ol", {"start": block.list.start}, *items]
        match block.kind:
            case "heading":
                return [f"h{block.level}", {}, *self._inlines(block.content)]
            case "block_quote":
                return ["blockquote", {}, *self._blocks(block.blocks)]
            case "code_block" | "math":
                return ["pre", {}, block.text or ""]
            case "rule":
                return ["hr", {}]
            case _:
                return ["p", {}, *self._inlines(block.content)]

    def _table(self, table: "anydoc.Table") -> Element:
        rows: list[Element] = []
        for index, slots in enumerate(table.grid):
            tag = "th" if index < table.header_rows else "td"
            row: Element = ["tr", {}]
            for cell in filter(None, (slot.cell for slot in slots)):
                row.append([tag, {"colspan": cell.col_span, "rowspan": cell.row_span}, *self._blocks(cell.blocks)])
            rows.append(row)
        return ["table", {}, ["tbody", {}, *rows]]

    def _inlines(self, inlines: Iterable["anydoc.Inline"] | None) -> list[Child]:
        return [self._inline(inline) for inline in inlines or ()]

    def _inline(self, inline: "anydoc.Inline") -> Child:
        if inline.target:
            return ["a", {"href": inline.target.value}, *self._inlines(inline.content)]
        if inline.source:
            asset_id = inline.source.asset_id
            source = "" if asset_id is None else self._pictures.get(asset_id, "")
            return _picture(source, inline.alt or "")
        if inline.note_id:
            return ["sup", {}, str(self._note_numbers.get(inline.note_id, "?"))]
        if inline.kind == "line_break":
            return ["br", {}]
        if inline.kind == "checkbox":
            return "☑ " if inline.checked else "☐ "
        styled: Child = inline.text or ""
        for style, tag in _STYLE_TAGS.items():
            if inline.style and getattr(inline.style, style):
                styled = [tag, {}, styled]
        return styled
