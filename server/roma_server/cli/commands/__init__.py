"""The command line, with a module for each topic. A command imports what is heavy only when it runs."""

from importlib.metadata import version
from typing import Annotated

import typer

from roma_server.cli.commands import evaluate, export, keep, look, recipes, serve, setup, team, tune, work

app = typer.Typer(
    name="roma-mcp",
    help="Hand a hard, long job to a tree of agents. With no command, serves MCP on stdio.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for topic in (work, recipes, evaluate, tune, look, setup, export, keep, team, serve):
    app.add_typer(topic.commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"roma-mcp {version('roma-mcp')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before any command."""


def run_command() -> None:
    app(prog_name="roma-mcp")
