"""Blocks as a PDF. The text reaches Typst as JSON for a fixed template, and so is never read as Typst's own code."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from roma_engine import ToolError
from roma_toolkits.report.documents import blocks
from roma_toolkits.report.documents.blocks import MARGIN_POINTS, PAPER_POINTS, Block, Document
from roma_toolkits.report.documents.layout import CELL_PADDING, lay_out_table, picture_width
from roma_toolkits.report.fonts import missing_glyphs
from roma_toolkits.report.languages import FONTS
from roma_toolkits.report.output import ACCENT, LINK, MUTED, RULE, TINT, Output, Paper, require_extra

_TEMPLATE = Path(__file__).with_name("template.typ")
_LATIN_FONTS = ("Calibri", "Carlito", "Helvetica", "Arial", "Liberation Sans", "Libertinus Serif")
_INDENT = 20  # About what a list or a quotation takes from the width, in points.


def write(document: Document, paper: Paper) -> Output:
    require_extra("A PDF", "Until then, write .docx or .html.")
    import typst

    width, height = PAPER_POINTS[paper]
    with TemporaryDirectory(prefix="roma-pdf-") as folder:  # Typst can read this folder and no other.
        data = {
            "title": document.title,
            "language": document.language or "en",
            "fonts": [*_LATIN_FONTS, *FONTS.get(document.language, ())],
            "page": {"width": width, "height": height, "margin": MARGIN_POINTS, "cell_padding": CELL_PADDING},
            "colours": {"accent": ACCENT, "muted": MUTED, "link": LINK, "rule": RULE, "tint": TINT},
            "blocks": _Encoder(Path(folder)).encode(document.blocks, width - 2 * MARGIN_POINTS),
            "references": document.references,
        }
        text = json.dumps(data, default=vars, ensure_ascii=False)
        try:
            content = typst.compile(_TEMPLATE.read_bytes(), root=folder, sys_inputs={"document": text})  # type: ignore[type-var]
        except typst.TypstError as error:
            raise ToolError(f"The PDF could not be made: {error.message}.") from None
    return Output(content, missing_glyphs(text))


class _Encoder:
    """Turns blocks into what the template reads, and puts their pictures in its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pictures = 0

    def encode(self, content: Sequence[Block], width: float) -> list[dict[str, Any]]:
        return [{"kind": type(block).__name__} | self._fields(block, width) for block in content]

    def _fields(self, block: Block, width: float) -> dict[str, Any]:
        match block:
            case blocks.Quote(inner):
                return {"blocks": self.encode(inner, width - _INDENT)}
            case blocks.Listing(start, items):
                return {"start": start, "items": [self.encode(item, width - _INDENT) for item in items]}
            case blocks.Table(columns, rows):
                layout = lay_out_table(block, width)
                insides = [outside - 2 * CELL_PADDING for outside in layout.widths]
                encoded = [list(map(self.encode, row, insides)) for row in rows]
                return layout._asdict() | {"columns": columns, "rows": encoded}
            case blocks.Picture():
                self._pictures += 1
                name = f"{self._pictures}.{block.media_type.removeprefix('image/')}"
                (self._folder / name).write_bytes(block.content)
                return {"file": f"/{name}", "caption": block.caption, "width": picture_width(block, width)}
        return vars(block)
