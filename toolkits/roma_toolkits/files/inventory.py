"""What a run was given, in a few lines for its planner."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from statistics import median_low

from anyio.to_thread import run_sync

from roma_engine import ToolError
from roma_toolkits.data.kinds import TABLES
from roma_toolkits.data.rows import table_shapes
from roma_toolkits.files.selection import natural_order
from roma_toolkits.isolated import isolated, time_limit
from roma_toolkits.paths import AllowedPath

MAX_CHARACTERS = 1_500

_LINE_CHARACTERS = 250
_GROUPS_SHOWN = 6
_NAMES_SHOWN = 5
_TABLES_SHOWN = 3
_TABLE_SECONDS = 4
_WORKER_START_SECONDS = 10


async def describe(files: Mapping[str, Path]) -> str:
    """`files` maps each name in the workspace to where its content is. No files give an empty text."""
    if not files:
        return ""
    lines = await run_sync(_overview, files)
    tables = await run_sync(_some_tables, files)
    if tables:
        with suppress(ToolError):  # The planner can do without the columns.
            seconds = _WORKER_START_SECONDS + _TABLE_SECONDS * len(tables)
            lines += await isolated(_describe_tables, tables, seconds=seconds)
    return _shorten("\n".join(_shorten(line, _LINE_CHARACTERS) for line in lines), MAX_CHARACTERS)


def _overview(files: Mapping[str, Path]) -> list[str]:
    sizes = {name: AllowedPath(files[name], name).size() for name in sorted(files, key=natural_order)}
    if len(sizes) <= _NAMES_SHOWN:
        return [f"{name} ({_bytes(size)})" for name, size in sizes.items()]
    names = list(sizes)
    typical = median_low(sizes.values())
    folders = Counter(name.rpartition("/")[0] + "/" if "/" in name else "(top)" for name in names)
    kinds = Counter(PurePosixPath(name).suffix.lower() or "(none)" for name in names)
    return [
        f"{len(names):,} files, {_bytes(sum(sizes.values()))} in all. "
        f"A typical one has {_bytes(typical)}, and the largest {_bytes(max(sizes.values()))}.",
        f"By folder: {_counts(folders)}",
        f"By kind: {_counts(kinds)}",
        f"First: {', '.join(names[:_NAMES_SHOWN])}",
    ]


def _some_tables(files: Mapping[str, Path]) -> list[AllowedPath]:
    names = sorted((name for name in files if name.lower().endswith(TABLES)), key=natural_order)
    names.sort(key=lambda name: name.lower().endswith(".json"))  # Most JSON files are not tables.
    return [AllowedPath(files[name], name) for name in names[:_TABLES_SHOWN]]


def _describe_tables(files: list[AllowedPath]) -> list[str]:
    lines = []
    for file in files:
        try:
            with time_limit(_TABLE_SECONDS, file.name):
                shapes = table_shapes(file)
        except ToolError:
            lines.append(f"The columns of {file.name} were not read.")
            continue
        for title, columns, length in shapes[:_TABLES_SHOWN]:
            label = f"{file.name}, sheet {title}" if len(shapes) > 1 else file.name
            lines.append(f"Table {label}: {length:,} rows of {', '.join(columns)}")
    return lines


def _counts(counts: Counter[str]) -> str:
    shown = ", ".join(f"{name} {count:,}" for name, count in counts.most_common(_GROUPS_SHOWN))
    if len(counts) > _GROUPS_SHOWN:
        return f"{shown}, and {len(counts) - _GROUPS_SHOWN:,} others"
    return shown


def _bytes(size: int) -> str:
    if size >= 10**6:
        return f"{size / 10**6:,.1f} MB"
    if size >= 10**4:
        return f"{size / 10**3:.0f} kB"
    return f"{size:,} bytes"


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
