"""Bytes as people save them, turned into text that a model can read. Everything here blocks: keep it off the loop."""

import codecs
import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple

from roma_engine import ToolError
from roma_toolkits.formats.pdfs import read_pdf

PAGE_CHARACTERS = 6_800  # With a heading and a footer, a page stays under the size at which the engine cuts results.

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257", "mac_roman", "cp850")
_OTHER = [
    "cp1251",
    "koi8_r",
    "cp866",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "cp932",
    "euc_jp",
    "gbk",
    "cp950",
    "cp949",
]
# A reading whose accented letters all belong to one language is likelier than one that mixes them.
_ALPHABETS = (
    "äöüßé àâæçéèêëîïôœùûü áéíñóúüºª áàâãçéêíóôõúºª àèéìòù åäöé åæøé áéíóúýðþæö "
    "ąćęłńóśźż áčďéěíňóřšťúůýžľôä áéíóöőúüű ăâîşţ čćđšž çğıöşüâi̇ ąčęėįšųūž āčēģīķļņšūž õäöüšž"
)
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_DECLARED = re.compile(rb"<(?:meta|\?xml)[^>]{0,200}?(?:charset|encoding)\s*=\s*[\"']?([\w-]+)", re.I)


class Document(NamedTuple):
    """A file's title, which may be empty, and its text. A PDF's text has a line `[PDF page n]` before each page."""

    title: str
    text: str


def extract(content: bytes, name: str = "", media_type: str = "") -> Document:
    """Read a PDF, an HTML page or text. Anything else is a ToolError."""
    label = name or "The content"
    kind = media_type.partition(";")[0].strip().lower()
    head = content[:1024]
    if head.lstrip().startswith(b"%PDF-") or (b"%PDF-" in head and "pdf" in kind + name[-4:].lower()):
        return Document(*read_pdf(content, label))
    charset = re.search(r"charset\s*=\s*[\"']?([\w-]+)", media_type, re.I)
    declared = _DECLARED.search(content[:4096])
    try:
        text = decode(content, charset[1] if charset else declared[1].decode() if declared else "")
    except ToolError:
        raise ToolError(f"{label} is binary. Only text, HTML and PDF can be read: save it as one of those.") from None
    if kind in ("text/html", "application/xhtml+xml") or (
        not kind.startswith("text/")
        and (name.lower().endswith((".html", ".htm", ".xhtml")) or re.match(r"\s*<(!doctype html|html)", text, re.I))
    ):
        return _html(text)
    heading = re.match(r"\s*# +(.{1,200})", text)
    return Document(heading[1].strip() if heading and name.lower().endswith((".md", ".markdown")) else "", text)


def decode(content: bytes, charset: str = "") -> str:
    """Text in any usual encoding, with `\\n` line ends. `charset` is a hint. Binary content is a ToolError."""
    text = _decode(content, charset).lstrip("\ufeff").rstrip("\x1a\x00")
    sample = text[:8192]
    if len(_CONTROLS.findall(sample)) > len(sample) // 50:
        raise ToolError("The content is binary, not text.")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def pages(text: str, size: int = PAGE_CHARACTERS) -> list[str]:
    """Cut text into pages, if possible at the end of a line, sentence or word. Joined, they give the text back."""
    parts, start = [], 0
    while len(text) - start > size:
        earliest, latest = start + size * 3 // 4, start + size
        breaks = (at + len(mark) for mark in ("\n", ". ", " ") if (at := text.rfind(mark, earliest, latest)) >= 0)
        end = next(breaks, latest)
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def page(text: str, number: int) -> str:
    """One page of the text, counted from 1, with a footer if there are others."""
    parts = pages(text)
    if not 1 <= number <= len(parts):
        raise ToolError(f"There is no page {number}. Choose a page from 1 to {len(parts)}.")
    return text if len(parts) == 1 else f"{parts[number - 1].rstrip()}\n\n[page {number} of {len(parts)}]"


def _decode(content: bytes, charset: str) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return content.decode(encoding, "replace")
    head = content[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 8:
        with suppress(UnicodeError):
            return content.decode("utf-16-le" if odd > even else "utf-16-be")
    with suppress(UnicodeError):
        return content.decode()
    if len(_CONTROLS.findall(head.decode("latin-1"))) > len(head) // 50:
        return head.decode("latin-1")
    with suppress(LookupError, UnicodeError):
        # What declares itself Latin-1 is nearly always Windows-1252, as browsers assume.
        return content.decode("cp1252" if codecs.lookup(charset).name == "iso8859-1" else charset)
    mended = content.decode(errors="surrogateescape")
    strays = re.compile("[\udc80-\udcff]+")
    sample = mended[:1_000_000]
    if len(re.findall("[^\x00-\x7f\udc80-\udcff]", sample)) >= 2 * sum(map(len, strays.findall(sample))):
        return strays.sub(lambda run: run[0].encode(errors="surrogateescape").decode("cp1252", "replace"), mended)
    return content.decode(_legacy_encoding(content), "replace")


def _legacy_encoding(content: bytes) -> str:
    """Statistical detectors misjudge short Western text, so they decide only when it is plainly another script."""
    sample = b"\n".join([line[:2000] for line in content[:5_000_000].splitlines() if not line.isascii()][:200])
    high = len(re.findall(rb"[\x80-\xff]", sample))
    latin = min(_LATIN, key=lambda encoding: _oddness(sample.decode(encoding, "replace")))
    if sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample))) > high / 2 or (
        _oddness(sample.decode(latin, "replace")) > high / 3 > 2
    ):
        from charset_normalizer import from_bytes

        if best := from_bytes(sample, cp_isolation=_OTHER).best():
            return best.encoding
    return latin


def _oddness(text: str) -> float:
    score, letters = 0.0, []
    for match in re.finditer("[^\x00-\x7f]", text):
        before, character, after = (
            text[match.start() - 1 : match.start()],
            match[0],
            text[match.end() : match.end() + 1],
        )
        if character.isalpha() and character not in "µƒˆˇ":
            letters.append(character.lower())
            score += character.isupper() and before.islower()
            score += character.islower() and not before.isalpha() and after.isupper()
            score += (not before.isalpha() and not after.isalpha() and character not in "àèéåºª") / 2
        elif character not in "’–—…\xa0´" and before.isalpha() and after.isalpha():
            score += 2
        elif character not in "’‘“”„«»–—…•·\xa0€£¥§°©®™±×µ²³½¼¾¿¡" or unicodedata.category(character) == "Cc":
            score += 1.5
        elif character in "£¥³¼¾" and (after.isalpha() or before.isalpha()):
            score += 1
    foreign = min(sum(letter not in alphabet for letter in letters) for alphabet in _ALPHABETS.split())
    return score + foreign / 3


def _html(markup: str) -> Document:
    import trafilatura

    markup = re.sub(r"^\s*<\?xml[^>]*>", "", markup)
    tree = trafilatura.load_html(markup if re.search("<html", markup, re.I) else f"<html><body>{markup}</body></html>")
    if tree is None:
        return Document("", markup)
    title = " ".join((tree.findtext(".//title") or "").split())
    text = trafilatura.extract(tree, output_format="markdown", include_tables=True, favor_recall=True)
    return Document(title, text or trafilatura.html2txt(markup))
