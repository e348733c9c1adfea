"""What a request must say that may be newer than its task: a person's guidance, and the writes made so far."""

from roma_engine.roles.sections import Section, instructions
from roma_engine.runtime.run import Place

MOST_WRITES_SHOWN = 30
MOST_WRITES_SHOWN_AN_ITEM = 5


async def guidance(at: Place) -> list[Section]:
    """It is read for every request, so that none misses what another process stored a moment ago."""
    sections = []
    for steer in await at.run.store.steers(at.run.id):
        if label := steer.label(at.task.id, at.path):
            sections.append(Section("feedback", steer.feedback, label))
    return sections


async def already_done(at: Place) -> Section:
    """For work that is done again. A first attempt has nothing to be told, and gets an empty section."""
    run = at.run
    if not (at.may_redo or run.spec.family):
        return Section("already_done", "")
    most = MOST_WRITES_SHOWN_AN_ITEM if at.task.items else MOST_WRITES_SHOWN
    writes = await run.store.writes.nearest(run.family, at.task.id, most + 1)
    lines = [write.call if write.output else f"{write.call} (no reply came)" for write in writes[:most]]
    if len(writes) > most:
        lines.append("There are more.")
    if lines:
        lines.insert(0, instructions(run, "already_done"))
    return Section("already_done", "\n".join(lines))
