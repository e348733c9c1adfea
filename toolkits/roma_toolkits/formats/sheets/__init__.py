"""Typed tables from CSV, JSON and xlsx files, with a note on each liberty taken. Everything here blocks."""

from roma_engine import ToolError
from roma_toolkits.formats.delimited import split, unfenced
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.sheets.grids import from_grid, left_out_table
from roma_toolkits.formats.sheets.records import from_json
from roma_toolkits.formats.sheets.sheet import Sheet
from roma_toolkits.formats.sheets.workbooks import from_workbook

LEFT_OUT = ": left out"  # Ends the name of a table of left-out rows. No worksheet can have a colon in its name.

_OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ZIP_SIGNATURE = b"PK\x03\x04"


def read_sheets(content: bytes, suffix: str) -> dict[str, Sheet]:
    """A file's tables by sheet name or JSON key, the largest first, and then those of left-out rows."""
    found = [(name, sheet) for name, sheet in _read(content, suffix).items() if sheet.columns]
    if not found:
        raise ToolError("It holds no table. A table is a header with rows below it, or a JSON list of objects.")
    found.sort(key=lambda item: item[1].length * len(item[1].columns), reverse=True)
    sheets = dict(found)
    for name, sheet in found:
        left_out = left_out_table(sheet)
        if left_out:
            sheets[name + LEFT_OUT] = left_out
    return sheets


def from_text(text: str) -> Sheet:
    grid, delimiter = split(text)
    return from_grid(grid, semicolons=delimiter == ";")


def _read(content: bytes, suffix: str) -> dict[str, Sheet]:
    if not content.strip():
        raise ToolError("The file is empty. Export it again.")
    if content.startswith(_OLD_OFFICE_SIGNATURE):
        raise ToolError("It is an old or password-protected workbook. Save it as xlsx or CSV, without a password.")
    if content.startswith(_ZIP_SIGNATURE):
        return from_workbook(content)
    text = decode(content)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return from_json(unfenced(text))
    return {"": from_text(text)}
