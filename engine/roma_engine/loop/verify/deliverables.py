"""The files that a run made for its caller, as the verifier is shown them."""

import json
import mimetypes

from roma_engine.calls.tool import use_tool
from roma_engine.loop.node import Node
from roma_engine.runtime.run import Run
from roma_engine.storage.workspace import REFERENCES, history
from roma_engine.values.tasks import READ_TOOL

PATH = "deliverable"
MOST_READ = 6
MOST_NAMED = 40
_REPORTS = (".docx", ".pdf", ".html", ".htm")
_WRITERS = ("tool", "result")  # A reused result brings its files. Tables and the answer are shown in other ways.


async def of_root(node: Node) -> dict[str, str]:
    """By name, the first page of each, or else why it is not shown. Reading one is a step like any other call."""
    run = node.run
    steps = [step for step in await run.store.output_file_steps(run.id) if step.role in _WRITERS]
    existing = [name for name, versions in history(steps).items() if versions[-1]]
    names = sorted(name for name in existing if not name.startswith(f"{REFERENCES}/"))
    if not names:
        return {}
    tools = await run.toolbox.select([READ_TOOL])
    can_read = READ_TOOL in tools and tools[READ_TOOL].effects == "none" and not tools[READ_TOOL].needs_approval
    readable = [name for name in names if can_read and not _is_media(name)]

    shown = {}
    for number, name in enumerate(readable[:MOST_READ], 1):
        outcome = await use_tool(node.at(f"{PATH}{number}"), READ_TOOL, {"path": name}, tools)
        shown[name] = outcome.text
    others = [name for name in names if name not in shown]
    shown |= dict.fromkeys(others[:MOST_NAMED], "It was made, and is not shown here.")
    if len(others) > MOST_NAMED:
        shown["More"] = f"{len(others) - MOST_NAMED} other files were made."
    return shown


async def report_texts(run: Run) -> dict[str, str]:
    """By name, the Markdown from which each report, as it now stands, was made."""
    versions = history(await run.store.output_file_steps(run.id))
    current = {name: digests[-1] for name, digests in versions.items() if name.lower().endswith(_REPORTS)}
    if not current:
        return {}
    texts = {}
    for step in await run.store.finished_steps(run.id, "tool", inputs=True):
        for name, digest in step.files.items():
            if digest and digest == current.get(name) and (markdown := _markdown_given(step.inputs)):
                texts[name] = markdown
    return texts


def _markdown_given(inputs: str) -> str:
    match json.loads(inputs or "null"):
        case {"arguments": {"markdown": str(markdown)}}:
            return markdown
    return ""


def _is_media(name: str) -> bool:
    return (mimetypes.guess_type(name)[0] or "").startswith(("image/", "audio/"))
