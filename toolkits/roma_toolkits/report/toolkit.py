"""The `report` toolkit: documents, workbooks and charts in the workspace."""

import json
from typing import Annotated, Any

from anyio.to_thread import run_sync
from pydantic import BeforeValidator, Field

from roma_engine import Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.data.toolkit import cache_folder
from roma_toolkits.formats.notes import note_line
from roma_toolkits.isolated import isolated
from roma_toolkits.paths import MAX_FILE_BYTES, AllowedPath, writable_as
from roma_toolkits.report import chart as charts
from roma_toolkits.report import documents
from roma_toolkits.report.output import Output, Paper
from roma_toolkits.report.workbook import MAX_SHEETS, query_workbook

_MAX_NOTES = 20


class Options(Strict):
    paper: Paper = "a4"
    timeout_seconds: float = Field(180, gt=0, le=86_400)


def _parsed(value: Any) -> Any:
    """Models often send an object as JSON text."""
    return json.loads(value) if isinstance(value, str) else value


Sheets = Annotated[dict[str, str], Field(min_length=1, max_length=MAX_SHEETS), BeforeValidator(_parsed)]
Spec = Annotated[dict[str, Any], BeforeValidator(_parsed)]


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)
    seconds = options.timeout_seconds

    async def document(path: str, markdown: str, context: ToolContext) -> ToolResult:
        """Write Markdown as a .docx, .pdf or .html file, if one is asked for.

        Show a chart with ![caption](chart.png). Citation marks, links and [^footnotes] become the reference list.
        """
        file = await run_sync(writable_as, context.folder, path, documents.SUFFIXES)
        draft = documents.Draft(markdown, context.folder, file.name, options.paper, citable=context.sources)
        return await _save(context, file, await isolated(documents.write_document, draft, seconds=seconds))

    async def workbook(path: str, sheets: Sheets, context: ToolContext) -> ToolResult:
        """Write an .xlsx file. `sheets` maps each sheet's name to DuckDB SQL on the workspace's tables."""
        file = await run_sync(writable_as, context.folder, path, [".xlsx"])
        cache = await cache_folder(context)
        return await _save(
            context, file, await isolated(query_workbook, context.folder, cache, sheets, seconds=seconds)
        )

    async def chart(path: str, sql: str, spec: Spec, context: ToolContext) -> ToolResult:
        """Draw a query's rows as a .png file. `spec` is Vega-Lite without `data`."""
        file = await run_sync(writable_as, context.folder, path, charts.SUFFIXES)
        cache = await cache_folder(context)
        output = await isolated(charts.draw_chart, context.folder, cache, file.suffix, sql, spec, seconds=seconds)
        return await _save(context, file, output)

    tools = [Tool.of(tool, effects="workspace", kinds=("write", "code")) for tool in (document, workbook, chart)]
    return Toolkit("report", "Make Word, PDF and HTML documents, Excel workbooks and charts.", tools)


async def _save(context: ToolContext, file: AllowedPath, output: Output) -> ToolResult:
    if len(output.content) > MAX_FILE_BYTES:
        raise ToolError(f"A file can have at most {MAX_FILE_BYTES // 10**6} MB. Split it.")
    name = await context.write(file.name, output.content)
    notes = list(output.notes)
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"There are {len(notes) - _MAX_NOTES} more notes"]
    lines = [f"Wrote {name} ({len(output.content):,} bytes).", *map(note_line, notes)]
    return ToolResult(text="\n".join(lines), sources=list(output.sources))
