"""Exact match, F1, and how sure a share of right answers is."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

ASK_FOR_FINAL_LINE = (
    'The reply to the whole question ends with one line, "Final answer: ...", that holds only the short answer: '
    "a name, number, date or a few words."
)
Z = NormalDist().inv_cdf(0.975)
_FINAL_LINE = re.compile(r"final answer[*_ ]{0,4}[:：][*_\s]*(.+)", re.IGNORECASE)
_OWN_LINE = re.compile(r"^[#*_> ]*final answer[*_ ]{0,4}(?:[:：]|$)[*_\s]*(.+)", re.IGNORECASE | re.MULTILINE)
_MARK = re.compile(r" ?\[(?:\?|\d{1,3}(?: ?[,–-] ?\d{1,3})*)\](?!\()")
# Punctuation goes, but for what changes the meaning: 3.5 is not 35, -4 is not 4, and C++ is not C.
_PUNCTUATION = re.compile(
    r"((?<=\d)[-./:](?=\d)|(?<=\de)-(?=\d)|(?<!\w)-(?=[$€£¥₹]?\d)|(?<=[a-z])[+#]+(?!\w))|[^\w\s]|_"
)
_THOUSANDS = re.compile(r"(?<![\d,.'’])[1-9]\d{0,2}(?:[,'’]\d{2,3})*[,'’]\d{3}(?!\d)")
_SPELLINGS = (
    (re.compile(r"[−‐‑‒–]"), "-"),
    (re.compile(r"(?<=\d)(?: - |--|—)(?=\d)"), "-"),
    (re.compile(r"(?<![\w.])\.(?=\d)"), "0."),
    (re.compile(r"(?<=\d)(?![-./:]\d)(?=[^\w\s]+\d)"), " "),  # Dropping the punctuation must not join two numbers.
)


def short_answer(reply: str) -> str:
    """The last final line, one in mid-sentence if need be, or else the whole reply, without citation marks."""
    answer: str = [reply, *_FINAL_LINE.findall(reply), *_OWN_LINE.findall(reply)][-1]
    return _MARK.sub("", answer).strip("*_ \t\r\n") or answer.strip()


def _words(text: str) -> list[str]:
    def kept(match: re.Match[str]) -> str:
        is_vowel_sign = unicodedata.category(match[0][0]).startswith("M")  # \w leaves these out.
        return match[0] if match[1] or is_vowel_sign else ""

    text = unicodedata.normalize("NFKC", text).casefold()
    text = _THOUSANDS.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    words = _PUNCTUATION.sub(kept, text).split() or text.split()
    return [word for word in words if word not in ("a", "an", "the")] or words


def exact_match(answer: str, golds: Sequence[str]) -> bool:
    return _words(answer) in map(_words, golds)


def f1(answer: str, golds: Sequence[str]) -> float:
    """The overlap of words with the nearest gold answer."""
    given = Counter(_words(answer))
    wanted = (Counter(_words(gold)) for gold in golds)
    return max(2 * (given & gold).total() / (given.total() + gold.total()) for gold in wanted)


def wilson(right: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    middle, spread = right + Z**2 / 2, Z * math.sqrt(right * (total - right) / total + Z**2 / 4)
    return max((middle - spread) / (total + Z**2), 0), min((middle + spread) / (total + Z**2), 1)


def paired_difference(both: int, first: int, second: int, neither: int) -> tuple[float, float, float]:
    """How far the first arm is ahead, then Newcombe's 95% score interval. Each count is of who was right."""
    total = both + first + second + neither
    one, other = (both + first) / total, (both + second) / total
    (one_low, one_high), (other_low, other_high) = wilson(both + first, total), wilson(both + second, total)
    agreement: float = both * neither - first * second
    agreement = max(agreement - total / 2, 0) if agreement > 0 else agreement
    margins = (both + first) * (second + neither) * (both + second) * (first + neither)
    correlation = agreement / math.sqrt(margins) if margins else 0

    def reach(a: float, b: float) -> float:
        return math.sqrt(max(a**2 - 2 * correlation * a * b + b**2, 0))

    ahead = one - other
    return ahead, ahead - reach(one - one_low, other_high - other), ahead + reach(one_high - one, other - other_low)


def is_beyond_chance(first: int, second: int) -> bool:
    """McNemar's exact test at 5%, on the questions that only one arm got right. The interval is bolder on few."""
    term = tail = 1
    for wins in range(min(first, second)):
        term = term * (first + second - wins) // (wins + 1)
        tail += term
    return 40 * tail < 1 << (first + second)
