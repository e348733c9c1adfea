"""A rerun is a new run that starts with a copy of the steps that its change does not touch."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from roma_engine.history.tree import SHAPING_ROLES, Node, round_of, shape
from roma_engine.storage.records import UNKNOWN, Step
from roma_engine.tools.protocol import call_key
from roma_engine.values.spec import LIMIT_CODES, ROOT
from roma_engine.values.tasks import Override

_UNCOMBINED = "listed"  # Stands for the code of any gap of a node that has a result in spite of it.
_CHILDREN_ARE_SOUND = {*LIMIT_CODES, _UNCOMBINED, "unverified", "citation", "rejected"}
"""A parent with only such gaps keeps its children."""


def tree_of(goal: str, steps: Sequence[Step]) -> dict[str, Node]:
    shaping = [step for step in steps if step.role in SHAPING_ROLES and step.state == "done"]
    return shape(goal, (step for step in shaping if step.outcome != "error"))


def kept_steps(nodes: dict[str, Node], steps: Sequence[Step], changed: str | None) -> list[Step]:
    """What survives a change to one node; or, with none, the redoing of every gap. The copies cost nothing."""
    redo = _Redo(nodes)
    if changed:
        redo.afresh.add(changed)
    else:
        redo.mark_gaps(steps)
    redo.spread()
    kept = (redo.keep(step) for step in steps)
    return [replace(step, usage=None, answer=0) for step in kept if step]


class _Redo:
    """How much of each node is done again."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self.afresh: set[str] = set()
        """Nodes that start again, and lose their subtrees."""
        self._nodes = nodes
        self._reopened: dict[str, int] = {}
        """Parents that keep everything up to the plan of this round."""
        self._continued: set[str] = set()
        """Leaves that a limit stopped, which go on from where they were."""
        self._extended: set[str] = set()
        """Lists that max_nodes cut short. Their items keep their ids in a longer plan."""
        self._gone: set[str] = set()
        """Nodes that the new tree may not have at all."""
        self._unfinished_calls: set[str] = set()
        """The steps of nested agents that left gaps. They go on too."""
        self._void_after: dict[str, float] = {}
        """By node, when the first of those ended. What the leaf did later was built on the gaps."""

    def mark_gaps(self, steps: Sequence[Step]) -> None:
        for step in filter(_left_gaps, steps):
            self._unfinished_calls.add(step.id)
            earliest = self._void_after.get(step.node_id, math.inf)
            self._void_after[step.node_id] = min(step.ended or 0, earliest)

        last_rounds = {node.parent: node.round for node in self._nodes.values()}
        for node_id, codes in _standing_gaps(steps).items():
            is_parent = node_id in last_rounds
            if is_parent and codes <= _CHILDREN_ARE_SOUND:
                self._reopened[node_id] = last_rounds[node_id]
                if self._nodes[node_id].is_each and "max_nodes" in codes:
                    self._extended.add(node_id)
            elif codes <= set(LIMIT_CODES) or (node_id in self._void_after and not is_parent):
                self._continued.add(node_id)
            else:
                self.afresh.add(node_id)

    def spread(self) -> None:
        """Whatever depends on a node whose result will change starts afresh, and that node's parent is reopened."""
        dependants = defaultdict(list)
        for node in self._nodes.values():
            for needed in node.depends_on:
                dependants[needed].append(node.id)

        changing = [*self.afresh, *self._reopened, *self._continued]
        seen = {ROOT}
        while changing:
            node_id = changing.pop()
            if node_id in seen:
                continue
            seen.add(node_id)
            node = self._nodes[node_id]
            self.afresh.update(dependants[node_id])
            self._reopened[node.parent] = min(node.round, self._reopened.get(node.parent, node.round))
            changing += [*dependants[node_id], node.parent]

        for node in self._nodes.values():  # Parents come before their children.
            is_from_later_round = node.round > self._reopened.get(node.parent, node.round)
            if node.parent in self._gone or node.parent in self.afresh or is_from_later_round:
                self._gone.add(node.id)

    def keep(self, step: Step) -> Step | None:
        """The step as the new run starts with it, if it does."""
        node_id = step.node_id
        if step.role == "files":
            return step
        if node_id in self._gone or step.role == "answer" or step.state in ("waiting", "void"):
            return None
        if step.role == "override":
            return _without_result(step) if node_id in self.afresh else step
        if node_id in self.afresh or (node_id in self._extended and step.role == "plan"):
            return None
        if node_id in self._reopened:
            return step if _is_up_to_plan(step, self._reopened[node_id]) else None
        if node_id in self._continued:
            return self._keep_of_continued_leaf(step)
        return step

    def _keep_of_continued_leaf(self, step: Step) -> Step | None:
        if step.started > self._void_after.get(step.node_id, math.inf):
            return None
        if step.role != "result" and step.outcome != "error" and step.id not in self._unfinished_calls:
            return step
        if step.role == "tool":  # A call that the clock cut short may have taken effect, so it stays as one in flight.
            return replace(step, state="started", outcome="", output="")
        return None


def _is_up_to_plan(step: Step, last_round: int) -> bool:
    return 0 < round_of(step.path) < last_round or step.path.startswith(f"round{last_round}/plan")


def _left_gaps(step: Step) -> bool:
    return step.role == "tool" and step.state == "done" and bool(json.loads(step.output).get("gaps"))


def _standing_gaps(steps: Sequence[Step]) -> dict[str, set[str]]:
    """The codes of the gaps that still stand, by node: those of results that no finished parent has taken over."""
    results = {step.node_id: step for step in steps if step.role == "result"}
    codes: dict[str, set[str]] = defaultdict(set)
    for node_id, step in results.items():
        if node_id.rpartition(".")[0] in results:
            continue
        for gap in json.loads(step.output).get("gaps", ()):
            # A parent that could not combine its children's results has no reason to lose them.
            has_result = results[gap["node_id"]].outcome == "partial"
            code = _UNCOMBINED if has_result and gap["code"] not in LIMIT_CODES else gap["code"]
            codes[gap["node_id"]].add(code)
    return codes


def _without_result(step: Step) -> Step:
    """A node that is redone keeps the goal and feedback of earlier reruns, but not a result written for old inputs."""
    override = Override.model_validate_json(step.output)
    override.result = None
    return replace(step, output=override.model_dump_json(exclude_defaults=True))


def doubts(steps: Sequence[Step]) -> list[str]:
    """The keys of the tool calls that were sent and never answered. `steps` have their inputs."""
    keys = []
    for step in steps:
        if step.role == "tool" and (step.state == "started" or step.outcome.startswith((UNKNOWN, "error"))):
            call = json.loads(step.inputs)
            keys.append(call_key(call["tool"], call["arguments"]))
    return keys
