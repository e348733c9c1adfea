"""Two formats that a later release might add, and a process that upgrades a database to them.

python -m tests.engine.storage.upgrading PATH_OR_URL [--pause] [--file-limit BYTES]
"""

import argparse
import sys
from pathlib import Path

import anyio

from roma_engine.errors import StoreError
from roma_engine.storage.databases.schema import MIGRATIONS, Migration
from roma_engine.storage.databases.sqlite import open_sqlite

TODAY = len(MIGRATIONS)


async def label_runs(transaction):
    """Not harmless to repeat: a second time would add a second label to each run."""
    for run_id, goal in await transaction.execute("SELECT id, goal FROM runs"):
        await transaction.execute("INSERT INTO labels VALUES (?, ?)", (run_id, goal.upper()))


SECOND = Migration(TODAY + 1, ["ALTER TABLE runs ADD COLUMN note TEXT NOT NULL DEFAULT 'none'"])
THIRD = Migration(TODAY + 2, ["CREATE TABLE labels (run_id TEXT NOT NULL, label TEXT NOT NULL)"], label_runs)
LATER = (*MIGRATIONS, SECOND, THIRD)


def open_database(place, migrations=MIGRATIONS):
    if not str(place).startswith("postgresql://"):
        return open_sqlite(Path(place), migrations)
    from roma_engine.storage.databases.postgres import open_postgres

    return open_postgres(place, migrations)


async def label_runs_and_pause(transaction):
    await label_runs(transaction)
    print("paused", flush=True)
    await anyio.sleep_forever()


async def main(place, pause):
    third = Migration(THIRD.format, THIRD.statements, label_runs_and_pause) if pause else THIRD
    print("ready", flush=True)
    sys.stdin.readline()  # Lets a test release several processes at the same moment.
    async with open_database(place, (*MIGRATIONS, SECOND, third)):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("place")
    parser.add_argument("--pause", action="store_true", help="Stop in the middle of the last migration.")
    parser.add_argument("--file-limit", type=int, help="Fail to write past this size, as on a full disk.")
    options = parser.parse_args()
    if options.file_limit:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (options.file_limit, options.file_limit))
    try:
        anyio.run(main, options.place, options.pause)
    except StoreError as error:
        sys.exit(str(error))
