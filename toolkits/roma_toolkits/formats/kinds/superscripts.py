"""anydoc drops the raising of text, so 10 with a raised 3 would read as 103. Unicode has raised digits of its own."""

import re
import zipfile
from typing import Any

from roma_toolkits.formats.document import SUPERSCRIPTS
from roma_toolkits.formats.parsing import parse_xml

_TEXT_PART = re.compile(r"word/(document|footnotes|endnotes)\.xml|ppt/slides/slide\d+\.xml|content\.xml")
_HAS_RAISED = re.compile(rb'"superscript"|baseline="[1-9]|text-position="(super|[1-9])')
_NUMBER = re.compile(r"[-−\d, ]+")
_NAMESPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "a": "http://schemas.openxmlformats.org/drawingml/2006/main",
    "style": "urn:oasis:names:tc:opendocument:xmlns:style:1.0",
    "text": "urn:oasis:names:tc:opendocument:xmlns:text:1.0",
}
_RAISED_RUNS = "//w:r[w:rPr/w:vertAlign/@w:val='superscript']/w:t | //a:r[a:rPr/@baseline > 0]/a:t"
_RAISED_STYLES = (
    "//style:style[*/@style:text-position[starts-with(., 'super') or substring-before(., '%') > 0]]/@style:name"
)


def with_superscripts(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """The parts of a Word, PowerPoint or OpenDocument file that have raised numbers, with those in Unicode."""
    from lxml import etree

    changed = {}
    for name in archive.namelist():
        if _TEXT_PART.fullmatch(name) and _HAS_RAISED.search(archive.read(name)):
            part = parse_xml(archive, name)
            for element in _raised(part):
                if _NUMBER.fullmatch(element.text or ""):
                    element.text = element.text.translate(SUPERSCRIPTS)
            changed[name] = etree.tostring(part)
    return changed


def _raised(part: Any) -> list[Any]:
    styles = set(part.xpath(_RAISED_STYLES, namespaces=_NAMESPACES))
    text = f"{{{_NAMESPACES['text']}}}"
    spans = [span for span in part.iter(f"{text}span") if span.get(f"{text}style-name") in styles]
    return [*part.xpath(_RAISED_RUNS, namespaces=_NAMESPACES), *spans]
