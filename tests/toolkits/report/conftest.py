import pytest

from roma_engine import ToolkitConfig
from roma_toolkits.report.toolkit import toolkit
from tests.toolkits.context import Context

SALES = "day,region,code,revenue\n2025-01-01,North,007,1200.50\n2025-02-01,=1+1,012,80000\n2025-03-01,Köln,113,\n"


@pytest.fixture
async def report(tmp_path):
    """Calls a tool of the toolkit, in a workspace that has sales.csv."""
    context = Context(tmp_path / "files")
    await context.write("sales.csv", SALES.encode())
    tools = toolkit(ToolkitConfig(tmp_path))

    async def use(tool, **arguments):
        return await context.use(tools, tool, **arguments)

    use.folder = context.folder
    yield use
    for cleanup in context.cleanups:
        await cleanup()
