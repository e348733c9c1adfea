"""The MCP tools' verbs, as commands."""

import json
import math
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic import ValidationError

from roma_engine.errors import explain
from roma_server.cli.commands import AsJson, RunId, app, with_runs
from roma_server.config.settings import read_text
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs
from roma_server.terminal import live_tree, say, say_json, show

Given = TypeVar("Given", bound=arguments.Arguments)
PANEL = "Work"
OPERATOR = Caller(any_file=True)
EXIT_CODES = {"completed": 0, "failed": 1, "cancelled": 1, "partial": 3, "needs_approval": 4, "needs_input": 4}
UNFINISHED = 5

Feedback = Annotated[str, typer.Option(help="Guidance for the agents.")]
Subtasks = Annotated[str | None, typer.Option(help="A plan, as a JSON list or @FILE.")]
Wait = Annotated[float | None, typer.Option(help="Stop after this long, leaving the run to be resumed.")]


def _text(value: str | None) -> str | None:
    """The value itself; with `@FILE`, that file's text; with `-`, standard input."""
    if value == "-":
        return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if value and value.startswith("@") and not any(character.isspace() for character in value[:2]):
        path = Path(value[1:]).expanduser()
        return read_text(path) if " " not in value or path.is_file() else value
    return value


def _parse(kind: type[Given], **values: Any) -> Given:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise typer.BadParameter(explain(error)) from None


def _finish(
    verb: Callable[[Runs], Awaitable[str]], as_json: bool, wait: float | None, expected: str = "completed"
) -> None:
    if not (wait is None or wait >= 0):
        raise typer.BadParameter("--wait-seconds must be 0 or more.")

    async def action(runs: Runs) -> dict[str, Any]:
        run_id = await verb(runs)
        try:
            with live_tree(runs.store) as draw:
                await runs.wait(OPERATOR, run_id, math.inf if wait is None else wait, draw)
        except BaseException:
            goes_on = f"The workers go on. To stop them: roma-mcp cancel {run_id}"
            stopped = f"Stopped. To resume: roma-mcp solve --run-id {run_id}"
            say(stopped if runs.runner.works_here else goes_on, aside=True)
            raise
        return await runs.state(await runs.get(OPERATOR, run_id))

    state = with_runs(action)
    (say_json if as_json else show)(state)
    raise typer.Exit(0 if state["status"] == expected else EXIT_CODES.get(state["status"], UNFINISHED))


@app.command("plan", rich_help_panel=PANEL, help="Plan a goal, and stop for approval before anything is executed.")
@app.command("solve", rich_help_panel=PANEL, help="Solve a goal, or resume a run with --run-id.")
def solve(
    command: typer.Context,
    goal: Annotated[str | None, typer.Argument(help="The job, or @FILE, or - for standard input.")] = None,
    context: Annotated[str | None, typer.Option(help="Background for every agent, or @FILE.")] = None,
    file: Annotated[list[str] | None, typer.Option(help="An input file. Repeat for more.")] = None,
    subtasks: Subtasks = None,
    from_run: Annotated[str | None, typer.Option(help="Build on this earlier run.")] = None,
    review: Annotated[list[str] | None, typer.Option(help="Stop at: plan, all_plans, results or answer.")] = None,
    profile: Annotated[str | None, typer.Option(help="search, write, crypto, or one of your own.")] = None,
    max_depth: Annotated[int | None, typer.Option(help="Levels of splitting.")] = None,
    max_cost_usd: Annotated[float | None, typer.Option(help="The most to spend.")] = None,
    output_schema: Annotated[str | None, typer.Option(help="JSON Schema of the answer, or @FILE.")] = None,
    request_id: Annotated[str | None, typer.Option(help="Repeating it gives the same run.")] = None,
    run_id: Annotated[str | None, typer.Option(help="Resume this run.")] = None,
    wait_seconds: Wait = None,
    as_json: AsJson = False,
) -> None:
    if not (goal or run_id):
        raise typer.BadParameter("Give a goal to start a run, or --run-id to resume one.")
    planning = command.info_name == "plan"
    given = _parse(
        arguments.Plan if planning else arguments.Solve,
        goal=_text(goal),
        context=_text(context),
        files=file,
        subtasks=_text(subtasks),
        from_run=from_run,
        review=[name for names in review or () for name in names.split(",")],
        profile=profile,
        max_depth=max_depth,
        max_cost_usd=max_cost_usd,
        output_schema=_text(output_schema),
        request_id=request_id,
        run_id=run_id,
    )
    _finish(
        lambda runs: runs.solve(OPERATOR, given), as_json, wait_seconds, "needs_approval" if planning else "completed"
    )


