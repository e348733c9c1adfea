"""The process of one detached run: `python -m roma_server.serve.detached RUN [TOKEN]`. See `detach.py`."""

import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio

from roma_engine.errors import DiskFull, NotFound
from roma_engine.owner import Ending, Terms
from roma_engine.storage.leases import CONTEND_SECONDS, Contender
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_engine.text.strings import scrub
from roma_server.app import open_runs
from roma_server.config import settings
from roma_server.runner import work_on
from roma_server.wiring.services import Wiring

PATIENCE_SECONDS = 60  # How long the process waits for a person. A later answer starts another.
ROOM_SECONDS = 3600  # How long it keeps replies for which the disk has no room.
LOG_NAME = "detached.log"
_SIGNALLED = Ending("interrupted", ("stopped", "The run's process was told to stop. Nothing needs mending."))
log = logging.getLogger(__name__)


class _RunLog(logging.Handler):
    """Warnings and errors without their secrets, in the run's folder. There is no file unless there is one of those."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self.secrets: list[str] = []
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        line = scrub(self.format(record), self.secrets)
        with suppress(OSError):  # The run may have been deleted, or the disk be full.
            self._path.touch(mode=0o600)
            with self._path.open("a", encoding="utf-8") as file:
                print(line, file=file)


async def serve_run(run_id: str, token: int | None, run_log: _RunLog) -> None:
    current = settings.load()
    run_log.secrets += current.secrets()
    async with open_runs() as runs, anyio.create_task_group() as tasks:
        tasks.start_soon(_cancel_on_signal, tasks.cancel_scope)
        with suppress(NotFound):
            spec = await runs.store.spec(run_id)
            for toolkit in runs.wiring.toolkits(current, spec.toolkits, spec.agents).values():
                run_log.secrets += toolkit.secrets
            await _work(runs.wiring, run_id, token)
        tasks.cancel_scope.cancel()


async def _cancel_on_signal(scope: anyio.CancelScope) -> None:
    # Windows has no signal receivers.
    with suppress(NotImplementedError), anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await anext(signals)
        scope.cancel()


async def _work(wiring: Wiring, run_id: str, token: int | None) -> None:
    store = wiring.store
    claimed = await _claim(store, run_id, token)
    if claimed is None:
        return
    try:
        await work_on(wiring, claimed, Terms(patience_seconds=PATIENCE_SECONDS, if_cancelled=_SIGNALLED))
    except DiskFull as error:
        log.warning("%s", error)
    with anyio.move_on_after(ROOM_SECONDS):
        while store.writer.has_unsaved:
            await store.signal(run_id).wait(CONTEND_SECONDS)


async def _claim(store: Store, run_id: str, token: int | None) -> RunRecord | None:
    """Take over the starter's claim, or else wait for the lease. None if the run no longer needs this process."""
    if token is not None:
        handed = replace(await store.run(run_id), token=token)
        return handed if await store.reclaim(handed) else None
    contender = Contender(store, run_id)
    while True:
        changed = store.signal(run_id)
        if (await store.run(run_id)).settled:
            return None
        if claimed := await contender.claim():
            return claimed
        await changed.wait(CONTEND_SECONDS)


def main(run_id: str, token: str | None = None) -> None:
    run_log = _RunLog(settings.home() / "runs" / run_id / LOG_NAME)
    logging.getLogger().addHandler(run_log)
    try:
        anyio.run(serve_run, run_id, int(token) if token else None, run_log)
    except Exception:
        log.exception("Process %d stopped.", os.getpid())
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
