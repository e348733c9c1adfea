"""The Markdown dialect: CommonMark with tables and footnotes, and without HTML."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.footnote import footnote_plugin

from roma_engine import ToolError
from roma_toolkits.report.languages import EAST_ASIAN

MAX_NESTING = 24  # A list inside a list is two levels.

_FIRST_OF_TWO_MARKS = re.compile(r"\[(\d{1,3})\](?=\[\d{1,3}\])")
_LINE_END = re.compile(r"\r\n?")
_BAR_BETWEEN_CELLS = re.compile(r"(?<!\\)\|(?![\s|]*$)")
_BOLD = re.compile(r"\*\*(?!\s)((?:[^*\n]|\*[^*\n]+\*){1,1000})(?<![\s\\])\*\*")
_EAST_ASIAN = re.compile(f"[{EAST_ASIAN}]")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any address may be cited. `can_be_followed` decides which become links."""
        return not url.lower().startswith(("javascript:", "vbscript:"))


def parse(text: str) -> SyntaxTreeNode:
    parser = _Parser("js-default", {"html": False, "maxNesting": MAX_NESTING + 4})
    parser.use(footnote_plugin, inline=False, move_to_end=False, always_match_refs=True)
    parser.inline.ruler.before("link", "marks", _adjacent_marks)
    parser.inline.ruler.before("emphasis", "unspaced_bold", _unspaced_bold)
    text = _LINE_END.sub("\n", text.removeprefix("\ufeff"))
    tokens = parser.parse(text)
    mended = _keep_extra_cells(text, tokens)
    if mended != text:
        tokens = parser.parse(mended)
    if any(token.level > MAX_NESTING for token in tokens):  # Past its own limit, the parser drops text.
        raise ToolError(f"Lists and quotations are nested over {MAX_NESTING // 2} deep. Flatten them.")
    return SyntaxTreeNode(tokens)


def _keep_extra_cells(text: str, tokens: list[Token]) -> str:
    """Markdown drops the cells that a row has beyond its header's. With their bars escaped, they join the last."""
    lines = text.split("\n")
    columns = 0
    for token in tokens:
        if token.type == "table_open":
            columns = 0
        elif token.type == "th_open":
            columns += 1
        elif token.type == "tr_open" and token.map and columns:
            line = lines[token.map[0]]
            row = line.lstrip("> \t").removeprefix("|")
            cells = _BAR_BETWEEN_CELLS.split(row)
            if len(cells) > columns:
                last = "\\|".join(cells[columns - 1 :])
                lines[token.map[0]] = line.removesuffix(row) + "|".join([*cells[: columns - 1], last])
    return "\n".join(lines)


def _unspaced_bold(state: StateInline, silent: bool) -> bool:
    """CommonMark wants a space beside bold text that ends in punctuation, and so leaves **「重要」**な as it is."""
    bold = _BOLD.match(state.src, state.pos, state.posMax)
    if silent or not bold or not _EAST_ASIAN.search(state.src, max(bold.start() - 1, 0), bold.end() + 1):
        return False
    line_end = state.posMax
    state.pos = bold.start(1)
    state.posMax = bold.end(1)
    state.push("strong_open", "strong", 1)
    state.md.inline.tokenize(state)
    state.push("strong_close", "strong", -1)
    state.pos = bold.end()
    state.posMax = line_end
    return True


def _adjacent_marks(state: StateInline, silent: bool) -> bool:
    """Read each of [1][2] by itself. Given a line `[2]: address`, Markdown would make them one link, and lose one."""
    mark = _FIRST_OF_TWO_MARKS.match(state.src, state.pos, state.posMax)
    definition = mark and state.env.get("references", {}).get(mark[1])
    if not mark or not definition:
        return False
    if not silent:
        state.push("link_open", "a", 1).attrs = {"href": definition["href"], "title": definition["title"]}
        state.push("link_close", "a", -1)
    state.pos = mark.end()
    return True
