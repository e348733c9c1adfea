"""One seed's machine: its servers, their disks and the clock, and what can go wrong with them."""

import asyncio
import json
import os
import resource
import signal
import socket
import sqlite3
import struct
import sys
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.standins import SECRETS
from tests.harness import environment

HOUR = 3600
TAKEOVER_SECONDS = 10  # After this long, another server has replaced a frozen owner.


class Forker:
    """The process of `server.py`."""

    def __init__(self, process):
        self._process = process
        self._turn = asyncio.Lock()

    async def fork(self, order):
        async with self._turn:
            self._process.stdin.write(f"{json.dumps(order)}\n".encode())
            return int(await self._process.stdout.readline())


@asynccontextmanager
async def open_forker():
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.chaos.server"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=environment(""),
        cwd=Path(__file__).parents[2],
    )
    try:
        assert await process.stdout.readline() == b"ready\n"
        yield Forker(process)
    finally:
        process.stdin.close()
        await process.communicate()


class Server:
    """It keeps its port from one process to the next."""

    def __init__(self, home):
        self.home = home
        self.process = None
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]


@dataclass
class Blow:
    kind: str
    process: int
    began: float
    ended: float


class Machine:
    """Two servers share the outer home. A third, with a home of its own, is there if the job has chains."""

    def __init__(self, folder, forker, job, stand_in_port, log_port):
        self.outer_home = folder / "outer"
        self.inner_home = folder / "inner"
        self.outer = [Server(self.outer_home), Server(self.outer_home)]
        self.servers = list(self.outer)
        self.blows = []
        self.started = {}
        """When each process did, by its id."""
        self._forker = forker
        self._settings = {
            "ROMA_TOOLKITS": "[]",
            "ROMA_LIMITS__MAX_CONCURRENCY": "4",
            "ROMA_SERVERS__BANK__APPROVAL": job.consent,
            "ROMA_SERVERS__INNER__APPROVAL": "never",
        }
        self._clock = folder / "clock"
        self._clock.write_bytes(struct.pack("d", 0))
        self._order = {"stand_in": stand_in_port, "log": log_port, "clock": str(self._clock)}

        bank = {
            "url": f"http://127.0.0.1:{stand_in_port}/bank/${{CHAOS_PROCESS}}",
            "headers": {"Authorization": "Bearer ${BANK_TOKEN}"},
        }
        entries = {"bank": bank}
        if job.chains:
            self.servers.append(Server(self.inner_home))
            _set_up(self.inner_home, entries)
            entries["inner"] = {"url": f"http://127.0.0.1:{self.servers[-1].port}/mcp"}
        _set_up(self.outer_home, entries)

    @property
    def homes(self):
        return {server.home for server in self.servers}

    async def start(self, server):
        began = time.monotonic()
        variables = {"ROMA_HOME": str(server.home), **self._settings, **SECRETS}
        server.process = await self._forker.fork({**self._order, "port": server.port, "environment": variables})
        self.started[server.process] = began

    def close(self):
        for server in self.servers:
            if server.process:
                os.kill(server.process, signal.SIGKILL)
            server.reservation.close()

    def server_of(self, process):
        return next((server for server in self.servers if server.process == process), self.outer[0])

    async def kill(self, server):
        os.kill(server.process, signal.SIGKILL)
        self.blows.append(Blow("kill", server.process, time.monotonic(), time.monotonic()))
        await self.start(server)

    async def freeze(self, server):
        """One process stops while the others go on."""
        async with self._stopped("freeze", [server]):
            await asyncio.sleep(TAKEOVER_SECONDS)

    async def sleep(self, seconds):
        """All stop, as on a laptop, and wake an hour later."""
        async with self._stopped("sleep", self.servers):
            await asyncio.sleep(seconds)
            self.step_clock(HOUR)

    def step_clock(self, seconds):
        with self._clock.open("r+b") as file:
            [offset] = struct.unpack("d", file.read())
            file.seek(0)
            file.write(struct.pack("d", offset + seconds))

    async def fill_disk(self, home, seconds):
        """The system refuses every write to a file by this home's servers."""
        processes = [server.process for server in self.servers if server.home == home]
        for process in processes:
            resource.prlimit(process, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        await asyncio.sleep(seconds)
        for process in processes:
            resource.prlimit(process, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    @asynccontextmanager
    async def _stopped(self, kind, servers):
        began = time.monotonic()
        for server in servers:
            os.kill(server.process, signal.SIGSTOP)
        yield
        for server in servers:
            os.kill(server.process, signal.SIGCONT)
            self.blows.append(Blow(kind, server.process, began, time.monotonic()))

    def query(self, sql, *parameters, homes=None):
        """The rows from each home's database."""
        rows = []
        for home in homes or self.homes:
            with closing(sqlite3.connect(f"file:{home / 'roma.db'}?mode=ro", uri=True)) as database:
                rows += database.execute(sql, parameters)
        return rows


def _set_up(home, entries):
    home.mkdir()
    (home / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
