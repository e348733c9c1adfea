"""A for_each's result, by code: a table if its items have a schema, and otherwise their results in order."""

import re
from collections import Counter
from typing import Any

from roma_engine.citations.bibliography import Bibliography
from roma_engine.citations.joining import join
from roma_engine.loop.for_each import tables
from roma_engine.loop.for_each.items import is_listed_by_code, listing, passed_on, short_name, subtask_id
from roma_engine.loop.node import Node
from roma_engine.loop.votes import DISPUTED
from roma_engine.values.tables import Record, Table
from roma_engine.values.tasks import Finding, Gap, Item, Result

_NUMBERED_LINE = re.compile(r"^(\d+): (.*)", re.MULTILINE)

Pair = tuple[Item, Finding | None]


async def gather(node: Node) -> Result:
    task = node.task
    schema = task.subtask.output_schema
    pairs = _pairs(node, await listing(node))
    findings = [finding for _, finding in pairs if finding]

    if schema is not None:
        result = await _tabulate(node, pairs)
    elif findings:
        result = join(findings, citing=node.run.spec.citations, headed=task.subtask.kind != "write")
    else:
        result = Result(text="The list has no items.", data=[])
    if task.is_list:
        result.items = [passed_on(item, found, has_schema=schema is not None) for item, found in pairs]
        result.listed_by_code = is_listed_by_code(node)
        if schema is None:
            result.data = [finding.result.text for finding in findings if not finding.result.failed]

    result.gaps = [gap for item, finding in pairs if finding for gap in _named_gaps(item, finding)] + node.gaps
    if not node.gaps and len(findings) < len(pairs):
        code = "sample" if node.is_sampling else "skipped_items"
        result.gaps.append(task.gap(code, f"Only {len(findings)} of {len(pairs)} items were done."))
    if findings and all(finding.result.failed for finding in findings):
        return Result(failed=True, gaps=result.gaps)
    return result


def _pairs(node: Node, items: list[Item]) -> list[Pair]:
    """Each item with its finding, if it has one, and then the subtasks that a person added to the plan."""
    findings = dict(node.findings)
    pairs: list[Pair] = []
    for index, item in enumerate(items):
        finding = findings.pop(subtask_id(node.task.subtask, index), None)
        if finding or not _may_be_left_out(node):
            pairs.append((item, finding))
    return pairs + [(Item(name=finding.key), finding) for finding in findings.values()]


def _may_be_left_out(node: Node) -> bool:
    """A person who takes an item out of a reviewed plan does not want it done."""
    is_reviewed = "all_plans" in node.run.spec.review or node.task.subtask.review
    return is_reviewed and not node.gaps and not node.is_sampling


def _named_gaps(item: Item, finding: Finding) -> list[Gap]:
    """A batch's items share one goal, and a long goal is cut before its item's name, so the reason names it too."""
    name = short_name(item)
    return [
        gap if name in gap.reason else gap.model_copy(update={"reason": f"{gap.reason} (Item: {name})"})
        for gap in finding.result.gaps
    ]


async def _tabulate(node: Node, pairs: list[Pair]) -> Result:
    records = [_record(item, finding) for item, finding in pairs]
    table = Table.of(node.task.subtask.output_schema or {}, records)
    result = await tables.save(node, table, Counter(record.status for record in records))
    bibliography = Bibliography(citing=False)
    for _, finding in pairs:
        for source in finding.result.sources if finding else ():
            bibliography.add(source)
    result.sources = bibliography.sources
    return result


def _record(item: Item, finding: Finding | None) -> Record:
    if finding is None:
        return Record(item.name, None, "skipped", None)
    value = _with_quotes_checked(item, finding.result.data)
    return Record(item.name, finding.node_id, status_of_item(item, finding.result), value)


def _with_quotes_checked(item: Item, value: Any) -> Any:
    """Where an item's lines are numbered, each row with a `line` and a `quote` says whether that line has that text."""
    content = item.content or ""
    if not isinstance(value, list) or not _NUMBERED_LINE.match(content):
        return value
    lines = dict(_NUMBERED_LINE.findall(content))
    rows = []
    for row in value:
        if isinstance(row, dict) and "line" in row and isinstance(row.get("quote"), str):
            quoted = row["quote"].strip().partition("\n")[0].split()
            line = lines.get(str(row["line"]), "").split()
            is_found = bool(quoted) and " ".join(quoted) in " ".join(line)
            rows.append(row | {"quote_found": is_found})
        else:
            rows.append(row)
    return rows


def status_of_item(item: Item, result: Result) -> str:
    if any(gap.code == DISPUTED for gap in result.gaps):
        return DISPUTED
    if item.is_partial and result.status == "completed":
        return "partial"
    return result.status
