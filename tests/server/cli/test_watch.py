import html
import re
import sys
from collections import defaultdict
from contextlib import asynccontextmanager

import anyio
import pytest
from textual.widgets import TextArea

from roma_engine import RomaError
from roma_server.cli.commands.look import watch
from roma_server.cli.tui.app import WatchApp
from roma_server.contract.caller import Caller
from tests.harness import COMMAND, cli, environment, inside
from tests.provider import splitting

HOSTILE = "[@click=app.quit]x[/] [/bad \x1b]0;title\x07\x1b[2J\x9b31m"


def screen(app):
    """The text of a screenshot. Each run of one style is an element, and those of a line share their y."""
    lines = defaultdict(str)
    for y, text in re.findall(r'<text [^>]*? y="([\d.]+)"[^>]*>([^<]*)</text>', app.export_screenshot()):
        lines[y] += html.unescape(text).replace("\xa0", " ")
    return "\n".join(lines.values())


@asynccontextmanager
async def watching(host, run_id=None):
    """Yields Textual's pilot, with `await pilot.sees(text, ...)`, which gives the screen once it shows them all."""
    app = WatchApp(host.runs, run_id)
    app.animation_level = "none"
    async with app.run_test(size=(170, 50)) as pilot:

        async def sees(*texts):
            with anyio.move_on_after(40):
                while pilot.app.is_running:
                    shown = screen(pilot.app)
                    if all(text in shown for text in texts):
                        return shown
                    await pilot.pause(0.03)
            pytest.fail(f"The screen does not show {texts}:\n{screen(pilot.app)}")

        pilot.sees = sees
        yield pilot


async def decide(pilot, button, text=""):
    await pilot.sees("Esc decides later")
    pilot.app.screen.query_one(TextArea).text = text
    widget = pilot.app.screen.query_one(f"#{button}")
    widget.active_effect_duration = 0  # A button ignores keys while it is drawn as pressed.
    widget.focus()
    await pilot.press("enter")


async def test_a_run_is_chosen_approved_watched_and_read(home):
    gate = anyio.Event()

    async def script(call):
        if call.task == "beta":
            await gate.wait()
        return splitting("job", "alpha", {"id": "beta", "depends_on": ["alpha"]})(call)

    async with inside(script) as host, watching(host) as pilot:
        await pilot.sees("There are no runs yet")
        await host.plan(goal="job")
        await pilot.sees("needs approval", "job")
        await pilot.press("enter")
        await pilot.sees("Waiting for you", "0 plan: job")
        await pilot.press("a", "enter")
        await pilot.sees("beta [think] beta (after alpha)")
        assert [call.role for call in host.calls] == ["planner"]
        await pilot.press("tab", "tab", "enter")
        await pilot.sees("✓ 0.1 alpha", "▶ 0.2 beta  after 0.1", "running")
        await pilot.press("down", "down")
        await pilot.sees("Node 0.2", "round1/execute/turn1")
        await pilot.press("tab", "tab", "enter")
        await pilot.sees("[inputs]")
        gate.set()
        await pilot.sees("3 of 3 nodes", "✓ 0.2 beta", "result of beta", "[inputs]")
        await pilot.press("escape")
        await pilot.sees("Runs, newest first", "✓ completed")


async def test_watching_does_not_resume_a_run(home):
    async with inside(lambda call: anyio.sleep_forever()) as host:
        run_id = (await host.solve(goal="job", wait_seconds=0))["run_id"]
    async with inside(lambda call: None) as host, watching(host, run_id) as pilot:
        await pilot.sees("interrupted", f"roma-mcp solve --run-id {run_id}", "Node 0")
        await pilot.press("a", "enter")
        assert (await host.get_trace(run_id=run_id))["status"] == "interrupted" and not host.calls
        await host.runs.delete(Caller(), run_id)
        await pilot.sees("was not found")


