"""Every relative link in the manual leads somewhere, and the README leads to every page."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2].resolve()
README = ROOT / "README.md"
PAGES = [README, ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them of the headings."""
    tokens = tokens_of(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each relative link and image."""
    for token in tokens_of(page):
        for child in token.children or ():
            address = child.attrs.get("href") or child.attrs.get("src")
            if not address or urlsplit(address).scheme:
                continue
            path, _, anchor = unquote(address).partition("#")
            yield (page.parent / (path or page.name)).resolve(), anchor


def test_every_link_has_its_file_and_its_heading():
    broken = []
    for page in PAGES:
        for target, anchor in links_of(page):
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {target.name}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(README)}
    assert [page.name for page in PAGES if page not in {README, *linked}] == []
