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
_PAGE = r"\b(?:pp?\.|pages?|slides?) ?(?:\d{1,5} ?[-–] ?)?(?P<page>\d{1,5})\b"
_ANY_PAGE = re.compile(rf"{_PAGE}|#page=\d", re.IGNORECASE)
_PAGE_AND_MARK = (
    re.compile(rf"\[(?P<mark>\d{{1,3}})\],? ?\(?{_PAGE}(?! of)", re.IGNORECASE),
    re.compile(rf"{_PAGE}\)? ?\[(?P<mark>\d{{1,3}})\](?!\[)", re.IGNORECASE),
)


@dataclass
class Paged:
    """A document that has pages, and what tools returned of it."""

    name: str
    page_count: int
    texts: list[str]

    def lacks(self, page: int) -> bool:
        """An article from a journal has other numbers printed on it, at the start or end of a line."""
        printed = re.compile(rf"^{page}\b|\b{page}$", re.MULTILINE)
        return page > self.page_count and not any(printed.search(text) for text in self.texts)


def has_pointers(text: str) -> bool:
    return bool(_LINK.search(text) or _ANY_PAGE.search(text))


def dead_links(text: str, files: Collection[str], seen: Sequence[str]) -> Iterator[str]:
    """`seen` are the texts and addresses that the run was given, whose own links an answer may repeat."""
    for target in dict.fromkeys(link["target"] for link in _LINK.finditer(marks.prose(text))):
        path = unquote(re.sub(r"^(\w+:)?[./]*", "", target))
        is_made = any(f"/{name}".endswith(f"/{path}") or path.endswith(f"/{name}") for name in files)
        is_known = any(f"]({target}" in other or f"/{path}" in other for other in seen)
        if not (is_made or is_known):
            yield f"The answer links to {target}, but no such file was made."


def missing_pages(text: str, sources: Sequence[Source], documents: Mapping[str, Paged]) -> Iterator[str]:
    """`sources` are those that marks cite, and `documents` are by address."""
    cited: list[tuple[Paged, int]] = []
    for pattern in _PAGE_AND_MARK:
        for match in pattern.finditer(marks.prose(text)):
            number = int(match["mark"])
            if 0 < number <= len(sources) and (document := documents.get(address(sources[number - 1]))):
                cited.append((document, int(match["page"])))
    longest_by_name = {paged.name: paged for paged in sorted(documents.values(), key=lambda paged: paged.page_count)}
    for name, document in longest_by_name.items():
        if "." in name and name in text:
            cited += [(document, page) for page in _pages_beside(name, text)]
    faults = [
        f"The answer cites page {page} of {document.name}, which has {document.page_count} page(s)."
        for document, page in cited
        if document.lacks(page)
    ]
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


def _pages_beside(name: str, text: str) -> Iterator[int]:
    whole_name = rf"(?<![\w.-]){re.escape(name)}"
    patterns = (
        rf"{whole_name}#page=(?P<page>\d{{1,5}})",
        rf"{whole_name}[`*)\]]{{0,2}},? ?\(?{_PAGE}(?! of)",
        rf"{_PAGE} (?:of|in) [`*]{{0,2}}{whole_name}",
    )
    for pattern in patterns:
        for match in re.finditer(pattern, text, re.IGNORECASE):
            yield int(match["page"])
