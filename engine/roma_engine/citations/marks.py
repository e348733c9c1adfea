"""Which bracketed numbers are citation marks.

A model's reply is read leniently, once, by `settle`, which writes every mark in one form. In such a settled text, a
mark is one number in brackets, outside code and maths, that is not joined to a name. That rule does not depend on the
sources, so every node that later uses the text finds the same marks in it.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator

UNKNOWN = "[?]"  # Replaces a mark that stands for no source.
HIDDEN = "\0"  # Masks code and maths, one for each character, so that positions stay the same.
MOST_IN_A_BRACKET = 10  # A longer range is more likely to be ages or pages.
HIGHEST_MARK = 999  # The patterns below allow three digits.

_VERBATIM = re.compile(
    # Fenced and inline code.
    r"```.*?```|~~~.*?~~~|`[^`\n]*`"
    # Maths between $$ or $, but not the text between two prices or tickers.
    r"|(?:^ *+\$\$|\$\$(?=[^$]*[\\=^_]))(?:[^$\n]|\n(?!\n))++\$\$(?!\$)"
    r"|(?<![\w$])\$(?![\s\d.,;)*|])[^$\n]++(?<!\s)\$(?![\w$])"
    # Maths in \( \) or \[ \].
    r"|\\\((?:[^\\\n]|\\[^()\n])*+\\\)|\\\[(?!\d+\\\])(?:[^\\]|\\[^\[\]])*+\\\]"
    # A matrix, such as [[1, 2], [3, 4]].
    r"|\[(?:\[[^\[\]\n]*+\], ?)++\[[^\[\]\n]*+\]\]",
    re.DOTALL | re.MULTILINE,
)
_LIST_ITEM = re.compile(r"\s*(?:[-*+•]|\d+[.)])\s")
# An indented line that is code, or that has no bracket and so loses nothing by being masked.
_CODE_LINE = re.compile(r"^[^\[【]*+$|[={}]|\w\(|:$")
# [1], [1, 2] or [1-3], but not the text of a Markdown link.
_BRACKET = re.compile(r"\[\d{1,3}(?: ?[,;–-] ?\d{1,3})*+\](?!\()")
_LABELLED = r"(?:\^|(?:sources?|refs?)[.:]? ?)?\d{1,3}"
# The styles that models use, such as [^1], [Source 1], [1, p. 4] and 【1†source】.
_ANY_STYLE = re.compile(
    rf"(?:\\?\[|[【［])(?P<numbers>{_LABELLED}(?:(?: ?[,;，、–-] ?|,? and ){_LABELLED})*+)"
    r"(?:[,;:] ?(?P<place>(?:[a-z]{1,9}[. ]|§) ?\d[\w .,–-]{0,20})|†\w{0,20})?(?:\\?\](?!\()|[】］])",
    re.IGNORECASE,
)
_FOOTNOTE_DEFINITION = re.compile(r"^\[\^\d+\](?=:)", re.MULTILINE)
# Adjacent brackets, with the name or operator that they are joined to, if any: [1][2], word[1], f(x)[1], = [1].
_RUN = re.compile(
    r"(?P<name>(?<![\w'’])[A-Za-z_]\w*+(?:\([^()\n]{0,40}\)|\[[^\d?\[\]\n]{1,40}\]){0,3}+|[=∈] ?)?"
    rf"(?P<run>(?:{_BRACKET.pattern})++)"
)
# What shows that name[1] is an index: a name as programs have them, or an assignment or method call after it.
_CODE_NAME = re.compile(r"^(?:[a-z]|argv|args|arr|buf|dp|lst|nums|vec|xs)$|[^\W_]_[^\W_]|[(\[=∈]")
_CODE_GOES_ON = re.compile(r" ?[-+*]?=|\.[a-z_]+\(")
_MARK = re.compile(r"\[([1-9]\d{0,2})\]")
_NUMBER_OR_RANGE = re.compile(r"\d+(?: ?[–-]\D*\d+)*")


def prose(text: str) -> str:
    """The text with each character of code and maths replaced by HIDDEN."""
    lines = _VERBATIM.sub(lambda match: HIDDEN * len(match[0]), text).split("\n")
    may_be_code = True  # An indented code block starts only at the top, or after a blank line outside a list.
    in_list = False
    for index, line in enumerate(lines):
        is_indented = line.startswith(("    ", "\t"))
        if not line.strip():
            may_be_code = not in_list
        elif is_indented and may_be_code and not _LIST_ITEM.match(line):
            if _CODE_LINE.search(line):
                lines[index] = HIDDEN * len(line)
        else:
            continues_item = in_list and (line[0].isspace() or bool(lines[index - 1]))
            in_list = continues_item or bool(_LIST_ITEM.match(line))
            may_be_code = False
    return "\n".join(lines)


def settle(text: str, sources: int, kept: Container[str] = ()) -> str:
    """Write `[1, 2]` as `[1][2]` and `word[1]` as `word [1]`.

    `sources` is how many sources there are. Brackets that cite none of them, and those in `kept`, are left alone.
    """
    text = _restyled(text)

    def spell(bracket: str) -> str:
        numbers = _numbers(bracket, sources)
        return written(numbers) if numbers and bracket not in kept else bracket

    def rewrite(match: re.Match[str]) -> str:
        name = match["name"]
        run = _BRACKET.sub(lambda bracket: spell(bracket[0]), match["run"])
        if not name:
            return run
        is_code = match[0] in kept or _CODE_NAME.search(name) or _CODE_GOES_ON.match(text, match.end())
        is_cited = all(_numbers(bracket, sources) for bracket in _BRACKET.findall(match["run"]))
        return f"{name} {run}" if is_cited and not is_code else text[match.start() : match.end()]

    return _rewrite(text, rewrite)


def renumber(text: str, convert: Callable[[int], int | None]) -> str:
    """Rewrite each mark of a settled text. One that stands for no source becomes `[?]`, so it can never gain one."""

    def rewrite_mark(mark: re.Match[str]) -> str:
        number = convert(int(mark[1]))
        return f"[{number}]" if number else UNKNOWN

    def rewrite_run(run: re.Match[str]) -> str:
        if run["name"]:
            return text[run.start() : run.end()]  # The match itself may hold masked characters.
        return _MARK.sub(rewrite_mark, run[0])

    return _rewrite(text, rewrite_run)


def cited(text: str) -> list[int]:
    """The numbers of a settled text's marks."""
    numbers: list[int] = []
    for run in _runs(text):
        if not run["name"]:
            numbers += [int(number) for number in _MARK.findall(run[0])]
    return numbers


