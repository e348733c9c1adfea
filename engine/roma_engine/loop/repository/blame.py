"""Reading a failed check's output: what is new in it, and which changed files it points to.

Any command may be the check, so this goes by what most tools print. A wrong guess costs a repair, and nothing more:
only the exit status decides whether the check has passed.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from roma_engine.values.patches import CheckOutcome

_SUCCESS = re.compile(r"^\W*(ok|pass|passed)\b|\b(ok|passed)\W*(\[.*\])?$|^\s*[✓✔]", re.IGNORECASE)
_FAILURE = re.compile(r"fail|error|exception|panic|not ok|[✗✘✕]", re.IGNORECASE)
_LOCATION = re.compile(r'\.\w+(:\d|", line \d|\(\d)')
_VARYING = re.compile(
    r"""
      0x[0-9a-f]+ | /(tmp|var/folders)/\S+                     # addresses and temporary files
    | [\d.]+\ ?(m?s|seconds)\b | [\d-]+[T\ ]\d\d:[\d:.,]+      # durations and times
    | :\d+ | line\ \d+ | \(\d+,\d+\)                           # places in a file
    | \d+\ ?(%|passed|failed|skipped|warnings?|errors?|tests?) # counts
    | [=_-]{4,}                                                # rules, whose length follows from the rest
    """,
    re.VERBOSE,
)
"""What differs between two runs that fail alike. Other numbers count: an assertion with new values is a new failure."""
_PATH = re.compile(r"[\w@+./-]+")
_PYTHON_FRAME = re.compile(r'^\s*File ".+", line \d+|^\S+\.py:\d+: ?(in \S+|\w+)?$')
_CALLED_FROM = re.compile(r"^\s+at .+:\d+")  # JavaScript and Java, which list the innermost frame first.
_TRACEBACK_START = re.compile(r"^(___+ .+ ___+|Traceback \(most recent call last\):)$")
_CHAINED = re.compile(r"^(During handling of the above exception|The above exception was the direct cause)")
_TEST_AFFIX = re.compile(r"^test_|_test$|\.(test|spec)$")
_ASKS_FOR_A_PASS = re.compile(
    r"\b(make|get)\s+(\S+\s+){1,4}(pass|green)|\b(fix|mend|repair)\s+(\S+\s+){0,4}(test|check|build|error|fail|bug)",
    re.IGNORECASE,
)


def is_as_before(before: CheckOutcome, after: CheckOutcome, changed: Collection[str]) -> bool:
    """Whether the check fails only as it did on the untouched tree.

    Where the changes have mended some failures, one that remains in a changed file is taken for unfinished work.
    """
    if before.passed or before.ending != after.ending:
        return False
    old = _complaints(before.output)
    new = _complaints(after.output)
    if _beyond(new, old):
        return False
    return not (_beyond(old, new) and _named_in(new, changed))


def may_be_the_job(outcome: CheckOutcome, goal: str, edited: Collection[str]) -> bool:
    """Whether a failure that was there before is worth a repair all the same.

    It is if the goal asks for a pass, if it is about all that was edited, or if silence hides whether it is the same.
    """
    complaints = _complaints(outcome.output)
    if not outcome.output.strip() or _ASKS_FOR_A_PASS.search(goal):
        return True
    return bool(edited) and set(edited) <= _named_in(complaints, edited) | _tested_in(complaints, edited)


def files_at_fault(
    before: CheckOutcome, after: CheckOutcome, changed: Collection[str], *, with_callers: bool = False
) -> set[str]:
    """The changed files that the most telling lines of the output name."""
    lines = _lines(after.output)
    if not with_callers:
        lines = _without_callers(lines, changed)
    new = _beyond(lines, _lines(before.output))
    pointing = [line for line in new if _FAILURE.search(line) or _LOCATION.search(line)]
    return (
        _named_in(pointing, changed)
        or _tested_in(pointing, changed)
        or _named_in(new, changed)
        or _named_in(_complaints(after.output), changed)
        or _tested_in(_complaints(after.output), changed)
    )


def _without_callers(lines: Sequence[str], changed: Collection[str]) -> list[str]:
    """A traceback passes through many files. Of those that were changed, keep only the innermost."""
    kept: list[str] = []
    innermost: int | None = None  # Its index among the kept lines.
    is_consequence = False
    previous = ""
    for line in lines:
        is_new_stack = _CALLED_FROM.match(line) and not _CALLED_FROM.match(previous)
        if is_new_stack or (_TRACEBACK_START.match(line) and not _CHAINED.match(previous)):
            innermost = None
            is_consequence = False
        is_consequence = is_consequence or bool(_CHAINED.match(line))
        previous = line
        is_frame = _PYTHON_FRAME.match(line) or _CALLED_FROM.match(line)
        if not is_frame or not _named_in([line], changed):
            kept.append(line)
        elif innermost is None:
            innermost = len(kept)
            kept.append(line)
        elif _PYTHON_FRAME.match(line) and not is_consequence:
            kept[innermost] = line
    return kept


def _lines(output: str) -> list[str]:
    lines = [line for line in output.splitlines() if line.strip()]
    return [line for line in lines if _FAILURE.search(line) or not _SUCCESS.search(line)]


def _complaints(output: str) -> list[str]:
    lines = _lines(output)
    return [line for line in lines if _FAILURE.search(line)] or lines


def _beyond(lines: Sequence[str], others: Sequence[str]) -> list[str]:
    """The lines that the others do not account for."""
    left = Counter(_VARYING.sub("", line) for line in others)
    beyond = []
    for line in lines:
        key = _VARYING.sub("", line)
        left[key] -= 1
        if left[key] < 0:
            beyond.append(line)
    return beyond


def _words(lines: Sequence[str]) -> set[str]:
    return {word.removeprefix("./").rstrip(".") for word in _PATH.findall("\n".join(lines).replace("\\", "/"))}


def _named_in(lines: Sequence[str], changed: Collection[str]) -> set[str]:
    """A tool that runs in a subfolder prints only the end of a path."""
    words = _words(lines)
    text = "\n".join(lines)
    whole = {path for path in changed if path in words or (not _PATH.fullmatch(path) and path in text)}
    return whole or {path for path in changed if not words.isdisjoint(_endings(path))}


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _tested_in(lines: Sequence[str], changed: Collection[str]) -> set[str]:
    """`test_parser.py` and `parser.test.ts` point to the file called parser."""
    names = {name for word in _words(lines) for name in (PurePosixPath(word).stem, *word.split("."))}
    subjects = {_TEST_AFFIX.sub("", name) for name in names if _TEST_AFFIX.search(name)}
    return {path for path in changed if PurePosixPath(path).stem in subjects}
