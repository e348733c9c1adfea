"""Results that a rerun need not pay for again, wherever in the new tree their tasks turn up.

A node's fingerprint is a digest of all that it is asked and shown. A rerun starts with the earlier run's finished
results by fingerprint, except those whose tools read a file that has since changed.
"""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from urllib.parse import urlsplit

from pydantic import BaseModel, Field
from pydantic_core import to_json

from roma_engine.history.tree import Node
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import REFERENCES
from roma_engine.tools.agent import AGENT_PREFIX
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Result, Task

ANY_INPUT = "workspace:*"
_NAME_WHAT_THEY_READ = ("files__read", "data__query")
_MAY_READ_ANY_INPUT = ("files__list", "files__search", "files__items", "data__", "documents__", "code__", "report__")

Reads = dict[str, float]
"""The files that tools read, by URI, with when."""


class Provenance(BaseModel):
    """The inputs of a node's `result` step."""

    goal: str = ""
    fingerprint: str | None = None
    answered_in: str | None = Field(default=None, description="The node whose steps hold the call for this batch.")
    reused_from: str | None = Field(default=None, description="The run and node that paid for this result.")
    reads: Reads | None = Field(default=None, description="What that node's tools read.")


class Earlier(BaseModel):
    result: Result
    origin: str
    reads: Reads = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict, description="What it wrote, by name and digest.")


class Reusable(BaseModel):
    """The output of a rerun's step `reusable`."""

    results: dict[str, Earlier] = Field(default_factory=dict)


def digest(*values: object) -> str:
    return blake2b(to_json(values), digest_size=16).hexdigest()


def digest_of_result(result: Result) -> str:
    return digest(result.text, result.data, result.feedback, [gap.code for gap in result.gaps])


def fingerprint(task: Task) -> str:
    subtask = task.subtask
    # A row's name is its number, which no prompt shows, and which changes when a row is added above it.
    items = [(item.value, item.content) for item in task.items.values()]
    asked = (subtask.goal, subtask.kind, subtask.executors, subtask.arguments, subtask.votes, task.output_schema)
    return digest(task.basis, "\n".join(task.feedback), asked, items)


def stored_results(step: Step | None) -> dict[str, Earlier]:
    return Reusable.model_validate_json(step.output).results if step else {}


def is_out_of_date(reads: Reads, changed_inputs: Collection[str]) -> bool:
    """Whether any of these files has changed: an input of the run, or a file in the operator's roots."""
    for uri, when in reads.items():
        if uri == ANY_INPUT and changed_inputs:
            return True
        if uri.startswith("workspace:") and uri.removeprefix("workspace:") in changed_inputs:
            return True
        if uri.startswith("file:") and _modified(uri) > when:
            return True
    return False


def _modified(uri: str) -> float:
    from urllib.request import url2pathname

    try:
        return os.stat(url2pathname(urlsplit(uri).path)).st_mtime
    except OSError:
        return float("inf")


class Record:
    """What each node of a stored run came to, read and wrote. `steps` have their inputs."""

    def __init__(self, run_id: str, nodes: dict[str, Node], steps: Sequence[Step]) -> None:
        self.reads: dict[str, Reads] = defaultdict(dict)
        self.called_tools: set[str] = set()
        self._run_id = run_id
        self._nodes = nodes
        self._results: dict[str, tuple[Step, Provenance]] = {}
        self._files: dict[str, dict[str, str | None]] = defaultdict(dict)
        self._carried: dict[str, Earlier] = {}
        for step in steps:
            if step.state == "done" and step.outcome != "error":
                self._take(step)
        for node_id, (_, provenance) in self._results.items():
            self.reads[node_id] |= provenance.reads or self.reads.get(provenance.answered_in or "", {})

    def _take(self, step: Step) -> None:
        self._files[step.node_id] |= step.files
        if step.role == "result":
            self._results[step.node_id] = (step, Provenance.model_validate_json(step.inputs or "{}"))
        elif step.role == "reusable":
            self._carried = stored_results(step)
        elif step.role == "tool":
            self.called_tools.add(step.node_id)
            self.reads[step.node_id] |= dict.fromkeys(_read_by(step), step.started)
        elif step.role == "executor" and ('"images":[' in step.inputs or step.model.startswith(AGENT_PREFIX)):
            # Images are shown with no tool call, and an agent has a copy of every file.
            self.reads[step.node_id][ANY_INPUT] = step.started

    def unread(self, inputs: Iterable[str]) -> list[str]:
        """Those of these input files that no tool read or could have listed."""
        uris = {uri for reads in self.reads.values() for uri in reads}
        return [] if ANY_INPUT in uris else [name for name in inputs if f"workspace:{name}" not in uris]

    def reusable(self, candidates: Iterable[str], changed_inputs: Collection[str] | None) -> Reusable:
        """The whole results of these nodes, and those that this run was given and has not come to yet.

        In a refresh, which has `changed_inputs`, a result that rests on a changed file is left out.
        """
        below = self._descendants()
        reached = {provenance.fingerprint for _, provenance in self._results.values()}
        is_finished = ROOT in self._results and self._results[ROOT][0].outcome == "completed"
        results = {key: earlier for key, earlier in self._carried.items() if key not in reached and not is_finished}
        for node_id in candidates:
            if node_id in self._results:
                step, provenance = self._results[node_id]
                if provenance.fingerprint and step.outcome == "completed":
                    results[provenance.fingerprint] = self._earlier(step, provenance, below[node_id])
        if changed_inputs is not None:
            results = {key: old for key, old in results.items() if not is_out_of_date(old.reads, changed_inputs)}
        return Reusable(results=results)

    def _earlier(self, step: Step, provenance: Provenance, below: list[str]) -> Earlier:
        origin = provenance.reused_from or f"{self._run_id}/{step.node_id}"
        earlier = Earlier(result=Result.model_validate_json(step.output), origin=origin)
        for node_id in (*below, step.node_id):
            earlier.reads |= self.reads.get(node_id, {})
            written = self._files.get(node_id, {})
            earlier.files |= {name: version for name, version in written.items() if version and _is_output(name)}
        return earlier

    def _descendants(self) -> dict[str, list[str]]:
        below: dict[str, list[str]] = defaultdict(list)
        for node in self._nodes.values():
            above = node.parent
            while above:
                below[above].append(node.id)
                above = self._nodes[above].parent
        return below


def as_step(reusable: Reusable, now: float) -> Step:
    """The versions of the results' files are this step's too, so that the new run has a copy of them."""
    versions = {version for earlier in reusable.results.values() for version in earlier.files.values()}
    step = Step(ROOT, "reusable", "reusable", "done", started=now, ended=now)
    step.files = {f"{REFERENCES}/reusable/{version}": version for version in versions}
    step.inputs = json.dumps({"results": len(reusable.results)})
    step.output = reusable.model_dump_json(exclude_defaults=True)
    return step


def _is_output(name: str) -> bool:
    """Cut texts were written for a prompt, which a reused result does not need."""
    return not name.startswith(f"{REFERENCES}/") or name.startswith(f"{REFERENCES}/tables/")


def _read_by(call: Step) -> Iterator[str]:
    tool = json.loads(call.inputs or "{}").get("tool", "")
    uris = [source["uri"].partition("#")[0] for source in json.loads(call.output).get("sources", ())]
    files = [uri for uri in uris if uri.startswith(("workspace:", "file:"))]
    yield from files
    if tool in _NAME_WHAT_THEY_READ:
        if not files:
            yield ANY_INPUT  # It found nothing, and might now.
    elif tool.startswith(_MAY_READ_ANY_INPUT):
        yield ANY_INPUT
