"""Word, PowerPoint, OpenDocument, RTF and EPUB as Markdown, by anydoc."""

import copy
import io
import re
import uuid
import zipfile
from typing import TYPE_CHECKING, Any

from roma_engine import ToolError
from roma_toolkits.formats.document import MARKDOWN_TABLE, SLIDE, Document, Unread, paged_document
from roma_toolkits.formats.kinds.spans import with_row_spans
from roma_toolkits.formats.kinds.superscripts import with_superscripts
from roma_toolkits.formats.notes import note_line
from roma_toolkits.formats.parsing import ZIP_SIGNATURE, open_zip, parse_xml

if TYPE_CHECKING:
    from anydoc import Format

SUFFIXES = (".doc", ".docx", ".docm", ".dotx", ".odt", ".rtf", ".epub", ".ppt", ".pptx", ".pptm", ".ppsx", ".odp")

_PICTURE = re.compile(r"(word/media|ppt/media|Pictures)/.+")
_RTF_DELETION = re.compile(rb"\\deleted(?![a-z0])")
_WORD_REVISION = re.compile(rb"<w:(del|ins) ")
_WORD_BODY = "word/document.xml"
_WORD_MARGINS = {"Page headers": "header", "Page footers": "footer", "Comments": "comments"}
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_DRAW = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_SLIDE_LIST = "ppt/presentation.xml"
_SLIDE_LINKS = "ppt/_rels/presentation.xml.rels"
_MARKER_SLIDE = """<p:sld xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main"
xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"><p:cSld><p:spTree><p:sp><p:txBody>
<a:p><a:r><a:t>{}</a:t></a:r></a:p></p:txBody></p:sp></p:spTree></p:cSld></p:sld>"""


def read_office(content: bytes, kind: "Format", label: str) -> Document:
    if not content.startswith(ZIP_SIGNATURE):
        text = _markdown(content, kind, label)
        if kind == "rtf" and _RTF_DELETION.search(content):
            text = f"{note_line('It has tracked changes, and deleted words stand among the others')}\n\n{text}"
        return Document("", text)
    with open_zip(content, label) as archive:
        raised = with_superscripts(archive)
        if raised:
            content = _repacked(archive, raised)
    with open_zip(content, label) as archive:
        if kind in ("pptx", "odp") and (slides := _slides(archive, kind, label)):
            return slides
        sections = [_markdown(content, kind, label), *_word_margins(archive)]
        pictures = sum(1 for name in archive.namelist() if _PICTURE.fullmatch(name))
        if _WORD_BODY in archive.namelist() and _WORD_REVISION.search(archive.read(_WORD_BODY)):
            sections.append(note_line("It has tracked changes, and is read as if all were accepted"))
    if pictures and not sections[0]:
        raise ToolError(f"{label} has pictures and no text. Save it as a PDF, whose pages can be read as scans.")
    if pictures:
        sections.append(note_line(f"Pictures, which are not read: {pictures}"))
    return Document("", "\n\n".join(sections))


def _markdown(content: bytes, kind: "Format", label: str) -> str:
    import anydoc

    try:
        text = anydoc.to_markdown_bytes(content, kind, ocr="reject").strip()  # "hosted" would upload the file.
        if MARKDOWN_TABLE.search(text + "\n"):
            blocks = anydoc.to_document(content, kind).blocks
            tables = [block.table for block in blocks if block.table]
            text = with_row_spans(text, tables)
        return text
    except anydoc.EncryptedError:
        raise ToolError(f"{label} is protected by a password. Save a copy without one.") from None
    except anydoc.MalformedError as error:
        if "no slide list" not in str(error):
            raise
        raise ToolError(f"{label} has no slides.") from None
    except anydoc.ResourceLimitError as error:
        raise ToolError(f"{label} is too large or too deeply nested ({error}). Split it.") from None


