"""A process that is killed among its items has lost only the call that was in flight."""

import json
import os
import sys
import threading
from functools import partial

import anyio
import pytest
from anyio import from_thread, to_thread

from tests.harness import COMMAND, environment, inside
from tests.items import each, item_calls, listing, read_contract, reading, table_of, write_contracts
from tests.provider import provider
from tests.team import until

SUBTASKS = [listing("contracts"), each(batch=2)]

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


def vendors_of(calls):
    return [read_contract(content)["vendor"] for call in item_calls(calls) for content in call]


async def kill_in_second_call(home, host, *words):
    """Run a command until one batch is recorded and the next is asked for. Returns the run and that batch's vendors."""
    asked = threading.Event()
    killed = threading.Event()

    def script(call):
        if len(model.calls) > 1:
            asked.set()
            killed.wait(60)
        return reading()(call)

    with provider(script) as model:
        settings = (home / "roma.toml").read_text()
        (home / "roma.toml").write_text(settings + relay("executor", model.server_port))
        async with await anyio.open_process([*COMMAND, *words], env=environment(home), stderr=None) as process:
            try:
                assert await to_thread.run_sync(asked.wait, 120)
                [run] = await host.runs.store.recent_runs(caller=None, limit=1)
                is_recorded = partial(from_thread.run, host.runs.store.finished_steps, run.id, "executor")
                await to_thread.run_sync(until, is_recorded, "the first batch")
            finally:
                process.kill()
                killed.set()
    (home / "roma.toml").write_text(settings)
    return run.id, vendors_of(model.calls[:1])


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize("phase", ["batch", "sample", "refresh"])
async def test_nothing_finished_is_repeated(home, phase):
    folder = write_contracts(home, 8, settings="[limits]\nmax_concurrency = 1\n")
    vendors = [f"V{number}" for number in range(1, 9)]
    to_do = vendors
    words = ["solve", "Table", "--file", str(folder), "--subtasks", json.dumps(SUBTASKS)]
    async with inside(reading()) as host:
        if phase == "sample":
            words += ["--sample", "4"]
        if phase == "refresh":
            first = await host.solve(goal="Table", files=["contracts"], subtasks=SUBTASKS)
            host.calls.clear()
            to_do = vendors[4:] = ["W5", "W6", "W7", "W8"]
            for vendor in to_do:
                (folder / f"c{vendor[1]}.txt").write_text(f"Vendor: {vendor}\nAmount: 1\n")
            words = ["rerun", first["run_id"], "--refresh"]

        run_id, finished = await kill_in_second_call(home, host, *words)
        result = await host.solve(run_id=run_id)
        if phase == "sample":
            assert [row["vendor"] for row in result["approvals"][0]["rows"]] == vendors[:4]
            result = await host.decide(result)
    assert result["status"] == "completed"
    assert len(finished) == 2
    assert sorted(finished + vendors_of(host.calls)) == to_do
    assert [row["vendor"] for row in table_of(result)] == vendors
