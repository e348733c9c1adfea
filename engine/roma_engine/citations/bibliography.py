"""The numbering of sources. Each result numbers its own, and code renumbers its marks whenever a prompt uses it."""

from collections.abc import Iterable, Sequence

from roma_engine.citations.marks import lookalikes, renumber, settle
from roma_engine.text.strings import shorten
from roma_engine.values.tasks import Result, Source

TITLE_CHARACTERS = 100
URI_CHARACTERS = 300
MOST_UNMARKED_SOURCES = 20  # How many sources a prompt lists for a result that has no marks to say which matter.


class Bibliography:
    """The sources that one prompt numbers. When citations are off, it only gathers them."""

    def __init__(self, citing: bool, kept: Iterable[str] = ()) -> None:
        self.citing = citing
        self.sources: list[Source] = []
        self._numbers: dict[str, int] = {}
        self._kept = set(kept)

    def keep(self, text: str) -> None:
        """Note this text's brackets that are not marks, so that they are left alone if a reply repeats them."""
        if self.citing:
            self._kept |= lookalikes(text)

    def add(self, source: Source) -> int:
        """Add a source unless it is known, and return its number."""
        if source.uri not in self._numbers:
            self.sources.append(source)
            self._numbers[source.uri] = len(self.sources)
        return self._numbers[source.uri]

    def key(self, sources: Iterable[Source]) -> str:
        """Add sources, and return the lines that tell a model their numbers."""
        lines = [self._key_line(source) for source in sources]
        if not lines or not self.citing:
            return ""
        return "Cite as:\n" + "\n".join(dict.fromkeys(lines)) + "\n\n"

    def _key_line(self, source: Source) -> str:
        number = self.add(source)
        return f"[{number}] {shorten(source.title, TITLE_CHARACTERS)} {shorten(source.uri, URI_CHARACTERS)}"

    def adopt(self, result: Result, *, with_key: bool = True) -> str:
        """The result's text in this numbering."""
        if not self.citing:
            return result.text
        if result.raw or result.data is not None:
            if not with_key:
                return result.text
            return self.key(result.sources[:MOST_UNMARKED_SOURCES]) + result.text
        cited: list[Source] = []

        def convert(number: int) -> int | None:
            if not 0 < number <= len(result.sources):
                return None
            source = result.sources[number - 1]
            cited.append(source)
            return self.add(source)

        self.keep(result.text)
        text = renumber(result.text, convert)
        return self.key(cited) + text if with_key else text

    def result(
        self, text: str, *, own: Sequence[Source] = (), more: Iterable[Source] = (), marked: bool = True
    ) -> Result:
        """A result whose sources start with those that it cites, in order.

        `own` are sources that came with the reply, numbered after this bibliography's. `more` are listed last and
        cannot be cited. If the text is not `marked`, its brackets are left as they are.
        """
        numbered = [*self.sources, *own]
        final = Bibliography(self.citing)

        def convert(number: int) -> int | None:
            if not 0 < number <= len(numbered):
                return None
            return final.add(numbered[number - 1])

        if self.citing and marked:
            text = settle(text, len(numbered), self._kept)
            text = renumber(text, convert)
        for source in (*numbered, *more):
            final.add(source)
        return Result(text=text, sources=final.sources)
