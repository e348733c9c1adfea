"""Which tables a workspace's files hold. Each file is converted to Parquet once. This runs in a worker process."""

import hashlib
import json
import os
import pickle
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from roma_engine import ToolError
from roma_toolkits.archives import unpacked
from roma_toolkits.data.database import to_parquet, unique_names
from roma_toolkits.data.kinds import COMMON_TABLES, DOCUMENTS, TABLES, NoTable, check_parquet_file, sheets_of
from roma_toolkits.data.typed import read_typed
from roma_toolkits.formats.kinds.containers import ARCHIVES, CONTAINERS
from roma_toolkits.paths import RESULTS, AllowedPath, PathGuard

_TYPED_TABLES = f"{RESULTS}/tables"
_LISTS_TABLES = re.compile(r"(^|[;(])\s*show\b|information_schema|duckdb_(tables|columns)")


class Table(NamedTuple):
    name: str
    aliases: list[str]
    file: AllowedPath
    parquet: str
    notes: list[str]
    is_exact: bool = False
    """Its text is as it was written, in whatever Unicode form."""


class Catalogue(NamedTuple):
    tables: list[Table]
    problems: list[str]
    """A sentence for each file that could not be read."""
    all_names: list[str]
    """The table name of every file, loaded or not."""


class _Converted(NamedTuple):
    title: str
    parquet: str
    notes: list[str]


def load_catalogue(workspace: Path, cache: Path, sql: str | None) -> Catalogue:
    """The tables that `sql` may mean, or all."""
    files = _files_by_table_name(workspace, cache)
    all_names = list(files)
    text = unicodedata.normalize("NFC", sql or "").lower()
    wants_all = sql is None or _LISTS_TABLES.search(text)
    words = _words_and_their_starts(text)
    tables = []
    problems = []
    for name, file in files.items():
        is_quoted = f'"{name.lower()}' in text or unicodedata.normalize("NFC", file.name).lower() in text
        if wants_all or is_quoted or _slug(name) in words or name in words:
            try:
                tables += _tables_in(file, name, cache, taken=all_names)
            except NoTable as error:
                if not wants_all:
                    problems.append(str(error))
            except ToolError as error:
                problems.append(f"{file.name} is not a table. {error}")
    return Catalogue(tables, problems, all_names)


def _words_and_their_starts(text: str) -> set[str]:
    """`sales_2024_q1` may be a sheet of the file `sales` or `sales_2024`."""
    words = set()
    for word in re.findall(r"\w{1,1000}", text):
        words.add(word)
        words.update(word[: joint.start()] for joint in re.finditer("_", word))
    return words


def _files_by_table_name(workspace: Path, cache: Path) -> dict[str, AllowedPath]:
    """Files that share a stem are all named by their whole path, so that a new file never takes over a name.

    Other kinds, and what archives hold, are named after the common kinds, so that writing sales.docx does not rename
    the table of sales.csv. A for_each's typed table always has its own name, and stands in for its copy as CSV.
    """
    typed = {}
    for path in sorted((workspace / _TYPED_TABLES).glob("*.json")):
        typed[path.stem] = AllowedPath(path, f"{_TYPED_TABLES}/{path.name}")
    copies = {f"{name}.csv" for name in typed}
    files = [file for file in PathGuard(workspace).walk() if file.name not in copies]
    common = [file for file in files if file.suffix in COMMON_TABLES]
    others = []
    for file in files:
        if file.suffix in CONTAINERS:
            others += _unpacked_once(file, cache)
        elif file.suffix not in COMMON_TABLES:
            others.append(file)
    rarer = [file for file in others if file.suffix in (*TABLES, *ARCHIVES)]
    documents = [file for file in others if file.suffix in DOCUMENTS]

    names = list(typed)
    counts = Counter(map(_slug, names))
    for group in (common, rarer, documents):
        stems = [_slug(os.path.splitext(file.base_name)[0]) for file in group]
        counts.update(stems)
        for stem, file in zip(stems, group, strict=True):
            names.append(stem if counts[stem] == 1 else _slug(file.name))
    return dict(zip(unique_names(names), [*typed.values(), *common, *rarer, *documents], strict=True))


def _unpacked_once(container: AllowedPath, cache: Path) -> list[AllowedPath]:
    """Every query needs the names, and opening thousands of messages for each would be slow."""
    saved = _cache_entry(container, cache).with_suffix(".members")
    if not saved.exists():
        draft = saved.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps(list(unpacked([container], attachments=True))))
        draft.replace(saved)
    files: list[AllowedPath] = pickle.loads(saved.read_bytes())
    return files


def _cache_entry(file: AllowedPath, cache: Path) -> Path:
    return cache / hashlib.sha256(f"{file.name} {file.stamp()}".encode()).hexdigest()


def _is_typed(file: AllowedPath) -> bool:
    return file.name.startswith(f"{_TYPED_TABLES}/")


def _tables_in(file: AllowedPath, name: str, cache: Path, taken: list[str]) -> list[Table]:
    """The file's largest table has `name`. If there are several, each is also named after its sheet."""
    if _is_typed(file):
        [table] = _convert(file, cache)
        copy = AllowedPath(file.path, f"{name}.csv")  # What people know it as, and what a citation names.
        return [Table(name, [copy.name, _slug(name)], copy, table.parquet, table.notes, is_exact=True)]
    if file.suffix == ".parquet":
        check_parquet_file(file)
        return [Table(name, [file.name], file, str(file.path), [])]
    sheets = _convert(file, cache)
    largest, *others = sheets
    if not others:
        return [Table(name, [file.name], file, largest.parquet, largest.notes)]

    wanted = [f"{name}_{_slug(sheet.title)}" for sheet in sheets]
    own_name, *other_names = unique_names(taken + wanted)[len(taken) :]
    if not largest.title:
        own_name = name
    note = f"This is {own_name}, the largest table in {file.name}, which also has {', '.join(other_names)}"
    tables = [Table(name, [own_name, file.name], file, largest.parquet, [note, *largest.notes])]
    for other_name, sheet in zip(other_names, others, strict=True):
        tables.append(Table(other_name, [], file, sheet.parquet, sheet.notes))
    return tables


def _convert(file: AllowedPath, cache: Path) -> list[_Converted]:
    """Workers may convert one file at once, so each writes under its own process id, and renames the list last."""
    manifest = _cache_entry(file, cache)
    if not manifest.exists():
        converted = []
        sheets = {"": read_typed(file.content())} if _is_typed(file) else sheets_of(file)
        for number, (title, sheet) in enumerate(sheets.items()):
            parquet = Path(f"{manifest}-{os.getpid()}-{number}.parquet")
            parquet.write_bytes(to_parquet(sheet))
            converted.append(_Converted(title, str(parquet), sheet.notes))
        draft = manifest.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(converted))
        draft.replace(manifest)
    return [_Converted(*entry) for entry in json.loads(manifest.read_text())]


def _slug(name: str) -> str:
    return re.sub(r"\W+", "_", unicodedata.normalize("NFC", name).lower()).strip("_") or "unnamed"
