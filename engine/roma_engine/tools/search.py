"""Finding tools by keywords, for a leaf that has more than a prompt should list."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from roma_engine.text.strings import shorten
from roma_engine.tools.protocol import Tool, ToolResult

FIND = "tools__find"
TOOLS_FOUND = 8
LONGEST_TEXT = 2000  # Of a query or a description, only this many characters count.
NAME_WEIGHT = 3  # A word of a tool's name counts this many times as much as one of its description.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]+")


def finder(tools: Mapping[str, Tool]) -> Tool:
    async def find(query: str) -> ToolResult:
        """Find more tools by keywords. You can then call those that it returns."""
        names = rank(tools, query, TOOLS_FOUND)
        lines = [f"{name}: {shorten(tools[name].description, 200)}" for name in names]
        return ToolResult(text="\n".join(lines) or "No tool matches. Try other words.", data=list(names))

    return Tool.of(find)


def rank(tools: Mapping[str, Tool], query: str, limit: int) -> list[str]:
    """The tools that share the rarest words with the query, best first."""
    wanted = _words(query[:LONGEST_TEXT])
    matches = {name: _weighted_matches(name, tool, wanted) for name, tool in tools.items()}
    tools_with_word = Counter(word for weights in matches.values() for word in weights)
    rarity = {word: math.log(1 + len(tools) / times) for word, times in tools_with_word.items()}
    scores = {
        name: sum(weight * rarity[word] for word, weight in weights.items())
        for name, weights in matches.items()
        if weights
    }
    return sorted(scores, key=lambda name: -scores[name])[:limit]


def _weighted_matches(name: str, tool: Tool, wanted: set[str]) -> dict[str, int]:
    in_description = dict.fromkeys(_words(tool.description[:LONGEST_TEXT]) & wanted, 1)
    return in_description | dict.fromkeys(_words(name) & wanted, NAME_WEIGHT)


def _words(text: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in _WORD.findall(text)}
