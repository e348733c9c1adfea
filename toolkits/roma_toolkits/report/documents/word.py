"""Blocks as a Word file that uses real styles, lists and fields, so that it can be edited further."""

import io
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import docx
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml.ns import qn
from docx.shared import Pt
from docx.text.paragraph import Paragraph

from roma_toolkits.report.documents import blocks
from roma_toolkits.report.documents.blocks import MARGIN_POINTS, PAPER_POINTS, Block, Document, Span
from roma_toolkits.report.documents.layout import lay_out_table, picture_width
from roma_toolkits.report.documents.word_styles import INDENT, add_numbering, element, set_language, set_styles
from roma_toolkits.report.output import Output, Paper

_ALIGNMENTS = {"left": None, "center": WD_ALIGN_PARAGRAPH.CENTER, "right": WD_ALIGN_PARAGRAPH.RIGHT}
_MAX_PROPERTY_CHARACTERS = 255
_DEEPEST_LIST = 8


class _Frame(NamedTuple):
    """Where blocks are being added, and how their paragraphs look."""

    container: Any
    width: float
    style: str = "Normal"
    indent: float = 0
    list_depth: int = 0
    alignment: str = "left"
    font_size: float | None = None


def write(document: Document, paper: Paper) -> Output:
    writer = _Writer(document.title, document.language, paper)
    writer.add_blocks(document.blocks, writer.body)
    writer.add_references(document.references)
    file = io.BytesIO()
    writer.file.save(file)
    return Output(file.getvalue())


