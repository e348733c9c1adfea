"""The citation check: what a result cites and quotes, held against what tools returned."""

import html
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

from roma_engine.citations import marks
from roma_engine.citations.quotations import UNSPACED, quotations
from roma_engine.text.strings import scrub, shorten
from roma_engine.tools.protocol import ToolResult
from roma_engine.values.tasks import Result, Source

MOST_EXCERPTS = 30
EXCERPT_CHARACTERS = 400
_IN_ADDRESS = r"[\w.~:/?#@!$&*+,;=%-]"
_ADDRESS = re.compile(rf"https?://(?:{_IN_ADDRESS}|\({_IN_ADDRESS}*+\))++")
_ENCODED = re.compile(r"(?:%(?:[89a-f][\da-f]|2[789c]))+", re.IGNORECASE)
_CHANGE_OF_SCRIPT = re.compile(rf"(?<=[A-Za-z\d])(?=[{UNSPACED}])")
_FOOTNOTE = re.compile(r"<sup>[^<]{0,80}</sup>|\[\^?(?:(?:note )?\d{1,3}|[a-z]|citation needed)\\?\]|[⁰¹²³⁴-⁹]")
_MARKUP = re.compile(r"\\[nrt]|(?<=\])\([^)\]\s]*\)|</?su[pb]>")
_NUMBER = re.compile(r"(?:(?<![\w%)-])[-−–][$€£]?)?\d++(?:[.,]\d++)*+")
_AS_CAPITALS = str.maketrans("0123456789.,-−–", "ABCDEFGHIJPPMMM")
_ESCAPES = re.compile(r"(?:\\{1,4}(?:u[0-9a-fA-F]{4}|/))+")
_OMISSION = re.compile(r"…|\.\.\.|\[[^\[\]]*\]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\[a-z])|\n")


class Evidence:
    """All that a run was told. `asked` is the caller's own words, and `earlier` the results of earlier runs."""

    def __init__(self, asked: str = "", earlier: Iterable[str] = ()) -> None:
        self._asked = asked
        self._texts = [_unescaped(text) for text in (asked, *earlier)]
        self._own: dict[str, list[str]] = defaultdict(list)
        self._lists: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """For a source that is one hit among others: the whole result, and the text of all its hits."""
        self._saved: dict[str, list[str]] = defaultdict(list)
        self._readings = cache(_readings)

    def add(self, output: ToolResult, files: Collection[str] = ()) -> None:
        """Take in a tool's result. What is later read from the `files` that it saved is its sources' text too."""
        text = _unescaped(output.text)
        whole = text if output.data is None else f"{text}\n\n{_flat(output.data)}"
        self._texts.append(whole)
        uris = {source.uri for source in output.sources}
        hits = [(_flat(row), named) for row in _rows(output.data) if (named := uris.intersection(_values(row)))]
        for hit, named in hits:
            for uri in named:
                self._own[uri].append(hit)
        listed, all_hits = {uri for _, named in hits for uri in named}, "\n".join(hit for hit, _ in hits)
        for uri in uris:
            self._saved[uri] += [f"workspace:{name}" for name in files]
            if uri in listed:
                self._lists[uri].append((whole, all_hits))
            else:
                self._own[uri].append(whole)

    def faults(self, result: Result) -> list[str]:
        """What a result cites that nothing supports."""
        if result.raw:
            return []
        text, sources = _claims(result), dict(enumerate(result.sources, 1))
        strays = [marks.UNKNOWN] * (marks.UNKNOWN in marks.prose(text))
        strays += [f"[{number}]" for number in dict.fromkeys(marks.cited(text)) if number not in sources]
        found = [f"A mark {mark} cites no source that a tool returned." for mark in strays]
        addresses = dict.fromkeys(_ADDRESS.findall(_decoded(_unescaped(marks.prose(text)))))
        known = list(map(_decoded, [*self._texts, *(source.uri for source in result.sources)])) if addresses else []
        for address in addresses:
            bare = address.partition("#")[0].rstrip(".,;:!?*_)/")
            whole = re.compile(re.escape(bare) + r"(?!/?[\w%-])")
            if not any(map(whole.search, known)):
                found.append(f"No tool returned the address {bare}")
        for words, numbers in quotations(text):
            cited = [sources[number] for number in numbers if number in sources]
            parts = [_letters(part) for part in _OMISSION.split(words)]
            if cited and not all(any(self._holds(source, part) for source in cited) for part in parts):
                found.append(f'The quotation "{shorten(words, 200)}" is not in the text fetched from its source.')
        return found

    def excerpts(self, result: Result) -> str:
        """For each cited source, the fetched sentences that share most words with those that cite it."""
        lines, sentences = [], _SENTENCE_END.split(_claims(result))
        for number, source in enumerate(result.sources[:MOST_EXCERPTS], 1):
            claim = _words(" ".join(sentence for sentence in sentences if f"[{number}]" in sentence))
            texts = (_around(source.uri, text) for text in self._own[source.uri])
            if claim and (fetched := dict.fromkeys(part for text in texts for part in _SENTENCE_END.split(text))):
                best = sorted(fetched, key=lambda sentence: -len(claim & _words(sentence)))[:2]
                excerpt = " … ".join(shorten(sentence, EXCERPT_CHARACTERS) for sentence in best if sentence)
                unmarked = excerpt.replace("[", "(").replace("]", ")")  # A page's own marks are not ours.
                lines.append(f"[{number}] {unmarked}")
        return "\n".join(lines)

    def _holds(self, source: Source, letters: str) -> bool:
        def within(text: str) -> bool:
            return any(letters in reading for reading in self._readings(text))

        if source.origin == "host":  # What a host read with its own tools never passed through here.
            return True
        own = [text for uri in (source.uri, *self._saved[source.uri]) for text in self._own[uri]]
        # A list's preamble, such as a search engine's answer, may come from any of its hits.
        return any(map(within, [source.title, self._asked, *(own or self._texts)])) or any(
            within(whole) and not within(hits) for whole, hits in self._lists[source.uri]
        )


