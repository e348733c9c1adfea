"""Markdown read into blocks. HTML in it stays text, and images come only from the workspace."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from docx.image.image import Image
from markdown_it.tree import SyntaxTreeNode as Node

from roma_engine import ToolError
from roma_toolkits.paths import MAX_FILE_BYTES, PathGuard
from roma_toolkits.report.documents.blocks import (
    Alignment,
    Block,
    Code,
    Column,
    Document,
    Draft,
    Heading,
    Listing,
    Paragraph,
    Picture,
    Quote,
    Rule,
    Span,
    Table,
    plain,
)
from roma_toolkits.report.documents.parser import parse
from roma_toolkits.report.documents.references import References, address_span, can_be_followed
from roma_toolkits.report.languages import EAST_ASIAN, display_width, language_of
from roma_toolkits.report.output import printable

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif")
_REFERENCES = {"ja": "参考文献", "ko": "참고 문헌", "zh": "参考文献", "": "References"}
_LIST_HEADING = re.compile(
    r"r[eé]f[eéê]r[eéê]n|sources?\b|citation|cited|bibliogra|notes\b|litera|quellen|fuentes|font[ei]|bronnen"
    r"|источник|литератур|参考|出典|引用|来源|참고|출처",
    re.IGNORECASE,
)
_PICTURE_CHARACTERS = 30  # The room that a picture asks for in a table.
_STYLES = {"strong": "bold", "em": "italic", "s": "strike"}
_MARKS = re.compile(r"(?<![A-Za-z0-9_\])])((?:\[[1-9]\d{0,2}\])+)")
_BARE_ADDRESS = re.compile(rf"(https?://(?:[^\s<>()\"{EAST_ASIAN}]|\([^\s<>()]*\))+(?<![.,;:!?'\]]))")
_UNBROKEN = re.compile(rf"[{EAST_ASIAN}]{{1,5}}|[^\s{EAST_ASIAN}]+")  # Those languages break a line almost anywhere.
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_FIGURE = re.compile(r"[-+−(~≈<>]?[$€£¥]? ?[-−]?\d[\d,.' ]*(%|[kKmMB]|bn|x|×| ?[$€£¥])?\)?|[-–—]|n/a|")

Piece = Span | Picture


def read_markdown(draft: Draft) -> Document:
    return _Reader(draft).read(parse(draft.markdown))


class _Reader:
    def __init__(self, draft: Draft) -> None:
        self._guard = PathGuard(draft.workspace)
        self._name = Path(draft.name)
        self._language = language_of(draft.markdown)
        self._citable = draft.citable
        self._references = References(draft.listed)
        self._footnotes: dict[str, list[Span]] = {}
        self._unknown_marks: dict[str, None] = {}
        self._missing_images: list[str] = []
        self._image_bytes = 0
        self._gathers_links = True

    def read(self, root: Node) -> Document:
        for node in root.walk():
            if node.type == "footnote_reference":
                self._footnotes[node.meta["label"]] = self._footnote(node)
        # With its own numbered list, a document needs no second one made of that list's links.
        has_own_list = not self._references.entries and _has_own_list(root)
        if has_own_list:
            self._citable = ()
        self._gathers_links = not has_own_list
        blocks = self._blocks(root)
        for spans in self._footnotes.values():  # One that nothing cites is still the author's text.
            self._references.add_footnote(spans)

        title = _promote_title(blocks) or self._name.stem
        if self._references.entries and not (blocks and isinstance(blocks[-1], Heading) and blocks[-1].level):
            blocks.append(Heading(1, [Span(_REFERENCES[self._language])]))
        unknown = [mark for mark in self._unknown_marks if "^" in mark or not has_own_list]
        entries = self._references.entries
        return Document(printable(title), self._language, blocks, entries, unknown, self._missing_images)

    def _blocks(self, parent: Node) -> list[Block]:
        return [block for node in parent.children for block in self._block(node)]

    def _block(self, node: Node) -> list[Block]:
        match node.type:
            case "heading":
                pieces = self._pieces(node, Span())
                heading = Heading(int(node.tag[1]), [piece for piece in pieces if isinstance(piece, Span)])
                return [heading, *(piece for piece in pieces if isinstance(piece, Picture))]
            case "paragraph":
                return _paragraphs(self._pieces(node, Span()))
            case "fence" | "code_block":
                return [Code(printable(node.content.rstrip("\n").expandtabs(4)))]
            case "blockquote":
                return [Quote(self._blocks(node))]
            case "bullet_list":
                return [Listing(None, [self._blocks(item) for item in node.children])]
            case "ordered_list":
                return [Listing(int(node.attrs.get("start", 1)), [self._blocks(item) for item in node.children])]
            case "table":
                return [self._table(node)]
            case "hr":
                return [Rule()]
        return []  # A footnote's definition, which has been read already.

    def _table(self, node: Node) -> Table:
        lines = [line for section in node.children for line in section.children]
        rows = [[self._cell(cell) for cell in line.children] for line in lines]
        columns = []
        for index, header in enumerate(lines[0].children):
            alignment = str(header.attrs.get("style", "")).removeprefix("text-align:")
            columns.append(_column([row[index] for row in rows], alignment))
        return Table(columns, rows)

    def _cell(self, node: Node) -> list[Block]:
        """A cell has no other way to break a line than <br>."""
        pieces = self._pieces(node, Span())
        for index, piece in enumerate(pieces):
            if isinstance(piece, Span) and not piece.code:
                pieces[index] = replace(piece, text=_LINE_BREAK.sub("\n", piece.text))
        return _paragraphs(pieces)

    def _footnote(self, definition: Node) -> list[Span]:
        """A footnote as one line, in which each link shows its address."""
        spans = []
        for node in definition.walk():
            if node.type in ("text", "code_inline", "fence", "code_block"):
                is_italic = node.parent is not None and node.parent.type == "em"
                spans += _linked(node.content, Span(italic=is_italic))
            elif node.type in ("softbreak", "hardbreak", "paragraph") and spans:
                spans.append(Span(" "))
            parent = node.parent
            if parent and parent.type == "link" and not node.next_sibling and parent.markup != "autolink":
                spans += [Span(", "), address_span(str(parent.attrs["href"]))]
        if re.fullmatch(r"(workspace|file):\S+", plain(spans)):
            return [address_span(plain(spans))]
        return spans

    def _pieces(self, parent: Node, style: Span) -> list[Piece]:
        pieces: list[Piece] = []
        for node in parent.children:
            for piece in self._inline(node, style):
                _append(pieces, piece)
        return pieces

    def _inline(self, node: Node, style: Span) -> Sequence[Piece]:
        match node.type:
            case "text":
                return self._text(node.content, style)
            case "code_inline":
                return [replace(style, text=printable(node.content), code=True)]
            case "softbreak" | "hardbreak":  # Models break lines only where they mean to, as in an address or a poem.
                return [Span("\n")]
            case "strong" | "em" | "s":
                return self._pieces(node, replace(style, **{_STYLES[node.type]: True}))  # type: ignore[arg-type]
            case "link":
                return self._link(node, style)
            case "image":
                return [self._image(node)]
            case "footnote_ref":
                return [self._footnote_mark(node.meta["label"])]
        return self._pieces(node, style)

    def _text(self, text: str, style: Span) -> list[Span]:
        spans = []
        for index, part in enumerate(_MARKS.split(text)):
            if index % 2 == 0:
                spans += _linked(part, style)
                continue
            for number in map(int, re.findall(r"\d+", part)):
                if number <= len(self._citable):
                    source = self._citable[number - 1]
                    spans.append(_mark(self._references.add_address(source.title, source.uri)))
                else:
                    self._unknown_marks[f"[{number}]"] = None
                    spans.append(replace(style, text=f"[{number}]"))
        return spans

    def _footnote_mark(self, label: str) -> Span:
        if label in self._footnotes:
            return _mark(self._references.add_footnote(self._footnotes[label]))
        self._unknown_marks[f"[^{label}]"] = None
        return Span(printable(f"[^{label}]"))

    def _link(self, node: Node, style: Span) -> list[Piece]:
        address = str(node.attrs["href"])
        pieces = self._pieces(node, replace(style, link=address if can_be_followed(address) else ""))
        text = plain([piece for piece in pieces if isinstance(piece, Span)])
        shows_address = unquote(text) == unquote(address) or text == address_span(address).text
        is_a_source = bool(address) and not address.lower().startswith(("#", "mailto:", "data:"))
        if shows_address or not is_a_source or not self._gathers_links:
            return pieces
        title = str(node.attrs.get("title", ""))
        if re.fullmatch(r"\[?\d{0,3}\]?", text):  # The author's own number gives way to the list's.
            pictures = [piece for piece in pieces if isinstance(piece, Picture)]
            return [*pictures, _mark(self._references.add_address(title, address))]
        return [*pieces, _mark(self._references.add_address(title or text, address))]

    def _image(self, node: Node) -> Piece:
        address = unquote(str(node.attrs["src"]))
        caption = printable("".join(inner.content for inner in node.walk() if inner.type in ("text", "code_inline")))
        try:
            return self._picture(address, caption)
        except ToolError as error:
            reason = str(error).rstrip(".")
            self._missing_images.append(f"The image {printable(address[:200])} cannot be shown. {reason}")
            return Span(f"[Missing image: {caption or printable(address[:200])}]", italic=True)

    def _picture(self, address: str, caption: str) -> Picture:
        name = address.removeprefix("workspace:")
        try:
            beside = self._name.parent / name
            file = self._guard.find(str(beside) if (self._guard.workspace / beside).exists() else name)
        except (ToolError, OSError):
            raise ToolError("It is not a file in the workspace, and nothing is fetched. Make it first.") from None
        content = file.content()
        self._image_bytes += len(content)
        if self._image_bytes > MAX_FILE_BYTES:
            raise ToolError(f"A document's images can have {MAX_FILE_BYTES // 10**6} MB in all.")
        try:
            image = Image.from_blob(content)
            picture = Picture(content, image.content_type, caption, image.width.pt, image.height.pt)
        except Exception:  # A damaged header fails in many ways.
            picture = None
        if not picture or picture.media_type not in _IMAGE_TYPES or not (picture.width and picture.height):
            raise ToolError("It is not a PNG, JPEG or GIF image. Draw a chart as .png.")
        return picture


def _mark(number: int) -> Span:
    return Span(str(number), reference=number)


def _append(pieces: list[Piece], piece: Piece) -> None:
    """A reference's number follows its word with no space, and another number after a comma."""
    last = pieces[-1] if pieces else None
    if isinstance(piece, Span) and piece.reference and isinstance(last, Span):
        if not last.reference and not last.text.rstrip()[-1:].isdigit():  # After a digit it would read as a power.
            pieces[-1] = replace(last, text=last.text.rstrip(" "))
            if not last.text.strip(" "):
                pieces.pop()
        last = pieces[-1] if pieces else None
        if isinstance(last, Span) and last.reference:
            if last.reference == piece.reference:
                return
            piece = replace(piece, text=f",{piece.reference}")
    pieces.append(piece)


