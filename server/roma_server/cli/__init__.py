"""The entry point. A host that starts us with no arguments does not wait for the command line's libraries."""

import gc
import io
import os
import sys

# Objects made between collections. At Python's 700, collecting takes a tenth of start-up and of a wide run.
COLLECT_EVERY = 50_000


def main() -> None:
    _use_utf8()
    gc.set_threshold(COLLECT_EVERY, 3, 3)
    try:
        _dispatch()
    except Exception as caught:
        from roma_engine.errors import RomaError, first_cause
        from roma_server.terminal import say

        error = first_cause(caught)
        if not isinstance(error, RomaError):
            raise
        say(f"roma-mcp: {error}", aside=True)
        sys.exit(1)


def _use_utf8() -> None:
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.ignore_environment:
        # A host may start us with no locale. Only a restart in UTF-8 mode lets us open a file named café.md.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def _dispatch() -> None:
    if sys.argv[1:]:
        from roma_server.cli.commands import run_command

        run_command()
    else:
        gc.disable()  # Importing makes many objects and little garbage, so collecting would only delay the host.
        import anyio

        from roma_server.serve.stdio import serve_stdio

        gc.freeze()
        gc.enable()
        anyio.run(serve_stdio)
