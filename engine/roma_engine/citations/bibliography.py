"""Citation marks, kept true by code. Each result numbers its own sources, and is renumbered whenever it is used."""

from collections.abc import Iterable, Sequence

from roma_engine.citations.marks import lookalikes, renumber, settle
from roma_engine.text.strings import shorten
from roma_engine.values.tasks import Result, Source


class Bibliography:
    """The sources that one prompt numbers. When citations are off, it only gathers them."""

    def __init__(self, citing: bool, kept: Iterable[str] = ()) -> None:
        self.citing = citing
        self.sources: list[Source] = []
        self._numbers: dict[str, int] = {}
        self._kept = set(kept)

    def keep(self, text: str) -> None:
        """Brackets that are no marks in this text stay so when a reply repeats them."""
        if self.citing:
            self._kept |= lookalikes(text)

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

        self.keep(result.text)
        text = renumber(result.text, convert)
        return (self.key(cited) if with_key else "") + text

    def result(
        self, text: str, *, own: Sequence[Source] = (), more: Iterable[Source] = (), marked: bool = True
    ) -> Result:
        """A result whose sources start with those that it cites, in order. `own` continue this numbering."""
        numbered, final = [*self.sources, *own], Bibliography(self.citing)
        if self.citing and marked:
            text = settle(text, len(numbered), self._kept)
            text = renumber(text, lambda n: final.add(numbered[n - 1]) if 0 < n <= len(numbered) else None)
        for source in (*numbered, *more):
            final.add(source)
        return Result(text=text, sources=final.sources)
