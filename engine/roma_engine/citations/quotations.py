"""The quotations in a text, each with the marks that vouch for it."""

import re
from collections.abc import Iterator

from roma_engine.citations import marks

SHORTEST_QUOTATION = 3  # In words. Anything shorter is more often a term than a quotation.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no spaces between words.

_WORD = re.compile(rf"[{UNSPACED}]{{4}}|(?<!\S)[^\w\s\[]*+[^\W{UNSPACED}]")
_QUOTATION = re.compile(
    r'(?<![A-Za-z\d½¼¾])"(?![\s,;:)])[^"“”\n]++(?<!\s)["”]'  # After a number, it means inches.
    r'|“[^"“”\n]++["”]|„[^"„“”\n]++["“”]|«[^«»\n]++»|»(?!\s)[^«»\n]++«|「[^「」\n]++」'
    r"|(?<!\w)‘(?!\d)(?:[^‘’\n]|’(?=\w))++’"
)
_SENTENCE_END = (
    r"\n|。|(?:(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)|(?<=[.!?][\"”“’»]))(?: ?\[\d+\])*+ ++(?![a-z(—–])"
)
_QUOTATION_OR_END = re.compile(rf"(?P<quotation>{_QUOTATION.pattern})|{_SENTENCE_END}|\Z")
_MARKS_BESIDE = re.compile(r"[ .,*_(]{0,4}(?:\[\d+\][ ,]{0,2})+")
_BLOCK = re.compile(r"(?:(?P<lead>:(?: ?\[\d+\])*+)\s{1,3})?(?P<lines>(?:^ {0,3}>.*\n?)+)", re.MULTILINE)
_CALLOUT = re.compile(r"\*\*|\[!|#|[^\w\s]{0,3} ?\w+(?: \w+)?[*_]?:")
_BYLINE = re.compile(r"[*_]?(?:—|–|--|Source:)")
_ASIDE = re.compile(r"—|–| --? |\(")
_NO_CLAIM = re.compile(
    r"\b(?:search(?:e[sd]|ing)?|quer(?:y|ie[sd])|so-called|translat\w+|paraphras\w+|meaning|literally|in English"
    r"|no|not|never|nothing|nowhere|neither|nor)\b|n['’]t\b|[译譯訳]|搜索|検索|没有|未提",
    re.IGNORECASE,
)


def quotations(text: str) -> Iterator[tuple[str, set[int]]]:
    """Each quotation's words, and the marks in or right after it; failing those, the marks of its sentence.

    Left out are those that may claim nothing of a source: a gloss in parentheses, and any in a sentence that denies,
    or that tells of a search or a translation.
    """
    text = _BLOCK.sub(_inline, re.sub(f"{marks.HIDDEN}+", "…", marks.prose(text)))
    start, found = 0, list[tuple[str, set[int]]]()
    for match in _QUOTATION_OR_END.finditer(text):
        if not match["quotation"]:
            sentence = text[start : match.end()].lstrip()
            if found and not _NO_CLAIM.search(_QUOTATION.sub(" ", sentence)):
                around = set(marks.cited(sentence))
                yield from ((words, beside or around) for words, beside in found)
            start, found = match.end(), []
            continue
        words, is_gloss = match[0][1:-1].strip(), text.endswith(("(", "（"), 0, match.start())
        if len(_WORD.findall(words)) >= SHORTEST_QUOTATION and not is_gloss:
            after = _MARKS_BESIDE.match(text, match.end())
            found.append((words, set(marks.cited(match[0] + (after[0] if after else "")))))


def _inline(block: re.Match[str]) -> str:
    """A block quotation as part of the sentence that leads to it. One with marks among its words may be a summary."""
    lines = list(filter(None, (line.lstrip("> ").strip() for line in block["lines"].split("\n"))))
    body = " … ".join(lines)
    last = lines.pop() if len(lines) > 1 else ""  # With or without a dash, it may be a byline.
    words = " … ".join(lines)
    if not (_QUOTATION.search(body) or _CALLOUT.match(body) or marks.cited(words)):
        body = f"«{_ASIDE.split(words)[0]}» {marks.written(marks.cited(last)) if _BYLINE.match(last) else ''}"
    return f"{block['lead'] or ''} {body}\n"
