"""How a wide run scales with workers, and what each of its nodes costs PostgreSQL.

Usage: python -m benchmarks.cluster [--leaves 256] [--slots 8] [--seconds 1] [--workers 1 4]

Everything is a real process on this machine but the model, which is a scripted provider that sleeps. It needs the
dev extra, and `initdb` and `postgres` on PATH. Commits are synced to disk. PostgreSQL's CPU time is read on Linux.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import anyio

from tests.harness import inside
from tests.provider import plan, provider
from tests.team import postgres_server, query, workers

COUNTERS = {
    "writing commits": "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint",
    "rows written": "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables",
    "updates of the run's row": "SELECT n_tup_upd FROM pg_stat_user_tables WHERE relname = 'runs'",
    "bytes of log": "SELECT pg_current_wal_lsn() - '0/0'",
    "bytes kept": "SELECT pg_total_relation_size('roma.steps') + pg_total_relation_size('roma.texts')",
}
STATISTICS_SECONDS = 11  # An idle connection reports its counts within ten.
RESULT = "A sentence of the result. " * 40


def cpu_seconds(pid):
    """Of a process and its children, living and ended."""
    if not (folder := Path(f"/proc/{pid}")).exists():
        return 0
    ticks = sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:15]))
    children = (folder / "task" / str(pid) / "children").read_text().split()
    return ticks / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def others_cpu_seconds():
    """Of everything on the machine but this process and its children."""
    if not (path := Path("/proc/stat")).exists():
        return 0
    user, nice, system = map(int, path.read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - cpu_seconds(os.getpid())


async def solve(count):
    """The seconds from the call to its result. They include one call to combine the leaves."""
    subtasks = plan(*(f"leaf {number}" for number in range(count)))["subtasks"]
    async with inside() as host:
        started = time.perf_counter()
        result = await host.solve(goal="root", subtasks=subtasks)
        while result["status"] == "running":
            result = await host.solve(run_id=result["run_id"])
        assert result["status"] == "completed", result
        return time.perf_counter() - started


def measure(postgres, count, options):
    def script(call):
        time.sleep(options.seconds)
        return RESULT

    def counters():
        time.sleep(STATISTICS_SECONDS)
        return {name: float(query(url, sql)[0][0]) for name, sql in COUNTERS.items()}

    def cpu():
        return cpu_seconds(postgres.process.pid), sum(cpu_seconds(worker.pid) for worker in staff)

    url = postgres.new_database()
    with tempfile.TemporaryDirectory() as home, provider(script) as model:
        os.environ["ROMA_HOME"] = home
        Path(home, "roma.toml").write_text(
            f'cluster = true\ndatabase_url = "{url}"\nverify = "off"\ntoolkits = []\n'
            f"[limits]\nmax_concurrency = {options.slots}\nmax_nodes = {options.leaves + 1}\n"
            + model.settings("context_tokens = 1_000_000\nmax_tokens = 1000")
        )
        with workers(*[home] * count) as staff:
            anyio.run(solve, count * options.slots)  # A process's first call is slow.
            before, cpu_before, others = counters(), cpu(), others_cpu_seconds()
            model.calls.clear()
            seconds = anyio.run(solve, options.leaves)
            assert len(model.calls) == options.leaves + 1, len(model.calls)
            others, cpu_after, after = others_cpu_seconds() - others, cpu(), counters()
    costs = {name: after[name] - before[name] for name in COUNTERS}
    for name, first, last in zip(("PostgreSQL", "workers"), cpu_before, cpu_after, strict=True):
        costs[f"ms of CPU in {name}"] = (last - first) * 1000
    cores = max(others, 0) / seconds
    print(f"Workers: {count}. {seconds:.2f} s, while other programs used {cores:.1f} cores. For each node:")
    for name, amount in costs.items():
        print(f"  {amount / (options.leaves + 1):9.1f} {name}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--leaves", type=int, default=256)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4])
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("ROMA_", "OTEL_"))]:
        del os.environ[name]
    with postgres_server(durable=True) as postgres:
        times = [measure(postgres, count, options) for count in options.workers]
    for count, seconds in zip(options.workers[1:], times[1:], strict=True):
        print(f"{count} workers are {times[0] / seconds:.2f} times as fast as {options.workers[0]}.")


if __name__ == "__main__":
    main()
