"""The two kinds of record, runs and steps, and how each is stored as a row. The tables are in schema.py."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal

from roma_engine.values.tasks import Usage

# The outcome of a tool call that may or may not have taken effect is this prefix, followed by the call's key.
UNKNOWN = "unknown:"
ITEMS = "items"  # The outcome of a plan whose nodes count against max_items, and not max_nodes.
FINAL = ("completed", "partial", "failed", "cancelled")
USAGE = tuple(Usage.model_fields)
_NO_USAGE = (0,) * len(USAGE)

RUN_COLUMNS = (
    "id", "caller", "goal", "status", "error_code", "error_message", "started", "ended", "seconds", "token", "idle",
    "queued", "detached", "answers", "nodes", "done", *USAGE,
)  # fmt: skip
STEP_COLUMNS = (
    "node_id", "path", "role", "state", "outcome", "model", "started", "ended", "nodes", "answer", *USAGE,
    "files", "output", "inputs",
)  # fmt: skip


@dataclass(slots=True)
class RunRecord:
    """A run's state, with totals that each commit of its steps keeps up to date."""

    id: str
    caller: str
    goal: str
    status: str
    error_code: str | None
    error_message: str | None
    started: float
    ended: float | None
    seconds: float
    token: int
    """The fencing token. It rises when the run is claimed or cancelled, so an earlier owner can no longer write."""
    idle: bool
    """Nothing can advance until someone answers."""
    answers: int
    """How many times someone has answered. An owner that has seen fewer has something to read."""
    nodes: int
    done: int
    usage: Usage
    owned: bool
    """Some process holds a lease that has not lapsed."""
    queued: bool = False
    """A cluster's queue holds the run, so a worker will own it."""
    detached: bool = False
    """It is worked on in a process of its own."""
    fence: str = "token = ?"
    """The SQL condition, given `token`, under which this record's holder may write steps."""

    @property
    def final(self) -> bool:
        return self.status in FINAL

    @property
    def settled(self) -> bool:
        """Nothing more will happen unless a caller acts."""
        return self.status != "running" or self.idle

    @classmethod
    def of(cls, row: Sequence[Any]) -> "RunRecord":
        """Read a row that holds RUN_COLUMNS and, last, whether the lease is held."""
        values = dict(zip(RUN_COLUMNS, row, strict=False))
        usage = Usage(**{name: values.pop(name) for name in USAGE})
        for flag in ("idle", "queued", "detached"):
            values[flag] = bool(values[flag])
        return cls(**values, usage=usage, owned=bool(row[-1]))


@dataclass(frozen=True, slots=True)
class Lease:
    """A run's lease as it was read. A claim or a renewal makes the next reading differ."""

    token: int
    until: float
    has_lapsed: bool = field(compare=False)

    @property
    def is_free(self) -> bool:
        return not self.until


@dataclass(slots=True)
class Step:
    """One entry of the journal. `inputs` and `output` are JSON."""

    node_id: str
    path: str
    role: str
    state: Literal["started", "waiting", "done", "void"] = "started"
    outcome: str = ""
    """`error` if the output is a failure; of a node's result, the node's status."""
    model: str = ""
    started: float = 0.0
    ended: float | None = None
    nodes: int = 0
    """How many nodes this step added to the tree."""
    answer: int = 0
    """The run's count of answers when someone supplied the output."""
    usage: Usage | None = None
    files: dict[str, str | None] = field(default_factory=dict)
    """The digest of each file written, or None for one deleted."""
    output: str = ""
    inputs: str = ""

    @property
    def id(self) -> str:
        return f"{self.node_id}/{self.path}"

    def row(self, inputs: str) -> tuple[Any, ...]:
        """The values of STEP_COLUMNS, with the packed `inputs` in place of the step's own."""
        amounts = self.usage.__dict__.values() if self.usage else _NO_USAGE
        files = json.dumps(self.files) if self.files else ""
        return (
            self.node_id, self.path, self.role, self.state, self.outcome, self.model, self.started, self.ended,
            self.nodes, self.answer, *amounts, files, self.output, inputs,
        )  # fmt: skip

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Step":
        """Read a row that holds STEP_COLUMNS."""
        *leading, files, output, inputs = row
        amounts = leading[-len(USAGE) :]
        step = cls(*leading[: -len(USAGE)])
        step.output = output
        step.inputs = inputs
        if any(amounts):
            step.usage = Usage(**dict(zip(USAGE, amounts, strict=True)))
        if files:
            step.files = json.loads(files)
        return step


# Prompts repeat their instructions, context and earlier turns. So a step's inputs are cut before each section and
# message, and each long piece is stored once for the run. In its place stands its digest between two marks. The mark is
# a control character, which JSON always escapes, so it cannot occur in the inputs.
_MARK = "\x1e"
_CUTS = re.compile(r'(?=\\n\\n<|\{"role":|\],"tools":)')
_SHORTEST_SHARED = 200  # A shorter piece saves less than its row and digest cost.


def pack(inputs: str, texts: dict[str, str]) -> str:
    """Move the long pieces of `inputs` into `texts`."""
    if len(inputs) < _SHORTEST_SHARED:
        return inputs
    pieces = _CUTS.split(inputs)
    for index, piece in enumerate(pieces):
        if len(piece) >= _SHORTEST_SHARED:
            digest = blake2b(piece.encode(), digest_size=16).hexdigest()
            texts[digest] = piece
            pieces[index] = f"{_MARK}{digest}{_MARK}"
    return "".join(pieces)


def digests(packed: str) -> list[str]:
    """The digests of the pieces that `pack` moved out."""
    return packed.split(_MARK)[1::2]


def unpack(packed: str, texts: Mapping[str, str]) -> str:
    """Undo `pack`."""
    pieces = packed.split(_MARK)  # Text and digests alternate.
    pieces[1::2] = [texts[digest] for digest in pieces[1::2]]
    return "".join(pieces)
