"""Pointers that lead nowhere: a link to a file that was never made, and a page that a document does not have."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from roma_engine.citations import marks
from roma_engine.values.tasks import Result, Source

# The kinds of file that a run makes. A link to any other kind is more likely to be part of a text that was asked for.
_SUFFIXES = "docx|xlsx|pptx|pdf|csv|tsv|json|md|txt|html|png|jpg|jpeg|svg|webp|mp3|wav|zip|parquet|patch"
_LINK = re.compile(
    rf"\]\(<?(?P<target>(?:workspace:|sandbox:|file:)?[^:()<>\n#?]{{1,300}}\.(?:{_SUFFIXES}))(?=[>)#? ])", re.IGNORECASE
)
_ON_THE_WEB = ("//", "www.")
# A text about a project links to these, whether or not they exist yet.
_PROJECT_FILE = re.compile(r"\b(?:CHANGELOG|CODE_OF_CONDUCT|CONTRIBUTING|LICEN[CS]E|SECURITY)\.\w+$")
_PAGE_WORD = r"\b(?:pp?\.|pages?|slides?) ?"
_PAGE = rf"{_PAGE_WORD}(?:(?P<first>\d{{1,5}}) ?[-–] ?)?(?P<page>\d{{1,5}})\b"
_ANY_PAGE = re.compile(rf"{_PAGE}|#page=\d", re.IGNORECASE)
_MARKS = r"(?:\[\d{1,3}\]){1,20}"
_PAGE_AND_MARKS = re.compile(
    rf"(?:(?P<before>{_MARKS}),? ?\(?)?{_PAGE}(?! of)(?:\)? ?(?P<after>{_MARKS}))?", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"(?<=[.!?]) +(?=[A-Z])|\n")
_NO_SUCH_PAGE = re.compile(
    r"\bno (?:such )?(?:page|slide)\b|(?:not|n['’]t) (?:exist|have a (?:page|slide))"
    r"|\bonly (?:has )?\d+ (?:page|slide)",
    re.IGNORECASE,
)


@dataclass
class Paged:
    """A document that has pages, and what tools returned of it."""

    name: str
    page_count: int
    texts: list[str]

    def lacks(self, page: int, first: int = 0) -> bool:
        """`first` is given where `page` ends a range, of which only the start may have been read."""
        if page <= self.page_count or self._shows(page):
            return False
        has_own_numbers = first > self.page_count and self._shows(first)
        return not (has_own_numbers and page - first < self.page_count)

    def _shows(self, page: int) -> bool:
        """An excerpt has other numbers printed on it, and any text may refer to a page of another work."""
        at_an_edge = rf"^[^\w\n]{{0,3}}{page}\b|\b{page}[^\w\n.%]{{0,3}}$"
        # What is in brackets is a tool's own count of pages.
        named = rf"(?<!\[)(?<!\[PDF )(?:{_PAGE_WORD}|\(numbered )(?:\d+ ?[-–] ?)?{page}\b"
        printed = re.compile(rf"{at_an_edge}|{named}", re.MULTILINE | re.IGNORECASE)
        return any(printed.search(text) for text in self.texts)


def has_pointers(text: str) -> bool:
    return bool(_LINK.search(text) or _ANY_PAGE.search(text))


def dead_links(text: str, files: Collection[str], seen: Sequence[str], asked: str = "") -> Iterator[str]:
    """`seen` are the texts and addresses that the run was given, whose own links an answer may repeat.

    `asked` is the caller's words, which may call for a text with certain links.
    """
    for target in dict.fromkeys(link["target"] for link in _LINK.finditer(marks.prose(text))):
        if target.startswith(_ON_THE_WEB) or _PROJECT_FILE.search(target):
            continue
        path = unquote(re.sub(r"^(\w+:)?[./]*", "", target)).replace("\\_", "_")
        is_made = any(f"/{name}".endswith(f"/{path}") or path.endswith(f"/{name}") for name in files)
        as_links = (f"]({target}", f"](<{target}", f"]: {target}", f'="{target}', f"/{path}")
        is_known = any(link in other for other in (asked, *seen) for link in as_links)
        is_wanted = re.search(rf"\blink(?:s|ing)? to\b[^\n]{{0,200}}{re.escape(path)}", asked, re.IGNORECASE)
        if not (is_made or is_known or is_wanted):
            yield f"The answer links to {target}, but no such file was made."


def missing_pages(
    text: str, sources: Sequence[Source], documents: Mapping[str, Paged], citer: str = "The answer"
) -> Iterator[str]:
    """`sources` are those that marks cite, and `documents` are by address.

    Where a page number may belong to several documents, it is a fault only if all of them lack it.
    """
    faults = []
    for match, meant in [*_pages_by_mark(text, sources, documents), *_pages_by_name(text, documents)]:
        page = int(match["page"])
        first = int(match.groupdict().get("first") or 0)
        if all(document.lacks(page, first) for document in meant) and not _is_denied(match):
            document = max(meant, key=lambda document: document.page_count)
            faults.append(f"{citer} cites page {page} of {document.name}, which has {document.page_count} page(s).")
    yield from dict.fromkeys(faults)


def cited_numbers(result: Result, *, has_marks: bool) -> set[int]:
    """The sources that a result points to, by their place in its list."""
    numbers = set(marks.cited(result.text)) if has_marks else set()
    for number, source in enumerate(result.sources, 1):
        is_file = source.uri.startswith(("workspace:", "file:"))
        name = file_name(source) if is_file else address(source)
        if name in result.text and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w/-])", result.text):
            numbers.add(number)
    return numbers


def address(source: Source) -> str:
    return source.uri.partition("#")[0]


def file_name(source: Source) -> str:
    return unquote(re.split("[/:]", address(source))[-1])


def _pages_by_mark(
    text: str, sources: Sequence[Source], documents: Mapping[str, Paged]
) -> Iterator[tuple[re.Match[str], list[Paged]]]:
    addresses = {number: address(source) for number, source in enumerate(sources, 1)}
    for match in _PAGE_AND_MARKS.finditer(marks.prose(text)):
        numbers = re.findall(r"\d+", f"{match['before'] or ''}{match['after'] or ''}")
        cited = [addresses.get(int(number), "") for number in numbers]
        if cited and all(place in documents for place in cited):
            yield match, [documents[place] for place in cited]


def _pages_by_name(text: str, documents: Mapping[str, Paged]) -> Iterator[tuple[re.Match[str], list[Paged]]]:
    for name in dict.fromkeys(document.name for document in documents.values()):
        if "." not in name or name not in text:
            continue
        # In a text, "report.pdf" may be the end of "annual report.pdf".
        meant = [document for document in documents.values() if f" {document.name}".endswith(f" {name}")]
        whole_name = rf"(?<![\w.-]){re.escape(name)}"
        patterns = (
            rf"{whole_name}#page=(?P<page>\d{{1,5}})",
            rf"{whole_name}[`*)\]]{{0,2}},? ?\(?{_PAGE}(?! of| in \S+\.\w)",
            rf"{_PAGE} (?:of|in) [`*]{{0,2}}{whole_name}",
        )
        for pattern in patterns:
            for match in re.finditer(pattern, text, re.IGNORECASE):
                yield match, meant


def _is_denied(match: re.Match[str]) -> bool:
    """Whether its sentence says that there is no such page."""
    before = _SENTENCE_END.split(match.string[: match.start()])[-1]
    after = _SENTENCE_END.split(match.string[match.end() :], maxsplit=1)[0]
    return bool(_NO_SUCH_PAGE.search(f"{before}{match[0]}{after}"))
