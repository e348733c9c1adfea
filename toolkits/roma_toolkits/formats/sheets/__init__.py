"""Typed tables from CSV, JSON and workbooks, with a note on each liberty taken. Everything here blocks."""

from roma_engine import ToolError
from roma_toolkits.formats.delimited import split, unfenced
from roma_toolkits.formats.encodings import decode_and_name
from roma_toolkits.formats.parsing import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE
from roma_toolkits.formats.sheets.grids import from_grid, left_out_table
from roma_toolkits.formats.sheets.records import from_json
from roma_toolkits.formats.sheets.sheet import Sheet
from roma_toolkits.formats.sheets.workbooks import WORKBOOKS, from_workbook

LEFT_OUT = ": left out"  # Ends the name of a table of left-out rows. No worksheet can have a colon in its name.
# Any other may be a wrong guess: the byte that is £ in Western Europe is Ł in the East.
_USUAL_ENCODINGS = ("ascii", "utf", "windows-1252", "cp1252")


def read_sheets(content: bytes, suffix: str) -> dict[str, Sheet]:
    """A file's tables by sheet name or JSON key, the largest first, and then those of left-out rows."""
    return by_size(_read(content, suffix))


def by_size(tables: dict[str, Sheet]) -> dict[str, Sheet]:
    found = [(name, sheet) for name, sheet in tables.items() if sheet.columns]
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
    if content.startswith((ZIP_SIGNATURE, OLD_OFFICE_SIGNATURE)):
        return from_workbook(content)
    text, encoding = decode_and_name(content)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return from_json(unfenced(text))
    if suffix in WORKBOOKS and text.lstrip().startswith("<"):
        raise ToolError("It is XML, not a workbook. Open it in a spreadsheet, and save it as xlsx.")
    sheet = from_text(text)
    if not encoding.lower().startswith(_USUAL_ENCODINGS):
        sheet.notes.append(f"The encoding was guessed as {encoding}. If a character looks wrong, save it as UTF-8")
    return {"": sheet}
