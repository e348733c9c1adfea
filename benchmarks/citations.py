"""Whether the citation check stays linear on text that is made to slow its regular expressions down."""

import time
from statistics import median

from roma_engine import Result, Source, ToolResult
from roma_engine.citations.evidence import Evidence
from roma_engine.citations.marks import renumber, settle

# Each opens or continues something that a pattern looks for.
UNITS = (
    "[1", "[1]", "1,", "a", "a(", "a[b]", "$a ", "\\(", "\\[", "\\", "«", "‘a’b ", "](", ": ", "> a\n", ". ",
    "$$ ", " ", "[^1", "【1】", "[1, p", "<sup>", "http://(", "%C3", "&#1", "-1.", "字", "\n    a",
)  # fmt: skip
REPEATS = 5_000
GROWTH = 10
SOURCES = [Source(uri="https://a.example"), Source(uri="https://b.example")]


def cpu_seconds(page):
    """The CPU time to renumber and check a reply that both quotes and repeats the page."""
    started = time.process_time()
    reply = settle(f'"a b {page}" [1]\n{page}', len(SOURCES))
    reply = renumber(reply, lambda number: number)
    evidence = Evidence()
    evidence.add(ToolResult(text=page, sources=SOURCES))
    evidence.faults(Result(text=reply, sources=SOURCES))
    return time.process_time() - started


async def hostile_text():
    """CPU time for 50,000 repeats of a hostile unit over that for 5,000. Linear gives 10, and quadratic 100."""
    ratios = {}
    for unit in UNITS:
        short = cpu_seconds(unit * REPEATS)
        long = cpu_seconds(unit * REPEATS * GROWTH)
        ratios[unit] = long / short
    worst = max(ratios, key=ratios.get)
    return {
        f"median ratio of {len(UNITS)} units": median(ratios.values()),
        f"worst ratio, for {worst!r}": ratios[worst],
    }
