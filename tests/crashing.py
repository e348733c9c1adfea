"""Killing real servers at random while they work, and counting what that cost. The benchmark does it 200 times."""

import json
import os
import random
import signal
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing

import anyio
from mcp import StdioServerParameters

from tests.harness import COMMAND, connect, environment
from tests.provider import ROLES, provider, splitting

LEAVES = 4  # Of a run. Each pays once.
CALLS_A_RUN = 12  # Model calls, when none is repeated.

LEDGER = """
import sys, time
from mcp.server.mcpserver import MCPServer
server = MCPServer("ledger", log_level="ERROR")

@server.tool()
def pay(to: str) -> str:
    with open(sys.argv[1], "a") as ledger:
        ledger.write(to + "\\n")
    time.sleep(0.2)
    return "paid"

server.run()
"""

# The model is a command that passes its prompt to the scripted provider, so that no server waits for LiteLLM to load.
RELAY = """
import json, socket, sys
body = json.dumps({"model": sys.argv[1], "messages": [{"role": "user", "content": sys.stdin.read()}]})
with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as link:
    link.sendall(f"POST / HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n{body}".encode())
    print(json.loads(link.makefile().read().partition("\\n\\n")[2])["choices"][0]["message"]["content"])
"""


def relay(role, port):
    return f"[models.{role}]\ncommand = {json.dumps([sys.executable, '-IS', '-c', RELAY, role, str(port)])}\n"


async def kill_at_random(home, *, kills, seed, servers=3):
    """Keep runs with side effects going on one database, killing each server soon after it has taken some up."""
    rng = random.Random(seed)
    runs = {}
    ledger = home / "ledger"
    tally = Counter()

    def is_recorded(call):
        """Whether the journal already held the reply to this very call when it arrived."""
        name, _, leaf = call.task.partition("/")
        node = f"0.{int(leaf) + 1}" if leaf else "0"
        sql = "SELECT count(*) FROM steps JOIN runs ON runs.id = run_id"
        sql += " WHERE request_id = ? AND node_id = ? AND role = ? AND state = 'done'"
        with closing(sqlite3.connect(home / "roma.db", timeout=60)) as database:
            [(recorded,)] = database.execute(sql, (name, node, call.role))
        earlier_turns = 1 if "<tool_output" in call.text else 0
        return recorded > earlier_turns

    def script(call):
        tally.update({"model calls": 1, "finished calls repeated": is_recorded(call)})
        time.sleep(rng.uniform(0, 0.2))  # The provider's latency, which gives kills something to land in.
        name = call.task.partition("/")[0]
        chain = [{"id": f"{name}/{n}", "depends_on": [f"{name}/{n - 2}"] if n > 1 else []} for n in range(LEAVES)]
        if call.role == "executor" and "<tool_output" not in call.text:
            return {"tool": "ledger__pay", "arguments": {"to": call.task}}
        return splitting(name, *chain)(call)

    async def finish(host, name):
        state = await host.solve(goal=name, request_id=name, wait_seconds=0)
        assert runs[name] in (None, state["run_id"]), "a run was lost"
        runs[name] = state["run_id"]
        while state["status"] != "completed":
            assert state["status"] in ("running", "needs_approval"), state
            # As a person would: look in the ledger, and repeat only what is not there.
            for approval in state["approvals"]:
                decision = "reject" if approval["arguments"]["to"] in ledger.read_text().split() else "approve"
                await host.approve(run_id=runs[name], approval_ids=[approval["id"]], decision=decision, wait_seconds=0)
                retries.add((name, approval["id"]))
            state = await host.solve(run_id=runs[name], wait_seconds=5)
        finished.add(name)

    async def run_server(number, doomed):
        pid = home / f"pid{number}"
        write_pid = ["-c", 'echo $$ >"$0"; exec "$@"', str(pid), *COMMAND]
        async with connect(StdioServerParameters(command="/bin/sh", args=write_pid, env=environment(home))) as host:
            await host.describe()  # Starts the ledger, so that the kill lands among the work.
            if doomed:
                runs[f"run{len(runs)}"] = None
            async with anyio.create_task_group() as tasks:
                for name in runs.keys() - finished:
                    tasks.start_soon(finish, host, name)
                if doomed:
                    await anyio.sleep(rng.uniform(0, 2))
                    tasks.cancel_scope.cancel()
                    os.kill(int(pid.read_text()), signal.SIGKILL)

    async def keep_restarting(number):
        while tally["kills"] < kills:
            tally["kills"] += 1
            await run_server(number, doomed=True)

    finished = set()
    retries = set()
    ledger.touch()
    (home / "ledger.py").write_text(LEDGER)
    entry = {"command": sys.executable, "args": [str(home / "ledger.py"), str(ledger)]}
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"ledger": entry}}))
    with provider(script) as model:
        (home / "roma.toml").write_text(
            'toolkits = []\n[servers.ledger]\napproval = "never"\nstart_seconds = 120\n'
            + "".join(relay(role, model.server_port) for role in ROLES)
        )
        async with anyio.create_task_group() as tasks:
            for number in range(servers):
                tasks.start_soon(keep_restarting, number)
        await run_server(0, doomed=False)
    payments = Counter(ledger.read_text().split())
    with closing(sqlite3.connect(home / "roma.db")) as database:
        [(integrity,)] = database.execute("PRAGMA integrity_check")
    return {
        **tally,
        "runs": len(runs),
        "runs lost": len(runs) - len(finished),
        "calls in flight repeated": tally["model calls"] - CALLS_A_RUN * len(runs),
        "retry approvals": len(retries),
        "side effects doubled": sum(payments.values()) - len(payments),
        "side effects missing": LEAVES * len(runs) - len(payments),
        "integrity faults": int(integrity != "ok"),
    }
