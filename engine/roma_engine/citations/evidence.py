"""The citation check: what a result cites and quotes, compared with what tools returned."""

import html
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

from roma_engine.citations import marks
from roma_engine.citations.quotations import UNSPACED, quotations
from roma_engine.support.json_values import scalars, unescape
from roma_engine.text.strings import shorten
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.tasks import Result, Source

MOST_EXCERPTS = 30
EXCERPT_CHARACTERS = 400
EXCERPT_SENTENCES = 2
QUOTATION_CHARACTERS = 200  # How much of a quotation a fault repeats.
SHORTEST_HIT = 100  # A paragraph with no more characters than this beside an address is a link, not a search hit.

_IN_ADDRESS = r"[\w.~:/?#@!$&*+,;=%-]"
_ADDRESS = re.compile(rf"https?://(?:{_IN_ADDRESS}|\({_IN_ADDRESS}*+\))++")
# Percent-encoded letters beyond ASCII, and the characters ' ( ) and comma, which addresses spell either way.
_ENCODED = re.compile(r"(?:%(?:[89a-f][\da-f]|2[789c]))+", re.IGNORECASE)
_CHANGE_OF_SCRIPT = re.compile(rf"(?<=[A-Za-z\d])(?=[{UNSPACED}])")
# A page's own footnote marks.
_FOOTNOTE = re.compile(r"<sup>[^<]{0,80}</sup>|\[\^?(?:(?:note )?\d{1,3}|[a-z]|citation needed)\\?\]|[⁰¹²³⁴-⁹]")
# Escaped white space, the targets of Markdown links, and tags for superscripts and subscripts.
_MARKUP = re.compile(r"\\[nrt]|(?<=\])\([^)\]\s]*\)|</?su[pb]>")
_NUMBER = re.compile(r"(?:(?<![\w%)-])[-−–][$€£]?)?\d++(?:[.,]\d++)*+")
_THOUSANDS_COMMA = re.compile(r",(?=\d{3})")
_ENTITY = re.compile(r"&#?\w{1,8};")
_AS_CAPITALS = str.maketrans("0123456789.,-−–", "ABCDEFGHIJPPMMM")
# Where a quotation leaves words out, or inserts the writer's own.
_OMISSION = re.compile(r"…|\.\.\.|\[[^\[\]]*\]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\[a-z])|\n")


class Evidence:
    """All that a run was told. `asked` is the caller's own words, and `earlier` the results of earlier runs."""

    def __init__(self, asked: str = "", earlier: Iterable[str] = ()) -> None:
        self._asked = asked
        self._texts = [unescape(text) for text in (asked, *earlier)]
        self._source_texts: dict[str, list[str]] = defaultdict(list)
        """By URI, the texts that are that source's alone."""
        self._hit_lists: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """For a source that is one hit among others: the whole result, and the text of all its hits."""
        self._saved_as: dict[str, list[str]] = defaultdict(list)
        """By URI, the URIs of the workspace files that the source was saved to."""
        self._readings = cache(_readings)

    def add(self, output: ToolResult, files: Collection[str] = ()) -> None:
        """Take in a tool's result. What is later read from the `files` that it saved is its sources' text too."""
        whole = unescape(output.text)
        if output.data is not None:
            whole += f"\n\n{_flattened(output.data)}"
        self._texts.append(whole)

        # A row of the data that names a source is a hit, and is the text of that source alone.
        uris = {source.uri for source in output.sources}
        hits: list[str] = []
        uris_with_hits: set[str] = set()
        for row in _rows(output.data):
            named = uris.intersection(_values(row))
            if not named:
                continue
            hit = _flattened(row)
            hits.append(hit)
            uris_with_hits |= named
            for uri in named:
                self._source_texts[uri].append(hit)

        all_hits = "\n".join(hits)
        for uri in uris:
            self._saved_as[uri] += [f"workspace:{name}" for name in files]
            if uri in uris_with_hits:
                self._hit_lists[uri].append((whole, all_hits))
            else:
                self._source_texts[uri].append(whole)

    def faults(self, result: Result) -> list[str]:
        """What a result cites that nothing supports."""
        if result.raw:
            return []
        text = _claims(result)
        sources = dict(enumerate(result.sources, 1))
        return [
            *_mark_faults(text, sources),
            *self._address_faults(text, result.sources),
            *self._quotation_faults(text, sources),
        ]

    def excerpts(self, result: Result) -> str:
        """For each cited source, the fetched sentences that share most words with those that cite it."""
        sentences = _SENTENCE_END.split(_claims(result))
        lines = []
        for number, source in enumerate(result.sources[:MOST_EXCERPTS], 1):
            citing = [sentence for sentence in sentences if f"[{number}]" in sentence]
            closest = self._closest_sentences(source, " ".join(citing))
            if closest:
                excerpt = " … ".join(shorten(sentence, EXCERPT_CHARACTERS) for sentence in closest if sentence)
                unmarked = excerpt.replace("[", "(").replace("]", ")")  # A page's own marks must not read as ours.
                lines.append(f"[{number}] {unmarked}")
        return "\n".join(lines)

    def _closest_sentences(self, source: Source, claim: str) -> list[str]:
        claim_words = _words(claim)
        if not claim_words:
            return []
        fetched: list[str] = []
        for text in self._source_texts[source.uri]:
            fetched += _SENTENCE_END.split(_hit_for(source.uri, text))
        ranked = sorted(dict.fromkeys(fetched), key=lambda sentence: len(claim_words & _words(sentence)), reverse=True)
        return ranked[:EXCERPT_SENTENCES]

    def _address_faults(self, text: str, sources: Iterable[Source]) -> Iterator[str]:
        addresses = _ADDRESS.findall(_with_plain_addresses(unescape(marks.prose(text))))
        if not addresses:
            return
        uris = [source.uri for source in sources]
        known_texts = [_with_plain_addresses(known) for known in (*self._texts, *uris)]
        for address in dict.fromkeys(addresses):
            bare = address.partition("#")[0].rstrip(".,;:!?*_)/")
            whole_address = re.compile(re.escape(bare) + r"(?!/?[\w%-])")  # Not the start of a longer one.
            if not any(whole_address.search(known) for known in known_texts):
                yield f"No tool returned the address {bare}"

    def _quotation_faults(self, text: str, sources: Mapping[int, Source]) -> Iterator[str]:
        for words, numbers in quotations(text):
            cited = [sources[number] for number in numbers if number in sources]
            if cited and not self._is_quoted_from(words, cited):
                quotation = shorten(words, QUOTATION_CHARACTERS)
                yield f'The quotation "{quotation}" is not in the text fetched from its source.'

    def _is_quoted_from(self, words: str, cited: Collection[Source]) -> bool:
        """Whether each part of a quotation, between its omissions, is in one of the cited sources."""
        for part in _OMISSION.split(words):
            letters = _letters(part)
            if not any(self._source_contains(source, letters) for source in cited):
                return False
        return True

    def _source_contains(self, source: Source, letters: str) -> bool:
        def is_in(text: str) -> bool:
            return any(letters in reading for reading in self._readings(text))

        if source.origin == "host":  # What a host read with its own tools never passed through here.
            return True
        texts: list[str] = []
        for uri in (source.uri, *self._saved_as[source.uri]):
            texts += self._source_texts[uri]
        if not texts:  # No tool in this run fetched the source, so any text may be from it.
            texts = self._texts
        if any(is_in(text) for text in (source.title, self._asked, *texts)):
            return True
        # What a list says outside its hits, such as a search engine's own answer, may come from any of them.
        return any(is_in(whole) and not is_in(hits) for whole, hits in self._hit_lists[source.uri])


