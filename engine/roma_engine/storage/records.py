"""The two kinds of row, runs and steps, in SQL that SQLite and PostgreSQL both accept."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal

from roma_engine.values.tasks import Usage

VERSION = 1
UNKNOWN = "unknown:"  # With the call's key, the outcome of a tool call that may or may not have taken effect.
FINAL = ("completed", "partial", "failed", "cancelled")
USAGE = tuple(Usage.model_fields)
_USAGE_COLUMNS = ", ".join(
    f"{name} {'DOUBLE PRECISION' if name == 'cost_usd' else 'BIGINT'} NOT NULL DEFAULT 0" for name in USAGE
)

SCHEMA = (
    f"""CREATE TABLE runs (
        id TEXT PRIMARY KEY, caller TEXT NOT NULL, request_id TEXT, goal TEXT NOT NULL,
        status TEXT NOT NULL DEFAULT 'running', error_code TEXT, error_message TEXT,
        started DOUBLE PRECISION NOT NULL, ended DOUBLE PRECISION, seconds DOUBLE PRECISION NOT NULL DEFAULT 0,
        token BIGINT NOT NULL DEFAULT 0, lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        idle BIGINT NOT NULL DEFAULT 0, queued BIGINT NOT NULL DEFAULT 0, answers BIGINT NOT NULL DEFAULT 0,
        nodes BIGINT NOT NULL DEFAULT 1, done BIGINT NOT NULL DEFAULT 0, {_USAGE_COLUMNS},
        UNIQUE (caller, request_id))""",
    "CREATE INDEX runs_by_start ON runs (started, id)",
    "CREATE INDEX runs_by_caller ON runs (caller, started, id)",
    "CREATE TABLE specs (run_id TEXT PRIMARY KEY, spec TEXT NOT NULL)",
    f"""CREATE TABLE steps (
        run_id TEXT NOT NULL, node_id TEXT NOT NULL, path TEXT NOT NULL, role TEXT NOT NULL, state TEXT NOT NULL,
        outcome TEXT NOT NULL, model TEXT NOT NULL, started DOUBLE PRECISION NOT NULL, ended DOUBLE PRECISION,
        nodes BIGINT NOT NULL, answer BIGINT NOT NULL, {_USAGE_COLUMNS},
        files TEXT NOT NULL, output TEXT NOT NULL, inputs TEXT NOT NULL,
        PRIMARY KEY (run_id, node_id, path))""",
    "CREATE INDEX steps_waiting ON steps (run_id, started) WHERE state = 'waiting'",
    "CREATE INDEX steps_answered ON steps (run_id, answer) WHERE answer > 0",
    "CREATE INDEX steps_with_files ON steps (run_id, started) WHERE files <> ''",
    "CREATE TABLE texts (run_id TEXT NOT NULL, digest TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run_id, digest))",
    "CREATE TABLE tokens (name TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, admin BIGINT NOT NULL,"
    " created DOUBLE PRECISION NOT NULL)",
)

RUN_COLUMNS = (
    "id", "caller", "goal", "status", "error_code", "error_message", "started", "ended", "seconds", "token", "idle",
    "queued", "answers", "nodes", "done", *USAGE,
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
    idle: bool
    """Nothing can advance until someone answers."""
    answers: int
    """How many times someone has answered. An owner that has seen fewer has something to read."""
    nodes: int
    done: int
    usage: Usage
    owned: bool
    queued: bool = False
    """A cluster's queue holds the run, so a worker will own it."""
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
        values = dict(zip(RUN_COLUMNS, row, strict=False))
        usage = Usage(**{name: values.pop(name) for name in USAGE})
        flags = {name: bool(values[name]) for name in ("idle", "queued")}
        return cls(**{**values, **flags}, usage=usage, owned=bool(row[-1]))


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
        return (
            self.node_id, self.path, self.role, self.state, self.outcome, self.model, self.started, self.ended,
            self.nodes, self.answer, *(self.usage.__dict__.values() if self.usage else _NO_USAGE),
            json.dumps(self.files) if self.files else "", self.output, inputs,
        )  # fmt: skip

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Step":
        *head, files, output, inputs = row
        amounts = head[-len(USAGE) :]
        step = cls(*head[: -len(USAGE)])
        step.usage = Usage(**dict(zip(USAGE, amounts, strict=True))) if any(amounts) else None
        step.files, step.output, step.inputs = json.loads(files) if files else {}, output, inputs
        return step


_NO_USAGE = (0,) * len(USAGE)

# Prompts repeat: instructions, context, earlier turns. Their JSON is cut before each section and message, and a long
# piece is stored once a run. The mark around its digest is a control character, which JSON text never holds bare.
_MARK = "\x1e"
_CUTS = re.compile(r'(?=\\n\\n<|\{"role":|\],"tools":)')
_SHORTEST_SHARED = 200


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
    return packed.split(_MARK)[1::2]


def unpack(packed: str, texts: Mapping[str, str]) -> str:
    return "".join(texts[piece] if index % 2 else piece for index, piece in enumerate(packed.split(_MARK)))
