"""Citation marks, kept true by code. Each result numbers its own sources, and is renumbered whenever it is used."""

import re
from collections.abc import Callable, Iterable, Sequence

from roma_engine.tasks import Result, Source
from roma_engine.text import shorten

_CODE_OR_MARK = re.compile(r"```.*?```|`[^`\n]*`|\[(\d{1,3}(?: ?[,–-] ?\d{1,3})*)\](?!\()", re.DOTALL)
_ADDRESS = re.compile(r"https?://[^\s<>\"'`\]]+")
_QUOTATION = re.compile(r"[\"“]([^\"“”\n]+)[\"”]([^\"“”\n\[]{0,80}(?:\[\d+\] ?)+)?")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\[a-z])|\n")
SHORTEST_QUOTATION = 3  # In words. Anything shorter is more often a term than a quotation.
MOST_EXCERPTS = 30
EXCERPT_CHARACTERS = 400
UNKNOWN = "[?]"


def renumber(text: str, convert: Callable[[int], int | None]) -> str:
    """Rewrite each mark outside code. One that stands for no source becomes `[?]`, so it can never gain one."""

    def rewrite(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        numbers: list[int] = []
        for part in match[1].split(","):
            ends = [int(end) for end in re.findall(r"\d+", part)]
            numbers += range(ends[0], max(ends) + 1)
        return "".join(dict.fromkeys(f"[{new}]" if (new := convert(number)) else UNKNOWN for number in numbers))

    return _CODE_OR_MARK.sub(rewrite, text)


class Bibliography:
    """The sources that one prompt numbers. When citations are off, it only gathers them."""

    def __init__(self, citing: bool) -> None:
        self.citing = citing
        self.sources: list[Source] = []
        self._numbers: dict[str, int] = {}

    def add(self, source: Source) -> int:
        if source.uri not in self._numbers:
            self.sources.append(source)
            self._numbers[source.uri] = len(self.sources)
        return self._numbers[source.uri]

    def key(self, sources: Iterable[Source]) -> str:
        """Add sources, and return the lines that tell a model their numbers."""
        lines = {
            f"[{self.add(source)}] {shorten(source.title, 100)} {shorten(source.uri, 300)}": 0 for source in sources
        }
        return "Cite as:\n" + "\n".join(lines) + "\n\n" if lines and self.citing else ""

    def adopt(self, result: Result, *, with_key: bool = True) -> str:
        """The result's text in this numbering."""
        if not self.citing:
            return result.text
        if result.raw or result.data is not None:
            return (self.key(result.sources[:20]) if with_key else "") + result.text
        cited: list[Source] = []

        def convert(number: int) -> int | None:
            if not 0 < number <= len(result.sources):
                return None
            cited.append(result.sources[number - 1])
            return self.add(cited[-1])

        text = renumber(result.text, convert)
        return (self.key(cited) if with_key else "") + text

    def result(
        self, text: str, *, own: Sequence[Source] = (), more: Iterable[Source] = (), marked: bool = True
    ) -> Result:
        """A result whose sources start with those that it cites, in order. `own` continue this numbering."""
        numbered, final = [*self.sources, *own], Bibliography(self.citing)
        if self.citing and marked:
            text = renumber(text, lambda n: final.add(numbered[n - 1]) if 0 < n <= len(numbered) else None)
        for source in (*numbered, *more):
            final.add(source)
        return Result(text=text, sources=final.sources)


def faults(result: Result, evidence: Sequence[str], by_source: dict[str, list[str]]) -> list[str]:
    """What a result cites that nothing supports. `evidence` is all that tools returned or the caller wrote."""
    found = [f"A mark {UNKNOWN} cites no source that a tool returned."] if UNKNOWN in result.text else []
    known = [*evidence, *(source.uri for source in result.sources)]
    for address in dict.fromkeys(_ADDRESS.findall(result.text)):
        bare = address.partition("#")[0].rstrip(".,;:!?*_)/")
        whole = re.compile(re.escape(bare) + r"(?!/?[\w%-])")
        if not any(whole.search(text) for text in known):
            found.append(f"No tool returned the address {bare}")
    for quotation, marks in _QUOTATION.findall(result.text):
        numbers = [int(number) for number in re.findall(r"\[(\d+)\]", marks)]
        cited = [result.sources[number - 1] for number in numbers if 0 < number <= len(result.sources)]
        # What a host read with its own tools never passed through here, so it cannot be checked.
        if cited and all(source.origin == "tool" for source in cited) and len(quotation.split()) >= SHORTEST_QUOTATION:
            texts = [text for source in cited for text in by_source.get(source.uri, ())]
            fetched = _letters(" ".join(texts or evidence))
            if not all(_letters(part) in fetched for part in re.split(r"…|\.\.\.|\[.*?\]", quotation)):
                found.append(f'The quotation "{shorten(quotation, 200)}" is not in the text fetched from its source.')
    return found


def excerpts(result: Result, by_source: dict[str, list[str]]) -> str:
    """For each cited source, the fetched sentences that share most words with those that cite it."""
    lines = []
    for number, source in enumerate(result.sources[:MOST_EXCERPTS], 1):
        claim = _words(" ".join(sentence for sentence in _SENTENCE_END.split(result.text) if f"[{number}]" in sentence))
        texts = (_around(source.uri, text) for text in by_source.get(source.uri, ()))
        fetched = dict.fromkeys(sentence for text in texts for sentence in _SENTENCE_END.split(text))
        if claim and fetched:
            best = sorted(fetched, key=lambda sentence: -len(claim & _words(sentence)))[:2]
            excerpt = " … ".join(shorten(sentence, EXCERPT_CHARACTERS) for sentence in best if sentence)
            lines.append(
                f"[{number}] {excerpt.replace('[', '(').replace(']', ')')}"
            )  # A page's own marks are not ours.
    return "\n".join(lines)


def _around(uri: str, text: str) -> str:
    """In a list of hits, the one with this address; otherwise the whole text."""
    return "\n".join(hit for hit in text.split("\n\n") if uri in hit and len(hit) > len(uri) + 100) or text


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.casefold()))


def _letters(text: str) -> str:
    return re.sub(r"\\[nt]|\]\([^)\s]*\)|[\W_]", "", text).casefold()
