"""Building prompts that fit. What does not fit goes to the workspace and is passed by reference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

from anyio import to_thread

from roma_engine.citations.bibliography import Bibliography
from roma_engine.errors import ToolError
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import REFERENCES
from roma_engine.text.strings import fair_share, head, shorten, size, tagged
from roma_engine.tools.protocol import Tool, ToolContext
from roma_engine.values.tasks import Finding

PAGE_CHARACTERS = 6000
NOTICE_CHARACTERS = 160  # Room for the notice that ends a cut text.
SMALLEST_SECTION = 400
MOST_GAPS_SHOWN = 20


@cache
def shipped_prompts() -> dict[str, str]:
    found = (files("roma_engine.roles") / "prompts").iterdir()
    return {file.name.removesuffix(".md"): file.read_text("utf-8").strip() for file in found}


def instructions(run: Run, *names: str) -> str:
    """The named prompts, each as the run's profile has it or else as shipped."""
    return "\n\n".join(filter(None, (run.spec.prompts.get(name, shipped_prompts()[name]) for name in names)))


@dataclass(frozen=True, slots=True)
class Section:
    tag: str
    body: str
    label: str = ""

    def __str__(self) -> str:
        return tagged(self.tag, self.body, self.label)


def background(at: Place, bibliography: Bibliography) -> list[Section]:
    """All that a node may see of the tree. What its siblings share comes first, for the provider's cache."""
    task, spec = at.task, at.run.spec
    sections = [
        Section("today", spec.today.isoformat()),
        Section("context", spec.context),
        Section("files", "\n".join(spec.files)),
        *(Section("part_of", goal) for goal in task.ancestors),
        *(Section("feedback", feedback) for feedback in task.feedback),
        *(finding_section("input", finding, bibliography) for finding in task.inputs),
    ]
    return [section for section in sections if section.body]


def finding_section(tag: str, finding: Finding, bibliography: Bibliography) -> Section:
    result = finding.result
    text = bibliography.adopt(result)
    lines = [tagged("tool_output", text) if result.raw else text]
    lines += [
        f"MISSING: {shorten(gap.goal, 200)} ({shorten(gap.reason, 300)})" for gap in result.gaps[:MOST_GAPS_SHOWN]
    ]
    if len(result.gaps) > MOST_GAPS_SHOWN:
        lines.append(f"MISSING: {len(result.gaps) - MOST_GAPS_SHOWN} more parts")
    if result.feedback:
        lines.append(f"A reviewer adds: {result.feedback}")
    return Section(tag, "\n".join(filter(None, lines)), finding.key and f"{finding.key}: {finding.goal}")


async def fit(run: Run, step: Step, sections: Sequence[Section], room: int) -> str:
    """The sections as one text. Short ones stay whole, and long ones share what room is left."""
    texts = [str(section) for section in sections]
    sizes = [size(text) + 2 for text in texts]
    if sum(sizes) <= room:
        return "\n\n".join(texts)
    cap = fair_share(sizes, room)
    if cap < SMALLEST_SECTION and len(sections) > 3:  # Too many to cut one by one.
        task = next(index for index, section in enumerate(sections) if section.tag == "task")
        before, after = (Section("material", "\n\n".join(part)) for part in (texts[:task], texts[task + 1 :]))
        return await fit(run, step, [section for section in (before, sections[task], after) if section.body], room)
    for index, section in enumerate(sections):
        if sizes[index] > cap:
            frame = sizes[index] - size(section.body)
            texts[index] = tagged(section.tag, await cut(run, step, section.body, cap - frame), section.label)
    return "\n\n".join(texts)


async def cut(run: Run, step: Step, text: str, room: int) -> str:
    """The text, or its start and a reference to the whole."""
    if len(text) <= room and size(text) <= room:
        return text
    if (key := (hash(text), len(text))) not in run.references:  # Every node may cut the same long context.
        name = f"{REFERENCES}/{sha256(text.encode()).hexdigest()[:12]}.txt"
        await run.workspace.write(step, name, text.encode())
        run.references[key] = name, step.files[name]
    name, digest = run.references[key]
    step.files[name] = digest
    start = head(text, room - NOTICE_CHARACTERS)
    return f'{start}\n[Cut after {len(start)} of {len(text)} characters. The whole is "{name}": use results__read.]'


async def _load(name: str, context: ToolContext) -> str:
    path = context.folder / REFERENCES / Path(name).name
    try:
        return (await to_thread.run_sync(path.read_bytes)).decode()
    except (OSError, ValueError):
        raise ToolError(f"There is no cut text {name[:100]!r}. Give the name that its notice shows.") from None


async def read(name: str, context: ToolContext, start: int = 0) -> str:
    """Read on in a text that was cut, from the character `start`."""
    text, start = await _load(name, context), max(start, 0)
    end = min(start + PAGE_CHARACTERS, len(text))
    return f"[Characters {start} to {end} of {len(text)}]\n{text[start:end]}"


async def search(name: str, text: str, context: ToolContext) -> str:
    """Find a word or phrase in a text that was cut."""
    whole = await _load(name, context)
    hits = [match.start() for match in re.finditer(re.escape(text), whole, re.IGNORECASE)] if text else []
    shown = [f"[At {hit}] {whole[max(hit - 150, 0) : hit + 250]}" for hit in hits[:12]]
    return "\n".join([f"{len(hits)} matches.", *shown])


@cache
def readers() -> dict[str, Tool]:
    return {"results__read": Tool.of(read), "results__search": Tool.of(search)}