def _word_margins(archive: zipfile.ZipFile) -> list[str]:
    """anydoc leaves these out, though a contract's number or a reviewer's objection may stand nowhere else."""
    sections = []
    for heading, stem in _WORD_MARGINS.items():
        lines: list[str] = []
        for name in sorted(archive.namelist()):
            if re.fullmatch(rf"word/{stem}\d*\.xml", name):
                lines += map(_word_line, parse_xml(archive, name).iter(f"{_WORD}p"))
        distinct = dict.fromkeys(line for line in lines if line)
        if distinct:
            sections.append("\n".join([f"[{heading}]", *distinct]))
    return sections


def _word_line(paragraph: Any) -> str:
    runs = paragraph.iterfind(f".//{_WORD}r/*")
    text = "".join(run.text or "" if run.tag == f"{_WORD}t" else " " for run in runs if _is_text_or_gap(run)).strip()
    author = paragraph.getparent().get(f"{_WORD}author")
    return f"{author}: {text}" if author and text else text


def _is_text_or_gap(element: Any) -> bool:
    return element.tag in (f"{_WORD}t", f"{_WORD}tab", f"{_WORD}br")


def _slides(archive: zipfile.ZipFile, kind: "Format", label: str) -> Document | None:
    """anydoc does not say where a slide ends, so it is given a copy with a marker slide before each real one."""
    marker = f"slide{uuid.uuid4().hex}"
    changed = _marked_pptx(archive, marker) if kind == "pptx" else _marked_odp(archive, marker)
    if not changed:
        return None
    before, *texts = re.split(rf"(?m)^.*{marker}.*$", _markdown(_repacked(archive, changed), kind, label))
    if before.strip() or not texts:
        return None
    texts = [text.strip() for text in texts]
    unread = []
    for number, text in enumerate(texts, 1):
        if not text:
            unread.append(Unread(f"Slide {number} of {label} has no text, and pictures are not read.", number))
    return paged_document("", SLIDE, [text or "(no text on this slide)" for text in texts], unread)


def _repacked(archive: zipfile.ZipFile, changed: dict[str, bytes]) -> bytes:
    """A copy with these parts changed or added. Its pictures are empty, as they are not read."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in dict.fromkeys([*archive.namelist(), *changed]):
            if name in changed:
                target.writestr(name, changed[name])
            else:
                target.writestr(name, b"" if _PICTURE.fullmatch(name) else archive.read(name))
    return packed.getvalue()


def _marked_pptx(archive: zipfile.ZipFile, marker: str) -> dict[str, bytes]:
    from lxml import etree

    if not {_SLIDE_LIST, _SLIDE_LINKS} <= set(archive.namelist()):
        return {}
    presentation = parse_xml(archive, _SLIDE_LIST)
    links = parse_xml(archive, _SLIDE_LINKS)
    link_by_id = {link.get("Id"): link for link in links}
    changed = {}
    for number, slide in enumerate(presentation.findall("{*}sldIdLst/{*}sldId")):
        name = f"{marker}-{number}"
        attribute = next(key for key in slide.attrib if key.endswith("}id"))
        link = copy.copy(link_by_id[slide.get(attribute)])
        link.attrib.update({"Id": name, "Target": f"slides/{name}.xml"})
        links.append(link)
        slide.addprevious(etree.Element(slide.tag, {attribute: name}))
        changed[f"ppt/slides/{name}.xml"] = _MARKER_SLIDE.format(marker).encode()
    return changed | {_SLIDE_LIST: etree.tostring(presentation), _SLIDE_LINKS: etree.tostring(links)}


def _marked_odp(archive: zipfile.ZipFile, marker: str) -> dict[str, bytes]:
    from lxml import etree

    if b"encryption-data" in archive.read("META-INF/manifest.xml"):
        return {}
    content = parse_xml(archive, "content.xml")
    for page in list(content.iter(f"{_DRAW}page")):
        element = etree.Element(f"{_DRAW}page")
        page.addprevious(element)
        for tag in (f"{_DRAW}frame", f"{_DRAW}text-box", f"{_TEXT}p"):
            element = etree.SubElement(element, tag)
        element.text = marker
    return {"content.xml": etree.tostring(content)}
