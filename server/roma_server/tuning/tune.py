"""A whole tuning: split the examples, search on two parts, and judge what was found on the third."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from roma_engine import RomaError
from roma_server.evaluation import scoring
from roma_server.evaluation.jobs import digest
from roma_server.evaluation.report import Record, difference_lines, framed, outcome, share_text
from roma_server.evaluation.scheduler import Scheduler
from roma_server.tuning.reflection import LONGEST_GUIDANCE, Reflector
from roma_server.tuning.search import Search
from roma_server.tuning.subject import Example, Subject, Trial

PARTS = ("training", "validation", "held_out")
FEWEST_EXAMPLES = 12
KEPT_BACK = 2  # Times the first held-out score's cost, for the second. Guidance makes every prompt longer.


@dataclass
class Findings:
    sizes: dict[str, int] = field(default_factory=dict)
    before: list[Trial] | None = None
    search: Search[Any] | None = None
    after: list[Trial] | None = None
    ran_out: bool = False
    """Whether the budget ended the search."""

    @property
    def has_candidate(self) -> bool:
        return bool(self.search and any(self.search.best.values()))

    @property
    def is_better(self) -> bool:
        return bool(self.before and self.after and _score(self.after) > _score(self.before))


async def tune(
    scheduler: Scheduler,
    subject: Subject[Example],
    reflector: Reflector,
    output: Path,
    *,
    rounds: int,
    seed: int,
    tell: Callable[[str], None],
) -> Record:
    findings = Findings()
    examples = await subject.examples()
    if examples is not None:
        training, validation, held_out = _split(subject, examples, seed)
        findings.sizes = dict(zip(PARTS, map(len, (training, validation, held_out)), strict=True))
        # This comes first, to learn how much of the budget the search must leave.
        findings.before = await subject.attempt(held_out, {})
    if findings.before:
        findings.search = Search(subject, reflector, training, validation, tell)
        with scheduler.keeping_back(KEPT_BACK * scheduler.spent):
            await findings.search.run(rounds, seed)
            findings.ran_out = scheduler.out_of_budget
        if findings.has_candidate and (findings.search.is_finished or findings.ran_out):
            findings.after = await subject.attempt(held_out, findings.search.best)
        scheduler.out_of_budget |= findings.ran_out

    found = _report(scheduler, findings)
    found["reflection_model"] = reflector.name
    found["warnings"] += subject.warnings
    if findings.search and findings.is_better:
        try:
            found["finding"] = subject.save(output, findings.search.best)
        except OSError as error:
            raise RomaError(f"Cannot write {output}: {error.strerror}. Run this again; the work is kept.") from error
        found["output"] = str(output)
    return found


def _split(subject: Subject[Example], examples: Sequence[Example], seed: int) -> list[list[Example]]:
    """Three even parts, whatever the file's order. A repeat is dropped, or it could be both learnt and held out."""
    distinct = {digest(seed, subject.identity(example)): example for example in reversed(examples)}
    if repeats := len(examples) - len(distinct):
        subject.warnings.append(f"Examples that repeat an earlier one ({repeats}) are left out.")
    if len(distinct) < FEWEST_EXAMPLES:
        raise RomaError(f"There are {len(distinct)} different examples. Tuning needs {FEWEST_EXAMPLES}, so label more.")
    shuffled = [distinct[key] for key in sorted(distinct)]
    return [shuffled[start :: len(PARTS)] for start in range(len(PARTS))]


def _score(trials: Sequence[Trial]) -> float:
    return round(fmean(trial.score for trial in trials), 6)


def _figures(trials: Sequence[Trial] | None) -> Record | None:
    return scoring.share([trial.is_right for trial in trials]) | {"score": _score(trials)} if trials else None


def _report(scheduler: Scheduler, findings: Findings) -> Record:
    search = findings.search
    is_judged = bool(findings.after) or not findings.has_candidate
    found = outcome(scheduler, is_whole=bool(search and search.is_finished and is_judged))
    if search and search.useless_replies:
        found["warnings"].append(
            f"In {search.useless_replies} of {search.rounds} rounds the reflection failed, was empty, or was over "
            f"{LONGEST_GUIDANCE:,} characters. A stronger model may do better: see --reflect-with."
        )
    pairs = zip(findings.after or (), findings.before or (), strict=False)
    return found | {
        "improved": findings.is_better,
        "finding": _finding(findings),
        "output": None,
        "examples": findings.sizes,
        "rounds": search.rounds if search else 0,
        "validation_scores": [round(score, 6) for score in search.scores] if search else [],
        "guidance": search.best if search and findings.has_candidate else None,
        "before": _figures(findings.before),
        "after": _figures(findings.after),
        "difference": scoring.compare([(new.is_right, old.is_right) for new, old in pairs], "tuned", "original"),
    }


def _finding(findings: Findings) -> str:
    """Why nothing is written. Where something is, the subject says how to use it."""
    search = findings.search
    if findings.after:
        return "Found nothing better: the best guidance did no better on the held-out examples. Nothing was written."
    if not (search and search.is_finished) or findings.has_candidate:
        return "Not finished, so nothing was written."
    if not search.rounds:
        return "Found nothing better: the training or validation examples were all right already. Nothing was written."
    return "Found nothing better: no proposal beat the original on the validation examples. Nothing was written."


def as_text(found: Record) -> str:
    lines = []
    for name, text in (found["guidance"] or {}).items():
        if text:
            lines += [f"The best guidance for {name}:", *(f"  {line}" for line in text.splitlines()), ""]
    if sizes := found["examples"]:
        lines.append(
            f"Examples: {sizes['training']} to learn from, {sizes['validation']} to choose by, {sizes['held_out']} "
            f"held out. Rounds: {found['rounds']}, with {found['reflection_model']}."
        )
    lines += [f"Held out, {when}: {share_text(found[when])}." for when in ("before", "after") if found[when]]
    if found["difference"]:
        lines.append(difference_lines("Difference", found["difference"], "tuned", "original"))
    return framed(found, [], [*lines, found["finding"]])
