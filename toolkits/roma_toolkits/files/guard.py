"""What one tool call may read."""

from anyio.to_thread import run_sync

from roma_engine import ToolContext, ToolkitConfig
from roma_toolkits.paths import PathGuard
from roma_toolkits.project import Project


async def guard_of(config: ToolkitConfig, context: ToolContext) -> PathGuard:
    """The roots are the same for every run. The project is this run's own."""

    def make() -> PathGuard:
        project = Project(context.project, config.home)
        return PathGuard(context.folder, config.roots, config.home, context.mask, project)

    return await run_sync(make)
