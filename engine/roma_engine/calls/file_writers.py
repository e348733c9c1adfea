"""Two leaves that work side by side never replace each other's file unknowingly."""

from hashlib import sha256
from pathlib import PurePosixPath

from roma_engine.runtime.run import Place
from roma_engine.storage.workspace import REFERENCES
from roma_engine.values.tasks import Task


async def name_to_write(at: Place, name: str, content: bytes) -> str:
    """The name asked for; or one of this node's own, if a node that it knows nothing of has written that file."""
    run = at.run
    task = at.task
    name = run.workspace.path(name).relative_to(run.workspace.folder).as_posix()
    if name.startswith(f"{REFERENCES}/"):
        return name
    version = sha256(content).hexdigest()
    stored = await run.store.last_writer(run.id, name)
    # Nothing is awaited between looking and noting, so of two that write at once only one has the name.
    writers = run.tool_session.writers
    writer, written = writers.get(name) or stored or (task.id, version)
    if written in (version, None) or _knows_of(task, writer):
        writers[name] = (task.id, version)
        return name
    path = PurePosixPath(name)
    own = path.with_stem(f"{path.stem}-{task.id.replace('.', '_')}").as_posix()
    warning = f"Node {task.id} wrote {name}, as node {writer} had. Both are kept: the later one is {own}."
    await (at / f"warning-{sha256(name.encode()).hexdigest()[:12]}").warn(warning)
    return own


def _knows_of(task: Task, writer: str) -> bool:
    """Whether the writer is this node, above or below it, or part of what it depends on. A repair follows all."""
    if task.is_repair or _is_within(task.id, writer) or _is_within(writer, task.id):
        return True
    return any(_is_within(writer, node_id) for node_id in task.follows)


def _is_within(node_id: str, ancestor: str) -> bool:
    return f"{node_id}.".startswith(f"{ancestor}.")
