import base64
import os
import threading

import pytest

from roma_engine import Tool, ToolError, ToolkitConfig
from roma_toolkits.code import toolkit as code
from tests.toolkits.code.e2b_service import KEY, Service
from tests.toolkits.context import Context


@pytest.fixture
def service(monkeypatch):
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=(0.01,)).start()
        for name, value in {"API_URL": service.url, "SANDBOX_URL": service.url, "API_KEY": KEY}.items():
            monkeypatch.setenv(f"E2B_{name}", value)
        service.programs["hello"] = lambda cwd, language: [printed(f"hello from {language}\n")]
        yield service
        service.interrupted.set()
        service.shutdown()


def printed(text):
    return {"type": "stdout", "text": text, "timestamp": 1}


def toolkit(context, **options):
    return code.toolkit(ToolkitConfig(context.folder, options=options))


async def test_one_sandbox_serves_a_run_with_files_in_and_out(service, tmp_path):
    def analyse(cwd, language):
        service.save(f"{cwd}/out/report.md", service.files.pop(f"{cwd}/in.txt")[0].upper())
        chart = {"type": "result", "png": base64.b64encode(b"\x89PNG").decode(), "text": "<Figure>"}
        return [printed("done\n"), chart, {"type": "result", "text": "42", "is_main_result": True}]

    service.programs["analyse"] = analyse
    context = Context(tmp_path)
    kit = toolkit(context, template="science")
    await context.write("in.txt", b"figures")
    await context.write("old.txt", b"old")
    assert (await context.use(kit, "shell", command="hello")).text == "hello from bash"
    await context.delete("old.txt")
    result = await context.use(kit, "run", code="analyse")
    [chart] = result.images
    assert result.text == f"done\nSaved {chart}.\n42\nDeleted in.txt.\nSaved out/report.md."
    assert (tmp_path / chart).read_bytes() == b"\x89PNG"
    assert (tmp_path / "out/report.md").read_text() == "FIGURES"
    assert list(service.files) == ["/home/user/workspace/out/report.md"]
    assert len(service.uploads) == 2
    assert [sandbox["templateID"] for sandbox in service.created] == ["science"]
    assert kit.secrets == [KEY]
    [close] = context.cleanups
    await close()
    assert not service.alive


async def test_errors_and_endless_programs_are_reported(service, tmp_path):
    error = {"type": "error", "name": "KeyError", "value": "'x'", "traceback": "\x1b[31mline 1\x1b[0m"}
    service.programs = {"fail": lambda **_: [error], "loop": lambda **_: service.interrupted.wait(30) and []}
    context = Context(tmp_path)
    kit = toolkit(context, timeout_seconds=1)
    result = await context.use(kit, "run", code="loop")
    assert (result.is_error, service.interrupted.is_set()) == (True, True)
    assert "limits are 1 s" in result.text
    result = await context.use(kit, "run", code="fail")
    assert (result.is_error, result.text) == (True, "line 1\nKeyError: 'x'")


async def test_an_expired_sandbox_is_replaced(service, tmp_path):
    context = Context(tmp_path)
    await context.write("in.txt", b"x")
    await context.use(toolkit(context), "run", code="hello")
    service.alive = False
    assert "had expired" in (await context.use(toolkit(context), "run", code="hello")).text
    assert (len(service.created), len(service.files)) == (2, 1)


@pytest.mark.parametrize(
    ("key", "status", "reason"), [("e2b_" + "b" * 40, None, "E2B_API_KEY"), ("", 429, "429"), ("", 500, "500")]
)
async def test_refusals_are_explained(service, tmp_path, key, status, reason):
    context, service.refusal = Context(tmp_path), status
    with pytest.raises(ToolError, match=reason):
        await context.use(toolkit(context, api_key=key), "run", code="hello")


@pytest.mark.parametrize(("seconds", "lifetime"), [(60, 660), (3600, 3600), (4000, 4600), (86_400, 86_400)])
async def test_a_sandbox_lives_no_longer_than_a_plan_allows(service, tmp_path, seconds, lifetime):
    context = Context(tmp_path)
    await context.use(toolkit(context, timeout_seconds=seconds), "run", code="hello")
    assert service.created[0]["timeout"] == lifetime


@pytest.mark.parametrize(("status", "setting"), [(404, "template"), (400, "timeout_seconds")])
async def test_a_refusal_names_the_setting_at_fault(service, tmp_path, status, setting):
    context = Context(tmp_path)
    service.refusal = status
    with pytest.raises(ToolError, match=f"`{setting}` under"):
        await context.use(toolkit(context, template="gone", timeout_seconds=7200), "run", code="hello")


async def test_a_secret_is_masked_before_an_error_is_cut(service, tmp_path):
    error = {"type": "error", "name": "KeyError", "value": "x" * 3990 + KEY, "traceback": KEY + "x" * 3990}
    service.programs["fail"] = lambda **_: [error]
    context = Context(tmp_path, mask=lambda text: text.replace(KEY, "[secret]"))
    assert "0a0a" not in (await context.use(toolkit(context), "run", code="fail")).text


async def test_monty_runs_programs_that_call_tools_and_all_if_chosen(service, tmp_path):
    async def ping() -> str:
        return "pong"

    context = Context(tmp_path, tools={"net__ping": Tool.of(ping)})
    assert (await context.use(toolkit(context), "run", code="await net__ping()")).text == "pong"
    assert (await context.use(toolkit(context, sandbox="monty"), "run", code="1 + 1")).text == "2"
    assert not service.created


async def test_a_missing_key_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("E2B_API_KEY", raising=False)
    assert [tool.name for tool in await toolkit(Context(tmp_path)).tools()] == ["run"]
    with pytest.raises(ToolError, match="E2B_API_KEY"):
        await toolkit(Context(tmp_path), sandbox="e2b").tools()


@pytest.mark.live
@pytest.mark.skipif("E2B_API_KEY" not in os.environ, reason="needs E2B_API_KEY")
async def test_the_real_service(tmp_path):
    context = Context(tmp_path)
    kit = toolkit(context, sandbox="e2b")
    await context.write("in.csv", b"n\n1\n2\n")
    try:
        result = await context.use(kit, "run", code="import pandas\npandas.read_csv('in.csv').plot()")
        await context.use(kit, "shell", command="wc -l < in.csv > count.txt")
    finally:
        await context.cleanups[0]()
    assert result.images
    assert (tmp_path / "count.txt").read_text().strip() == "3"
