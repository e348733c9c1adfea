"""A leaf that an outside agent does, with no model of the run's between."""

import json
from functools import partial

from roma_engine.calls.agent.attempts import have_agent_work
from roma_engine.citations.bibliography import Bibliography
from roma_engine.roles import items, news
from roma_engine.roles.sections import SEPARATOR, Section, background, instructions
from roma_engine.runtime.drafts import draft_at
from roma_engine.runtime.run import Place
from roma_engine.values.tasks import Brief, Item, Result

LONGEST_FILE_SHOWN = 50_000  # Characters. The agent reads a longer one in its copy, a part at a time.


class AgentLeaf:
    async def perform(self, at: Place, brief: Brief) -> Result:
        task = at.task
        [name] = task.subtask.executors
        work = await have_agent_work(at, name, partial(_prompt, at, brief), partial(_guidance, at))
        if draft := draft_at(at):
            draft.record(work.edited)
        result = Result(text=work.text or f"The agent {name} changed files, and said nothing.")
        if work.left_out:
            result.gaps.append(task.gap("left_out", f"These files of the agent's could not be kept: {work.left_out}."))
        return result


def _prompt(at: Place, brief: Brief) -> str:
    """Nothing is cut, since the agent could not ask for the rest."""
    run = at.run
    task = at.task
    sections = [*background(at, Bibliography(citing=False)), Section("task", task.goal)]
    if brief.attempt:
        sections.append(Section("last_attempt", brief.attempt.text))
    sections.append(Section("objection", brief.objection))
    if task.output_schema is not None:
        sections.append(Section("format", f"{instructions(run, 'format')}\n{json.dumps(task.output_schema)}"))
    sections.append(items.section({item_id: _shown(item) for item_id, item in task.items.items()}))
    opening = instructions(run, "agent", "agent_repository" if run.spec.repository else "agent_files")
    return SEPARATOR.join([opening, *(str(section) for section in sections if section.body)])


def _shown(item: Item) -> Item:
    is_whole_file = item.fields.get("path") == item.name
    if is_whole_file and len(item.content or "") > LONGEST_FILE_SHOWN:
        return item.model_copy(update={"content": "(This file is long. Read it in your working folder.)"})
    return item


async def _guidance(at: Place) -> list[str]:
    return [str(section) for section in await news.guidance(at)]
