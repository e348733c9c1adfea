"""Which files hold tables, and their tables. This runs in a worker process."""

from roma_engine import ToolError
from roma_toolkits.archives import Member, members
from roma_toolkits.data.database import check_parquet
from roma_toolkits.formats.kinds import office
from roma_toolkits.formats.kinds.containers import ARCHIVES
from roma_toolkits.formats.parsing import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE
from roma_toolkits.formats.sheets import by_size, read_sheets
from roma_toolkits.formats.sheets.markdown import from_markdown
from roma_toolkits.formats.sheets.sheet import Sheet
from roma_toolkits.paths import AllowedPath

COMMON_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".parquet")
TABLES = (*COMMON_TABLES, ".xls", ".xlsb", ".ods")
DOCUMENTS = (*office.SUFFIXES, ".html", ".htm", ".xhtml", ".ipynb", ".eml")  # These may have tables amid their text.


class NoTable(ToolError):
    """A document that was read, and has none."""


def sheets_of(file: AllowedPath) -> dict[str, Sheet]:
    """For any kind but Parquet. A document's tables are named by their position."""
    if file.suffix in ARCHIVES:  # Any other has given way to its files.
        members(file)
        raise ToolError("The archive is empty.")
    if file.suffix not in DOCUMENTS and not _is_html_export(file):
        return read_sheets(file.content(), file.suffix)
    sheets = from_markdown(file.document().text)
    if not any(sheet.columns for sheet in sheets.values()):
        raise NoTable(f"{file.name} has no table. Read it, or list it by file, page or chunk.")
    return by_size(sheets)


def check_parquet_file(file: AllowedPath) -> None:
    if isinstance(file, Member):
        raise ToolError("Parquet is not read inside an archive. Unpack it first.")
    check_parquet(file.path)


def _is_html_export(file: AllowedPath) -> bool:
    """Web applications save an HTML table under the name of a workbook."""
    if file.suffix != ".xls":
        return False
    content = file.content()
    return not content.startswith((ZIP_SIGNATURE, OLD_OFFICE_SIGNATURE)) and file.document().is_reduced
