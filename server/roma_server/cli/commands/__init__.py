"""The command line. Each module here adds its commands to `app`, and imports what is heavy only when they run."""

import importlib
import pkgutil
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

if TYPE_CHECKING:
    from roma_server.service.runs import Runs

Value = TypeVar("Value")
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `roma-mcp trace` lists them.")]

app = typer.Typer(
    name="roma-mcp",
    help="Hand a hard, long job to a tree of agents. With no command, serves MCP on stdio.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    pass


def with_runs(action: "Callable[[Runs], Awaitable[Value]]") -> Value:
    """Run an async action with the service open."""
    import anyio

    from roma_server.app import open_runs

    async def main() -> Value:
        async with open_runs() as runs:
            return await action(runs)

    return anyio.run(main)


def run_command() -> None:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    for name in sorted(names, key=lambda name: name != "work"):
        importlib.import_module(f"{__name__}.{name}")
    app(prog_name="roma-mcp")
