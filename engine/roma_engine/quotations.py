"""The quotations in a text, each with the marks that vouch for it."""

import re
from collections.abc import Iterator

from roma_engine import marks

SHORTEST_QUOTATION = 3  # In words. Anything shorter is more often a term than a quotation.

_QUOTATION = re.compile(
    r'(?<![A-Za-z\d½¼¾])"(?![\s,;:)])[^"“”\n]++(?<!\s)["”]'  # After a number, it means inches.
    r'|“[^"“”\n]++["”]|„[^"„“”\n]++["“”]|«[^«»\n]++»|»(?!\s)[^«»\n]++«|「[^「」\n]++」'
    r"|(?<!\w)‘(?!\d)(?:[^‘’\n]|’(?=\w))++’"
)
_SENTENCE_END = (
    r"\n|。|(?:(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)|(?<=[.!?][\"”“’»]))(?: ?\[\d+\])*+ ++(?![a-z(—–])"
)
_QUOTATION_OR_END = re.compile(rf"(?P<quotation>{_QUOTATION.pattern})|{_SENTENCE_END}|\Z")
_MARKS_BESIDE = re.compile(r"[ .,*_(]{0,4}(?:\[\d+\][ ,]{0,2})+")
_BLOCK = re.compile(r"(?:(?P<lead>:(?: ?\[\d+\])*+)\s{1,3})?(?P<lines>(?:^ {0,3}>.*\n?)+)", re.MULTILINE)
_CALLOUT = re.compile(r"\*\*|\[!|#|[^\w\s]{0,3} ?\w+(?: \w+)?[*_]?:")
_BYLINE = re.compile(r"—|–|(?:^| )--? |\(|\bSource:")


def quotations(text: str) -> Iterator[tuple[str, set[int]]]:
    """Each quotation's words, and the marks in or right after it; failing those, the marks of its sentence."""
    text = _BLOCK.sub(_inline, re.sub(f"{marks.HIDDEN}+", "…", marks.prose(text)))
    start, found = 0, list[tuple[str, set[int]]]()
    for match in _QUOTATION_OR_END.finditer(text):
        if not match["quotation"]:
            around = set(marks.cited(text[start : match.end()].lstrip())) if found else set()
            yield from ((words, beside or around) for words, beside in found)
            start, found = match.end(), []
        elif len(re.findall(r"(?<!\S)[^\w\s\[]*+\w", words := match[0][1:-1].strip())) >= SHORTEST_QUOTATION:
            after = _MARKS_BESIDE.match(text, match.end())
            found.append((words, set(marks.cited(match[0] + (after[0] if after else "")))))


def _inline(block: re.Match[str]) -> str:
    """A block quotation as part of the sentence that leads to it. A note set as one is not a quotation."""
    body = " … ".join(filter(None, (line.lstrip("> ").strip() for line in block["lines"].split("\n"))))
    if not _QUOTATION.search(body) and not _CALLOUT.match(body):
        end = byline.start() if (byline := _BYLINE.search(body)) else len(body)
        body = f"«{body[:end].rstrip(' …')}» {''.join(f'[{number}]' for number in marks.cited(body[end:]))}"
    return f"{block['lead'] or ''} {body}\n"