async def test_a_plan_is_revised_and_then_rejected(home):
    async with inside(splitting("job", "alpha", "beta")) as host:
        run_id = (await host.plan(goal="job"))["run_id"]
        async with watching(host, run_id) as pilot:
            await pilot.sees("Waiting for you")
            await pilot.press("a")
            await decide(pilot, "revise")
            await pilot.sees("revise needs feedback")
            await decide(pilot, "revise", "Fewer steps")
            await pilot.sees("2 model calls", "needs approval")
            assert "Fewer steps" in host.calls[-1].text
            await pilot.press("a")
            await decide(pilot, "reject")
            await pilot.sees("cancelled")


async def test_a_question_is_answered_and_a_stale_dialog_changes_nothing(home):
    subtasks = [{"id": key, "goal": f"Which {key}?", "executors": ["human"]} for key in ("colour", "size")]
    async with inside(lambda call: None) as host:
        result = await host.solve(goal="job", subtasks=subtasks)
        first, second = result["approvals"]
        async with watching(host, result["run_id"]) as pilot:
            await pilot.sees("question: Which colour?", "question: Which size?")
            await pilot.press("a")
            await host.approve(run_id=result["run_id"], approval_ids=[first["id"]], result="from elsewhere")
            await decide(pilot, "approve", "too late")
            await pilot.sees("decided elsewhere")
            await pilot.press("escape")
            await pilot.sees("1 of 3 nodes")
            await pilot.press("a")
            await decide(pilot, "approve", "from the terminal")
            await pilot.sees("3 of 3 nodes")
        assert (await host.get_trace(run_id=result["run_id"], node_id=second["node_id"]))[
            "result"
        ] == "from the terminal"


async def test_escapes_and_markup_are_shown_as_text(home):
    shown = "[@click=app.quit]x[/] [/bad \\u001b]0;title\\u0007\\u001b[2J\\u009b31m"
    async with inside(lambda call: HOSTILE if call.role in ("executor", "aggregator") else None) as host:
        await host.solve(
            goal=HOSTILE, subtasks=[{"id": "a", "goal": f"a {HOSTILE}", "atomic": True}], review=["answer"]
        )
        async with watching(host) as pilot:
            screens = [await pilot.sees(shown)]
            await pilot.press("enter")
            screens.append(await pilot.sees(f"result: {shown}", "0.1 a [@click=app.quit]x[/]"))
            await pilot.press("down", "down")
            await pilot.sees("Node 0.1")
            await pilot.press("tab", "tab", "enter", "end")
            screens.append(await pilot.sees(f"text: {shown}"))
            await pilot.press("a")
            screens.append(await pilot.sees("Esc decides later", shown))
    assert not set("\x1b\x07\x9b") & set("".join(screens))


async def test_a_long_result_is_read_on_request(home, monkeypatch):
    monkeypatch.setattr("roma_server.cli.tui.detail.PAGES_AT_ONCE", 1)
    async with inside(lambda call: "word " * 5000 + "FINIS" if call.role == "executor" else None) as host:
        run_id = (await host.solve(goal="job"))["run_id"]
        async with watching(host, run_id) as pilot:
            await pilot.sees("word word")
            await pilot.press("tab", "end")
            assert "FINIS" not in await pilot.sees("Press m")
            await pilot.press("m")
            await pilot.sees("word word")
            while "FINIS" not in screen(pilot.app):
                await pilot.press("end")


def test_the_command_says_what_it_lacks(home, monkeypatch):
    assert "was not found" in cli(home, "watch", "none").stderr
    assert "needs a terminal" in cli(home, "watch").stderr
    monkeypatch.setattr("roma_server.cli.commands.look.find_spec", lambda name: None)
    with pytest.raises(RomaError, match=r"roma-mcp\[tui\]"):
        watch()


async def test_a_stdio_server_loads_neither_textual_nor_the_tracing_sdk(home):
    variables = {name: value for name, value in environment(home).items() if not name.startswith("OTEL_")}
    done = await anyio.run_process([sys.executable, "-X", "importtime", *COMMAND[1:]], input=b"\n", env=variables)
    assert b"roma_server.mcp.features.tasks" in done.stderr
    assert b"textual" not in done.stderr and b"opentelemetry.sdk" not in done.stderr
