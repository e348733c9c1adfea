"""Runs that between them store every kind of step. A release plays them too, through `record`.

The fixtures hold these runs half done, so add scenarios and leave the present ones as they are. Use only what every
release offers: the names in `roma_engine`, and `tests.harness`.
"""

import json
import os
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from roma_engine import Approval, OutcomeUnknown, Reply, Tool, ToolContext, Toolkit, Usage
from tests.harness import COMMAND, inside
from tests.provider import plan

REVISE = {"decision": "revise", "feedback": "Change it."}
REJECT = {"decision": "reject"}
LONG_TEXT = "word " * 14_000  # One fits in a prompt, and two do not.
PROGRAM = """
with open("seen.txt", "w") as file:
    file.write(await kit__look(at="before"))
await kit__look(at="before")
await kit__send(to="program")
await kit__look(at="after")
open("seen.txt").read()
"""


def task(name, *depends_on, **fields):
    return {"id": name, "goal": name, "atomic": True, "depends_on": list(depends_on), **fields}


def tool_task(name, tool, *depends_on, **arguments):
    return task(name, *depends_on, executors=[tool], arguments=arguments)


@dataclass
class Scenario:
    goal: str
    arguments: dict = field(default_factory=dict)
    """The other arguments of `solve`."""
    replies: list = field(default_factory=list)
    """What is answered before the run is left waiting: arguments of `approve`, or the text for a request."""
    rerun: dict | None = None
    """Arguments of a `rerun` that takes the first run's place."""
    host_mode: bool = False


QUESTION = task("ask", "a", executors=["human"])
EACH = task("each", "list", goal="do {item}", for_each="list")
TWO_TASKS = [task("a"), task("b", "a")]
NESTED = tool_task("nested", "inner__solve", goal="inner", subtasks=TWO_TASKS, review=["answer"])

WAITING = [
    Scenario("plan", {"review": ["plan"]}),
    Scenario("revised plan", {"review": ["plan"]}, [REVISE]),
    Scenario("result", {"subtasks": TWO_TASKS, "review": ["answer"]}),
    Scenario("revised result", {"subtasks": TWO_TASKS, "review": ["answer"]}, [REVISE]),
    Scenario("question", {"subtasks": [task("a"), QUESTION, task("b", "ask")]}),
    Scenario("tool", {"subtasks": [task("look, then send")]}),
    Scenario("retry", {"subtasks": [tool_task("a", "kit__post", to="retry")]}),
    Scenario("second retry", {"subtasks": [tool_task("a", "kit__post", to="second retry")]}, [{}]),
    Scenario("repeat", {"subtasks": [task("post twice")]}, [REJECT]),
    Scenario("handle", {"subtasks": [tool_task("a", "kit__delegate")]}),
    Scenario("program", {"subtasks": [tool_task("a", "code__run", code=PROGRAM)]}),
    Scenario("repair", {"subtasks": [task("a")]}),
    Scenario("for_each", {"subtasks": [task("list"), EACH, task("a", "each"), QUESTION]}),
    Scenario("convert", {"subtasks": [tool_task("list", "kit__look", at="a list"), EACH | {"review": True}]}),
    Scenario("repair by for_each", {"subtasks": [tool_task("list", "kit__look", at="a list")]}),
    Scenario("citations", {"profile": "cited", "files": ["input.txt"], "review": ["answer"]}),
    Scenario(
        "rerun",
        {"subtasks": [task("a"), task("b", "a", review=True)]},
        [{}],
        rerun={"node_id": "0.1", "feedback": "Again."},
    ),
    Scenario("host request", {"subtasks": TWO_TASKS}, ["result of a"], host_mode=True),
]
# The inner server is a process of its own, whose model is the host. The names of these runs' steps hold its run ids.
CHAINED = [
    Scenario("chained request", {"subtasks": [NESTED]}, ["result of a"]),
    Scenario(
        "chained approval", {"subtasks": [NESTED]}, ["result of a", "result of b", "result of inner", '{"ok": true}']
    ),
]
# Too large to keep in a fixture.
NOTES = Scenario("notes", {"subtasks": [task("long 1"), task("long 2")]})


def calling(tool, **arguments):
    return Reply(calls=[{"name": tool, "arguments": arguments}])


