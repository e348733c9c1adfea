import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from roma_engine import ToolkitConfig
from roma_toolkits import calculator
from roma_toolkits.code import toolkit as code
from roma_toolkits.data import toolkit as data
from roma_toolkits.files import toolkit as files
from roma_toolkits.files.library import documents
from tests.toolkits.context import Context

MODULES = (files, calculator, code, data, documents)


def test_no_library_is_imported_before_a_call(tmp_path):
    program = """
import pathlib, sys
from roma_engine import ToolkitConfig
from roma_toolkits.code import toolkit as code
from roma_toolkits.data import toolkit as data
from roma_toolkits.files.library import documents
from roma_toolkits.files import toolkit as files
from roma_toolkits.data import large_results
from roma_toolkits import calculator
for module in (calculator, code, data, documents, files):
    module.toolkit(ToolkitConfig(pathlib.Path(sys.argv[1])))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split()
    assert not {"chardet", "duckdb", "pypdf", "trafilatura", "openpyxl", "simpleeval", "pydantic_monty", "e2b"} & set(
        loaded
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("module", MODULES)
def test_an_unknown_option_is_refused(module, tmp_path):
    with pytest.raises(ValidationError, match="Unknown key 'colour'"):
        module.toolkit(ToolkitConfig(tmp_path, options={"colour": 1}))


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("think", "files.read files.list files.search calculator.evaluate data.query data.tables"),
        ("write", "files.read files.write files.edit"),
        ("search", "files.read calculator.evaluate data.query data.tables documents.search documents.read"),
    ],
)
async def test_each_kind_of_leaf_gets_few_tools(tmp_path, kind, names):
    kits = [module.toolkit(ToolkitConfig(tmp_path)) for module in MODULES]
    tools = {f"{kit.name}.{tool.name}": tool for kit in kits for tool in await kit.tools()}
    assert [name for name, tool in tools.items() if kind in tool.kinds] == names.split()
    assert [name for name, tool in tools.items() if "code" not in tool.kinds] == ["files.items"]
    assert all(tool.description.splitlines()[0].endswith(".") for tool in tools.values())


async def test_the_documented_examples_work(tmp_path):
    page = Path(__file__).parents[2].joinpath("docs/toolkits.md").read_text(encoding="utf-8")
    program, package = re.findall(r"```python\n(.*?)```", page, re.S)
    context, config = Context(tmp_path / "work"), ToolkitConfig(tmp_path, options={"stock": {"nail": 7}})
    exec(package, module := {})
    assert (await context.use(module["toolkit"](config), "count", product="nail")).data == 7

    kits = [module.toolkit(ToolkitConfig(tmp_path)) for module in (data, documents)]
    context.tools = {f"{kit.name}__{tool.name}": tool for kit in kits for tool in await kit.tools()}
    await context.write("orders.csv", b"supplier,units\nAcme,1\nZenith,2\n")
    await context.write("contract.txt", b"Acme delivers on Mondays.")
    result = await context.use(code.toolkit(ToolkitConfig(tmp_path, options={"sandbox": "monty"})), "run", code=program)
    for cleanup in context.cleanups:
        await cleanup()
    assert result.data == ["workspace:contract.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_busy_worker_ends_with_its_server():
    # The worker opens the server's stdout, so that pipe closes only when both have ended.
    work = "import os, time; out = open(f'/proc/{os.getppid()}/fd/1', 'w'); print('busy', file=out, flush=True); "
    program = f"import anyio, roma_toolkits.isolated as w; anyio.run(w.isolated, exec, {work + 'time.sleep(99)'!r})"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"busy\n"
        server.kill()
        assert server.communicate(timeout=30)[0] == b""