class _Writer:
    def __init__(self, title: str, language: str, paper: Paper) -> None:
        self.file: Any = docx.Document()
        width, height = PAPER_POINTS[paper]
        self.body = _Frame(self.file, width - 2 * MARGIN_POINTS)
        self._body_end = self.file.element.body.sectPr
        self._links: dict[str, str] = {}
        """Each address, with the id of its relationship."""
        set_styles(self.file)
        if language:
            set_language(self.file, language)

        properties = self.file.core_properties
        properties.title = title[:_MAX_PROPERTY_CHARACTERS]
        properties.author = properties.comments = ""
        properties.created = properties.modified = datetime.now(UTC)

        section = self.file.sections[0]
        section.page_width = Pt(width)
        section.page_height = Pt(height)
        section.left_margin = section.right_margin = section.top_margin = section.bottom_margin = Pt(MARGIN_POINTS)
        footer = section.footer.paragraphs[0]
        footer.alignment = WD_ALIGN_PARAGRAPH.RIGHT
        _add_field(footer, "PAGE")
        footer.add_run(" / ")
        _add_field(footer, "NUMPAGES")

    def add_blocks(self, content: Sequence[Block], frame: _Frame) -> None:
        for block in content:
            match block:
                case blocks.Heading(level, spans):
                    self._add_paragraph(spans, frame._replace(style=f"Heading{level}" if level else "Title"))
                case blocks.Paragraph(spans):
                    self._add_paragraph(spans, frame)
                case blocks.Code(text):
                    self._add_paragraph([Span(text)], frame._replace(style="Code"))
                case blocks.Quote(inner):
                    self.add_blocks(inner, frame._replace(style="Quote", indent=frame.indent + INDENT))
                case blocks.Listing():
                    self._add_list(block, frame)
                case blocks.Table():
                    self._add_table(block, frame)
                case blocks.Picture():
                    self._add_picture(block, frame)
                case blocks.Rule():
                    self._add_paragraph([], frame._replace(style="Rule"))

    def add_references(self, entries: list[list[Span]]) -> None:
        numbering = add_numbering(self.file, start=1, depth=0, indent=INDENT)
        for number, spans in enumerate(entries, 1):
            paragraph = self._add_paragraph(spans, self.body._replace(style="Bibliography"))
            _number(paragraph, numbering, depth=0)
            paragraph._p.insert(1, element("bookmarkStart", id=number, name=f"reference{number}"))
            paragraph._p.append(element("bookmarkEnd", id=number))

    def _add_paragraph(self, spans: Sequence[Span], frame: _Frame) -> Any:
        if frame.container is self.file:  # python-docx would search the whole body for its end, each time.
            paragraph: Any = Paragraph(element("p"), self.file)
            self._body_end.addprevious(paragraph._p)
        else:
            paragraph = frame.container.add_paragraph()
        self._last_paragraph = paragraph
        paragraph._p.style = frame.style  # By id. Setting it by name searches every style, each time.
        if frame.indent:
            paragraph.paragraph_format.left_indent = Pt(frame.indent)
        paragraph.alignment = _ALIGNMENTS[frame.alignment]
        for span in spans:
            self._add_span(paragraph, span, frame.font_size)
        return paragraph

    def _add_span(self, paragraph: Any, span: Span, font_size: float | None) -> None:
        run = paragraph.add_run(span.text)
        for name in ("bold", "italic", "strike"):
            if getattr(span, name):
                setattr(run.font, name, True)
        if font_size:
            run.font.size = Pt(font_size)
        if span.code:
            run._r.style = "InlineCode"
        if span.reference:
            run._r.style = "ReferenceMark"
            link = element("hyperlink", anchor=f"reference{span.reference}")
        elif span.link:
            run._r.style = "Hyperlink"
            link = element("hyperlink")
            link.set(qn("r:id"), self._link_id(span.link))
        else:
            return
        link.append(run._r)
        paragraph._p.append(link)

    def _link_id(self, address: str) -> str:
        if address not in self._links:
            link_id = f"link{len(self._links)}"
            self.file.part.rels.add_relationship(RELATIONSHIP_TYPE.HYPERLINK, address, link_id, is_external=True)
            self._links[address] = link_id
        return self._links[address]

    def _add_list(self, listing: blocks.Listing, frame: _Frame) -> None:
        depth = min(frame.list_depth, _DEEPEST_LIST)
        inner = frame._replace(style="ListParagraph", indent=frame.indent + INDENT, list_depth=depth + 1)
        numbering = add_numbering(self.file, listing.start, depth, inner.indent)
        for item in listing.items:
            rest = item
            spans = []
            if item and isinstance(item[0], blocks.Paragraph):
                spans = item[0].spans
                rest = item[1:]
            paragraph = self._add_paragraph(spans, inner._replace(indent=0))  # The numbering sets the indent.
            _number(paragraph, numbering, depth)
            self.add_blocks(rest, inner)
        if not frame.list_depth:
            self._last_paragraph.paragraph_format.space_after = Pt(8)

    def _add_table(self, source: blocks.Table, frame: _Frame) -> None:
        layout = lay_out_table(source, frame.width - frame.indent)
        table = self.file.add_table(rows=0, cols=len(source.columns), style="Report Table")
        table.autofit = False
        for column, width in zip(table.columns, layout.widths, strict=True):
            column.width = Pt(width)
        for index, cells in enumerate(source.rows):
            row = table.add_row()
            row._tr.get_or_add_trPr().append(element("tblHeader" if index == 0 else "cantSplit"))
            style = "TableHeading" if index == 0 else "TableText"
            for cell, content, column, width in zip(row.cells, cells, source.columns, layout.widths, strict=True):
                cell._tc.clear_content()
                inside = _Frame(cell, width * 0.9, style, alignment=column.alignment, font_size=layout.font_size)
                self.add_blocks(content or [blocks.Paragraph([])], inside)
        self._add_paragraph([], frame._replace(style="AfterTable"))  # Word would join two tables that touch.

    def _add_picture(self, picture: blocks.Picture, frame: _Frame) -> None:
        paragraph = self._add_paragraph([], frame._replace(style="Figure", alignment="center"))
        width = picture_width(picture, frame.width - frame.indent)
        shape = paragraph.add_run().add_picture(io.BytesIO(picture.content), width=Pt(width))
        shape._inline.docPr.set("descr", picture.caption)
        if picture.caption:
            paragraph.paragraph_format.keep_with_next = True
            self._add_paragraph([Span(picture.caption)], frame._replace(style="Caption", alignment="center"))


def _number(paragraph: Any, numbering: int, depth: int) -> None:
    properties = paragraph._p.get_or_add_pPr().get_or_add_numPr()
    properties.get_or_add_ilvl().val = depth
    properties.get_or_add_numId().val = numbering


def _add_field(paragraph: Any, instruction: str) -> None:
    field = element("fldSimple", instr=instruction)
    field.append(paragraph.add_run("1")._r)
    paragraph._p.append(field)