def _mark_faults(text: str, sources: Mapping[int, Source]) -> list[str]:
    strays = [f"[{number}]" for number in dict.fromkeys(marks.cited(text)) if number not in sources]
    if marks.UNKNOWN in marks.prose(text):
        strays.insert(0, marks.UNKNOWN)
    return [f"A mark {mark} cites no source that a tool returned." for mark in strays]


def _claims(result: Result) -> str:
    """The result's settled text. For JSON that is only its values, since its own brackets and quotes cite nothing."""
    if result.data is not None:
        with suppress(ValueError):
            strings = _values(json.loads(result.text))
            return "\n\n".join(marks.settle(string, len(result.sources)) for string in strings)
    return result.text


def _rows(data: Any) -> Iterator[Any]:
    """The objects in the outermost lists."""
    if isinstance(data, list):
        yield from (item for item in data if isinstance(item, dict))
    elif isinstance(data, dict):
        for item in data.values():
            yield from _rows(item)


def _values(data: Any) -> Iterator[str]:
    return map(str, scalars(data))


def _flattened(data: Any) -> str:
    return unescape("\n".join(_values(data)))


def _with_plain_addresses(text: str) -> str:
    """The text with its addresses spelt in one way, and a space between each and any unspaced script after it."""
    text = text.replace("&amp;", "&")
    text = _ENCODED.sub(lambda encoded: unquote(encoded[0]), text)
    return _CHANGE_OF_SCRIPT.sub(" ", text)


def _hit_for(uri: str, text: str) -> str:
    """In a list of hits, the one with this address; otherwise the whole text."""
    hits = [hit for hit in text.split("\n\n") if uri in hit and len(hit) > len(uri) + SHORTEST_HIT]
    return "\n".join(hits) or text


def _words(text: str) -> set[str]:
    """The words that are long enough to say something of the subject."""
    return set(re.findall(r"\w{4,}", text.casefold()))


def _readings(text: str) -> set[str]:
    """A page's letters with and without its footnote marks, which a quotation may keep or drop."""
    without_footnotes = _FOOTNOTE.sub("[]", text)
    return {_letters(reading) for reading in {text, without_footnotes}}


def _letters(text: str) -> str:
    """The letters and digits of a text in lower case, which is what must agree between a quotation and its source.

    Dropping punctuation would make 1.5 equal 15, and find 3 in -3. So a signed or decimal number is encoded in
    capitals, which nothing else in the result contains.
    """

    def spell(match: re.Match[str]) -> str:
        number = _THOUSANDS_COMMA.sub("", match[0])
        return number if number.isdigit() else f"N{number.translate(_AS_CAPITALS)}N"

    plain = _MARKUP.sub(" ", unescape(text))
    plain = _ENTITY.sub(lambda entity: html.unescape(entity[0]), plain)
    plain = unicodedata.normalize("NFKC", plain).casefold().replace("\\", "")
    return re.sub(r"[\W_]", "", _NUMBER.sub(spell, plain))
