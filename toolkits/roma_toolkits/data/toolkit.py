"""The `data` toolkit: SQL over the workspace's tables."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.data import sql as database
from roma_toolkits.formats import text as reading
from roma_toolkits.isolated import isolated

LOAD_SECONDS = 300


class Options(Strict):
    timeout_seconds: float = Field(60, gt=0, le=86_400)


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)

    async def query(sql: Annotated[str, Field(max_length=1_000_000)], context: ToolContext) -> ToolResult:
        """Run DuckDB SQL on the workspace's CSV, JSON, xlsx and Parquet files.

        Each file is a table named by its stem: `SELECT * FROM sales` reads sales.csv. Heed the notes in the result.
        """
        return await isolated(database.query, await _catalogue(context, sql), sql, seconds=options.timeout_seconds)

    async def tables(context: ToolContext, page: int = 1) -> str:
        """List the tables with their columns, types and row counts."""
        return reading.page(await isolated(database.describe, await _catalogue(context, None)), page)

    tools = [Tool.of(function, kinds=("think", "search", "code")) for function in (query, tables)]
    return Toolkit("data", "SQL over the run's CSV, JSON, xlsx and Parquet files.", tools)


async def _catalogue(context: ToolContext, sql: str | None) -> database.Catalogue:
    if "data" not in context.state:
        made = await run_sync(lambda: TemporaryDirectory(prefix="roma-tables-", ignore_cleanup_errors=True))
        context.on_close(lambda: run_sync(made.cleanup))
        context.state.setdefault("data", Path(made.name))
    return await isolated(database.catalogue, context.folder, context.state["data"], sql, seconds=LOAD_SECONDS)
