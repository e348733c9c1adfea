"""Changing a text file so that nothing else changes: not its encoding, its line ends or its last byte."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher

from roma_engine import ToolError
from roma_toolkits.formats.encodings import detect

MOST_MATCHES_NAMED = 10
MOST_LINES_SHOWN = 30
LONGEST_LINE_COMPARED = 300  # Characters. Comparing is slow for long lines.
MOST_LINES_COMPARED = 20_000

_BYTE_ORDER_MARKS = {  # The longest first, since UTF-32's begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class TextFile:
    """A decoding that gives the same bytes back."""

    text: str
    encoding: str
    mark: bytes = b""

    @classmethod
    def of(cls, content: bytes, name: str) -> "TextFile":
        mark = next((mark for mark in _BYTE_ORDER_MARKS if content.startswith(mark)), b"")
        body = content.removeprefix(mark)
        if mark:
            encoding = _BYTE_ORDER_MARKS[mark]
            text = _decoded_exactly(body, encoding)
        else:
            encoding = "utf-8"
            text = _decoded_exactly(body, encoding)
            if text is None or "\0" in text:
                encoding = detect(body) or "latin-1"
                text = _decoded_exactly(body, encoding)
        if text is None:
            encoding = "latin-1"  # Any bytes survive this.
            text = body.decode(encoding)
        if "\0" in text:
            raise ToolError(f"{name} is binary, not text.")
        return cls(text, encoding, mark)

    @property
    def plain(self) -> str:
        return _plain(self.text)

    def encode(self, text: str) -> bytes:
        try:
            return self.mark + text.encode(self.encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            problem = f"The file is in {self.encoding}, which has no {character!a}."
            raise ToolError(f"{problem} Write it as an escape, or leave it out.") from None


def _decoded_exactly(content: bytes, encoding: str) -> str | None:
    try:
        text = content.decode(encoding)
        return text if text.encode(encoding) == content else None
    except UnicodeError:
        return None


def _plain(text: str) -> str:
    return _LINE_END.sub("\n", text)


def replace_once(content: bytes, name: str, old: str, new: str, shown: Callable[[str], str] = str) -> bytes:
    """The content with the one occurrence of `old` replaced. Any kind of line end matches any other."""
    file = TextFile.of(content, name)
    plain = file.plain
    old = _plain(old)
    new = _plain(new)
    if not old:
        raise ToolError("`old` is empty. Give the text to replace; to make a file, use write.")
    if old == new:
        raise ToolError("`old` and `new` are the same, so nothing would change.")
    start = plain.find(old)
    if start < 0:
        raise ToolError(f"`old` is not in {name}, so nothing was changed. {_nearest(shown(plain), old)}")
    if plain.find(old, start + 1) >= 0:
        raise ToolError(f"`old` is in {name} more than once, so nothing was changed. {_matches(plain, old, shown)}")

    # What the two have in common stays as the file has it, with its own line ends.
    head = _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    first = _position_in(file.text, start + head)
    last = _position_in(file.text, start + len(old) - tail)
    inserted = new[head : len(new) - tail].replace("\n", _line_end_at(file.text, first))
    return file.encode(file.text[:first] + inserted + file.text[last:])


def rewrite(content: bytes, name: str, text: str) -> bytes:
    """A new text for an existing file, in its encoding and with its line ends."""
    try:
        file = TextFile.of(content, name)
    except ToolError:
        return text.encode(errors="replace")
    if "\r" not in text:
        text = text.replace("\n", _line_end_at(file.text, 0))
    return file.encode(text.removeprefix("\ufeff") if file.mark else text)


def _common_start(one: str, other: str) -> int:
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return length


def _position_in(text: str, plain_position: int) -> int:
    position = plain_position
    for pair in re.finditer("\r\n", text):
        if pair.start() >= position:
            break
        position += 1
    return position


def _line_end_at(text: str, position: int) -> str:
    """That of the line, or on a last line without one, that of the first."""
    found = _LINE_END.search(text, position) or _LINE_END.search(text)
    return found[0] if found else "\n"


def _matches(text: str, old: str, shown: Callable[[str], str]) -> str:
    lines = shown(text).split("\n")
    numbers: list[int] = []
    position = text.find(old)
    while position >= 0 and len(numbers) < MOST_MATCHES_NAMED:
        numbers.append(text.count("\n", 0, position))
        position = text.find(old, position + 1)
    listed = "\n".join(f"{number + 1}: {lines[number][:LONGEST_LINE_COMPARED]}" for number in dict.fromkeys(numbers))
    return f"Add the text around the one that you mean. It begins in these lines:\n{listed}"


def _nearest(text: str, old: str) -> str:
    """The stretch of the text around the line that is most like the longest one of `old`."""
    if not text.strip():
        return "The file is empty."
    lines = text.split("\n")
    wanted = old.strip("\n").split("\n")
    anchor = max(wanted, key=lambda line: len(line.strip()))
    matcher = SequenceMatcher(b=anchor.strip()[:LONGEST_LINE_COMPARED], autojunk=False)
    best = 0
    best_ratio = 0.0
    for number, line in enumerate(lines[:MOST_LINES_COMPARED]):
        matcher.set_seq1(line.strip()[:LONGEST_LINE_COMPARED])
        if matcher.real_quick_ratio() > best_ratio and matcher.quick_ratio() > best_ratio:
            ratio = matcher.ratio()
            if ratio > best_ratio:
                best = number
                best_ratio = ratio
    first = max(best - wanted.index(anchor), 0)
    stretch = lines[first : first + min(len(wanted), MOST_LINES_SHOWN)]
    quoted = "\n".join(line[:LONGEST_LINE_COMPARED] for line in stretch)
    return f"Copy it exactly, with its spaces. The nearest text begins at line {first + 1}:\n{quoted}"
