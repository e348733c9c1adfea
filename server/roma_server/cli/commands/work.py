"""Starting and steering runs: the MCP tools' verbs, as commands."""

import math
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from roma_server.cli.commands.common import EXIT_CODES, OPERATOR, AsJson, RunId, exit_code, parse_arguments, with_runs
from roma_server.cli.waiting_agents import WaitingAgents
from roma_server.config.settings import read_text
from roma_server.contract import arguments
from roma_server.service.runs import Runs
from roma_server.terminal import ask_about_repository, live_tree, say, say_json, show, show_work

PANEL = "Work"
commands = typer.Typer()

Feedback = Annotated[str, typer.Option(help="Guidance for the agents.")]
Subtasks = Annotated[str | None, typer.Option(help="A plan, as a JSON list or @FILE.")]
Wait = Annotated[float | None, typer.Option(help="Stop after this long, leaving the run to be resumed.")]


def _text(value: str | None) -> str | None:
    """The value itself; with `@FILE`, that file's text; with `-`, standard input."""
    if value == "-":
        return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not value or not value.startswith("@") or value[1:2].isspace():
        return value
    path = Path(value[1:]).expanduser()
    if " " in value and not path.is_file():
        return value  # A sentence that starts with a mention, such as "@team please check".
    return read_text(path)


def _parameters(as_json: str | None, pairs: list[str]) -> dict[str, Any]:
    parameters = dict(parse_arguments(arguments.Plan, parameters=as_json).parameters)
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise typer.BadParameter(f"Write --parameter as NAME=VALUE, and not as {pair!r}.")
        parameters[name.strip()] = value
    return parameters


def _run_verb(
    verb: Callable[[Runs], Awaitable[str]], as_json: bool, wait: float | None, expected: str | None = "completed"
) -> None:
    """Call the verb, wait for its run, print the result and exit. The `expected` status, or any, exits with 0."""
    seconds = _seconds(wait)

    async def action(runs: Runs) -> dict[str, Any]:
        run_id = await verb(runs)
        await _wait(runs, run_id, seconds)
        return await runs.state(await runs.get(OPERATOR, run_id))

    _finish(with_runs(action), as_json, expected)


def _seconds(wait: float | None) -> float:
    seconds = math.inf if wait is None else wait
    if math.isnan(seconds) or seconds < 0:
        raise typer.BadParameter("--wait-seconds must be 0 or more.")
    return seconds


def _finish(state: dict[str, Any], as_json: bool, expected: str | None) -> None:
    if as_json:
        say_json(state)
    else:
        show(state)
    if state.get("not_applied"):
        raise typer.Exit(EXIT_CODES["failed"])
    if expected and not as_json and (decision := ask_about_repository(state)):
        approve(state["run_id"], [state["approvals"][0]["id"]], decision)  # That exits.
    raise typer.Exit(0 if expected in (None, state["status"]) else exit_code(state["status"]))


async def _wait(runs: Runs, run_id: str, seconds: float) -> None:
    """Draw the run's tree while it works. After Ctrl+C, say what becomes of the run."""
    agents = WaitingAgents(runs, run_id)
    run = await runs.get(OPERATOR, run_id)
    try:
        while True:
            with live_tree(runs.store) as draw:
                await runs.wait(OPERATOR, run_id, seconds, draw)
            if not await agents.stay_for_decision(may_stay=math.isinf(seconds)):
                return
    except BaseException:
        if run.detached:
            say(f"The run goes on. To stop it: roma-mcp cancel {run_id}", aside=True)
        elif runs.runner.works_here:
            say(f"Stopped. To resume: roma-mcp solve --run-id {run_id}", aside=True)
        else:
            say(f"The workers go on. To stop them: roma-mcp cancel {run_id}", aside=True)
        raise


