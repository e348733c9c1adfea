"""Exact match, F1, and how sure a share of right answers is."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

Z = NormalDist().inv_cdf(0.975)  # For a two-sided 95% interval.
_FINAL_LINE = re.compile(r"final answer[*_ ]{0,4}[:：][*_\s]*(.+)", re.IGNORECASE)
_OWN_LINE = re.compile(r"^[#*_> ]*final answer[*_ ]{0,4}(?:[:：]|$)[*_\s]*(.+)", re.IGNORECASE | re.MULTILINE)
_CITATION_MARK = re.compile(r" ?\[(?:\?|\d{1,3}(?: ?[,–-] ?\d{1,3})*)\](?!\()")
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
    found = _OWN_LINE.findall(reply) or _FINAL_LINE.findall(reply)
    answer: str = found[-1] if found else reply
    return _CITATION_MARK.sub("", answer).strip("*_ \t\r\n") or answer.strip()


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


def share(marks: Sequence[bool]) -> dict[str, Any]:
    """How many are right, as a share with its interval."""
    right = sum(marks)
    return {
        "graded": len(marks),
        "correct": right,
        "accuracy": round(right / len(marks), 6) if marks else None,
        "interval": [round(end, 6) for end in wilson(right, len(marks))] if marks else None,
    }


def compare(marks: Sequence[tuple[bool, bool]], first: str, second: str) -> dict[str, Any] | None:
    """How far the arm `first` is ahead of `second`, from whether each was right on the same items."""
    if not marks:
        return None
    pairs = Counter(marks)
    only_first = pairs[True, False]
    only_second = pairs[False, True]
    ahead, low, high = paired_difference(pairs[True, True], only_first, only_second, pairs[False, False])
    return {
        "pairs": len(marks),
        f"only_{first}": only_first,
        f"only_{second}": only_second,
        "accuracy": round(ahead, 6),
        "interval": [round(low, 6), round(high, 6)],
        "beyond_chance": low * high > 0 and is_beyond_chance(only_first, only_second),
    }


def wilson(right: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    middle = right + Z**2 / 2
    spread = Z * math.sqrt(right * (total - right) / total + Z**2 / 4)
    return max((middle - spread) / (total + Z**2), 0), min((middle + spread) / (total + Z**2), 1)


def paired_difference(both: int, only_first: int, only_second: int, neither: int) -> tuple[float, float, float]:
    """How far the first arm is ahead, then Newcombe's 95% score interval. Each count is of who was right."""
    total = both + only_first + only_second + neither
    first = (both + only_first) / total
    second = (both + only_second) / total
    first_low, first_high = wilson(both + only_first, total)
    second_low, second_high = wilson(both + only_second, total)
    correlation = _phi(both, only_first, only_second, neither)

    def margin(a: float, b: float) -> float:
        return math.sqrt(max(a**2 - 2 * correlation * a * b + b**2, 0))

    difference = first - second
    low = difference - margin(first - first_low, second_high - second)
    high = difference + margin(first_high - first, second - second_low)
    return difference, low, high


def _phi(both: int, only_first: int, only_second: int, neither: int) -> float:
    """The correlation of the two arms, with Newcombe's continuity correction."""
    margins = (both + only_first) * (only_second + neither) * (both + only_second) * (only_first + neither)
    if not margins:
        return 0
    agreement: float = both * neither - only_first * only_second
    if agreement > 0:
        total = both + only_first + only_second + neither
        agreement = max(agreement - total / 2, 0)
    return agreement / math.sqrt(margins)


def is_beyond_chance(first: int, second: int) -> bool:
    """McNemar's exact test at 5%, on the questions that only one arm got right. The interval is bolder on few."""
    # The tail is a sum of binomial coefficients, each made from the last. Whole numbers cannot overflow.
    term = 1
    tail = 1
    for wins in range(min(first, second)):
        term = term * (first + second - wins) // (wins + 1)
        tail += term
    outcomes: int = 2 ** (first + second)
    return 40 * tail < outcomes  # Each tail may have 2.5%, or one in 40.
