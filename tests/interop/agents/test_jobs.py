"""Whole jobs on the open project, with Claude Code and Codex as the host and no model configured.

The scripts stand for the host's model. They know only what is in each request, as a model would.
"""

import json
import re
import threading
from collections import Counter

import pytest

from tests.harness import COMMAND, ModelCall, _text
from tests.interop.agents.launch import isolated
from tests.interop.agents.streaming import Use, streaming_provider
from tests.provider import plan
from tests.repositories import git, write

HOSTS = {"claude": ("claude-code", ["-p"]), "codex": ("codex", ["exec"])}
WISH = "Please have every module audited."
GOAL = "Audit every module in src"
MODULES = {f"src/module{number}.py": f"FLAW = 'flaw-{number}'\n" for number in range(4)}
FLAWS = [f"flaw-{number}" for number in range(4)]
SUBAGENTS = 2
MEETING_SECONDS = 60


def use_of(name, tool, **arguments):
    if name == "codex":
        program = f"text((await tools.mcp__roma__{tool}({json.dumps(arguments)})).structuredContent)"
        return Use("exec", program, "functions")
    return Use(f"mcp__roma__{tool}", arguments)


def results_in(turn):
    """What our tools have returned in this conversation."""
    outputs = [output[output.index('{"') :] for output in turn.tool_outputs if '"run_id"' in output]
    return [json.JSONDecoder().raw_decode(output)[0] for output in outputs]


def answer(request):
    """The planner has code list the modules, and every later role reports the flaws that its prompt shows."""
    call = ModelCall(request["role"], request["prompt"])
    reply = None
    if call.role == "planner":
        listing = {"id": "list", "executors": ["files__items"], "arguments": {"path": "src"}}
        reply = plan(listing, {"id": "audit", "goal": "Audit {item.file}", "for_each": "list"})
    elif call.role in ("executor", "aggregator"):
        reply = " ".join(sorted(set(re.findall(r"flaw-\w+", call.text))))
    return {"id": request["id"], "text": _text(reply, call)}


def run_host(name, folder, script):
    """Install, and start the program in a project that also has files to keep closed. Returns the model's turns."""
    host, arguments = HOSTS[name]
    with streaming_provider(script) as provider:
        agent = isolated(name, folder, provider)
        write(agent.project, MODULES | {".gitignore": "local.py", "src/local.py": "flaw-ignored"})
        write(agent.project, {"src/.env": "flaw-hidden"})
        installed = agent.run_command([*COMMAND, "install", host])
        assert installed.returncode == 0, installed.stderr
        # Claude Code waits five seconds for a server, which a machine that is busy with other tests may exceed.
        agent.environment["MCP_CONNECT_TIMEOUT_MS"] = "30000"
        if name == "codex":  # It has no roots. Claude Code's project is no repository, so only its roots can open it.
            git(agent.project, "init", "--quiet")
            agent.project /= "src"
        ran = agent.run(*arguments, WISH)
    assert ran.stdout.split()[-len(FLAWS) :] == FLAWS, (ran.stdout, ran.stderr, provider.turns[-1].tool_outputs)
    assert not [turn for turn in provider.turns if "flaw-ignored" in turn.text or "flaw-hidden" in turn.text]
    return provider.turns


@pytest.mark.parametrize("name", HOSTS)
def test_a_host_answers_a_plain_goal_on_its_open_project(name, tmp_path):
    def script(turn):
        if not turn.tool_outputs:
            return use_of(name, "solve", goal=GOAL)
        result = results_in(turn)[-1]
        if result["status"] != "needs_input":
            return result["answer"]
        return use_of(name, "respond", run_id=result["run_id"], answers=list(map(answer, result["requests"])))

    first, *_, last = results_in(run_host(name, tmp_path, script)[-1])
    assert str(tmp_path / "project") in first["requests"][0]["prompt"]
    assert last["status"] == "completed"


class Delegation:
    """The model of a host and of its subagents."""

    def __init__(self, name):
        self.name = name
        self.started = 0
        self.leaves = Counter()
        self.meeting = threading.Barrier(SUBAGENTS, timeout=MEETING_SECONDS)

    def __call__(self, turn):
        return self.as_host(turn) if WISH in turn.text else self.as_subagent(turn)

    def as_host(self, turn):
        if not turn.tool_outputs:
            return use_of(self.name, "solve", goal=GOAL, delegate=True)
        result = results_in(turn)[-1]
        if result["status"] == "completed":
            return result["answer"]
        if self.started < SUBAGENTS:
            return self.start_subagent(re.search(r'exactly these words: "(.*?)"', result["next"])[1])
        if len(set(re.findall(r"Worker (\w+) has stopped", turn.text))) < SUBAGENTS:
            # Claude Code starts a new turn when a subagent reports.
            return Use("wait_agent", {}, "collaboration") if self.name == "codex" else "Waiting."
        return use_of(self.name, "solve", run_id=result["run_id"])

    def start_subagent(self, words):
        self.started += 1
        if self.name == "codex":
            arguments = {"task_name": f"worker_{self.started}", "message": words, "fork_turns": "none"}
            return Use("spawn_agent", arguments, "collaboration")
        return Use("Agent", {"description": "Work on the run", "prompt": words})

    def as_subagent(self, turn):
        tool, run_id = re.search(r"Call the roma-mcp tool (\w+) with run_id (\w+)", turn.text).groups()
        if not turn.tool_outputs:
            return use_of(self.name, tool, run_id=run_id)
        result = results_in(turn)[-1]
        worker = result["worker"]
        if result["next"].startswith("Stop"):
            return f"Worker {worker} has stopped."
        if any(request["role"] == "executor" for request in result["requests"]):
            self.leaves[worker] += 1
            if self.leaves[worker] == 1:  # Each holds a leaf at the same moment.
                self.meeting.wait()
        return use_of(self.name, tool, run_id=run_id, worker=worker, answers=list(map(answer, result["requests"])))


@pytest.mark.parametrize("name", HOSTS)
def test_a_hosts_subagents_share_a_delegated_job(name, tmp_path):
    model = Delegation(name)
    turns = run_host(name, tmp_path, model)

    assert len(model.leaves) == SUBAGENTS
    assert model.leaves.total() == len(MODULES)
    own_turns = [turn for turn in turns if WISH in turn.text]
    assert not [turn for turn in own_turns if "FLAW =" in turn.text]
    assert not [warning for warning in results_in(own_turns[-1])[-1].get("warnings", ()) if "verified" in warning]
