import pytest

from roma_engine import ToolkitConfig
from roma_toolkits.files import toolkit as files
from tests.toolkits.context import Context


@pytest.fixture
def context(tmp_path):
    for name in ("work", "root/home"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "private.txt").write_text("private")
    (tmp_path / "root/home/roma.toml").write_text("private")
    return Context(tmp_path / "work")


@pytest.fixture
def use(context, tmp_path):
    def call(tool, options=None, **arguments):
        config = ToolkitConfig(tmp_path / "root/home", (tmp_path / "root",), options or {})
        return context.use(files.toolkit(config), tool, **arguments)

    return call
