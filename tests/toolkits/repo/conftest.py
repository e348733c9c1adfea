from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from roma_engine import ToolkitConfig
from roma_engine.text.strings import mask
from roma_engine.tools.repository import Draft
from roma_toolkits.repo.git.snapshot import take_snapshot
from roma_toolkits.repo.options import Options
from roma_toolkits.repo.repository import GitRepository
from roma_toolkits.repo.toolkit import toolkit
from tests.toolkits.context import Context


@pytest.fixture
def opened(home):
    """`async with opened(folder) as leaf` gives one leaf's draft of a snapshot, and `leaf.use(tool, ...)`."""

    @asynccontextmanager
    async def open_(folder, secrets=(), **options):
        snapshot = take_snapshot(folder, home / "store", check=None, home=home)
        repository = GitRepository(snapshot, home / "store", Options(**options), partial(mask, secrets))
        draft = Draft(repository, {}, check=None)
        tools = {tool.name: tool for tool in await toolkit(ToolkitConfig(home)).tools()}

        async def use(name, **arguments):
            return await tools[name].call(arguments, Context(home, draft=draft, mask=partial(mask, secrets)))

        async def apply():
            await repository.apply(await draft.changes())

        async def check(command):
            return await repository.check(draft.view, command)

        try:
            yield SimpleNamespace(repository=repository, draft=draft, use=use, apply=apply, check=check)
        finally:
            await repository.aclose()

    return open_
