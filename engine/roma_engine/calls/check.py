"""Running the caller's check: a person approves it once a run, and it is first run on the untouched tree."""

from dataclasses import dataclass

from roma_engine.errors import ToolError
from roma_engine.runtime.journal import dump
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.text.strings import mask
from roma_engine.values.patches import CheckOutcome, View
from roma_engine.values.spec import ROOT
from roma_engine.values.tasks import Approval, Subtask, Task

CHECK_TOOL = "repo__check"
WARNING = (
    "This runs code that a model has changed, on this machine and with your rights: it is not a sandbox. "
    "The command runs in a copy of the repository, first untouched and then with the changes, "
    "as often as this run needs. It is given none of this server's keys."
)


@dataclass
class Baseline:
    outcome: CheckOutcome | None = None
    """The check on the untouched tree. None unless a person has approved the check."""


def baseline(run: Run) -> Baseline:
    return Baseline()


def root_place(run: Run) -> Place:
    """Where the steps are that a run has once, whatever its rounds."""
    return Place(run, Task(id=ROOT, subtask=Subtask(id="root", goal=run.spec.goal)), "repository")


async def check_untouched_tree(run: Run) -> None:
    snapshot = run.spec.repository
    if not snapshot or not snapshot.check or run.cached(baseline).outcome:
        return
    at = root_place(run) / "check"
    arguments = {"command": snapshot.check, "repository": snapshot.folder}
    request = Approval(kind="tool", goal=run.spec.goal, tool=CHECK_TOOL, arguments=arguments, note=WARNING)
    decision = await (at / "consent").ask(request)
    if decision.decision == "approve":
        run.cached(baseline).outcome = await check_step(at, {})


async def check_step(at: Place, view: View) -> CheckOutcome:
    run = at.run

    async def check(step: Step) -> CheckOutcome:
        step.inputs = dump({"command": _command(run), "changed_files": len(view)})
        with run.clock.limit():
            await run.journal.begin(step)
            return await _run_check(run, view)

    return await at.step("check", CheckOutcome, check)


async def check_for_leaf(run: Run, view: View) -> CheckOutcome:
    if not run.cached(baseline).outcome:
        raise ToolError("This run has no check that a person has approved. Go on without it.")
    return await _run_check(run, view)


def _command(run: Run) -> str:
    assert run.spec.repository
    assert run.spec.repository.check
    return run.spec.repository.check


async def _run_check(run: Run, view: View) -> CheckOutcome:
    outcome = await run.repository.check(view, _command(run))
    outcome.output = mask(tuple(run.secrets), outcome.output)
    return outcome
