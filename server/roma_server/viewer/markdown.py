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
    if len(text) > LONGEST:
        root.append(["pre", {}, text[LONGEST:]])
    return root


def _build(tokens: Iterable[Token], open_elements: list[Element]) -> None:
    """Add the parser's flat list of tokens to the innermost of `open_elements`."""
    for token in tokens:
        parent = open_elements[-1]
        if token.nesting > 0:
            open_elements.append(_open(token, parent, depth=len(open_elements)))
        elif token.nesting < 0:
            open_elements.pop()
        elif token.type == "inline":
            _build(token.children or (), open_elements)
        elif token.type == "code_inline":
            parent.append(["code", {}, token.content])
        elif token.type in ("fence", "code_block"):
            parent.append(["pre", {}, token.content])
        elif token.type in ("hr", "hardbreak", "softbreak"):
            parent.append([token.tag, {}])
        elif token.content:
            parent.append(token.content)


def _open(token: Token, parent: Element, depth: int) -> Element:
    """The element that takes the token's children. If the token is hidden or too deep, that is its parent."""
    if token.hidden or depth > DEEPEST:
        return parent
    attributes = {name: value for name, value in token.attrs.items() if name in ("href", "start")}
    alignment = str(token.attrs.get("style", "")).removeprefix("text-align:")
    if alignment:
        attributes["class"] = alignment  # The page's content security policy forbids style attributes.
    element: Element = [token.tag, attributes]
    parent.append(element)
    return element
