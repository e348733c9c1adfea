"""How a Word file looks. python-docx has no calls for most of this, so it is written as Word's own XML."""

from typing import Any

from docx.oxml import OxmlElement, parse_xml
from docx.oxml.ns import nsdecls, qn

from roma_toolkits.report.documents.layout import CELL_PADDING
from roma_toolkits.report.languages import FONTS
from roma_toolkits.report.output import ACCENT, LINK, MUTED, RULE, TINT

INDENT = 20  # In points.
_TWIPS = 20  # In a point. Spacing is in twips, and the size of type in half points.
_LOCALES = {"ja": "ja-JP", "ko": "ko-KR", "zh": "zh-CN"}
_BULLETS = "•–·"
_MONOSPACE = '<w:rFonts w:ascii="Consolas" w:hAnsi="Consolas"/>'
_SHADED = f'<w:shd w:val="clear" w:color="auto" w:fill="{TINT}"/>'


def element(tag: str, **attributes: object) -> Any:
    return OxmlElement(f"w:{tag}", {qn(f"w:{name}"): str(value) for name, value in attributes.items()})


def _spacing(before: float, after: float, lines: float = 1) -> str:
    line = round(240 * lines)
    return f'<w:spacing w:before="{before * _TWIPS:g}" w:after="{after * _TWIPS:g}" w:line="{line}" w:lineRule="auto"/>'


def _type(size: float, colour: str = "auto", *, bold: bool = False) -> str:
    weight = "<w:b/>" if bold else ""
    return f'{weight}<w:color w:val="{colour}"/><w:sz w:val="{size * 2:g}"/>'


def _border(side: str, colour: str, eighths: int = 4, space: int = 0) -> str:
    return f'<w:{side} w:val="single" w:sz="{eighths}" w:space="{space}" w:color="{colour}"/>'


def _heading(level: int, size: float) -> tuple[str, str]:
    paragraph = f'<w:keepNext/><w:keepLines/>{_spacing(size + 2, 5)}<w:outlineLvl w:val="{level - 1}"/>'
    return paragraph, _type(size, ACCENT, bold=True)


_CODE_PADDING = "".join(_border(side, TINT, space=4) for side in ("top", "left", "bottom", "right"))

# Each style's paragraph and character properties. Word needs the elements in this order.
_PARAGRAPH_STYLES = {
    "Normal": (
        f"<w:widowControl/>{_spacing(0, 8, 1.1)}",
        f'<w:rFonts w:ascii="Calibri" w:hAnsi="Calibri"/>{_type(11)}',
    ),
    "Title": (f"<w:pBdr>{_border('bottom', ACCENT, 8, 6)}</w:pBdr>{_spacing(0, 14)}", _type(24, ACCENT, bold=True)),
    **{f"heading {level}": _heading(level, size) for level, size in enumerate((16, 13, 11.5, 11, 11, 11), 1)},
    "List Paragraph": (_spacing(0, 3, 1.1), ""),
    "Quote": (f"<w:pBdr>{_border('left', RULE, 18, 8)}</w:pBdr>", _type(11, MUTED)),
    "Code": (f"<w:pBdr>{_CODE_PADDING}</w:pBdr>{_SHADED}{_spacing(4, 10)}", f"{_MONOSPACE}<w:noProof/>{_type(9)}"),
    "Rule": (f"<w:pBdr>{_border('bottom', RULE)}</w:pBdr>", _type(4)),
    "Figure": (_spacing(6, 4), ""),
    "caption": (_spacing(0, 12), _type(9.5, MUTED)),
    "Table Text": (_spacing(3, 3), _type(9.5)),
    "Table Heading": (f"<w:keepNext/>{_spacing(3, 3)}", _type(9.5, "FFFFFF", bold=True)),
    "After Table": (_spacing(0, 4), _type(5)),
    "Bibliography": (_spacing(0, 3), _type(9.5)),
    "footer": (_spacing(0, 0), _type(9, MUTED)),
}
_CHARACTER_STYLES = {
    "Hyperlink": f'<w:color w:val="{LINK}"/>',
    "Reference Mark": f'<w:color w:val="{LINK}"/><w:vertAlign w:val="superscript"/>',
    "Inline Code": f'{_MONOSPACE}<w:noProof/><w:sz w:val="19"/>{_SHADED}',
}
_PADDING = f'w:w="{CELL_PADDING * _TWIPS:g}" w:type="dxa"'
_TABLE_STYLE = (
    f"<w:tblPr><w:tblBorders>{_border('bottom', RULE)}{_border('insideH', RULE)}</w:tblBorders>"
    f"<w:tblCellMar><w:left {_PADDING}/><w:right {_PADDING}/></w:tblCellMar></w:tblPr>"
    f'<w:tblStylePr w:type="firstRow"><w:tcPr><w:shd w:val="clear" w:color="auto" w:fill="{ACCENT}"/></w:tcPr>'
    "</w:tblStylePr>"
)


def set_styles(file: Any) -> None:
    for name, (paragraph, characters) in _PARAGRAPH_STYLES.items():
        parent = "" if name == "Normal" else '<w:basedOn w:val="Normal"/><w:next w:val="Normal"/>'
        _set_style(
            file, "paragraph", name, f"{parent}<w:qFormat/><w:pPr>{paragraph}</w:pPr><w:rPr>{characters}</w:rPr>"
        )
    for name, characters in _CHARACTER_STYLES.items():
        _set_style(file, "character", name, f"<w:rPr>{characters}</w:rPr>")
    _set_style(file, "table", "Report Table", _TABLE_STYLE)
    for setting in file.settings.element.xpath("//w:compatSetting[@w:name='compatibilityMode']"):
        setting.set(qn("w:val"), "15")  # Otherwise Word opens the file in its compatibility mode.


def set_language(file: Any, language: str) -> None:
    """Word chooses the font and the line breaks of East Asian text by this."""
    properties = file.styles.element.get_by_id("Normal").rPr
    properties.rFonts.set(qn("w:eastAsia"), FONTS[language][0])
    properties.append(element("lang", eastAsia=_LOCALES[language]))


def _set_style(file: Any, kind: str, name: str, properties: str) -> None:
    styles = file.styles.element
    style_id = name.title().replace(" ", "")
    existing = styles.get_by_id(style_id)
    if existing is not None:
        styles.remove(existing)
    attributes = f'w:type="{kind}" w:styleId="{style_id}" w:default="{int(name == "Normal")}"'
    styles.append(parse_xml(f'<w:style {nsdecls("w")} {attributes}><w:name w:val="{name}"/>{properties}</w:style>'))


def add_numbering(file: Any, start: int | None, depth: int, indent: float) -> int:
    """Define one list's numbers or bullets, and return their id. Lists that shared one would count on."""
    numbering = file.part.numbering_part.element
    definition_id = len(numbering)  # Above every id so far.
    form = "bullet" if start is None else "decimal"
    label = _BULLETS[depth % len(_BULLETS)] if start is None else f"%{depth + 1}."
    definition = (
        f'<w:abstractNum {nsdecls("w")} w:abstractNumId="{definition_id}"><w:lvl w:ilvl="{depth}">'
        f'<w:start w:val="{start or 0}"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{label}"/>'
        f'<w:pPr><w:ind w:left="{indent * _TWIPS:g}" w:hanging="{INDENT * _TWIPS}"/></w:pPr></w:lvl></w:abstractNum>'
    )
    numbering.insert(0, parse_xml(definition))
    instance = element("num", numId=definition_id)
    instance.append(element("abstractNumId", val=definition_id))
    numbering.append(instance)
    return definition_id
