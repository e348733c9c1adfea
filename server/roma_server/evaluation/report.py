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
from roma_server.evaluation.jobs import GRADES, Job
from roma_server.evaluation.scheduler import Evaluation, Row
from roma_server.service.state import usage_of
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
    usage = _usage(evaluation.jobs())
    warnings = [UNPRICED] if usage["cost_usd"] is None else []
    if failed := sum(row["status"] == "failed" for row in rows):
        warnings.append(f"Failed runs ({failed}) count as not attempted. --retry tries them again.")
    status = _status(evaluation, rows)
    return {
        "status": status,
        "next": _next(evaluation, status),
        "error": evaluation.fault,
        "models": evaluation.solver.models,
        "judge": judge.name if judge else None,
        "arms": {arm: _figures(own) for arm, own in arms.items()},
        "difference": _difference(*arms.values()) if len(arms) == 2 else None,
        "usage": {name: amount for name, amount in usage.items() if name != "seconds"},
        "max_cost_usd": evaluation.budget,
        "warnings": warnings,
        "pending": [{key: state[key] for key in ("run_id", "requests", "approvals")} for state in evaluation.pending],
        "rows": rows,
    }


def _status(evaluation: Evaluation, rows: Sequence[Record]) -> str:
    if evaluation.fault:
        return "interrupted"
    if evaluation.pending:
        return "needs_input"
    return "completed" if all(row["grade"] for row in rows) else "partial"


def _next(evaluation: Evaluation, status: str) -> str | None:
    if evaluation.fault:
        return f"Stopped: {evaluation.fault['message']}\nOnce that is mended, run this command again to go on."
    if status == "needs_input":
        return (
            "Answer what is pending, with roma-mcp respond or approve, or have an MCP host call solve with each "
            "run_id. Then run this command again."
        )
    if evaluation.out_of_budget:
        held = sum(job.unspent for job in evaluation.jobs() if job.open)
        why = f", since unfinished runs were given ${held:.2f} to spend" if held else ""
        return f"The budget of ${evaluation.budget:g} allows no more{why}. To go on, raise --max-cost-usd."
    return "Some rows have no grade. To try them again, run this with --retry." if status == "partial" else None


def _usage(jobs: Iterable[Job]) -> Record:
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
    grade = _grade(row, judged=judged, exact=exact)
    errors = [each.error_message for each in (judgement, run) if each and each.error_message]
    usage = _usage([job])
    return {
        "id": row.question.id,
        "arm": row.arm,
        "question": row.question.text,
        "true_answer": golds[0],
        "answer": answer or None,
        "grade": grade if scored else None,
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


def _grade(row: Row, *, judged: bool, exact: bool) -> str | None:
    if not row.reply:
        return "not_attempted"
    if judged:
        return row.verdict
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
        "graded": len(graded),
        **{grade: grades[grade] for grade in GRADES},
        "accuracy": round(grades["correct"] / len(graded), 6) if graded else None,
        "interval": [round(end, 6) for end in scoring.wilson(grades["correct"], len(graded))] if graded else None,
        "exact_match": mean("exact_match"),
        "f1": mean("f1"),
        "mean_cost_usd": mean("cost_usd"),
        "mean_model_calls": mean("model_calls"),
        "median_seconds": round(median(row["seconds"] for row in graded), 3) if graded else None,
    }


def _difference(roma: Sequence[Record], baseline: Sequence[Record]) -> Record | None:
    pairs = Counter(
        (one["grade"] == "correct", other["grade"] == "correct")
        for one, other in zip(roma, baseline, strict=True)
        if one["grade"] and other["grade"]
    )
    if not pairs:
        return None
    only_roma = pairs[True, False]
    only_baseline = pairs[False, True]
    ahead, low, high = scoring.paired_difference(pairs[True, True], only_roma, only_baseline, pairs[False, False])
    return {
        "pairs": pairs.total(),
        "only_roma": only_roma,
        "only_baseline": only_baseline,
        "accuracy": round(ahead, 6),
        "interval": [round(low, 6), round(high, 6)],
    }


def as_text(found: Record, *, with_rows: bool) -> str:
    paragraphs = []
    for state in found["pending"]:
        paragraphs += _pending_texts(state)
    started = [row for row in found["rows"] if row["run_id"]]
    if with_rows and started and not paragraphs:
        paragraphs.append("\n".join([*map(_row_line, started), "To see a row's steps: roma-mcp trace RUN"]))
    paragraphs.append(_summary(found))
    if found["next"]:
        paragraphs.append(found["next"])
    return "\n\n".join(paragraphs)


def _summary(found: Record) -> str:
    models = ", ".join(dict.fromkeys(found["models"].values()))
    lines = [f"Models: {models}. Graded by {found['judge'] or 'exact match'}."]
    lines += [_arm_lines(arm, figures) for arm, figures in found["arms"].items()]
    if found["difference"]:
        lines.append(_difference_lines(found["difference"]))
    usage = found["usage"]
    cost = dollars(usage["cost_usd"])
    lines.append(f"In all: {usage['model_calls']} model calls, {cost}. Budget: ${found['max_cost_usd']:g}.")
    return "\n".join(lines + found["warnings"])


def _row_line(row: Record) -> str:
    state = row["grade"] or ("not judged" if row["answer"] else row["status"])
    question = shorten(one_line(row["question"]), 40)
    answer = shorten(one_line(row["answer"] or ""), 40)
    return f"{row['run_id']}  {row['arm']:8}  {state:13}  {question:40}  {answer}".rstrip()


def _arm_lines(arm: str, own: Record) -> str:
    left = own["questions"] - own["graded"]
    if not own["graded"]:
        return f"{arm}: none of {left} graded yet."
    low, high = own["interval"]
    return (
        f"{arm}: accuracy {own['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"{own['correct']} of {own['graded']}, {own['not_attempted']} not attempted."
        + (f" Left out: {left} not run or not graded." if left else "")
        + f"\n  Exact match {own['exact_match']:.1%}, F1 {own['f1']:.1%}. A question: "
        f"{dollars(own['mean_cost_usd'])}, {own['mean_model_calls']:.1f} calls, median {own['median_seconds']:.1f} s."
    )


def _difference_lines(difference: Record) -> str:
    ahead, low, high = (100 * value for value in (difference["accuracy"], *difference["interval"]))
    sure = low * high > 0 and scoring.is_beyond_chance(difference["only_roma"], difference["only_baseline"])
    finding = "That could be chance"
    if sure:
        finding = "Recursion did better" if ahead > 0 else "Recursion did worse"
    return (
        f"Difference: {ahead:+.1f} points (95% interval {low:+.1f} to {high:+.1f}) on {difference['pairs']} pairs.\n"
        f"  Only roma was right on {difference['only_roma']}, only the baseline on {difference['only_baseline']}. "
        f"{finding}."
    )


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
    return _FORMULA.sub("'", value) if isinstance(value, str) else value