@commands.command("plan", rich_help_panel=PANEL, help="Plan a goal, and stop for approval before anything is executed.")
@commands.command("solve", rich_help_panel=PANEL, help="Solve a goal, or resume a run with --run-id.")
def solve(
    command: typer.Context,
    goal: Annotated[str | None, typer.Argument(help="The job, or @FILE, or - for standard input.")] = None,
    context: Annotated[str | None, typer.Option(help="Background for every agent, or @FILE.")] = None,
    file: Annotated[list[str] | None, typer.Option(help="An input file, folder or glob. Repeat for more.")] = None,
    subtasks: Subtasks = None,
    combine: Annotated[str | None, typer.Option(help="For your subtasks: synthesize, concat, last or count.")] = None,
    sample: Annotated[int | None, typer.Option(help="Do this many items of each list, then ask.")] = None,
    recipe: Annotated[str | None, typer.Option(help="A saved plan: its name, or its file.")] = None,
    parameter: Annotated[
        list[str] | None, typer.Option("--parameter", "-p", help="For the recipe: NAME=VALUE. Repeat for more.")
    ] = None,
    parameters: Annotated[str | None, typer.Option(help="For the recipe: a JSON object, or @FILE.")] = None,
    repository: Annotated[str | None, typer.Option(help="The git repository that the job changes.")] = None,
    check: Annotated[str | None, typer.Option(help="The command that must then pass.")] = None,
    from_run: Annotated[str | None, typer.Option(help="Build on this earlier run.")] = None,
    review: Annotated[list[str] | None, typer.Option(help="Stop at: plan, all_plans, results or answer.")] = None,
    profile: Annotated[str | None, typer.Option(help="search, write, crypto, or one of your own.")] = None,
    max_depth: Annotated[int | None, typer.Option(help="Levels of splitting.")] = None,
    max_cost_usd: Annotated[float | None, typer.Option(help="The most to spend.")] = None,
    output_schema: Annotated[str | None, typer.Option(help="JSON Schema of the answer, or @FILE.")] = None,
    delegate: Annotated[bool, typer.Option("--delegate", help="Keep the run's requests for `work`.")] = False,
    request_id: Annotated[str | None, typer.Option(help="Repeating it gives the same run.")] = None,
    run_id: Annotated[str | None, typer.Option(help="Resume this run.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Go on in a process of its own.")] = False,
    wait_seconds: Wait = None,
    as_json: AsJson = False,
) -> None:
    if not (goal or recipe or run_id):
        raise typer.BadParameter("Give a goal to start a run, or --run-id to resume one. --recipe will do for a goal.")
    planning = command.info_name == "plan"
    given = parse_arguments(
        arguments.Plan if planning else arguments.Solve,
        goal=_text(goal),
        context=_text(context),
        files=file,
        subtasks=_text(subtasks),
        combine=combine,
        sample=sample,
        recipe=recipe,
        parameters=_parameters(_text(parameters), parameter or []),
        repository=repository,
        check=check,
        from_run=from_run,
        review=[name for names in review or () for name in names.split(",")],
        profile=profile,
        max_depth=max_depth,
        max_cost_usd=max_cost_usd,
        output_schema=_text(output_schema),
        delegate=delegate,
        request_id=request_id,
        run_id=run_id,
        detach=detach,
    )
    expected = "needs_approval" if planning else "completed"
    if detach and not planning and wait_seconds is None:
        wait_seconds = 0
        expected = "running"
    _run_verb(lambda runs: runs.solve(OPERATOR, given), as_json, wait_seconds, expected)


@commands.command(rich_help_panel=PANEL)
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
    given = parse_arguments(
        arguments.Approve,
        run_id=run_id,
        approval_ids=approval_ids,
        decision=decision,
        subtasks=_text(subtasks),
        result=_text(result),
        feedback=feedback,
    )
    expected = "cancelled" if decision == "reject" else "completed"
    seconds = _seconds(wait_seconds)

    async def action(runs: Runs) -> dict[str, Any]:
        dropped = await runs.approve(OPERATOR, given)
        await _wait(runs, run_id.strip(), seconds)
        return await runs.state(await runs.get(OPERATOR, run_id), dropped)

    _finish(with_runs(action), as_json, expected)


@commands.command(rich_help_panel=PANEL)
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
    replies = _text(answers) or [{"id": request_id, "text": _text(text)}]
    given = parse_arguments(arguments.Respond, run_id=run_id, answers=replies)
    _run_verb(lambda runs: runs.respond(OPERATOR, given), as_json, wait_seconds)