def _linked(text: str, style: Span) -> list[Span]:
    """The text, with each address in it as a link."""
    spans = []
    for index, part in enumerate(_BARE_ADDRESS.split(printable(text))):
        if part:
            link = part if index % 2 else ""
            spans.append(replace(style, text=part, link=style.link or link))
    return spans


def _paragraphs(pieces: list[Piece]) -> list[Block]:
    """A picture stands by itself, so it parts the text around it."""
    blocks: list[Block] = []
    for piece in pieces:
        if isinstance(piece, Picture):
            blocks.append(piece)
        elif blocks and isinstance(blocks[-1], Paragraph):
            blocks[-1].spans.append(piece)
        elif piece.text.strip():
            blocks.append(Paragraph([piece]))
    return blocks


def _column(cells: list[list[Block]], alignment: str) -> Column:
    """Figures are aligned to the right, unless the author says otherwise."""
    texts = []
    for cell in cells:
        parts = [plain(block.spans) if isinstance(block, Paragraph) else "x" * _PICTURE_CHARACTERS for block in cell]
        texts.append("\n".join(parts))
    if not alignment:
        has_figures = any(texts[1:]) and all(_FIGURE.fullmatch(text) for text in texts[1:])
        alignment = "right" if has_figures else "left"
    everything = "\n".join(texts)
    words = _UNBROKEN.findall(everything)
    longest_word = max(map(display_width, words), default=0)
    return Column(cast(Alignment, alignment), longest_word, max(map(display_width, everything.split("\n"))))


