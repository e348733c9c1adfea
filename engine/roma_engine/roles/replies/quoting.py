"""Where a reply quotes markup instead of using it: in code, in a block quote, or inside a JSON value."""

import re
from dataclasses import dataclass

from roma_engine.text.json_replies import bracketed

_FENCE = re.compile(r"^ {0,8}(`{3,}+|~{3,}+)[^`\n]*+\n.*?(?:^ {0,8}\1|\Z)", re.DOTALL | re.MULTILINE)
_INLINE = re.compile(r"(?<!`)(`{1,2}+)(?!`)[^\n]+?\1|^ {0,3}> [^\n]*", re.MULTILINE)
_JSON = re.compile(r'\{\s*"|\[\s*[{"]')


@dataclass(frozen=True)
class Quoting:
    fences: list[range]
    inline: list[range]
    json_values: list[range]

    @classmethod
    def of(cls, text: str) -> "Quoting":
        fences = [range(*match.span()) for match in _FENCE.finditer(text)]
        inline = [range(*match.span()) for match in _INLINE.finditer(text)]
        json_values = []
        end = 0
        for span in bracketed(text):
            start = text.index(span, end)
            end = start + len(span)
            if _JSON.match(span):
                json_values.append(range(start + 1, end))
        return cls(fences, inline, json_values)

    def fence_around(self, position: int) -> range | None:
        return next((fence for fence in self.fences if position in fence), None)

    def is_inline(self, position: int) -> bool:
        return any(position in span for span in self.inline)

    def is_in_json(self, position: int) -> bool:
        return any(position in span for span in self.json_values)

    def covers(self, position: int) -> bool:
        return self.is_inline(position) or self.is_in_json(position) or self.fence_around(position) is not None


def line_before(text: str, position: int) -> str:
    """What stands before a position on its line."""
    return text[text.rfind("\n", 0, position) + 1 : position]


def line_after(text: str, position: int) -> str:
    """What stands from a position to the end of its line."""
    end = text.find("\n", position)
    return text[position:] if end < 0 else text[position:end]
