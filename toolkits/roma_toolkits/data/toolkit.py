"""The `data` toolkit: SQL over the workspace's tables."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.data.catalogue import Catalogue, load_catalogue
from roma_toolkits.data.sql import describe_tables, run_query
from roma_toolkits.formats import text
from roma_toolkits.isolated import isolated

LOAD_SECONDS = 300


class Options(Strict):
    timeout_seconds: float = Field(60, gt=0, le=86_400)


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)

    async def query(sql: Annotated[str, Field(max_length=1_000_000)], context: ToolContext) -> ToolResult:
        """Run DuckDB SQL on the workspace's CSV, JSON, Parquet and workbook files, and the tables in its documents.

        Each file is a table named by its stem: `SELECT * FROM sales` reads sales.csv. Heed the notes in the result.
        """
        catalogue = await _catalogue(context, sql)
        return await isolated(run_query, catalogue, sql, context.mask, seconds=options.timeout_seconds)

    async def tables(context: ToolContext, page: int = 1) -> str:
        """List the tables with their columns, types and row counts."""
        catalogue = await _catalogue(context, None)
        return text.page(context.mask(await isolated(describe_tables, catalogue)), page)

    tools = [Tool.of(function, kinds=("think", "search", "code")) for function in (query, tables)]
    return Toolkit("data", "SQL over the run's CSV, JSON, xlsx and Parquet files.", tools)


async def _catalogue(context: ToolContext, sql: str | None) -> Catalogue:
    cache = await cache_folder(context)
    return await isolated(load_catalogue, context.folder, cache, sql, seconds=LOAD_SECONDS)


async def cache_folder(context: ToolContext) -> Path:
    """Where the run keeps its converted files until it ends."""
    if "data" not in context.state:
        folder = await run_sync(lambda: TemporaryDirectory(prefix="roma-tables-", ignore_cleanup_errors=True))
        context.on_close(lambda: run_sync(folder.cleanup))
        context.state.setdefault("data", Path(folder.name))  # Another leaf may have made one meanwhile.
    return Path(context.state["data"])