def script(call):
    """The model. Its reply depends on the prompt alone, so it is the same after a restart."""
    turn = len(call.tool_outputs) + 1
    match call.role, call.task:
        case "atomizer", "plan" | "revised plan":
            return {"atomic": False}
        case "planner", "plan" | "revised plan":
            return plan(*TWO_TASKS)
        case "planner", "repair":
            return plan(task("more"), task("ask", "more", executors=["human"]))
        case "verifier", "repair":
            return {"ok": "result of more" in call.text, "feedback": "A part is missing."}
        case "planner", "repair by for_each":
            return plan(EACH | {"review": True})
        case "verifier", "repair by for_each":
            return {"ok": "result of do x" in call.text, "feedback": "The items are not done."}
        case "executor", "look, then send" if turn == 1:
            return calling("kit__look", at="the letter")
        case "executor", "look, then send" if turn == 2:
            return calling("kit__send", to="them")
        case "executor", "post twice" if turn <= 2:
            return calling("kit__post", to="repeat")
        case "executor" | "aggregator", "list":
            return ["x", "y"]
        case "executor", "long 1" | "long 2":
            return LONG_TEXT
    return None


class Kit(Toolkit):
    """Tools that note each call in `calls`."""

    def __init__(self):
        tools = [
            Tool.of(self.look),
            Tool.of(self.send, effects="outside", needs_approval=True),
            Tool.of(self.post, effects="outside"),
            Tool.of(self.delegate, effects="outside"),
        ]
        super().__init__("kit", "Tools.", tools)
        self.calls = []
        self.loses_replies = False

    async def look(self, at: str) -> str:
        """Look at something."""
        self.calls.append(f"look {at}")
        return f"saw {at}"

    async def send(self, to: str) -> str:
        """Send a letter, with a person's consent."""
        self.calls.append(f"send {to}")
        return "sent"

    async def post(self, to: str) -> str:
        """Post a letter over a bad line."""
        self.calls.append(f"post {to}")
        if self.loses_replies:
            raise OutcomeUnknown("No reply came.")
        return "posted"

    async def delegate(self, context: ToolContext) -> str:
        """Have a job done elsewhere, which starts over once and then asks a person and the host."""

        async def prepare():
            self.calls.append("prepare")

        await context.once("prepare", prepare)
        if context.handle is None:
            for job in ("first job", "second job"):
                self.calls.append(f"start {job}")
                await context.save_handle(job)
                await context.spend(Usage(model_calls=1))
        await context.spend(Usage(model_calls=2))
        await context.ask("person", Approval(kind="question", goal="Go on?"))
        await context.ask_host("host", "executor", "<task>relayed</task>")
        return f"finished {context.handle}"


@asynccontextmanager
async def stage(home, scenario, inner_home=None, model=script):
    """The server as a scenario needs it. `host.kit` is its Kit, and `host.decided` lists what `finish` approved."""
    settings = 'toolkits = ["code"]\nroots = ["../inputs"]\n[profiles.cited]\ncitations = true\n'
    servers = {}
    if inner_home:
        settings += '[servers.inner]\napproval = "never"\n'
        variables = {"ROMA_HOME": str(inner_home), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        servers["inner"] = {"command": COMMAND[0], "args": COMMAND[1:], "env": variables}
    (home / "roma.toml").write_text(settings)
    (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    inputs = home.parent / "inputs"
    inputs.mkdir(exist_ok=True)
    (inputs / "input.txt").write_text("An input file.")
    kit = Kit()
    async with inside(None if scenario.host_mode else model, toolkits=[kit]) as host:
        host.kit = kit
        host.decided = []
        yield host


async def start(host, scenario):
    """Play a scenario up to the point where it is left waiting."""
    host.kit.loses_replies = True
    state = await host.solve(goal=scenario.goal, **scenario.arguments)
    for reply in scenario.replies:
        if isinstance(reply, str):
            [request] = state["requests"]
            state = await host.respond(run_id=state["run_id"], answers=[{"id": request["id"], "text": reply}])
        else:
            state = await host.decide(state, **reply)
    if scenario.rerun:
        state = await host.rerun(run_id=state["run_id"], **scenario.rerun)
    host.kit.loses_replies = False
    return state


async def finish(host, state):
    """Approve and answer everything until the run ends. What the host answers is added to `host.calls`."""
    while state["status"] in ("needs_approval", "needs_input"):
        if state["status"] == "needs_input":
            state = await host.play(state, host.calls.append)
            continue
        approval = state["approvals"][0]
        host.decided.append(approval["id"])
        answer = {"result": "Yes."} if approval["kind"] == "question" else {}
        state = await host.decide(state, **answer)
    return state


def waiting_ids(state):
    return [pending["id"] for pending in (*state["approvals"], *state["requests"])]


async def step_paths(host, state):
    """Each step of a run, as "node/path role"."""
    lines = set()
    for node_id in await host.nodes(state):
        for page in await host.pages(run_id=state["run_id"], node_id=node_id):
            lines.update(f"{node_id}/{step['path']} {step['role']}" for step in page["steps"])
    # A path of notes holds the room that the prompt had left, which depends on the wording of the instructions.
    return sorted(re.sub(r"(/notes\d+)-\d+/", r"\1-ROOM/", line) for line in lines)
