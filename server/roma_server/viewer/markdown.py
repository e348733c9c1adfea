"""Markdown as a tree of elements. The page builds them one by one, so it never parses markup that a model wrote."""

import re
from collections.abc import Iterable
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

LONGEST = 400_000  # Characters. What follows is shown as plain text.
DEEPEST = 40
Element = list[Any]
"""A tag, its attributes, then its children, which are elements and texts."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"https?://|mailto:", url, re.IGNORECASE))


def elements(text: str) -> list[Element]:
    parser = _Parser("js-default", {"html": False, "maxNesting": DEEPEST}).disable("image")
    root: Element = []
    _build(parser.parse(text[:LONGEST]), [root])
    return root + ([["pre", {}, text[LONGEST:]]] if text[LONGEST:] else [])


def _build(tokens: Iterable[Token], open_elements: list[Element]) -> None:
    for token in tokens:
        parent = open_elements[-1]
        if token.nesting > 0 and (token.hidden or len(open_elements) > DEEPEST):
            open_elements.append(parent)
        elif token.nesting > 0:
            attributes = {name: value for name, value in token.attrs.items() if name in ("href", "start")}
            if alignment := str(token.attrs.get("style", "")).removeprefix("text-align:"):
                attributes["class"] = alignment
            parent.append(element := [token.tag, attributes])
            open_elements.append(element)
        elif token.nesting < 0:
            open_elements.pop()
        elif token.type == "inline":
            _build(token.children or (), open_elements)
        elif token.type in ("fence", "code_block", "code_inline"):
            parent.append(["code" if token.type == "code_inline" else "pre", {}, token.content])
        elif token.type in ("hr", "hardbreak", "softbreak"):
            parent.append([token.tag, {}])
        elif token.content:
            parent.append(token.content)
