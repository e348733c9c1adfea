"""Running a recipe for chosen items alone, and only as far as its table.

The items are listed once. Each run then starts with a few of them as its list's finished result, so every prompt is
the one that the whole job would send, and the runs of earlier calls are found again.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from anyio import to_thread

from roma_engine import Item, Result, RomaError, Subtask
from roma_engine.loop.counts import makes_table
from roma_engine.loop.for_each.items import items_in
from roma_engine.runtime.journal import dump
from roma_engine.text.strings import scrub
from roma_engine.values.tables import OWN_COLUMNS, Table
from roma_server.config.settings import Settings
from roma_server.contract import arguments
from roma_server.evaluation.jobs import OPERATOR, Job, Solver, digest, given_result
from roma_server.evaluation.scheduler import Scheduler
from roma_server.evaluation.tables.labels import Example, Labelled, Labels, Shape
from roma_server.evaluation.tables.marks import Mark, choose_table, read_table, table_names
from roma_server.recipes import catalogue
from roma_server.recipes.filling import expand
from roma_server.service.inputs import copies

ITEMS_A_COSTLY_RUN = 100  # Where each run must copy the files or redo other subtasks, it takes about this many items.


class RecipeRuns:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        given: arguments.Solve,
        labels: Labels,
        table: str | None,
        trial: str,
    ) -> None:
        """`given` names the recipe. If neither names any files, the labelled rows are the items."""
        self._scheduler = scheduler
        self._settings = settings
        self._labels = labels
        self._given, self._has_own_items = _expanded(given, labels.path)
        self._subtasks = {subtask.id: subtask for subtask in self._given.subtasks}
        self.solver = Solver(scheduler.runs, settings, self._given.profile, trial)
        self.jobs: dict[str, Job] = {}

        tables = [subtask.id for subtask in self._given.subtasks if makes_table(subtask)]
        if not tables:
            raise RomaError(f"The recipe {given.recipe} makes no table. It needs a for_each with an output_schema.")
        self.table = self._subtasks[choose_table(table, tables)]
        self.stages = self._stages()
        """The subtasks that each item goes through, in order."""
        self.model_stages = [stage for stage in self.stages if stage.uses_model]
        self._list = self._subtasks[self.stages[0].for_each or ""]
        schema = self.table.output_schema or {}
        self.shape = Shape(list(Table.of(schema, []).columns)[len(OWN_COLUMNS) :], schema.get("type") == "array")
        if not self.shape.columns:
            raise RomaError(f"The output_schema of {self.table.id} names no properties, so there is nothing to score.")
        self._plan = self._needed_for(self.table, taken=self._list)
        self.uses_tools = any(subtask.executors or subtask.kind in ("search", "code") for subtask in self._plan)
        self._file_stamps = ""

    async def examples(self) -> Labelled | None:
        """None if the items could not be listed yet, for a reason that the scheduler knows."""
        if not self._has_own_items:
            return self._labels.as_items(self.shape)
        self._file_stamps = await to_thread.run_sync(self._stamp_files)
        plan = [*self._needed_for(self._list), self._list, Subtask(id=self.table.id, goal="-", for_each=self._list.id)]
        key = digest(self.solver.fingerprint, self._given.context, list(map(dump, plan[:-1])), self._file_stamps)
        job = await self._admit(plan, key, {len(plan): Result(text="Only the list was wanted.")}, with_files=True)
        await self._scheduler.finish(job, failed=True)
        if not job.ended:
            return None
        listing = await job.result(self._scheduler.runs, f"0.{len(plan) - 1}")
        if listing.failed:
            reasons = " ".join(gap.reason for gap in listing.gaps[:1])
            raise RomaError(f"The items could not be listed, in run {job.runs[-1].id}. {reasons} To try again: --retry")
        items = items_in(listing) or []
        self._labels.check_hidden_from(items, self.shape)
        return self._labels.tied_to(items, self.shape)

    async def admit(self, examples: Sequence[Example], guidance: Mapping[str, str]) -> list[tuple[Job, list[Example]]]:
        """The jobs for these examples. `guidance` is added to goals, by the subtask's id."""
        stand_in = Subtask(id=self._list.id, goal=self._list.goal, atomic=True)
        plan = [stand_in, *(guided(subtask, guidance) for subtask in (*self._plan, self.table))]
        stamps = self._file_stamps if self.uses_tools else ""
        asked = digest(self.solver.fingerprint, self._given.goal, self._given.context, list(map(dump, plan)), stamps)
        size = self._items_a_run()
        groups = []
        for start in range(0, len(examples), size):
            group = list(examples[start : start + size])
            items = [Item.model_validate(scrub(each.item.model_dump(), self._settings.secrets())) for each in group]
            listing = Result(text=f"{len(items)} labelled items.", items=items, listed_by_code=True)
            job = await self._admit(plan, digest(asked, dump(listing)), {1: listing}, with_files=self.uses_tools)
            groups.append((job, group))
        return groups

    async def marks(
        self,
        groups: Sequence[tuple[Job, list[Example]]],
        columns: Sequence[str],
        done: Callable[[Job], None] = lambda job: None,
    ) -> list[Mark]:
        """Finish the jobs as far as the budget allows, and mark their examples."""
        marked: dict[str, list[Mark]] = {}

        async def work(group: tuple[Job, list[Example]]) -> None:
            job, examples = group
            await self._scheduler.finish(job, failed=True, may_begin=not self._scheduler.out_of_budget)
            marked[job.key] = await self._marks_of(job, examples, columns)
            done(job)

        await self._scheduler.for_each(groups, work)
        return [mark for job, _ in groups for mark in marked[job.key]]

    async def _marks_of(self, job: Job, examples: Sequence[Example], columns: Sequence[str]) -> list[Mark]:
        if not job.runs:
            return [Mark(example, "not_run") for example in examples]
        run = job.runs[-1]
        if not job.ended or run.status == "cancelled":
            status = "cancelled" if job.ended else "unfinished"
            return [Mark(example, status, run.id) for example in examples]
        runs = self._scheduler.runs
        last_node = f"0.{len(self._plan) + 2}"  # The list comes first, and the table last.
        name = (await table_names(runs, run.id)).get(last_node)
        if name is None:
            return [Mark(example, "failed", run.id, columns=dict.fromkeys(columns, False)) for example in examples]
        table = await read_table(runs, run.id, name, has_lists=self.shape.has_lists)
        return [table.mark(example, columns) for example in examples]

    async def _admit(self, plan: list[Subtask], key: str, results: Mapping[int, Result], *, with_files: bool) -> Job:
        """`results` are those that subtasks have from the start, by their number in the plan."""
        given = arguments.Solve(
            goal=self._given.goal,
            context=self._given.context,
            files=self._given.files if with_files else [],
            profile=self._given.profile,
            subtasks=[subtask.model_copy(update={"review": False}) for subtask in plan],
            combine="last",
        )
        steps = [given_result(number, result) for number, result in results.items()]
        job = await self._scheduler.admit(self.solver.job_of(given, key, steps, verify="off"))
        self.jobs[key] = job
        return job

    def _items_a_run(self) -> int:
        """One call's items, where a run costs nothing else. Then a new label leaves the other runs as they are."""
        batch = max(stage.batch for stage in self.stages)
        if self.uses_tools or len(self._plan) >= len(self.stages):
            return max(ITEMS_A_COSTLY_RUN // batch, 1) * batch
        return batch

    def _stages(self) -> list[Subtask]:
        stages: list[Subtask] = []
        subtask = self.table
        while subtask.for_each:
            stages.insert(0, subtask)
            if subtask.for_each not in self._subtasks or len(stages) > len(self._subtasks):
                raise RomaError(f"In the recipe, the for_each of {subtask.id} leads to no list. Correct it.")
            subtask = self._subtasks[subtask.for_each]
        return stages

    def _needed_for(self, last: Subtask, taken: Subtask | None = None) -> list[Subtask]:
        """What a subtask depends on, directly or not, in the plan's order. `taken` is done already."""
        needed = set()
        waiting = list(last.depends_on)
        while waiting:
            key = waiting.pop()
            if key in self._subtasks and key not in needed and not (taken and key == taken.id):
                needed.add(key)
                waiting += self._subtasks[key].depends_on
        return [subtask for subtask in self._subtasks.values() if subtask.id in needed]

    def _stamp_files(self) -> str:
        """A value that changes when the files do."""
        paths = copies.select(self._given.files, self._settings.roots, OPERATOR, ()).paths
        if any(path.samefile(self._labels.path) for path in paths.values()):
            raise RomaError(
                f"{self._labels.path} is among the job's files, so the model would be shown the labels. Move it out; "
                "or, if its other columns are the items, leave out --file."
            )
        return digest({name: [path, path.stat().st_size, path.stat().st_mtime_ns] for name, path in paths.items()})


def guided(subtask: Subtask, guidance: Mapping[str, str]) -> Subtask:
    return subtask.model_copy(update={"goal": with_guidance(subtask.goal, guidance.get(subtask.id, ""))})


def with_guidance(text: str, guidance: str) -> str:
    return f"{text}\n\n{guidance}" if guidance else text


def _expanded(given: arguments.Solve, labels: Path) -> tuple[arguments.Plan, bool]:
    """The arguments that the recipe stands for, and whether it has items other than the labelled rows."""
    recipe = catalogue.read(catalogue.locate(given.recipe or "", may_be_path=True))
    wanted = recipe.parameters.get("files")
    if given.files or "files" in given.parameters or not (wanted and wanted.is_required):
        return expand(given, OPERATOR), True
    expanded = expand(given.model_copy(update={"files": [str(labels)]}), OPERATOR)
    return expanded.model_copy(update={"files": []}), False
