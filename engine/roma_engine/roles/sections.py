"""The parts of a prompt: fixed instructions, and tagged sections that are cut to fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from roma_engine.citations.bibliography import Bibliography
from roma_engine.roles.references import cut
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.text.strings import fair_share, shorten, size, tagged
from roma_engine.values.spec import Spec
from roma_engine.values.tasks import Finding

SMALLEST_SECTION = 400  # Characters. Below this, a cut section would be little but its notice.
MOST_GAPS_SHOWN = 20
MOST_FILES_NAMED = 30
SEPARATOR = "\n\n"


@cache
def shipped_prompts() -> dict[str, str]:
    found = (files("roma_engine.roles") / "prompts").iterdir()
    return {file.name.removesuffix(".md"): file.read_text("utf-8").strip() for file in found}


def instructions(run: Run, *names: str) -> str:
    """The named prompts, each as the run's profile has it or else as shipped."""
    texts = [run.spec.prompts.get(name, shipped_prompts()[name]) for name in names]
    return SEPARATOR.join(text for text in texts if text)


@dataclass(frozen=True, slots=True)
class Section:
    tag: str
    body: str
    label: str = ""
    is_verbatim: bool = False
    """Its body has tags of its own. It comes last in the prompt, and is never cut."""

    def __str__(self) -> str:
        if self.is_verbatim:
            return self.body
        return tagged(self.tag, self.body, self.label)

    def clipped(self, room: int) -> "Section":
        """Enough of it to show whether it fits. Every node may be shown one huge context, and must not read it all."""
        if len(self.body) <= room:
            return self
        return replace(self, body=self.body[: max(room, 0) + 1])


def background(at: Place, bibliography: Bibliography, *, with_files: bool = True) -> list[Section]:
    """All that a node may see of the tree. What its siblings share comes first, for the provider's cache."""
    task = at.task
    spec = at.run.spec
    sections = [
        Section("today", spec.today.isoformat()),
        Section("context", spec.context),
        Section("project", _project_in_brief(spec) if with_files and not task.items else ""),
        Section("files", at.run.cached(_files_in_brief) if with_files and not task.items else ""),
        *(Section("part_of", goal) for goal in task.ancestors),
        *(Section("feedback", feedback) for feedback in task.feedback),
        *(finding_section("input", finding, bibliography) for finding in task.inputs),
    ]
    return [section for section in sections if section.body]


def _project_in_brief(spec: Spec) -> str:
    if not spec.project_summary:
        return ""
    return f"The user's open project is {', '.join(spec.project)}. The files tools read it, by paths from its top."


def _files_in_brief(run: Run) -> str:
    """Their names if they are few, and otherwise a description."""
    spec = run.spec
    if len(spec.files) > MOST_FILES_NAMED and spec.inventory:
        return spec.inventory
    return "\n".join(spec.files)


def finding_section(tag: str, finding: Finding, bibliography: Bibliography) -> Section:
    result = finding.result
    text = bibliography.adopt(result)
    lines = [tagged("tool_output", text) if result.raw else text]
    for gap in result.gaps[:MOST_GAPS_SHOWN]:
        lines.append(f"MISSING: {shorten(gap.goal, 200)} ({shorten(gap.reason, 300)})")
    if len(result.gaps) > MOST_GAPS_SHOWN:
        lines.append(f"MISSING: {len(result.gaps) - MOST_GAPS_SHOWN} more parts")
    if result.feedback:
        lines.append(f"A reviewer adds: {result.feedback}")
    label = f"{finding.key}: {finding.goal}" if finding.key else ""
    return Section(tag, "\n".join(line for line in lines if line), label)


async def fit(run: Run, step: Step, sections: Sequence[Section], room: int) -> str:
    """The sections as one text. Short ones stay whole, and long ones share what room is left."""
    verbatim = [section.body for section in sections if section.is_verbatim]
    if verbatim:
        others = [section for section in sections if not section.is_verbatim]
        start = await fit(run, step, others, max(room - size(verbatim), SMALLEST_SECTION * len(others)))
        return SEPARATOR.join([start, *verbatim])
    clipped = [section.clipped(room) for section in sections]
    texts = [str(section) for section in clipped]
    sizes = [size(text) + len(SEPARATOR) for text in texts]
    if sum(sizes) <= room:
        return SEPARATOR.join(texts)
    cap = fair_share(sizes, room)
    if cap < SMALLEST_SECTION and len(sections) > 3:
        return await fit(run, step, _merged_around_task(sections), room)
    for index, section in enumerate(sections):
        if sizes[index] > cap:
            frame = sizes[index] - size(clipped[index].body)
            body = await cut(run, step, section.body, cap - frame)
            texts[index] = tagged(section.tag, body, section.label)
    return SEPARATOR.join(texts)


def _merged_around_task(sections: Sequence[Section]) -> list[Section]:
    """Three sections at most, for when they are too many to cut one by one."""
    position = [section.tag for section in sections].index("task")
    before = Section("material", SEPARATOR.join(map(str, sections[:position])))
    after = Section("material", SEPARATOR.join(map(str, sections[position + 1 :])))
    return [section for section in (before, sections[position], after) if section.body]
