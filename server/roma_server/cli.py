"""The entry point. A host that starts us with no arguments does not wait for the command line's libraries."""

import io
import sys

from roma_engine.errors import RomaError, first_cause


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        if sys.argv[1:]:
            from roma_server.commands import run_command

            run_command()
        else:
            import anyio

            from roma_server.stdio import serve_stdio

            anyio.run(serve_stdio)
    except Exception as caught:
        if not isinstance(error := first_cause(caught), RomaError):
            raise
        from roma_server.terminal import inert

        print(f"roma-mcp: {inert(str(error))}", file=sys.stderr)
        sys.exit(1)
