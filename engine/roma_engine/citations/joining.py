"""Putting results one after another, with no model, and with their citation marks in one numbering."""

import re
from collections.abc import Sequence

from roma_engine.citations.bibliography import Bibliography
from roma_engine.text.strings import shorten
from roma_engine.values.tasks import Finding, Result

LONGEST_HEADING = 300


def join(findings: Sequence[Finding], *, citing: bool, headed: bool) -> Result:
    """The results in order, each under its goal if `headed`."""
    bibliography = Bibliography(citing)
    succeeded = [finding for finding in findings if not finding.result.failed]
    texts = []
    for finding in findings:
        if finding.result.failed:
            if not headed:  # Nothing else in a running text would show that a section is not there.
                texts.append(f"*(Missing: {' '.join(_heading(finding.goal, citing).split())})*")
            continue
        text = bibliography.adopt(finding.result, with_key=False)
        texts.append(f"## {_heading(finding.goal, citing)}\n{text}" if headed else text)

    is_raw = all(finding.result.raw for finding in succeeded)
    sources = [source for finding in findings for source in finding.result.sources]
    feedback = dict.fromkeys(finding.result.feedback for finding in findings if finding.result.feedback)
    result = bibliography.result("\n\n".join(texts), more=sources, marked=not is_raw)
    result.raw = is_raw
    result.joined = len(texts) > 1
    result.feedback = "\n".join(feedback)
    return result


def _heading(goal: str, citing: bool) -> str:
    if citing:
        goal = re.sub(r"\[(\d+)\]", r"(\1)", goal)  # A number in a goal's brackets cites none of these sources.
    return shorten(goal, LONGEST_HEADING)
