"""A ToolContext for calling one toolkit without a run."""

from dataclasses import dataclass, field
from pathlib import Path

from roma_engine import ToolError


@dataclass
class Context:
    folder: Path
    id: str = "run/0/call"
    state: dict = field(default_factory=dict)
    tools: dict = field(default_factory=dict)
    remaining: dict = field(default_factory=lambda: {"max_tokens": 1e6, "max_cost_usd": 5.0, "max_seconds": 600})
    traceparent: str = f"00-{'1' * 32}-{'2' * 16}-01"
    sources: list = field(default_factory=list)
    handle: object = None
    project: tuple = ()
    draft: object = None
    mask: object = str
    cleanups: list = field(default_factory=list)

    async def write(self, name, content):
        path = (self.folder / name).resolve()
        if not path.is_relative_to(self.folder.resolve()):
            raise ToolError(f"{name} is outside the workspace.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path.relative_to(self.folder.resolve()).as_posix()

    async def delete(self, name):
        (self.folder / name).unlink()

    async def call(self, name, arguments):
        return await self.tools[name].call(arguments, self)

    async def once(self, name, action):
        return await action()

    async def reserve(self, *, rest=False):
        pass

    async def release(self):
        pass

    def on_close(self, cleanup):
        self.cleanups.append(cleanup)

    async def use(self, toolkit, tool, /, **arguments):
        return await next(t for t in await toolkit.tools() if t.name == tool).call(arguments, self)
