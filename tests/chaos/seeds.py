"""A seeded chaos run: `python -m tests.chaos.seeds FIRST [COUNT [AT_ONCE]]`. It needs Linux.

A seed fixes a job and its troubles. The timing is the machine's, so a seed may break a promise only at times.
The folder of one that does is kept, with its databases and ledgers.
"""

import asyncio
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from pprint import pformat

from tests.chaos.checks import CHECKS, Evidence
from tests.chaos.job import Job
from tests.chaos.machine import HOUR, Machine, open_forker
from tests.chaos.person import Person
from tests.chaos.standins import StandIns

AT_ONCE = 8  # A seed mostly waits: for the stand-ins, for a lease to lapse, for an outage to end.
SEED_SECONDS = 240  # A run that has not ended by then never will.
TROUBLES = {
    "kills": 4,
    "freezes": 1,
    "sleeps": 1.5,
    "clocks set back": 1,
    "provider outages": 2,
    "bank outages": 1,
    "full disks": 3,
    "steers": 3,
    "cancellations": 0.5,
}
"""How likely each is."""


class Seed:
    def __init__(self, number, folder):
        self.number = number
        self.counts = Counter()
        self.broken = []
        self._folder = folder
        self._rng = random.Random(number)
        self._job = Job(random.Random(f"job {number}"))
        self._stand_ins = StandIns(self._job, random.Random(f"stand-ins {number}"), self._is_recorded)

    async def play(self, forker):
        stand_ins = self._stand_ins
        services = [await asyncio.start_server(serve, "127.0.0.1") for serve in (stand_ins.serve, stand_ins.take_log)]
        ports = [service.sockets[0].getsockname()[1] for service in services]
        self._machine = Machine(self._folder, forker, self._job, *ports)
        with closing(services[0]), closing(services[1]), closing(self._machine):
            for server in self._machine.servers:
                await self._machine.start(server)
            troubles = asyncio.create_task(self._make_trouble())
            with suppress(TimeoutError):
                async with asyncio.timeout(SEED_SECONDS), asyncio.TaskGroup() as tasks:
                    rng = random.Random(f"person {self.number}")
                    self._person = Person(self._job, rng, self._machine, stand_ins, tasks)
                    await self._person.start()
            stand_ins.callers.put_nowait(None)
            await troubles
        self._judge()

    def _is_recorded(self, call):
        sql = "SELECT 1 FROM steps WHERE run_id = ? AND state = 'done' AND output LIKE ?"
        return bool(self._machine.query(sql, call.run_id, f"%bill-{call.number}.%"))

    async def _make_trouble(self):
        """One after another. Each strikes a few requests after the last, at the server that has just made one."""
        rng = self._rng
        callers = self._stand_ins.callers
        for trouble in rng.choices(list(TROUBLES), list(TROUBLES.values()), k=rng.randint(3, 5)):
            for _ in range(rng.randint(1, 4)):
                process = await callers.get()
                while process and not callers.empty():
                    process = callers.get_nowait()
                if process is None:
                    return
            await asyncio.sleep(rng.choice([0, rng.uniform(0, 0.6)]))
            self.counts[trouble] += 1
            await self._strike(trouble, self._machine.server_of(process), rng.uniform(1, 5))

    async def _strike(self, trouble, server, seconds):
        machine = self._machine
        stand_ins = self._stand_ins
        match trouble:
            case "kills":
                await machine.kill(server)
            case "freezes":
                await machine.freeze(server)
            case "sleeps":
                await machine.sleep(seconds)
            case "clocks set back":
                machine.step_clock(-2 * HOUR)
            case "provider outages":
                stand_ins.is_provider_down = True
                await asyncio.sleep(1)
                await self._person.steer()  # The calls that wait for the provider have been written already.
                await asyncio.sleep(seconds)
                stand_ins.is_provider_down = False
            case "bank outages":
                stand_ins.is_bank_flaky = True
                await asyncio.sleep(seconds / 2)
                stand_ins.is_bank_flaky = False
            case "full disks":
                await machine.fill_disk(server.home, seconds)
            case "steers":
                await self._person.steer()
            case "cancellations":
                await self._person.cancel()

    def _judge(self):
        person = self._person
        seen = Evidence(self._job, self._machine, self._stand_ins, person)
        for check in CHECKS:
            sentences = list(check(seen))
            self.counts[f"broken: {check.__name__.replace('_', ' ')}"] = len(sentences)
            self.broken += [f"Seed {self.number}, {check.__name__}: {sentence}" for sentence in sentences]
        self.counts.update(f"runs {result['status']}" for result in person.results.values())
        retries = {(each.run_id, each.approval["id"]) for each in person.decisions if each.approval["kind"] == "retry"}
        self.counts.update(
            {
                "seeds": 1,
                "reruns": len(person.reruns),
                "chained runs": len({call.run_id for call in seen.calls} - person.results.keys()),
                "model calls paid": len(seen.paid),
                "model calls cut off": len(seen.lost),
                "payments": len(seen.payments),
                "retry approvals": len(retries),
                "steers confirmed": len(person.steers),
                "decisions sent": len(person.decisions),
                "decisions told that they lost": sum(each.was_applied is False for each in person.decisions),
            }
        )
        if self.broken:
            ledgers = [vars(self._job), self.counts, self._machine.blows, seen.payments, vars(person), seen.calls]
            (self._folder / "ledgers.txt").write_text(f"{pformat(ledgers, width=200)}\n{self._stand_ins.log}")
            self.broken.append(f"Seed {self.number} is kept in {self._folder}.")
        else:
            shutil.rmtree(self._folder)


async def play(numbers, at_once=AT_ONCE):
    """What happened in these seeds, counted, and a sentence for each broken promise."""
    counts = Counter()
    broken = []
    waiting = iter(numbers)

    async def take_seeds(forker):
        for number in waiting:
            seed = Seed(number, Path(tempfile.mkdtemp(prefix=f"roma-chaos-{number}-")))
            await seed.play(forker)
            counts.update(seed.counts)
            broken.extend(seed.broken)
            for sentence in seed.broken:
                print(sentence, file=sys.stderr)

    async with open_forker() as forker, asyncio.TaskGroup() as tasks:
        for _ in range(at_once):
            tasks.create_task(take_seeds(forker))
    return dict(sorted(counts.items())), broken


def main(first, count=1, at_once=AT_ONCE):
    counts, broken = asyncio.run(play(range(first, first + count), at_once))
    for name, number in counts.items():
        print(f"{name:<45} {number:>7,}")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
