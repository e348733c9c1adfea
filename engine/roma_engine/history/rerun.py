"""A rerun is a new run that starts with a copy of the steps that its change does not touch."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from roma_engine.history import reuse
from roma_engine.history.steering import Steering
from roma_engine.history.tree import SHAPING_ROLES, Node, round_of, shape
from roma_engine.storage.records import UNKNOWN, Step
from roma_engine.support.json_values import call_key
from roma_engine.values.patches import APPLY_PATH, NOT_APPLIED
from roma_engine.values.spec import LIMIT_CODES, ROOT
from roma_engine.values.steering import STEER
from roma_engine.values.tasks import Decision, Override

_UNCOMBINED = "listed"  # Stands for the code of any gap of a node that has a result in spite of it.
_CHILDREN_ARE_SOUND = {*LIMIT_CODES, _UNCOMBINED, NOT_APPLIED, "unverified", "citation", "rejected"}
"""A parent with only such gaps keeps its children."""


def tree_of(goal: str, steps: Sequence[Step]) -> dict[str, Node]:
    shaping = [step for step in steps if step.role in SHAPING_ROLES and step.state == "done"]
    return shape(goal, (step for step in shaping if step.outcome != "error"))


@dataclass(frozen=True)
class Change:
    """What a rerun changes. With no node, it redoes every gap."""

    node_id: str | None = None
    changed_inputs: Collection[str] | None = None
    """In a refresh: the names of the input files that were changed, added or removed."""
    unsteered: bool = False
    """Also redo what finished without guidance that was meant for it."""


def kept_steps(run_id: str, nodes: dict[str, Node], steps: Sequence[Step], change: Change) -> list[Step]:
    """The steps with which the new run starts. `steps` have their inputs. The copies cost nothing."""
    record = reuse.Record(run_id, nodes, steps)
    redo = _Redo(nodes)
    if change.node_id:
        redo.afresh.add(change.node_id)
    else:
        redo.mark_gaps(steps)
    if change.changed_inputs is not None:
        redo.mark_out_of_date(record, change.changed_inputs)
    steering = Steering(nodes, steps)
    if change.unsteered:
        redo.mark_unsteered(steering.unsteered())
    redo.spread()

    kept = [replace(copy, usage=None, answer=0) for copy in map(redo.keep, steps) if copy]
    for node_id in redo.lists_to_do_again(but=change.node_id):
        kept = _with_approved_sample(kept, steps, node_id)
    reusable = record.reusable(redo.worth_reusing(record, change), change.changed_inputs)
    if reusable.results:
        kept.append(reuse.as_step(reusable, _after(steps)))
    return kept + steering.kept(redo.gone, {step.node_id for step in kept if step.role == "result"})


def _after(steps: Sequence[Step]) -> float:
    """The time now, or that of the latest step if the clock has been set back since."""
    return max([time.time(), *(step.ended or step.started for step in steps)])


def _with_approved_sample(kept: list[Step], steps: Sequence[Step], node_id: str) -> list[Step]:
    """A for_each that starts again keeps what a person decided about its sample, with their feedback."""
    asked = [step for step in steps if step.node_id == node_id and step.path.endswith("/sample")]
    decisions = [Decision.model_validate_json(step.output) for step in asked if step.state == "done"]
    if not decisions or decisions[-1].decision != "approve":
        return kept
    feedback = "\n".join(decision.feedback for decision in decisions if decision.feedback)
    return with_override(kept, node_id, Override(feedback=feedback, sampled=True))


def with_override(steps: list[Step], node_id: str, override: Override) -> list[Step]:
    """The steps with this override, which builds on any that the node has from an earlier rerun."""
    now = _after(steps)
    step = Step(node_id, "override", "override", "done", started=now, ended=now)
    merged = override.model_copy()
    for other in steps:
        if other.id == step.id:
            earlier = Override.model_validate_json(other.output)
            merged.goal = override.goal or earlier.goal
            merged.feedback = f"{earlier.feedback}\n{override.feedback}".strip()
    step.output = merged.model_dump_json(exclude_defaults=True)
    return [*(other for other in steps if other.id != step.id), step]


class _Redo:
    """How much of each node is done again."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self.afresh: set[str] = set()
        """Nodes that start again, and lose their subtrees."""
        self._nodes = nodes
        self._last_rounds = {node.parent: node.round for node in nodes.values()}
        """For each parent, the round of its latest children."""
        self._reopened: dict[str, int] = {}
        """Parents that keep everything up to the plan of this round."""
        self._continued: set[str] = set()
        """Leaves that a limit stopped, which go on from where they were."""
        self._extended: set[str] = set()
        """Lists that a limit cut short. Their items keep their ids in a longer plan."""
        self.gone: set[str] = set()
        """Nodes that the new tree may not have at all."""
        self._is_patch_left = False
        """Whether all that the root lacks is that its patch be applied. Its check and repairs then still hold."""
        self._unsteered: set[str] = set()
        self._unfinished_calls: set[str] = set()
        """The steps of nested agents that left gaps. They go on too."""
        self._void_after: dict[str, float] = {}
        """By node, when the first of those ended. What the leaf did later was built on the gaps."""

    def mark_gaps(self, steps: Sequence[Step]) -> None:
        for step in filter(_left_gaps, steps):
            self._unfinished_calls.add(step.id)
            earliest = self._void_after.get(step.node_id, math.inf)
            self._void_after[step.node_id] = min(step.ended or 0, earliest)

        for node_id, codes in _standing_gaps(steps).items():
            is_parent = node_id in self._last_rounds
            if codes == {NOT_APPLIED}:
                self._is_patch_left = True
            elif is_parent and codes <= _CHILDREN_ARE_SOUND:
                self._reopened[node_id] = self._last_rounds[node_id]
                if self._nodes[node_id].is_each and codes & {"max_nodes", "max_items"}:
                    self._extended.add(node_id)
            elif codes <= set(LIMIT_CODES) or (node_id in self._void_after and not is_parent):
                self._continued.add(node_id)
            else:
                self.afresh.add(node_id)

    def mark_out_of_date(self, record: reuse.Record, changed_inputs: Collection[str]) -> None:
        """Every list that a tool gave is read again, and so is whatever read a file that has changed."""
        for node in self._nodes.values():
            is_parent = node.id in self._last_rounds
            is_stale = reuse.is_out_of_date(record.reads.get(node.id, {}), changed_inputs)
            if is_parent and is_stale:
                self._reopened[node.id] = self._last_rounds[node.id]
            elif not is_parent and (is_stale or _is_relisted(node, record)):
                self.afresh.add(node.id)

    def mark_unsteered(self, node_ids: set[str]) -> None:
        self._unsteered = node_ids
        for node_id in node_ids:
            if node_id in self._last_rounds:
                self._reopened[node_id] = self._last_rounds[node_id]
            else:
                self.afresh.add(node_id)

    def lists_to_do_again(self, but: str | None) -> list[str]:
        afresh = self.afresh - self.gone - {but}
        return [node_id for node_id in afresh if self._nodes[node_id].is_each]

    def worth_reusing(self, record: reuse.Record, change: Change) -> list[str]:
        """The nodes that lose their steps, yet may well be asked the same again: items, and in a refresh any leaf."""
        candidates = []
        for node in self._nodes.values():
            if node.id == ROOT or not (node.id in self.gone or node.id in self.afresh):
                continue
            if change.node_id and _is_related(node.id, change.node_id):
                continue
            if node.id in self._unsteered:
                continue
            is_leaf = node.id not in self._last_rounds and not node.is_each and not _is_relisted(node, record)
            if self._nodes[node.parent].is_each or (is_leaf and change.changed_inputs is not None):
                candidates.append(node.id)
        return candidates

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
            if self._nodes[node.parent].is_each:  # Items do not build on each other, so later rounds' still hold.
                self._reopened[node.parent] = self._last_rounds[node.parent]
            else:
                self._reopened[node.parent] = min(node.round, self._reopened.get(node.parent, node.round))
            changing += [*dependants[node_id], node.parent]

        for node in self._nodes.values():  # Parents come before their children.
            is_from_later_round = node.round > self._reopened.get(node.parent, node.round)
            if node.parent in self.gone or node.parent in self.afresh or is_from_later_round:
                self.gone.add(node.id)

    def keep(self, step: Step) -> Step | None:
        """The step as the new run starts with it, if it does."""
        node_id = step.node_id
        if step.role == "files":
            return step
        if node_id in self.gone or step.role in ("answer", "reusable", STEER) or step.state in ("waiting", "void"):
            return None
        if self._is_patch_left and node_id == ROOT and (step.role == "result" or step.path.startswith(APPLY_PATH)):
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


def _is_relisted(node: Node, record: reuse.Record) -> bool:
    return node.is_list and node.id in record.called_tools


def _is_related(one: str, other: str) -> bool:
    """Whether the two are the same node, or one is above the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _is_up_to_plan(step: Step, last_round: int) -> bool:
    if step.role == "batches":
        return False  # The items that are left to do are grouped anew.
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
            code = _UNCOMBINED if has_result and gap["code"] not in (*LIMIT_CODES, NOT_APPLIED) else gap["code"]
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