@app.command(rich_help_panel=PANEL)
def approve(
    run_id: RunId,
    approval_ids: Annotated[list[str] | None, typer.Argument(help="Needed for tool calls, or if several wait.")] = None,
    decision: Annotated[Literal["approve", "revise", "reject"], typer.Option()] = "approve",
    subtasks: Subtasks = None,
    result: Annotated[str | None, typer.Option(help="The edited result or a question's answer, or @FILE.")] = None,
    feedback: Feedback = "",
    wait_seconds: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Decide on what a run is waiting for, and go on with it."""
    edits = {"subtasks": _text(subtasks), "result": _text(result), "feedback": feedback}
    given = _parse(arguments.Approve, run_id=run_id, approval_ids=approval_ids, decision=decision, **edits)
    _finish(
        lambda runs: runs.approve(OPERATOR, given),
        as_json,
        wait_seconds,
        "cancelled" if decision == "reject" else "completed",
    )


@app.command(rich_help_panel=PANEL)
def respond(
    run_id: RunId,
    request_id: Annotated[str | None, typer.Argument(help="The request to answer.")] = None,
    text: Annotated[str | None, typer.Argument(help="Your reply, or @FILE, or - for standard input.")] = None,
    answers: Annotated[
        str | None, typer.Option(help="Several at once: JSON [{id, text, sources}], @FILE or -.")
    ] = None,
    wait_seconds: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Answer a run's requests, as its model."""
    if bool(answers) == bool(request_id and text):
        raise typer.BadParameter("Give a request's id and your text, or --answers.")
    given = _parse(
        arguments.Respond, run_id=run_id, answers=_text(answers) or [{"id": request_id, "text": _text(text)}]
    )
    _finish(lambda runs: runs.respond(OPERATOR, given), as_json, wait_seconds)


@app.command(rich_help_panel=PANEL)
def rerun(
    run_id: RunId,
    node_id: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Leave it out to redo the gaps.")] = None,
    goal: Annotated[str | None, typer.Option(help="A new goal for the node.")] = None,
    result: Annotated[str | None, typer.Option(help="A corrected result for the node, or @FILE.")] = None,
    feedback: Feedback = "",
    max_cost_usd: Annotated[float | None, typer.Option(help="Default: what the first run was given.")] = None,
    request_id: Annotated[str | None, typer.Option(help="Repeating it gives the same run.")] = None,
    wait_seconds: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Start a new run that redoes one node, and only what depends on it."""
    changes = {"goal": _text(goal), "result": _text(result), "feedback": feedback, "max_cost_usd": max_cost_usd}
    given = _parse(arguments.Rerun, run_id=run_id, node_id=node_id, request_id=request_id, **changes)
    _finish(lambda runs: runs.rerun(OPERATOR, given), as_json, wait_seconds)


@app.command(rich_help_panel=PANEL)
def cancel(run_id: RunId, as_json: AsJson = False) -> None:
    """Stop a run, whichever process works on it, and keep what it has finished."""
    given = _parse(arguments.Cancel, run_id=run_id)
    _finish(lambda runs: runs.cancel(OPERATOR, given), as_json, 0, "cancelled")


@app.command(rich_help_panel="Look")
def trace(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]")] = None,
    node_id: Annotated[str | None, typer.Argument(metavar="[NODE]")] = None,
    form: Annotated[Literal["text", "json", "mermaid"], typer.Option("--format")] = "text",
    cursor: Annotated[str | None, typer.Option(help="Go on to older runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """List recent runs, a run's nodes, or a node's steps."""
    given = _parse(
        arguments.GetTrace, run_id=run_id, node_id=node_id, format="json" if as_json else form, cursor=cursor
    )

    async def action(runs: Runs) -> dict[str, Any]:
        whole = page = await runs.trace(OPERATOR, given)
        while given.run_id and page["next_cursor"]:
            page = await runs.trace(OPERATOR, given.model_copy(update={"cursor": page["next_cursor"]}))
            for name in ("nodes", "steps", "result", "text"):
                if page.get(name):
                    whole[name] += f"\n{page[name]}" if name == "text" else page[name]
        return whole | {"next_cursor": page["next_cursor"]}

    whole = with_runs(action)
    say_json(whole) if given.format == "json" else say(whole["text"])
    if whole["next_cursor"]:
        say(f"Older runs: roma-mcp trace --cursor {whole['next_cursor']}", aside=True)


@app.command(rich_help_panel="Look")
def describe(as_json: AsJson = False) -> None:
    """Show the models, profiles, limits, roots and executors."""
    description = with_runs(Runs.describe)
    if as_json:
        say_json(description)
        return
    description["executors"] = {
        kit["name"]: f"{kit['health']}, tools: {len(kit['tools'])}" for kit in description["executors"]
    }
    for name, value in description.items():
        if isinstance(value, dict):
            say("\n".join([f"{name}:", *(f"  {key}: {inner}" for key, inner in value.items())]))
        elif name != "omitted":
            say(f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
