"""An evaluation's figures and rows: as data, as text, and as a file."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from roma_engine import RomaError, Usage
from roma_engine.text.strings import shorten
from roma_server.evaluation import scoring
from roma_server.evaluation.arms import Evaluation, Row
from roma_server.evaluation.jobs import GRADES, Job
from roma_server.evaluation.scheduler import Scheduler
from roma_server.service.replies.state import usage_of
from roma_server.terminal import describe_approval, dollars, one_line

Record = dict[str, Any]
UNPRICED = (
    "A model has no known price, so the cost is unknown and the budget cannot bind it. Each run's max_tokens does."
)
# Where the list separator is ; or a tab, a spreadsheet starts a new cell inside our text.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]{0,100}[=+\-@＝＋－＠])""")


def report(evaluation: Evaluation) -> Record:
    judge = evaluation.judge
    rows = [_row(row, judged=bool(judge)) for row in evaluation.rows]
    arms: dict[str, list[Record]] = {}
    for row in rows:
        arms.setdefault(row["arm"], []).append(row)
    found = outcome(evaluation.scheduler, is_whole=all(row["grade"] for row in rows))
    if failed := sum(row["status"] == "failed" for row in rows):
        found["warnings"].append(f"Failed runs ({failed}) count as not attempted. --retry tries them again.")
    return found | {
        "models": evaluation.solvers["roma"].models,
        "judge": judge.name if judge else None,
        "arms": {arm: _figures(own) | {"models": evaluation.solvers[arm].models} for arm, own in arms.items()},
        "difference": _difference(arms) if len(arms) == 2 else None,
        "rows": rows,
    }


def outcome(scheduler: Scheduler, *, is_whole: bool) -> Record:
    """What every report says: how far the work got, what it cost, and what to do next."""
    usage = usage_in(scheduler.jobs())
    status = _status(scheduler, is_whole)
    return {
        "status": status,
        "next": _next(scheduler, status),
        "error": scheduler.fault,
        "usage": {name: amount for name, amount in usage.items() if name != "seconds"},
        "max_cost_usd": scheduler.budget,
        "warnings": [UNPRICED] if usage["cost_usd"] is None else [],
        "pending": [{key: state[key] for key in ("run_id", "requests", "approvals")} for state in scheduler.pending],
    }


def _status(scheduler: Scheduler, is_whole: bool) -> str:
    if scheduler.fault:
        return "interrupted"
    if scheduler.pending:
        return "needs_input"
    return "completed" if is_whole else "partial"


def _next(scheduler: Scheduler, status: str) -> str | None:
    if scheduler.fault:
        return f"Stopped: {scheduler.fault['message']}\nOnce that is mended, run this command again to go on."
    if status == "needs_input":
        return (
            "Answer what is pending, with roma-mcp respond or approve, or have an MCP host call solve with each "
            "run_id. Then run this command again."
        )
    if scheduler.out_of_budget:
        held = sum(job.unspent for job in scheduler.jobs() if job.open)
        why = f", since unfinished runs were given ${held:.2f} to spend" if held else ""
        return f"The budget of ${scheduler.budget:g} allows no more{why}. To go on, raise --max-cost-usd."
    return "Some rows have no grade. To try them again, run this with --retry." if status == "partial" else None


def usage_in(jobs: Iterable[Job]) -> Record:
    runs = [run for job in jobs for run in job.runs]
    total = Usage()
    for run in runs:
        total.add(run.usage)
    return usage_of(total, sum(run.seconds for run in runs))


def _row(row: Row, *, judged: bool) -> Record:
    job = row.solving
    golds = row.question.answers
    run = job.runs[-1] if job.runs else None
    judgement = row.judging.runs[-1] if row.judging and row.judging.runs else None
    status = _job_status(job)
    scored = job.ended and status != "cancelled"
    answer = scoring.short_answer(row.reply)
    exact = scoring.exact_match(answer, golds)
    errors = [each.error_message for each in (judgement, run) if each and each.error_message]
    usage = usage_in([job])
    return {
        "id": row.question.id,
        "arm": row.arm,
        "question": row.question.text,
        "true_answer": golds[0],
        "answer": answer or None,
        "grade": grade_of(row, judged=judged),
        "exact_match": exact if scored else None,
        "f1": round(scoring.f1(answer, golds), 4) if scored else None,
        "status": status,
        "error": errors[0] if errors else None,
        **{name: usage[name] for name in ("cost_usd", "model_calls", "input_tokens", "output_tokens", "seconds")},
        "run_id": run.id if run else None,
        "judge_run_id": judgement.id if judgement else None,
    }


def _job_status(job: Job) -> str:
    if not job.runs:
        return "not_run"
    return job.runs[-1].status if job.ended else "unfinished"


def grade_of(row: Row, *, judged: bool) -> str | None:
    if not row.solving.ended or _job_status(row.solving) == "cancelled":
        return None
    if not row.reply:
        return "not_attempted"
    if judged:
        return row.verdict
    exact = scoring.exact_match(scoring.short_answer(row.reply), row.question.answers)
    return "correct" if exact else "incorrect"


