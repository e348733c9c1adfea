"""A draft in Markdown, and the document that the writers take. Nothing in that document's text is markup any more."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from roma_engine import Source
from roma_toolkits.report.output import Paper

PAPER_POINTS = {"a4": (595.3, 841.9), "letter": (612.0, 792.0)}
MARGIN_POINTS = 68.0

Alignment = Literal["left", "center", "right"]


class Draft(NamedTuple):
    markdown: str
    workspace: Path
    name: str
    """The document's path in the workspace. Its suffix says the form."""
    paper: Paper = "a4"
    citable: Sequence[Source] = ()
    """What [1], [2] and so on stand for."""
    listed: Sequence[Source] = ()
    """They start the reference list, whether the text cites them or not."""
    is_final: bool = False
    """Nobody will mend the text. So an image that cannot be shown is no error: its place is marked instead."""


@dataclass(frozen=True)
class Span:
    text: str = ""
    bold: bool = False
    italic: bool = False
    strike: bool = False
    code: bool = False
    link: str = ""
    reference: int = 0
    """The entry of the reference list that this span points to."""


@dataclass
class Heading:
    level: int
    """0 is the document's title."""
    spans: list[Span]


@dataclass
class Paragraph:
    spans: list[Span]


@dataclass
class Code:
    text: str


@dataclass
class Quote:
    blocks: list["Block"]


@dataclass
class Listing:
    start: int | None
    """The first item's number, or None for bullets."""
    items: list[list["Block"]]


@dataclass
class Column:
    alignment: Alignment
    longest_word: int
    longest_line: int


@dataclass
class Table:
    columns: list[Column]
    rows: list[list[list["Block"]]]
    """Each row's cells. The first row is the header."""


@dataclass
class Picture:
    content: bytes
    media_type: str
    caption: str
    width: float
    """In points, as is the height."""
    height: float


@dataclass
class Rule:
    pass


Block = Heading | Paragraph | Code | Quote | Listing | Table | Picture | Rule


@dataclass
class Document:
    title: str
    language: str
    """As `language_of` gives it."""
    blocks: list[Block]
    references: list[list[Span]]
    """The entries that follow the blocks, whose last is then their heading."""
    unknown_marks: list[str]
    missing_images: list[str]
    """For each, why it cannot be shown."""


def plain(spans: list[Span]) -> str:
    return "".join(span.text for span in spans if not span.reference)