@commands.command(rich_help_panel=PANEL)
def work(
    run_id: RunId,
    request_id: Annotated[str | None, typer.Argument(help="The request to answer, if any.")] = None,
    text: Annotated[str | None, typer.Argument(help="Your reply, or @FILE, or - for standard input.")] = None,
    worker: Annotated[str | None, typer.Option(help="The name that your first call printed.")] = None,
    answers: Annotated[
        str | None, typer.Option(help="Several at once: JSON [{id, text, sources}], @FILE or -.")
    ] = None,
    limit: Annotated[int, typer.Option(help="How many requests to claim. 0 hands in and leaves.")] = 1,
    as_json: AsJson = False,
) -> None:
    """As one of several workers: hand in answers, and claim requests that nobody else holds."""
    if request_id and (answers or not text):
        raise typer.BadParameter("Give a request's id and your text, or --answers, or neither.")
    replies = [{"id": request_id, "text": _text(text)}] if request_id else _text(answers)
    given = parse_arguments(arguments.Work, run_id=run_id, worker=worker, answers=replies, limit=limit)

    async def action(runs: Runs) -> dict[str, Any]:
        result = await runs.work(OPERATOR, given)
        if as_json:
            say_json(result)
        else:
            show_work(result)
        if runs.runner.works_here:  # Ending now would cut off the tool calls that the answers began.
            await runs.wait(OPERATOR, run_id, math.inf)
        return result

    raise typer.Exit(exit_code(with_runs(action)["status"]))


@commands.command(rich_help_panel=PANEL)
def rerun(
    run_id: RunId,
    node_id: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Leave it out to redo the gaps.")] = None,
    goal: Annotated[str | None, typer.Option(help="A new goal for the node.")] = None,
    result: Annotated[str | None, typer.Option(help="A corrected result for the node, or @FILE.")] = None,
    feedback: Feedback = "",
    refresh: Annotated[bool, typer.Option("--refresh", help="Read the files again, and redo what changed.")] = False,
    unsteered: Annotated[bool, typer.Option("--unsteered", help="Redo what finished before a steer.")] = False,
    context: Annotated[str | None, typer.Option(help="Replaces the context. Or @FILE.")] = None,
    max_cost_usd: Annotated[float | None, typer.Option(help="Default: what the first run was given.")] = None,
    request_id: Annotated[str | None, typer.Option(help="Repeating it gives the same run.")] = None,
    wait_seconds: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Start a new run that redoes one node, the gaps or what has changed, and only what depends on that."""
    given = parse_arguments(
        arguments.Rerun,
        run_id=run_id,
        node_id=node_id,
        request_id=request_id,
        goal=_text(goal),
        result=_text(result),
        feedback=feedback,
        refresh=refresh,
        unsteered=unsteered,
        context=_text(context),
        max_cost_usd=max_cost_usd,
    )
    _run_verb(lambda runs: runs.rerun(OPERATOR, given), as_json, wait_seconds)


@commands.command(rich_help_panel=PANEL)
def steer(
    run_id: RunId,
    text: Annotated[str | None, typer.Argument(metavar="[FEEDBACK]", help="The guidance, or @FILE.")] = None,
    feedback: Annotated[str | None, typer.Option(help="The same, as an option.")] = None,
    node_id: Annotated[str | None, typer.Option("--node-id", "--node", help="Only for this subtree.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add guidance to every request that a live run has not yet made, whichever process works on it."""
    if text and feedback:
        raise typer.BadParameter("Give the guidance once: as the argument, or as --feedback.")
    given = parse_arguments(arguments.Steer, run_id=run_id, feedback=_text(text or feedback), node_id=node_id)
    _run_verb(lambda runs: runs.steer(OPERATOR, given), as_json, wait=0, expected=None)


@commands.command(rich_help_panel=PANEL)
def cancel(run_id: RunId, as_json: AsJson = False) -> None:
    """Stop a run, whichever process works on it, and keep what it has finished."""
    given = parse_arguments(arguments.Cancel, run_id=run_id)
    _run_verb(lambda runs: runs.cancel(OPERATOR, given), as_json, wait=0, expected="cancelled")
