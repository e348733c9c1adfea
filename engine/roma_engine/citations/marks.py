"""Which bracketed numbers are citation marks.

A model's reply is read leniently, once, by `settle`. From then on a mark is one number in brackets, outside code and
maths, that is not joined to a name. That holds whatever the sources are, so no later level reads the text differently.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator

UNKNOWN = "[?]"
HIDDEN = "\0"
MOST_IN_A_BRACKET = 10  # A longer range is of ages or pages.

_VERBATIM = re.compile(
    r"```.*?```|~~~.*?~~~|`[^`\n]*`"
    # Maths, but not two prices, tickers or price ranges.
    r"|(?:^ *+\$\$|\$\$(?=[^$]*[\\=^_]))(?:[^$\n]|\n(?!\n))++\$\$(?!\$)"
    r"|(?<![\w$])\$(?![\s\d.,;)*|])[^$\n]++(?<!\s)\$(?![\w$])"
    r"|\\\((?:[^\\\n]|\\[^()\n])*+\\\)|\\\[(?!\d+\\\])(?:[^\\]|\\[^\[\]])*+\\\]"
    r"|\[(?:\[[^\[\]\n]*+\], ?)++\[[^\[\]\n]*+\]\]",
    re.DOTALL | re.MULTILINE,
)
_LIST_ITEM = re.compile(r"\s*(?:[-*+•]|\d+[.)])\s")
_CODE_LINE = re.compile(r"^[^\[【]*+$|[={}]|\w\(|:$")
_BRACKET = re.compile(r"\[\d{1,3}(?: ?[,;–-] ?\d{1,3})*+\](?!\()")
_LABELLED = r"(?:\^|(?:sources?|refs?)[.:]? ?)?\d{1,3}"
_ANY_STYLE = re.compile(
    rf"(?:\\?\[|[【［])(?P<numbers>{_LABELLED}(?:(?: ?[,;，、–-] ?|,? and ){_LABELLED})*+)"
    r"(?:[,;:] ?(?P<place>(?:[a-z]{1,9}[. ]|§) ?\d[\w .,–-]{0,20})|†\w{0,20})?(?:\\?\](?!\()|[】］])",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"^\[\^\d+\](?=:)", re.MULTILINE)
_RUN = re.compile(
    r"(?P<name>(?<![\w'’])[A-Za-z_]\w*+(?:\([^()\n]{0,40}\)|\[[^\d?\[\]\n]{1,40}\]){0,3}+|[=∈] ?)?"
    rf"(?P<run>(?:{_BRACKET.pattern})++)"
)
_CODE_NAME = re.compile(r"^(?:[a-z]|argv|args|arr|buf|dp|lst|nums|vec|xs)$|[^\W_]_[^\W_]|[(\[=∈]")
_CODE_GOES_ON = re.compile(r" ?[-+*]?=|\.[a-z_]+\(")
_MARK = re.compile(r"\[([1-9]\d{0,2})\]")


def prose(text: str) -> str:
    """The text with each character of code and maths replaced by HIDDEN."""
    lines = _VERBATIM.sub(lambda match: HIDDEN * len(match[0]), text).split("\n")
    may_be_code, in_list = True, False
    for index, line in enumerate(lines):
        is_indented = line.startswith(("    ", "\t"))
        if not line.strip():
            may_be_code = not in_list
        elif is_indented and may_be_code and not _LIST_ITEM.match(line):
            lines[index] = HIDDEN * len(line) if _CODE_LINE.search(line) else line
        else:
            in_list = bool(_LIST_ITEM.match(line)) or (in_list and (line[0].isspace() or bool(lines[index - 1])))
            may_be_code = False
    return "\n".join(lines)


def settle(text: str, sources: int, kept: Container[str] = ()) -> str:
    """Write `[1, 2]` as `[1][2]` and `word[1]` as `word [1]`, if the numbers have sources and it is not in `kept`."""
    text = _restyled(text)

    def spell(bracket: str) -> str:
        numbers = _numbers(bracket, sources)
        return written(numbers) if numbers and bracket not in kept else bracket

    def rewrite(match: re.Match[str]) -> str:
        name, run = match["name"], _BRACKET.sub(lambda bracket: spell(bracket[0]), match["run"])
        if not name:
            return run
        is_code = match[0] in kept or _CODE_NAME.search(name) or _CODE_GOES_ON.match(text, match.end())
        is_cited = all(_numbers(bracket, sources) for bracket in _BRACKET.findall(match["run"]))
        return f"{name} {run}" if is_cited and not is_code else text[match.start() : match.end()]

    return _rewrite(text, rewrite)


def renumber(text: str, convert: Callable[[int], int | None]) -> str:
    """Rewrite each mark of a settled text. One that stands for no source becomes `[?]`, so it can never gain one."""

    def mark(match: re.Match[str]) -> str:
        return f"[{new}]" if (new := convert(int(match[1]))) else UNKNOWN

    return _rewrite(text, lambda run: text[run.start() : run.end()] if run["name"] else _MARK.sub(mark, run[0]))


def cited(text: str) -> list[int]:
    """The numbers of a settled text's marks."""
    return [int(number) for run in _runs(text) if not run["name"] for number in _MARK.findall(run[0])]


def written(numbers: Iterable[int]) -> str:
    return "".join(f"[{number}]" for number in numbers)


def lookalikes(text: str) -> set[str]:
    """What is no mark in a settled text, though `settle` might take it for one."""
    found = (piece for run in _runs(text) for piece in ([run[0]] if run["name"] else _BRACKET.findall(run[0])))
    return {piece for piece in found if not _MARK.fullmatch(piece)}


def _restyled(text: str) -> str:
    """The text with plain marks for those in other styles, such as `[Source 1]`, which cannot be code or data."""
    footnotes = set(_FOOTNOTE.findall(text))  # These lead to the text's own notes, whatever the sources are.

    def rewrite(match: re.Match[str]) -> str:
        numbers = _numbers(match["numbers"], sources=999)
        if not numbers or match[0] in footnotes or _BRACKET.fullmatch(match[0]):
            return match[0]
        space = " " * bool(re.match(r"[\w)]", text[match.start() - 1 : match.start()]))
        return space + written(numbers) + (f" ({match['place']})" if match["place"] else "")

    return _rewrite(text, rewrite, _ANY_STYLE)


def _numbers(bracket: str, sources: int) -> list[int]:
    """What a bracket cites: nothing, unless it holds a few different numbers, most of which have a source."""
    numbers: list[int] = []
    for part in re.findall(r"\d+(?: ?[–-]\D*\d+)*", bracket):
        ends = re.findall(r"\d+", part)
        first, last = int(ends[0]), int(ends[-1])
        numbers += range(first, last + 1)
        is_bad_range = len(ends) > 1 and not (len(ends) == 2 and first < last <= sources)
        if is_bad_range or part[0] == "0" or len(numbers) > MOST_IN_A_BRACKET:
            return []
    return numbers if len(set(numbers)) == len(numbers) < 2 * sum(number <= sources for number in numbers) else []


def _runs(text: str) -> Iterator[re.Match[str]]:
    return _RUN.finditer(prose(text))


def _rewrite(text: str, rewrite: Callable[[re.Match[str]], str], pattern: re.Pattern[str] = _RUN) -> str:
    pieces, end = [], 0
    for match in pattern.finditer(prose(text)):
        pieces += [text[end : match.start()], rewrite(match)]
        end = match.end()
    return "".join([*pieces, text[end:]])