def _promote_title(blocks: list[Block]) -> str:
    """A first heading that outranks all others is the title. The highest of the rest become level 1."""
    headings = [block for block in blocks if isinstance(block, Heading)]
    title = ""
    if headings and headings[0] is blocks[0]:
        first, *others = headings
        if all(other.level > first.level for other in others):
            first.level = 0
            title = plain(first.spans)
            headings = others
    highest = min((heading.level for heading in headings), default=1)
    for heading in headings:
        heading.level -= highest - 1
    return title


def _as_written(block: Node) -> str:
    return " ".join(node.content for node in block.walk() if node.type == "inline")


def _has_own_list(root: Node) -> bool:
    """Whether the text has marks such as [1], and ends with a list that is numbered to match."""
    texts = [node.content for node in root.walk() if node.type == "text"]
    blocks = [node for node in root.children if node.type != "footnote_reference"]
    if not blocks or not any(_MARKS.search(text) for text in texts):
        return False
    last = blocks[-1]
    if last.type == "ordered_list":  # Many a report ends with numbered recommendations instead.
        if len(blocks) < 2 or blocks[-2].type != "heading":
            return False
        is_so_named = _LIST_HEADING.search(_as_written(blocks[-2]))
        return bool(is_so_named) or all(_BARE_ADDRESS.search(_as_written(item)) for item in last.children)
    starts = [node.content for node in last.walk() if node.type == "inline"]
    return bool(starts) and all(_MARKS.match(start) for start in starts)
