"""Text that is too long for a prompt goes to the workspace. The model sees its start, and has tools for the rest."""

import re
from collections import defaultdict
from functools import cache
from hashlib import sha256
from pathlib import Path

import anyio
from anyio import to_thread

from roma_engine.errors import ToolError
from roma_engine.runtime.run import Run
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import REFERENCES
from roma_engine.text.strings import head, size, size_in_bytes
from roma_engine.tools.protocol import Tool, ToolContext

READ = "results__read"
SEARCH = "results__search"
PAGE_CHARACTERS = 6000
NOTICE_CHARACTERS = 160  # Room for the notice that ends a cut text.
MOST_MATCHES_SHOWN = 12
BEFORE_MATCH = 150  # Characters.
AFTER_MATCH = 250
NOTICE = re.compile(rf'\n\[Cut after \d+ of \d+ characters\. The whole is "{REFERENCES}/(?P<digest>\w+)\.txt".*\]\Z')
"""Finds the notice at the end of a text that `cut` has cut."""


class _SavedTexts:
    """Every node may cut the same long context at the same moment. It is saved once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._saving: dict[tuple[int, int], anyio.Lock] = defaultdict(anyio.Lock)
        self._files: dict[tuple[int, int], tuple[str, str | None]] = {}
        """Each file's name and digest, by its text's hash and length."""

    async def save(self, step: Step, text: str) -> str:
        """Make the text one of the step's files, and return its name."""
        key = (hash(text), len(text))
        if key not in self._files:
            async with self._saving[key]:
                if key not in self._files:
                    self._files[key] = await self._write(step, text.encode())
        name, digest = self._files[key]
        step.files[name] = digest
        return name

    async def _write(self, step: Step, content: bytes) -> tuple[str, str | None]:
        name = f"{REFERENCES}/{sha256(content).hexdigest()[:12]}.txt"
        await self._run.workspace.write(step, name, content)
        return name, step.files[name]


async def cut(run: Run, step: Step, text: str, room: int) -> str:
    """The text, or its start and a reference to the whole."""
    if len(text) <= room and size(text) <= room:
        return text
    name = await run.cached(_SavedTexts).save(step, text)
    start = head(text, room - NOTICE_CHARACTERS)
    return f'{start}\n[Cut after {len(start)} of {len(text)} characters. The whole is "{name}": use {READ}.]'


def has_references(step: Step) -> bool:
    return any(name.startswith(REFERENCES) for name in step.files)


async def search(name: str, text: str, context: ToolContext) -> str:
    """Find a word or phrase in a text that was cut."""
    whole = await _load(name, context)
    matches = re.finditer(re.escape(text), whole, re.IGNORECASE) if text else ()
    offsets = [match.start() for match in matches]
    lines = [f"{len(offsets)} matches."]
    for offset in offsets[:MOST_MATCHES_SHOWN]:
        lines.append(f"[At {offset}] {whole[max(offset - BEFORE_MATCH, 0) : offset + AFTER_MATCH]}")
    return "\n".join(lines)


async def _load(name: str, context: ToolContext) -> str:
    path = context.folder / REFERENCES / Path(name).name
    try:
        return (await to_thread.run_sync(path.read_bytes)).decode()
    except (OSError, ValueError):
        raise ToolError(f"There is no cut text {name[:100]!r}. Give the name that its notice shows.") from None


@cache
def readers(page_bytes: int = 4 * PAGE_CHARACTERS) -> dict[str, Tool]:
    """The tools that read a cut text. A page must fit the model's window, or it would be cut in its turn."""

    async def read(name: str, context: ToolContext, start: int = 0) -> str:
        """Read on in a text that was cut, from the character `start`."""
        text = await _load(name, context)
        start = min(max(start, 0), len(text))
        page = text[start : start + PAGE_CHARACTERS]
        while (taken := size_in_bytes(page)) > page_bytes:
            page = page[: len(page) * page_bytes // taken]
        return f"[Characters {start} to {start + len(page)} of {len(text)}]\n{page}"

    return {READ: Tool.of(read), SEARCH: Tool.of(search)}