def written(numbers: Iterable[int]) -> str:
    return "".join(f"[{number}]" for number in numbers)


def lookalikes(text: str) -> set[str]:
    """The brackets of a settled text that are not marks, though `settle` might take them for marks."""
    found: set[str] = set()
    for run in _runs(text):
        if run["name"]:
            found.add(run[0])
        else:
            found.update(bracket for bracket in _BRACKET.findall(run[0]) if not _MARK.fullmatch(bracket))
    return found


def _restyled(text: str) -> str:
    """The text with plain marks for those in other styles, such as `[Source 1]`, which cannot be code or data."""
    footnotes = set(_FOOTNOTE_DEFINITION.findall(text))  # These point to the text's own notes, not to sources.

    def rewrite(match: re.Match[str]) -> str:
        numbers = _numbers(match["numbers"], sources=HIGHEST_MARK)
        if not numbers or match[0] in footnotes or _BRACKET.fullmatch(match[0]):
            return match[0]
        plain = written(numbers)
        if match["place"]:
            plain += f" ({match['place']})"
        before = text[match.start() - 1 : match.start()]
        if re.match(r"[\w)]", before):  # Joined to a name, it would read as an index.
            return f" {plain}"
        return plain

    return _rewrite(text, rewrite, _ANY_STYLE)


def _numbers(bracket: str, sources: int) -> list[int]:
    """What a bracket cites: nothing, unless it holds a few different numbers, most of which have a source."""
    numbers: list[int] = []
    for part in _NUMBER_OR_RANGE.findall(bracket):
        ends = [int(end) for end in re.findall(r"\d+", part)]
        is_number = len(ends) == 1
        is_range = len(ends) == 2 and ends[0] < ends[1] <= sources
        if part.startswith("0") or not (is_number or is_range):
            return []
        numbers += range(ends[0], ends[-1] + 1)
        if len(numbers) > MOST_IN_A_BRACKET:
            return []
    has_repeats = len(set(numbers)) < len(numbers)
    with_source = sum(number <= sources for number in numbers)
    if has_repeats or with_source <= len(numbers) / 2:
        return []
    return numbers


def _runs(text: str) -> Iterator[re.Match[str]]:
    return _RUN.finditer(prose(text))


def _rewrite(text: str, rewrite: Callable[[re.Match[str]], str], pattern: re.Pattern[str] = _RUN) -> str:
    """Replace each match of the pattern outside code and maths."""
    pieces: list[str] = []
    end = 0
    for match in pattern.finditer(prose(text)):
        pieces += [text[end : match.start()], rewrite(match)]
        end = match.end()
    return "".join([*pieces, text[end:]])