def _figures(rows: Sequence[Record]) -> Record:
    """Only graded rows count, so one that was not run is neither right nor wrong."""
    graded = [row for row in rows if row["grade"]]
    grades = Counter(row["grade"] for row in graded)

    def mean(name: str) -> float | None:
        values = [row[name] for row in graded]
        return round(fmean(values), 6) if values and None not in values else None

    return {
        "questions": len(rows),
        **scoring.share([row["grade"] == "correct" for row in graded]),
        **{grade: grades[grade] for grade in GRADES},
        "exact_match": mean("exact_match"),
        "f1": mean("f1"),
        "mean_cost_usd": mean("cost_usd"),
        "mean_model_calls": mean("model_calls"),
        "median_seconds": round(median(row["seconds"] for row in graded), 3) if graded else None,
    }


def _difference(arms: dict[str, list[Record]]) -> Record | None:
    pairs = [
        (one["grade"] == "correct", other["grade"] == "correct")
        for one, other in zip(*arms.values(), strict=True)
        if one["grade"] and other["grade"]
    ]
    return scoring.compare(pairs, *arms)


def as_text(found: Record, *, with_rows: bool) -> str:
    lines = [_row_line(row) for row in found["rows"] if row["run_id"] and with_rows]
    return framed(found, lines, _summary(found))


def framed(found: Record, row_lines: Sequence[str], summary: Sequence[str]) -> str:
    """A report's own lines, with what waits before them, and the cost and the next step after."""
    paragraphs = []
    for state in found["pending"]:
        paragraphs += _pending_texts(state)
    if row_lines and not paragraphs:
        paragraphs.append("\n".join([*row_lines, "To see a row's steps: roma-mcp trace RUN"]))
    usage = found["usage"]
    cost = f"In all: {usage['model_calls']} model calls, {dollars(usage['cost_usd'])}."
    if found["max_cost_usd"] is not None:
        cost += f" Budget: ${found['max_cost_usd']:g}."
    paragraphs.append("\n".join([*summary, cost, *found["warnings"]]))
    if found["next"]:
        paragraphs.append(found["next"])
    return "\n\n".join(paragraphs)


def _summary(found: Record) -> list[str]:
    models = ", ".join(dict.fromkeys(name for arm in found["arms"].values() for name in arm["models"].values()))
    lines = [f"Models: {models}. Graded by {found['judge'] or 'exact match'}."]
    lines += [_arm_lines(arm, figures) for arm, figures in found["arms"].items()]
    if found["difference"]:
        lines.append(difference_lines("Difference", found["difference"], *found["arms"]))
    return lines


def _row_line(row: Record) -> str:
    state = row["grade"] or ("not judged" if row["answer"] else row["status"])
    question = shorten(one_line(row["question"]), 40)
    answer = shorten(one_line(row["answer"] or ""), 40)
    return f"{row['run_id']}  {row['arm']:8}  {state:13}  {question:40}  {answer}".rstrip()


def _arm_lines(arm: str, own: Record) -> str:
    left = own["questions"] - own["graded"]
    if not own["graded"]:
        return f"{arm}: none of {left} graded yet."
    return (
        f"{arm}: accuracy {share_text(own)}, {own['not_attempted']} not attempted."
        + (f" Left out: {left} not run or not graded." if left else "")
        + f"\n  Exact match {own['exact_match']:.1%}, F1 {own['f1']:.1%}. A question: "
        f"{dollars(own['mean_cost_usd'])}, {own['mean_model_calls']:.1f} calls, median {own['median_seconds']:.1f} s."
    )


def difference_lines(heading: str, difference: Record, first: str, second: str) -> str:
    ahead, low, high = (100 * value for value in (difference["accuracy"], *difference["interval"]))
    finding = "That could be chance"
    if difference["beyond_chance"]:
        subject = "Recursion" if second == "baseline" else first
        finding = f"{subject} did better" if ahead > 0 else f"{subject} did worse"
    other = "the baseline" if second == "baseline" else second
    return (
        f"{heading}: {ahead:+.1f} points (95% interval {low:+.1f} to {high:+.1f}) on {difference['pairs']} pairs.\n"
        f"  Only {first} was right on {difference[f'only_{first}']}, only {other} on {difference[f'only_{second}']}. "
        f"{finding}."
    )


def share_text(share: Record) -> str:
    low, high = share["interval"]
    return f"{share['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), {share['correct']} of {share['graded']}"


def _pending_texts(state: Record) -> list[str]:
    run_id = state["run_id"]
    return [
        *(f"{describe_approval(one)}Decide: roma-mcp approve {run_id} {one['id']}" for one in state["approvals"]),
        *(
            f"=== Run {run_id}, request {one['id']} ({one['role']}) ===\n{one['prompt']}\n\n"
            f"Answer: roma-mcp respond {run_id} {one['id']} 'TEXT'"
            for one in state["requests"]
        ),
    ]


def write_rows(path: Path, rows: Sequence[Record]) -> None:
    as_csv = path.suffix.lower() == ".csv"
    try:
        # Without the byte order mark, Excel takes UTF-8 for the local code page.
        with path.open("w", encoding="utf-8-sig" if as_csv else "utf-8", newline="") as file:
            if as_csv:
                writer = csv.writer(file)
                writer.writerow(rows[0].keys())
                writer.writerows(map(_cell, row.values()) for row in rows)
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    except OSError as error:
        raise RomaError(f"Cannot write {path}: {error.strerror}. Run this again; finished work is kept.") from error


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA.sub("'", value) if isinstance(value, str) else value
