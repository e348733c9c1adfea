"""Handing detached runs to processes of their own. Such a process is `serve/detached.py`.

Whoever is asked to resume a detached run claims it, starts the process and passes it the lease, so the run never looks
stopped in between. The process is told only the run's id and the lease's token. It inherits the environment.
"""

import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from roma_engine import RomaError
from roma_engine.errors import StoreError
from roma_engine.storage.leases import CONTEND_SECONDS, RENEW_SECONDS, Contender
from roma_engine.storage.records import RunRecord
from roma_engine.storage.store import Store
from roma_engine.storage.writer import Fenced
from roma_server.config import profiles
from roma_server.config.settings import Settings
from roma_server.runner import LocalRunner
from roma_server.wiring.models import settings_by_role

PROGRAM = [sys.executable, "-P", "-m", "roma_server.serve.detached"]  # -P: import nothing from the working directory.
MOST_STARTS = 3  # Without a caller's asking again. A process that keeps dying must not keep spending.

if sys.platform == "win32":
    _CREATION_FLAGS = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
else:
    _CREATION_FLAGS = 0


def refuse_in_host_mode(settings: Settings, profile: str | None) -> None:
    if profile not in profiles.descriptions(settings):
        profile = None
    models = settings_by_role(profiles.apply(settings, profile))
    del models["default"]
    if any(model.model == "host" and not model.is_program for model in models.values()):
        raise RomaError(
            "detach cannot work in host mode: the host is this run's model, so nothing could go on once it has quit. "
            "Set a model or a cli under [models.default] in roma.toml, or leave out detach."
        )


class DetachingRunner:
    """Works on runs in this process, except for the detached ones."""

    works_here = True

    def __init__(self, local: LocalRunner, store: Store, tasks: TaskGroup) -> None:
        self._local = local
        self._store = store
        self._tasks = tasks
        self._supervisors: dict[str, _Supervisor] = {}

    @property
    def faults(self) -> Mapping[str, str]:
        return self._local.faults

    def is_attended(self, run: RunRecord) -> bool:
        return run.id in self._supervisors or self._local.is_attended(run)

    async def detach(self, run_id: str) -> None:
        if not await self._store.detach(run_id):
            return
        run = await self._store.run(run_id)
        if run.owned and not run.settled:
            # Its owner lets go once the calls in flight are recorded. By then this process may have ended.
            await self._supervisor_of(run_id).start(None)

    async def resume(self, run_id: str) -> None:
        run = await self._store.run(run_id)
        if not run.detached:
            await self._local.resume(run_id)
        elif not run.settled:
            self._local.faults.pop(run_id, None)
            await self._supervisor_of(run_id).ask()

    def _supervisor_of(self, run_id: str) -> "_Supervisor":
        if run_id not in self._supervisors:
            self._supervisors[run_id] = _Supervisor(self._store, run_id)
            self._tasks.start_soon(self._supervise, run_id)
        return self._supervisors[run_id]

    async def _supervise(self, run_id: str) -> None:
        try:
            await self._supervisors[run_id].watch()
        except StoreError as error:
            self._local.faults[run_id] = str(error)
        except RomaError:  # The run was deleted.
            pass
        finally:
            del self._supervisors[run_id]
            self._store.wake(run_id)


class _Supervisor:
    """Sees that a detached run has a process, until the run settles or this process ends."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._contender = Contender(store, run_id)
        self._process: subprocess.Popen[bytes] | None = None
        self._handed: RunRecord | None = None
        """The claim that the process has yet to take over."""
        self._renewed = 0.0
        self._starts = 0
        self._was_asked = False
        self._lock = anyio.Lock()

    @property
    def _has_process(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def ask(self) -> None:
        """Start the process now if the run has none, since the caller may be about to end."""
        self._starts = 0
        self._was_asked = True
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._has_process:
                    return
                if claimed := await self._contender.claim():
                    await self.start(claimed)
                    return
                run = await self._store.run(self._run_id)
                if not (run.owned or run.settled):  # The lease has lapsed, and must be watched for a while.
                    await self.start(None)

    async def watch(self) -> None:
        while True:
            signal = self._store.signal(self._run_id)
            self._was_asked = False
            run = await self._store.run(self._run_id)
            if run.settled and not self._was_asked:
                return
            async with self._lock:
                await self._see_to_process()
            await signal.wait(CONTEND_SECONDS)

    async def start(self, claimed: RunRecord | None) -> None:
        """Without a claim to take over, the process waits for the run's lease itself."""
        self._starts += 1
        self._handed = claimed
        self._renewed = anyio.current_time()
        token = [str(claimed.token)] if claimed else []
        try:
            self._process = _spawn([*PROGRAM, self._run_id, *token])
        except OSError as error:
            if claimed:
                await self._give_up(claimed, f"Cannot start a process for the detached run: {error.strerror}.")

    async def _see_to_process(self) -> None:
        if self._has_process:
            await self._renew_for_process()
            return
        # A process that died before it took the claim over leaves it with this one.
        claimed = self._handed
        self._handed = None
        if not (claimed and await self._store.reclaim(claimed)):
            claimed = await self._contender.claim()
        if claimed and self._process and self._starts >= MOST_STARTS:
            status = self._process.returncode
            problem = f"The process of this detached run keeps ending early, last with status {status}."
            await self._give_up(claimed, f"{problem} If it said why, that is in detached.log in the run's folder.")
        elif claimed:
            await self.start(claimed)

    async def _renew_for_process(self) -> None:
        if self._handed and anyio.current_time() - self._renewed >= RENEW_SECONDS:
            self._renewed = anyio.current_time()
            try:
                await self._store.renew(self._handed, self._handed.seconds)
            except Fenced:
                self._handed = None

    async def _give_up(self, claimed: RunRecord, problem: str) -> None:
        self._handed = None
        with suppress(Fenced):
            await self._store.release(claimed, claimed.seconds, "interrupted", ("stopped", problem))


def _spawn(command: list[str]) -> "subprocess.Popen[bytes]":
    """In a session of its own, and with none of our streams, since a host waits for those to close."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=_CREATION_FLAGS,
    )
    threading.Thread(target=process.wait, daemon=True).start()  # Sets returncode, and leaves no zombie.
    return process
