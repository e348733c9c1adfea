"""A leaf works on a draft of its view, and what it has changed there when it ends is its patch."""

from collections.abc import Awaitable, Callable
from functools import partial

from roma_engine.calls.check import check_for_leaf
from roma_engine.errors import ToolError
from roma_engine.history import reuse
from roma_engine.roles import items as item_prompts
from roma_engine.runtime.drafts import open_drafts
from roma_engine.runtime.run import Place
from roma_engine.text.strings import mask, shorten
from roma_engine.tools.protocol import ToolResult
from roma_engine.tools.repository import Draft
from roma_engine.values.patches import Edit
from roma_engine.values.tasks import Brief, Patch, Result, Task

LONGEST_DIFF = 20_000  # Characters of a patch that are kept for people and prompts. Merging does not use them.

Attempt = Callable[[Place, Brief], Awaitable[Result]]


async def with_patch(at: Place, brief: Brief, attempt: Attempt) -> Result:
    """The attempt's result, with its edits as a patch. An attempt that fails has none."""
    run = at.run
    if not run.spec.repository:
        return await attempt(at, brief)

    draft = Draft(run.repository, at.task.view, partial(check_for_leaf, run))
    for edit in _recorded_edits(at):
        draft.replay(edit)
    task = await _with_current_item(at)
    drafts = run.cached(open_drafts)
    drafts[at.id] = draft
    try:
        result = await attempt(Place(run, task, at.path), brief.model_copy(update={"task": task}))
    finally:
        del drafts[at.id]
    if result.failed:
        return result
    return result.model_copy(update={"patches": await _patches(at, draft)})


def _recorded_edits(at: Place) -> list[Edit]:
    """Those of the calls that the leaf finished before a resume, in order."""
    edits = []
    for path in at.paths_below():
        step = at.run.journal.done((at / path).id)
        if step and step.role == "tool" and step.outcome != "error":
            edit = ToolResult.model_validate_json(step.output).edit
            if edit:
                edits.append(edit)
    return sorted(edits, key=lambda edit: edit.number)


def _file_of(task: Task) -> str:
    """The name of the file that is the task's item, if it has one."""
    if len(task.items) != 1:
        return ""
    [item] = task.items.values()
    return str(item.fields.get("path", ""))


async def edits_its_item(at: Place) -> bool:
    """Whether the task's item is a whole file of the repository, and it has tools."""
    task = at.task
    path = _file_of(task)
    is_whole_file = any(item.name == path for item in task.items.values())
    if not (at.run.spec.repository and task.subtask.executors and path and is_whole_file):
        return False
    return bool(await at.run.repository.version(task.view, path) or path in task.view)


async def _with_current_item(at: Place) -> Task:
    """A file to be edited is shown as the leaf's view has it, which may be newer than the list."""
    task = at.task
    if not await edits_its_item(at):
        return task
    [(item_id, item)] = task.items.items()
    item = item.model_copy()
    if item.name in task.view or item.content is None:
        try:
            item.content = await at.run.repository.read_text(task.view, item.name)
        except ToolError as error:
            item.content = f"({error})"
    is_for_model = not at.run.spec.is_for_agent(task.subtask)
    if is_for_model and item_prompts.size_of(item) > await item_prompts.room_for_items(at):
        item.content = "(This file is too long to show here. Use repo__search and repo__read.)"
    return task.model_copy(update={"items": {item_id: item}})


async def _patches(at: Place, draft: Draft) -> list[Patch]:
    task = at.task
    changes = await draft.changes()
    patch = Patch(
        id=reuse.digest(at.id, changes)[:12],
        node_id=task.id,
        subtask=task.subtask,
        feedback=task.feedback,
        files=changes,
    )
    path = _file_of(task)
    if path and await draft.repository.version(draft.start, path):
        patch.item = path
    if changes:
        diff = await draft.repository.diff(changes)
        patch.diff = shorten(mask(tuple(at.run.secrets), diff.patch.decode(errors="replace")), LONGEST_DIFF)
        return [patch]
    # A leaf that could have changed its file and did not may be the one that the check finds at fault.
    return [patch] if patch.item and task.subtask.executors else []
