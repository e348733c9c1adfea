import anyio
import pytest

from roma_engine import Source, Tool, ToolkitConfig, ToolResult
from roma_toolkits.code import monty
from roma_toolkits.code import toolkit as code
from roma_toolkits.data import toolkit as data
from tests.toolkits.context import Context


@pytest.fixture
def context(tmp_path):
    return Context(tmp_path)


def run(context, program, **options):
    toolkit = code.toolkit(ToolkitConfig(context.folder, options={"sandbox": "monty", **options}))
    return context.use(toolkit, "run", code=program)


async def test_output_and_the_last_expression_come_back(context, capfd):
    result = await run(context, "import statistics\nprint('é')\n{'mean': statistics.mean([1, 2])}")
    assert (result.text, result.data, result.is_error) == ("é\n{'mean': 1.5}", {"mean": 1.5}, False)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("print('before')\n1/0", "before\nTraceback"),
        ("def (", "SyntaxError"),
        ("missing(1)", "NameError"),
        ("import pandas", "no packages"),
        ("while True: pass", "limits are 0.3 s"),
        ("import time\nwhile True: time.sleep(5)", "limits are 0.3 s"),
        ("import asyncio\nawait asyncio.sleep(500)", "limits are 0.3 s"),
        ("from pathlib import Path\nwhile True: Path('a').exists()", "limits are 0.3 s"),
        ("len('x' * 10**8)", "32 MB"),
        ("9**9**9", "limits are"),
        ("while True: print('x' * 9999)", "bytes of output"),
        ("def f(): f()\nf()", "RecursionError"),
    ],
)
async def test_failures_and_runaways_are_reported(context, program, reason):
    result = await run(context, program, timeout_seconds=0.3, memory_mb=32)
    assert result.is_error
    assert reason in result.text


async def test_programs_see_the_workspace_and_nothing_else(tmp_path):
    context = Context(tmp_path / "work")
    await context.write("in.txt", b"21")
    await context.write("old.txt", b"")
    program = "from pathlib import Path\nopen('out.txt', 'w').write(str(2 * int(open('in.txt').read())))\n"
    result = await run(context, program + "Path('old.txt').unlink()")
    assert result.text == "Deleted old.txt.\nSaved out.txt."
    assert {path.name: path.read_text() for path in context.folder.iterdir()} == {"in.txt": "21", "out.txt": "42"}
    (tmp_path / "private.txt").write_text("private")
    for path in (tmp_path / "private.txt", "../private.txt"):
        assert (await run(context, f"open({str(path)!r}).read()")).is_error


async def test_tools_are_async_functions(context):
    async def look(word: str, times: int = 1) -> ToolResult:
        if word == "bad":
            return ToolResult(text="no such word", is_error=True)
        return ToolResult(text=word * times, data=[1] if word == "list" else None, sources=[Source(uri=f"x:{word}")])

    context.tools = {"my-server__look": Tool.of(look)}
    program = """
look = my_server__look
for arguments in (["bad"], [], [1, 2, 3]):
    try:
        await look(*arguments)
    except Exception as error:
        print(error)
[await look("a", times=2), await my_server__look(word="list")]
"""
    result = await run(context, program)
    assert result.data == ["aa", [1]]
    for message in ("my-server__look: no such word", "word: Field required", "my_server__look(word, times)"):
        assert message in result.text
    assert [source.uri for source in result.sources] == ["x:a", "x:list"]
    assert "put `await`" in (await run(context, "my_server__look('a')")).text


async def test_a_program_and_its_tools_share_files(context):
    query, _ = await data.toolkit(ToolkitConfig(context.folder)).tools()

    async def fetch() -> str:
        return await context.write("fetched.txt", b"n\n1\n2\n")

    context.tools = {"data__query": query, "fetch": Tool.of(fetch)}
    program = "text = open(await fetch()).read()\nopen('t.csv', 'w').write(text)\n"
    result = await run(context, program + "await data__query('SELECT sum(n) n FROM t')")
    await context.cleanups[0]()
    assert result.data == [{"n": 3}]


async def test_calls_overlap_and_a_rerun_repeats_them_in_order(context):
    program = """
import asyncio, random
async def chain(n):
    await step(n)
    await step(n + 10 + random.random())
await asyncio.gather(chain(0), chain(1))
"""

    async def calls(slow):
        made, other_done = [], anyio.Event()

        async def step(n: float) -> str:
            made.append(n)
            if n == slow:
                await other_done.wait()
            elif n == 1 - slow:
                other_done.set()
            return ""

        context.tools = {"step": Tool.of(step)}
        assert not (await run(context, program)).is_error
        return made

    first = await calls(slow=0)
    assert len(first) == 4
    assert await calls(slow=1) == first


async def test_waiting_programs_use_no_time_block_nobody_and_can_be_cancelled(context):
    waiting, approved, cancelled, results = anyio.Semaphore(0), anyio.Event(), [], []

    async def ask(patient: bool) -> str:
        waiting.release()
        try:
            await (approved.wait() if patient else anyio.sleep_forever())
        except anyio.get_cancelled_exc_class():
            cancelled.append(True)
            raise
        return "yes"

    async def program(patient):
        results.append((await run(context, f"await ask({patient})", timeout_seconds=0.5)).text)

    context.tools = {"ask": Tool.of(ask)}
    async with anyio.create_task_group() as suspended:
        async with anyio.create_task_group() as kept:
            for _ in range(6):
                kept.start_soon(program, True)
                suspended.start_soon(program, False)
            for _ in range(12):
                await waiting.acquire()
            assert "limits are" in (await run(context, "while True: pass", timeout_seconds=1.1)).text
            approved.set()
        suspended.cancel_scope.cancel()
    assert (results, cancelled) == (["yes"] * 6, [True] * 6)


async def test_a_program_cannot_catch_the_engines_errors(context):
    async def spend() -> str:
        raise LookupError("out of budget")

    context.tools = {"spend": Tool.of(spend)}
    with pytest.raises(LookupError, match="out of budget"):
        await run(context, "try:\n    await spend()\nexcept Exception:\n    pass")


async def test_endless_calls_are_stopped(context, monkeypatch):
    async def ping() -> str:
        return "pong"

    monkeypatch.setattr(monty, "MAX_CALLS", 5)
    context.tools = {"ping": Tool.of(ping)}
    assert "at most 5 tool calls" in (await run(context, "while True: await ping()")).text


@pytest.mark.parametrize("ending", ["x", "await echo(x)", "class A: pass\na = A()\na.x = x\na"])
async def test_a_value_that_unfolds_without_bound_is_refused(context, ending):
    async def echo(value: list) -> str:
        return str(value)

    context.tools = {"echo": Tool.of(echo)}
    assert "too large" in (await run(context, f"x = ['a' * 999]\nfor _ in range(16): x = [x, x]\n{ending}")).text