def _claims(result: Result) -> str:
    """The result's settled text. Of JSON that is the strings, since its own brackets and quotes cite nothing."""
    if result.data is not None:
        with suppress(ValueError):
            strings = _values(json.loads(result.text))
            return "\n\n".join(marks.settle(string, len(result.sources)) for string in strings)
    return result.text


def _rows(data: Any) -> Iterator[Any]:
    """The items of the outermost lists."""
    if isinstance(data, list):
        yield from (item for item in data if isinstance(item, dict))
    elif isinstance(data, dict):
        for item in data.values():
            yield from _rows(item)


def _values(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values(item)
    elif data is not None:
        yield str(data)


def _flat(data: Any) -> str:
    return _unescaped("\n".join(_values(data)))


def _unescaped(text: str) -> str:
    """The text with JSON's escapes of letters and slashes undone, even if it is JSON within JSON, or cut short."""
    return _ESCAPES.sub(lambda run: scrub(json.loads('"' + re.sub(r"\\+", r"\\", run[0]) + '"')), text)


def _decoded(text: str) -> str:
    """The text with its addresses spelt in one way, and parted from any Chinese that follows them."""
    return _CHANGE_OF_SCRIPT.sub(" ", _ENCODED.sub(lambda run: unquote(run[0]), text.replace("&amp;", "&")))


def _around(uri: str, text: str) -> str:
    """In a list of hits, the one with this address; otherwise the whole text."""
    return "\n".join(hit for hit in text.split("\n\n") if uri in hit and len(hit) > len(uri) + 100) or text


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.casefold()))


def _readings(text: str) -> set[str]:
    """A page's letters with and without its footnote marks, which a quotation may keep or drop."""
    return set(map(_letters, {text, _FOOTNOTE.sub("[]", text)}))


def _letters(text: str) -> str:
    """What must agree in a quotation. A signed or decimal number is spelt in capitals, so no other is found in it."""

    def spell(match: re.Match[str]) -> str:
        number = re.sub(r",(?=\d{3})", "", match[0])
        return number if number.isdigit() else f"N{number.translate(_AS_CAPITALS)}N"

    plain = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), _MARKUP.sub(" ", _unescaped(text)))
    plain = unicodedata.normalize("NFKC", plain).casefold().replace("\\", "")
    return re.sub(r"[\W_]", "", _NUMBER.sub(spell, plain))
