"""The scores of one table or two, by column: as data and as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from roma_engine.text.strings import shorten
from roma_engine.text.templates import as_text as value_text
from roma_server.evaluation import scoring
from roma_server.evaluation.report import Record, difference_lines, framed, share_text
from roma_server.evaluation.tables.marks import Mark
from roma_server.terminal import dollars, one_line

MOST_WRONG_SHOWN = 50
Arms = Mapping[str, Sequence[Mark]]


def report(outcome: Record, arms: Arms, columns: Sequence[str], usage: Mapping[str, Record]) -> Record:
    """`usage` is each arm's."""
    failed = sum(mark.status == "failed" for marks in arms.values() for mark in marks)
    if failed:
        outcome["warnings"].append(f"Items that failed ({failed}) count as wrong in every column.")
    return outcome | {
        "arms": {arm: _figures(marks, columns) | {"usage": usage[arm]} for arm, marks in arms.items()},
        "difference": _difference(arms, columns) if len(arms) == 2 else None,
        "rows": [_row(arm, mark, name) for arm, marks in arms.items() for mark in marks for name in columns],
    }


def _figures(marks: Sequence[Mark], columns: Sequence[str]) -> Record:
    graded = [mark for mark in marks if mark.columns]
    return {
        "items": len(marks),
        **scoring.share([mark.is_right for mark in graded]),
        "columns": {name: scoring.share([mark.columns[name] for mark in graded]) for name in columns},
    }


def _difference(arms: Arms, columns: Sequence[str]) -> Record | None:
    first, second = arms.values()
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one.columns and other.columns]
    whole = scoring.compare([(one.is_right, other.is_right) for one, other in pairs], *arms)
    if whole:
        whole["columns"] = {
            name: scoring.compare([(one.columns[name], other.columns[name]) for one, other in pairs], *arms)
            for name in columns
        }
    return whole


def _row(arm: str, mark: Mark, column: str) -> Record:
    grades = {True: "correct", False: "incorrect", None: None}
    return {
        "item": mark.example.item.name,
        "arm": arm,
        "column": column,
        "true_answer": _one_or_all([row[column].written for row in mark.example.gold]),
        "answer": _one_or_all([row[column] for row in mark.given]),
        "grade": grades[mark.columns.get(column)],
        "status": mark.status,
        "run_id": mark.run_id,
        "node_id": mark.node_id,
    }


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values or None


def as_text(found: Record, *, with_rows: bool) -> str:
    wrong = [row for row in found["rows"] if row["grade"] == "incorrect" and with_rows]
    lines = [_row_line(row) for row in wrong[:MOST_WRONG_SHOWN]]
    if len(wrong) > MOST_WRONG_SHOWN:
        lines.append(f"{len(wrong) - MOST_WRONG_SHOWN} more cells are wrong. --output writes them all.")
    summary = [line for arm, figures in found["arms"].items() for line in _arm_lines(arm, figures)]
    if difference := found["difference"]:
        summary.append(difference_lines("Difference", difference, *found["arms"]))
        if len(difference["columns"]) > 1:
            for name, own in difference["columns"].items():
                summary.append(difference_lines(f"In {one_line(name)}", own, *found["arms"]))
    return framed(found, lines, summary)


def _row_line(row: Record) -> str:
    given, wanted = (shorten(one_line(value_text(row[name])), 40) for name in ("answer", "true_answer"))
    return f"{row['run_id']}  {row['arm']:6}  {one_line(row['item'])}  {one_line(row['column'])}: {given}, not {wanted}"


def _arm_lines(arm: str, own: Record) -> list[str]:
    left = own["items"] - own["graded"]
    if not own["graded"]:
        return [f"{arm}: none of {left} graded yet."]
    usage = own["usage"]
    head = f"{arm}: items wholly right {share_text(own)}. {usage['model_calls']} calls, {dollars(usage['cost_usd'])}."
    if left:
        head += f" Left out: {left} not done."
    return [head, *(f"  {one_line(name)}: {share_text(share)}" for name, share in own["columns"].items())]
