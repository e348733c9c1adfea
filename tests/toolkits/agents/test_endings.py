"""How an agent's work ends when it does not end well."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.harness import COMMAND, environment, inside
from tests.toolkits.agents.support import job, task
from tests.toolkits.scripted.support import until


@pytest.mark.parametrize(
    ("program", "code", "reason"),
    [
        ("sys.exit('Out of memory')", "agent_error", "status 1: Out of memory"),
        ("raise Refusal(-32603, 'Broken')", "agent_error", "Broken"),
        ("say('No.'); result['stopReason'] = 'refusal'", "refused", "It said: No."),
        ("write('a', 'half'); result['stopReason'] = 'max_tokens'", "cut_off", "none of its changes are kept"),
        ("pass", "no_answer", "no answer and no change"),
        ("update('current_mode_update', currentModeId='auto'); say('Free.')", "agent_error", "left the mode"),
        ("cost(9); ask('execute', 'more')", "max_cost_usd", "coder was stopped"),
    ],
)
async def test_a_fault_is_a_gap_and_is_not_tried_again(coder, program, code, reason):
    async with inside() as host:
        result = await host.solve(**job(program))
    assert result["status"] in ("failed", "partial")
    assert result["gaps"][0]["code"] == code
    assert reason in result["gaps"][0]["reason"]
    assert len(coder.logged("prompt")) == 1
    assert result["usage"]["cost_usd"] is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no-login", "sign in"),
        ("no-mode", "cannot be put in the mode 'read-only'"),
        ("stuck-mode", "cannot be put in the mode 'read-only'"),
        ("no-start", "Unknown flag"),
    ],
)
async def test_an_agent_that_cannot_work_interrupts_the_run_before_it_gets_a_task(coder, fault, message):
    coder.set_up(fault, more='preset = "codex"')
    async with inside() as host:
        result = await host.solve(**job("say('Done.')"))
    assert result["status"] == "interrupted"
    assert message in result["error"]["message"]
    assert not coder.logged("prompt")


async def test_a_missing_program_says_how_to_install_it_and_the_run_resumes(home, coder):
    (home / "roma.toml").write_text('verify = "off"\n[agents.coder]\npreset = "claude"\ncommand = ["./absent"]')
    async with inside() as host:
        result = await host.solve(**job("say('Done.')"))
        assert "npm install -g" in result["error"]["message"]
        coder.set_up()
        assert (await host.solve(run_id=result["run_id"]))["answer"] == "Done."


async def test_the_budget_keeps_an_answer_that_is_paid_for_and_starts_no_other_agent(coder):
    coder.set_up(more="input_usd_per_million = 1000\noutput_usd_per_million = 0")
    spending = "say('Costly.'); result['usage'] = dict(totalTokens=9000)"
    subtasks = [task(spending), task("say('Never.')", "b", depends_on=["a"])]
    async with inside() as host:
        result = await host.solve(goal="Go", subtasks=subtasks, combine="concat")
    assert (result["status"], result["error"]["code"], result["usage"]["cost_usd"]) == ("partial", "max_cost_usd", 9)
    assert "Costly." in result["answer"]
    assert len(coder.logged("prompt")) == 1


async def test_a_rerun_asks_before_it_repeats_an_agent_that_a_limit_stopped(coder):
    async with inside() as host:
        stopped = await host.solve(**job("cost(2); hang()"), max_cost_usd=1)
        await coder.leaves_nothing()
        result = await host.rerun(run_id=stopped["run_id"], max_cost_usd=5)
        assert (stopped["error"]["code"], result["approvals"][0]["kind"]) == ("max_cost_usd", "retry")
        result = await host.decide(result, decision="reject")
    assert (result["gaps"][0]["code"], len(coder.logged("prompt"))) == ("rejected", 1)


async def test_cancel_ends_an_agent_and_its_children(coder):
    async with inside() as host:
        started = await host.solve(**job("hang()"), wait_seconds=0)
        await until(lambda: coder.logged("pids"))
        result = await host.cancel(run_id=started["run_id"])
        await coder.leaves_nothing()
    assert result["usage"]["cost_usd"] is None


async def test_a_time_limit_ends_an_agent_and_its_children(coder):
    coder.set_up(more="timeout_seconds = 1")
    async with inside() as host:
        result = await host.solve(**job("hang()"))
    assert result["gaps"][0]["code"] == "timeout"
    await coder.leaves_nothing()


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is a child found that has left its process group.")
async def test_a_killed_server_leaves_nothing(home, coder):
    async with inside() as host:
        planned = await host.solve(**job("hang()"), review=["plan"])
    command = [*COMMAND, "approve", planned["run_id"]]
    with subprocess.Popen(command, env=environment(home), stdin=subprocess.DEVNULL) as server:  # noqa: ASYNC220
        try:
            await until(lambda: coder.logged("pids") or server.poll() is not None)
        finally:
            os.kill(server.pid, signal.SIGKILL)
    assert coder.logged("pids")
    await coder.leaves_nothing()


@pytest.mark.parametrize(
    ("settings", "first", "must_ask"),
    [
        ('preset = "claude"', "write('a', 'a')", False),
        ('preset = "claude"', "ask('execute', 'deploy')", True),
        ("", "pass", True),
    ],
    ids=["stayed inside", "was allowed outside", "is not known to ask"],
)
async def test_an_agent_that_was_cut_short_is_run_again_unasked_only_if_it_stayed_inside(
    coder, tmp_path, settings, first, must_ask
):
    gate = tmp_path / "gate"
    coder.set_up(more=settings)
    program = f"{first}; wait_for({str(gate)!r}); say('Done.')"
    subtasks = [task("say('Finished.')", "early"), task(program, depends_on=["early"])]
    async with inside() as host:
        result = await host.solve(goal="Go", subtasks=subtasks, combine="last", wait_seconds=0)
        if "execute" in first:
            await host.decide(await host.solve(run_id=result["run_id"]), wait_seconds=0)
        await until(lambda: coder.logged("waiting"))
    gate.touch()
    async with inside() as host:
        result = await host.solve(run_id=result["run_id"])
        if must_ask:
            assert (result["approvals"][0]["kind"], len(coder.logged("prompt"))) == ("retry", 2)
            result = await host.decide(result)
        if "execute" in first:
            assert result["approvals"][0]["tool"] == "coder__execute"  # The first session's approval does not count.
            result = await host.decide(result)
    assert (result["answer"], len(coder.logged("prompt"))) == ("Done.", 3)
    assert result["usage"]["cost_usd"] is None


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudo-terminal.")
async def test_a_command_in_a_terminal_stays_while_its_agent_waits_for_a_decision(home, coder):
    ours, theirs = os.openpty()
    shown = bytearray()

    def has_said_so():
        with suppress(BlockingIOError):
            shown.extend(os.read(ours, 65_536))
        return b"This command stays" in shown

    os.set_blocking(ours, False)
    async with inside() as host:
        run_id = (await host.solve(**job("say(str(ask('execute', 'make')))"), review=["plan"]))["run_id"]
    command = [*COMMAND, "approve", run_id]
    env = environment(home, TERM="dumb")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=theirs) as terminal:  # noqa: ASYNC220
        try:
            await until(has_said_so)
            async with inside() as host:
                await host.decide(await host.solve(run_id=run_id))
            await until(lambda: has_said_so() and terminal.poll() is not None)
        finally:
            terminal.kill()
            os.close(ours)
            os.close(theirs)
        assert terminal.stdout.read().strip() == b"True"
    assert len(coder.logged("prompt")) == 1
