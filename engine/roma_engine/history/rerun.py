"""A rerun is a new run that starts with a copy of the steps that its change does not touch."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from roma_engine.calls.tool_context import call_key
from roma_engine.history.tree import Node, round_of, shape
from roma_engine.runtime.budget import LIMIT_CODES
from roma_engine.storage.records import UNKNOWN, Step
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Override


def tree_of(goal: str, steps: Sequence[Step]) -> dict[str, Node]:
    shaping = (s for s in steps if s.role in ("plan", "override") and s.state == "done" and s.outcome != "error")
    return shape(goal, shaping)


def kept_steps(nodes: dict[str, Node], steps: Sequence[Step], changed: str | None) -> list[Step]:
    """What survives a change to one node; or, with none, the redoing of every gap."""
    dropped: set[str] = set()  # Nodes that start afresh, and lose their subtrees.
    reopened: dict[str, int] = {}  # Nodes that keep all up to the plan of this round.
    resumed: set[str] = set()  # Leaves that a limit stopped, which go on from where they were.
    extended: set[str] = set()  # Lists that max_nodes cut short. Their items keep their ids in a longer plan.
    last_round: dict[str, int] = {node.parent: node.round for node in nodes.values()}
    # A nested agent that left gaps goes on too, and what its leaf did from then on is void.
    unfinished = {} if changed else {step.id: step for step in steps if _left_gaps(step)}
    nested: dict[str, float] = {}  # By node, when the first of them ended.
    for step in unfinished.values():
        nested[step.node_id] = min(step.ended or 0, nested.get(step.node_id, math.inf))
    if changed:
        dropped.add(changed)
    for node_id, codes in ({} if changed else _gaps(steps)).items():
        if node_id in last_round and not codes - {*LIMIT_CODES, "unverified", "citation", "listed", "rejected"}:
            reopened[node_id] = last_round[node_id]
            extended.update([node_id] if nodes[node_id].is_each and "max_nodes" in codes else ())
        elif codes <= set(LIMIT_CODES) or (node_id in nested and node_id not in last_round):
            resumed.add(node_id)
        else:
            dropped.add(node_id)
    _spread(nodes, [*dropped, *reopened, *resumed], dropped, reopened)

    gone: set[str] = set()  # Nodes that the new tree may not have at all.
    for node in nodes.values():
        if node.parent in gone or node.parent in dropped or node.round > reopened.get(node.parent, node.round):
            gone.add(node.id)

    def keep(step: Step) -> Step | None:
        node_id, number = step.node_id, round_of(step.path)
        if step.role == "files":
            return step
        if node_id in gone or step.role == "answer" or step.state in ("waiting", "void"):
            return None
        if step.role == "override":
            return _steering_only(step) if node_id in dropped else step
        if node_id in dropped or (node_id in extended and step.role == "plan"):
            return None
        if node_id in reopened:
            planning = number == reopened[node_id] and step.path.startswith(f"round{number}/plan")
            return step if 0 < number < reopened[node_id] or planning else None
        if node_id in resumed and step.started > nested.get(node_id, math.inf):
            return None
        if node_id in resumed and (step.role == "result" or step.outcome == "error" or step.id in unfinished):
            # A tool call that the clock cut short may have taken effect.
            return replace(step, state="started", outcome="", output="") if step.role == "tool" else None
        return step

    return [replace(kept, usage=None, answer=0) for step in steps if (kept := keep(step))]


def _left_gaps(step: Step) -> bool:
    return step.role == "tool" and step.state == "done" and bool(json.loads(step.output).get("gaps"))


def doubts(steps: Sequence[Step]) -> list[str]:
    """The keys of the tool calls that were sent and never answered. `steps` have their inputs."""
    calls = [
        json.loads(step.inputs)
        for step in steps
        if step.role == "tool" and (step.state == "started" or step.outcome.startswith((UNKNOWN, "error")))
    ]
    return [call_key(call["tool"], call["arguments"]) for call in calls]


def _gaps(steps: Sequence[Step]) -> dict[str, set[str]]:
    """The codes of the gaps that still stand, by node: those of results that no finished parent has taken over."""
    results = {step.node_id: step for step in steps if step.role == "result"}
    codes: dict[str, set[str]] = defaultdict(set)
    for node_id, step in results.items():
        if node_id == ROOT or node_id.rpartition(".")[0] not in results:
            for gap in json.loads(step.output).get("gaps", ()):
                # A parent that could not combine its children's results has no reason to lose them.
                listed = results[gap["node_id"]].outcome == "partial" and gap["code"] not in LIMIT_CODES
                codes[gap["node_id"]].add("listed" if listed else gap["code"])
    return codes


def _spread(nodes: dict[str, Node], changing: list[str], dropped: set[str], reopened: dict[str, int]) -> None:
    """Drop whatever depends on a node whose result will change, and reopen its parent."""
    dependants = defaultdict(list)
    for node in nodes.values():
        for needed in node.depends_on:
            dependants[needed].append(node.id)
    seen = set()
    while changing:
        if (node_id := changing.pop()) in seen or node_id == ROOT:
            continue
        seen.add(node_id)
        node = nodes[node_id]
        dropped.update(dependants[node_id])
        reopened[node.parent] = min(node.round, reopened.get(node.parent, node.round))
        changing += [*dependants[node_id], node.parent]


def _steering_only(step: Step) -> Step:
    """A node that is redone keeps the goal and feedback of earlier reruns, but not a result written for old inputs."""
    override = Override.model_validate_json(step.output).model_copy(update={"result": None})
    return replace(step, output=override.model_dump_json(exclude_defaults=True))
