"""Moving from a laptop's database to a team's."""

from collections import Counter
from typing import Annotated

import anyio
import typer

from roma_engine import RomaError
from roma_server.cli.commands import app


@app.command(rich_help_panel="Team")
def migrate(
    to: Annotated[str, typer.Option(metavar="URL", help="A PostgreSQL URL. The password may be in PGPASSWORD.")],
) -> None:
    """Copy the SQLite history and tokens to PostgreSQL, and the files to storage_url if that is set."""
    from roma_engine.storage.migrate import copy_history
    from roma_engine.storage.workspace import LocalBlobs
    from roma_server.config import settings
    from roma_server.terminal import say
    from roma_server.wiring.storage import open_bucket, open_server

    source, folder = settings.home() / "roma.db", settings.home() / "runs"
    storage_url = settings.load().storage_url
    if not source.is_file():
        raise RomaError(f"There is no history at {source}. Set ROMA_HOME to the folder that holds roma.db.")

    async def copy() -> Counter[str]:
        async with open_server(to) as target:
            bucket = await open_bucket(storage_url) if storage_url else None
            return await copy_history(source, target, LocalBlobs(folder), bucket)

    copied = anyio.run(copy)
    say(f"Runs copied: {copied['runs']}. Already there: {copied['present']}.")
    say(f"File versions copied: {copied['files']}." if storage_url else f"The runs' files stay in {folder}.")
    say("Set database_url to use the copy.")
