"""The quotations in a text, each with the numbers of the sources that it cites."""

import re
from collections.abc import Iterator

from roma_engine.citations import marks

SHORTEST_QUOTATION = 3  # In words. Anything shorter is more often a term than a quotation.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no spaces between words.

# The start of a word. Four characters of an unspaced script count as one word.
_WORD = re.compile(rf"[{UNSPACED}]{{4}}|(?<!\S)[^\w\s\[]*+[^\W{UNSPACED}]")
_QUOTATION = re.compile(
    r'(?<![A-Za-z\d½¼¾])"(?![\s,;:)])[^"“”\n]++(?<!\s)["”]'  # A " right after a number means inches.
    r'|“[^"“”\n]++["”]|„[^"„“”\n]++["“”]|«[^«»\n]++»|»(?!\s)[^«»\n]++«|「[^「」\n]++」'
    r"|(?<!\w)‘(?!\d)(?:[^‘’\n]|’(?=\w))++’"
)
# With the marks that follow it. The full stop of an initial or of a title such as "Dr." ends no sentence.
_SENTENCE_END = (
    r"\n|。|(?:(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)|(?<=[.!?][\"”“’»]))(?: ?\[\d+\])*+ ++(?![a-z(—–])"
)
_QUOTATION_OR_END = re.compile(rf"(?P<quotation>{_QUOTATION.pattern})|{_SENTENCE_END}|\Z")
_MARKS_BESIDE = re.compile(r"[ .,*_(]{0,4}(?:\[\d+\][ ,]{0,2})+")
# A Markdown block quotation, with the colon and marks that introduce it.
_BLOCK = re.compile(r"(?:(?P<lead>:(?: ?\[\d+\])*+)\s{1,3})?(?P<lines>(?:^ {0,3}>.*\n?)+)", re.MULTILINE)
# The start of a block that is the writer's own note, such as "**Note:**" or "[!WARNING]".
_CALLOUT = re.compile(r"\*\*|\[!|#|[^\w\s]{0,3} ?\w+(?: \w+)?[*_]?:")
_BYLINE = re.compile(r"[*_]?(?:—|–|--|Source:)")
# Where the quoted words of a block may end, and an attribution or remark begin.
_ASIDE = re.compile(r"—|–| --? |\(")
# Words of a search, a translation or a denial. In such a sentence, quoted words need not be the source's.
_NO_CLAIM = re.compile(
    r"\b(?:search(?:e[sd]|ing)?|quer(?:y|ie[sd])|so-called|translat\w+|paraphras\w+|meaning|literally|in English"
    r"|no|not|never|nothing|nowhere|neither|nor)\b|n['’]t\b|[译譯訳]|搜索|検索|没有|未提",
    re.IGNORECASE,
)


def quotations(text: str) -> Iterator[tuple[str, set[int]]]:
    """Each quotation's words, and the marks in or right after it; failing those, the marks of its sentence.

    Quotations that may not be a source's words are left out: a gloss in parentheses, and any in a sentence that
    denies something or tells of a search or a translation.
    """
    text = re.sub(f"{marks.HIDDEN}+", "…", marks.prose(text))  # Code within a quotation counts as an omission.
    text = _BLOCK.sub(_inline, text)
    sentence_start = 0
    in_sentence: list[re.Match[str]] = []
    for match in _QUOTATION_OR_END.finditer(text):
        if match["quotation"]:
            if _is_checkable(text, match):
                in_sentence.append(match)
            continue
        sentence = text[sentence_start : match.end()].lstrip()
        if in_sentence and not _NO_CLAIM.search(_QUOTATION.sub(" ", sentence)):
            sentence_marks = set(marks.cited(sentence))
            for quotation in in_sentence:
                yield _words(quotation), _own_marks(text, quotation) or sentence_marks
        sentence_start = match.end()
        in_sentence = []


def _words(quotation: re.Match[str]) -> str:
    return quotation[0][1:-1].strip()


def _is_checkable(text: str, quotation: re.Match[str]) -> bool:
    is_gloss = text.endswith(("(", "（"), 0, quotation.start())
    return not is_gloss and len(_WORD.findall(_words(quotation))) >= SHORTEST_QUOTATION


def _own_marks(text: str, quotation: re.Match[str]) -> set[int]:
    """The marks in a quotation or right after it."""
    marks_after = _MARKS_BESIDE.match(text, quotation.end())
    end = marks_after.end() if marks_after else quotation.end()
    return set(marks.cited(text[quotation.start() : end]))


def _inline(block: re.Match[str]) -> str:
    """Rewrite a block quotation as an ordinary one, within the sentence that introduces it."""
    lead = block["lead"] or ""
    stripped = [line.lstrip("> ").strip() for line in block["lines"].split("\n")]
    lines = [line for line in stripped if line]
    whole = " … ".join(lines)
    last_line = lines.pop() if len(lines) > 1 else ""  # It may name the author, even without a dash, so it is left out.
    words = " … ".join(lines)
    may_be_summary = bool(marks.cited(words))
    if may_be_summary or _QUOTATION.search(whole) or _CALLOUT.match(whole):
        return f"{lead} {whole}\n"
    quoted = _ASIDE.split(words)[0]
    byline_marks = marks.cited(last_line) if _BYLINE.match(last_line) else []
    return f"{lead} «{quoted}» {marks.written(byline_marks)}\n"
