"""What several commands share."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import anyio
import typer
from pydantic import ValidationError

from roma_engine.errors import explain
from roma_server.contract.arguments import Arguments
from roma_server.contract.caller import Caller

if TYPE_CHECKING:
    from roma_server.service.runs import Runs

Value = TypeVar("Value")
Given = TypeVar("Given", bound=Arguments)
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `roma-mcp trace` lists them.")]

OPERATOR = Caller(any_file=True)
"""Whoever is at the terminal may name input files outside the roots."""

EXIT_CODES = {"completed": 0, "failed": 1, "cancelled": 1, "partial": 3, "needs_approval": 4, "needs_input": 4}
EXIT_UNFINISHED = 5


def exit_code(status: str) -> int:
    return EXIT_CODES.get(status, EXIT_UNFINISHED)


def parse_arguments(kind: type[Given], **values: Any) -> Given:
    """A verb's arguments, checked as they are for MCP. A fault is a usage error."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise typer.BadParameter(explain(error)) from None


def with_runs(action: "Callable[[Runs], Awaitable[Value]]") -> Value:
    """Run an async action with the service open."""
    from roma_server.app import open_runs

    async def main() -> Value:
        async with open_runs() as runs:
            return await action(runs)

    return anyio.run(main)
