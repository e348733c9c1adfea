"""Taking a run out, in the form that the file's name asks for."""

from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

from roma_engine import RomaError
from roma_server.cli.commands.common import OPERATOR, AsJson, RunId, with_runs
from roma_server.cli.commands.keep import PANEL
from roma_server.terminal import say

commands = typer.Typer()

Form = Literal["json", "markdown", "md", "docx", "pdf", "html", "xlsx", "csv"]
_OTHER_NAMES = {"markdown": "md", "htm": "html"}
_BINARY = ("docx", "pdf", "xlsx")


@commands.command(rich_help_panel=PANEL)
def export(
    run_id: RunId,
    form: Annotated[Form | None, typer.Option("--format", help="Default: what the file's name says, or json.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file to write, in place of stdout.")] = None,
    table: Annotated[str | None, typer.Option(help="For csv and xlsx: which of the run's tables.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run as a report (.docx, .pdf, .html, .md), as tables (.xlsx, .csv), or with every step (.json)."""
    from roma_server.cli.exports import export_run

    chosen = _choose_form("json" if as_json else form, output)
    if table and chosen not in ("csv", "xlsx"):
        raise typer.BadParameter("--table is only for .csv and .xlsx.")
    name = output.name if output else ""
    exported = with_runs(lambda runs: export_run(runs, OPERATOR, run_id, chosen, name, table))

    if output is None:
        say(exported.content.decode("utf-8-sig").removesuffix("\n").removesuffix("\r"))
    else:
        try:
            output.touch(mode=0o600)
            output.write_bytes(exported.content)
        except OSError as error:
            raise RomaError(f"Cannot write {output}: {error.strerror}.") from error
    for note in exported.notes:
        say(f"{note}.", aside=True)


def _choose_form(asked: str | None, output: Path | None) -> str:
    suffix = output.suffix.removeprefix(".").lower() if output else ""
    named = _OTHER_NAMES.get(suffix, suffix)
    form = _OTHER_NAMES.get(asked, asked) if asked else named or "json"
    if form not in get_args(Form):
        raise typer.BadParameter(
            f"A run cannot be written as .{suffix}. End the name with .docx, .pdf, .html, .md, .xlsx, .csv or .json, "
            "or give --format."
        )
    if named in _BINARY and form != named:
        raise typer.BadParameter(f"A .{named} file cannot hold {form}. Change the name, or leave out the format.")
    if output is None and form in _BINARY:
        raise typer.BadParameter(f"{form} needs a file. Add -o NAME.{form}.")
    return form
