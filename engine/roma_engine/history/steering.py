"""What a rerun does about the guidance that a run was given: it keeps it, and can redo what came too early for it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from roma_engine.history.reuse import Provenance
from roma_engine.history.tree import Node, round_of
from roma_engine.storage.records import Step
from roma_engine.text.strings import shorten
from roma_engine.values.steering import LONGEST_GOAL_SHOWN, STEER, Steer, is_within

_ANSWERING_ROLES = ("executor", "aggregator")


class Steering:
    """Which nodes of a stored run finished without which guidance. `steps` have their inputs."""

    def __init__(self, nodes: dict[str, Node], steps: Sequence[Step]) -> None:
        self._nodes = nodes
        self._steers = [(step, Steer.model_validate_json(step.output)) for step in steps if step.role == STEER]
        self._results = {step.node_id: step for step in steps if step.role == "result"}
        self._calls: dict[str, list[Step]] = defaultdict(list)
        for step in steps:
            if step.role in _ANSWERING_ROLES and step.state == "done":
                self._calls[step.node_id].append(step)

    def unsteered(self) -> set[str]:
        """The nodes whose results a model gave without some guidance that was meant for them."""
        return {node_id for _, steer in self._steers for node_id in self._missed(steer)}

    def kept(self, gone: Collection[str], kept_results: Collection[str]) -> list[Step]:
        """The guidance as the new run has it. The ids of nodes that are `gone` may come to mean other nodes."""
        copies = []
        for step, steer in self._steers:
            finished = [node_id for node_id in self._missed(steer) if node_id in kept_results]
            copy = steer.model_copy(update={"finished": len(finished), "under_way": 0})
            if copy.node_id in gone:
                copy.feedback = f'Only for the part "{shorten(steer.goal, LONGEST_GOAL_SHOWN)}": {steer.feedback}'
                while copy.node_id in gone:
                    copy.node_id = self._nodes[copy.node_id].parent
                copy.goal = self._nodes[copy.node_id].goal
            copies.append(replace(step, output=copy.model_dump_json()))
        return copies

    def _missed(self, steer: Steer) -> list[str]:
        finished = [node_id for node_id in self._results if is_within(node_id, steer.node_id)]
        return [node_id for node_id in finished if not self._has_heard(node_id, steer)]

    def _has_heard(self, node_id: str, steer: Steer) -> bool:
        """Whether it was in every conversation of the node's last round. Each vote is one, and so is each batch."""
        provenance = Provenance.model_validate_json(self._results[node_id].inputs or "{}")
        if provenance.reused_from:
            return False  # Its requests are in another run.
        calls = self._calls.get(node_id, []) + self._calls.get(provenance.answered_in or "", [])
        last_round = max((round_of(call.path) for call in calls), default=0)
        heard: dict[str, bool] = defaultdict(bool)
        for call in calls:
            if round_of(call.path) == last_round:
                conversation = call.id.rpartition("/turn")[0]
                heard[conversation] |= steer.mark in call.inputs
        return all(heard.values())
