"""What happens to servers, toolkits and models when their settings are edited."""

import gc
import json
import weakref

import anyio
import pytest

from roma_engine import Toolkit
from roma_server.config.settings import Settings
from roma_server.wiring.models import MAX_CACHED_MODELS
from roma_toolkits import calculator
from tests.harness import inside
from tests.provider import splitting
from tests.toolkits.scripted.support import Person, direct, is_running, legacy, loaded, set_up, until


def asking(server, then=lambda call: None):
    """A script in which the goal "who is SERVER" is answered with that server's process id."""
    return splitting(f"who is {server}", direct("a", f"{server}__meet", count=1), combine="last", then=then)


SCRIPT = asking("it", then=asking("other"))


async def pid_of(host, server):
    result = await host.solve(goal=f"who is {server}")
    return int(result["answer"].split()[-1])


@pytest.mark.parametrize(
    ("settings", "servers"),
    [
        ("", {}),
        ("", {"it": legacy("--label=new")}),
        ("", {"it": legacy(disabled=True)}),
        ("", {"it": {}}),
        ("[servers.it]\ntimeout_seconds = 99", {"it": legacy()}),
    ],
    ids=["removed", "changed", "disabled", "broken", "policy"],
)
async def test_an_edited_server_ends_and_the_others_stay(home, settings, servers):
    set_up(home, it=legacy(), other=legacy())
    async with inside(SCRIPT) as host:
        edited = await pid_of(host, "it")
        other = await pid_of(host, "other")
        set_up(home, settings, other=legacy(), **servers)
        assert await pid_of(host, "other") == other
        await until(lambda: not is_running(edited))


async def test_a_file_that_cannot_be_read_ends_no_server(home):
    set_up(home, it=legacy())
    async with inside(SCRIPT) as host:
        pid = await pid_of(host, "it")
        (home / "mcp.json").write_text("{")
        await host.describe()
        set_up(home, it=legacy())
        assert await pid_of(host, "it") == pid


async def test_a_run_keeps_a_removed_server_until_it_ends(home, tmp_path):
    gate = tmp_path / "gate"
    set_up(home, it=legacy())
    subtasks = [direct("a", "it__gate", path=str(gate)), direct("b", "it__meet", count=1) | {"depends_on": ["a"]}]
    async with inside(splitting("wait", *subtasks, combine="last", then=SCRIPT)) as host:
        pid = await pid_of(host, "it")
        started = await host.solve(goal="wait", wait_seconds=0)
        await until(gate.exists)
        set_up(home)
        await host.describe()
        (tmp_path / "gate.open").touch()
        result = await host.solve(run_id=started["run_id"])
        assert (result["status"], result["answer"]) == ("completed", f"met in {pid}")
        await until(lambda: not is_running(pid))


async def test_a_run_that_first_calls_a_retired_server_gets_a_process_for_as_long_as_it_lasts(tmp_path):
    run = Person(tmp_path / "workspace")
    async with loaded(tmp_path, legacy()) as server:
        server.retire()
        pid = (await run.use(server, "whoami")).data["pid"]
        assert (await run.use(server, "whoami")).data["pid"] == pid
        for cleanup in run.cleanups:
            await cleanup()
        await until(lambda: not is_running(pid))


async def test_a_removed_server_is_forgotten(home):
    set_up(home, it=legacy())
    async with inside() as host:
        server = weakref.ref(host.runs.wiring.toolkits(Settings(), [])["it"])
        (home / "mcp.json").write_text(json.dumps({}))
        host.runs.wiring.toolkits(Settings(), [])
        gc.collect()
        assert server() is None


async def test_a_replaced_toolkit_is_closed_once_nobody_holds_it(home, monkeypatch):
    closed = []

    class Closing(Toolkit):
        async def aclose(self):
            closed.append(self.description)

    monkeypatch.setattr(calculator, "toolkit", lambda config: Closing("calculator", config.options["label"]))
    async with inside() as host:

        async def select(label):
            toolkits = host.runs.wiring.toolkits(Settings(tools={"calculator": {"label": label}}), ["calculator"])
            await anyio.wait_all_tasks_blocked()
            return toolkits

        held = await select("old")
        await select("new")
        assert closed == []
        del held
        await select("new")
        assert closed == ["old"]
    assert closed == ["old", "new"]


async def test_outdated_models_are_dropped(home):
    async with inside() as host:

        def model(name):
            return host.runs.wiring.models(Settings(models={"default": {"command": [name]}}))["default"]

        first = weakref.ref(model("first"))
        assert model("first") is first()
        for number in range(MAX_CACHED_MODELS):
            model(f"agent{number}")
        assert first() is None
