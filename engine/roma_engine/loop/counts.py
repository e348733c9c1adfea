"""An answer that no model writes or checks: how often each value stands in the tables' columns of labels."""

from collections.abc import Iterable

from roma_engine.values.tables import markdown, tallies
from roma_engine.values.tasks import Finding, Result, Subtask


def makes_table(subtask: Subtask) -> bool:
    return bool(subtask.for_each) and subtask.output_schema is not None


def tables_among(findings: Iterable[Finding]) -> list[Finding]:
    return [found for found in findings if found.subtask and makes_table(found.subtask) and not found.result.failed]


def count(tables: Iterable[Finding]) -> Result:
    paragraphs = []
    for table in tables:
        assert table.subtask and table.subtask.output_schema is not None and isinstance(table.result.data, list)
        paragraphs.append(table.result.text.partition("\n")[0])  # Its name and size, and what became of its items.
        paragraphs += map(markdown, tallies(table.subtask.output_schema, table.result.data))
    return Result(text="\n\n".join(paragraphs))
