"""The five roles, each played by a model."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from roma_engine import plans
from roma_engine.errors import Failure
from roma_engine.roles import items, notes
from roma_engine.roles.conversation import Conversation
from roma_engine.roles.sections import MOST_FILES_NAMED, Section, finding_section, instructions
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import Unusable, read_data, read_json, values
from roma_engine.values.tasks import READ_TOOL, SQL_TOOL, Brief, Finding, Kind, Plan, Result, Verdict

LONGEST_GIVING_UP = 200  # Characters. A longer reply is an answer, even if it quotes {"atomic": false}.
MANY_INPUTS = 8
EXACT_TOOLS = (SQL_TOOL, "calculator")
ATOMIZER_REPLY = {"type": "object", "properties": {"atomic": {"type": "boolean"}}, "required": ["atomic"]}
VERIFIER_REPLY = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "feedback": {"type": "string"}},
    "required": ["ok"],
}


class ModelRoles:
    """Subclass this to replace a role."""

    async def atomize(self, at: Place, brief: Brief) -> bool:
        """Whether the task can be done in one piece."""
        talk = Conversation(at, "atomizer", ["atomizer"], reply_schema=ATOMIZER_REPLY)
        _add_inventory(talk)
        reply = await talk.answer(partial(_read_flagged, "atomic", '{"atomic": true} or {"atomic": false}'))
        return _is_true(reply["atomic"])

    async def plan(self, at: Place, brief: Brief) -> Plan:
        """A checked plan; or, for a repair, only what is to be added. No subtasks means: do not split."""
        run = at.run
        task = brief.task
        prompts = ["planner", "repair"] if brief.attempt else ["planner"]
        if _may_be_a_collection(at):
            prompts.insert(1, "collections")
        if run.spec.repository:
            prompts.append("repository_plan")
        if run.spec.agents:
            prompts.append("agents_plan")
        most = min(run.limits.max_subtasks, run.nodes_left)

        talk = Conversation(at, "planner", prompts, reply_schema=plans.REPLY_SCHEMA)
        talk.add_first(Section("executors", await run.toolbox.catalogue(task.subtask.executors, task.goal)))
        _add_inventory(talk)
        talk.add_results(brief.findings.values())
        _add_corrections(talk, brief)
        _add_last_attempt(talk, brief)
        if brief.combine == "concat":
            talk.add(Section("joining", instructions(run, "joining")))
        talk.add(Section("limits", _planning_limits(at, brief, most)))
        plan: Plan = await talk.answer(partial(_read_plan, at, brief, most))
        return plan

    async def execute(self, at: Place, brief: Brief) -> Result:
        if brief.task.items:
            return await _execute_items(at, brief)
        run = at.run
        task = brief.task
        kind = task.subtask.kind
        may_give_up = brief.attempt is None and run.may_reroute(task)

        prompts = ["executor", kind]
        if may_give_up:
            prompts.append("too_hard")
        if run.spec.citations:
            prompts.append("citations")
        if run.is_hosted(kind, "executor") and not run.spec.repository:  # Its own tools would edit the user's tree.
            prompts.append("host")
        if run.spec.repository:
            prompts.append("repository")
        has_table = _has_table(task.inputs)
        if has_table:
            prompts.append("tables")
        talk = await _with_all_inputs(at, prompts)
        # The root had no planner to choose its kind, so it gets every tool.
        await _give_tools(talk, kind if task.depth else None)
        if has_table:
            await _add_exact_tools(talk)
        _add_last_attempt(talk, brief)

        def check(text: str) -> None:
            if task.output_schema or not _gives_up(text):
                return
            if may_give_up:
                raise Failure("too_hard", "The executor found the task too big to do in one piece.")
            raise Unusable(instructions(run, "cannot_split"))

        return await _conclude(talk, check)

    async def aggregate(self, at: Place, brief: Brief) -> Result:
        prompts = ["aggregator", "citations"] if at.run.spec.citations else ["aggregator"]
        if _has_table(brief.findings.values()):
            prompts.append("tables")
        talk = Conversation(at, "aggregator", prompts)
        await _add_exact_tools(talk)
        talk.add_results(await notes.condense(talk, list(brief.findings.values())))
        _add_corrections(talk, brief)
        _add_last_attempt(talk, brief)
        return await _conclude(talk)

    async def verify(self, at: Place, brief: Brief) -> Verdict:
        """Judge `brief.attempt`. `brief.objection` holds the faults that code has found in it."""
        assert brief.attempt
        prompts = ["verifier", "tables"] if _has_table(brief.findings.values()) else ["verifier"]
        talk = Conversation(at, "verifier", prompts, reply_schema=VERIFIER_REPLY)
        await _add_exact_tools(talk, (*EXACT_TOOLS, READ_TOOL) if brief.deliverables else EXACT_TOOLS)
        if brief.task.items and not brief.findings:
            talk.add(items.section(brief.task.items))
        talk.add(finding_section("answer", Finding(key="", goal="", result=brief.attempt), talk.bibliography))
        excerpts = Result(text=brief.evidence, sources=brief.attempt.sources)
        talk.add(Section("source_excerpts", talk.bibliography.adopt(excerpts, with_key=False)))
        if brief.combine == "synthesize":  # Otherwise the answer holds the results word for word.
            talk.add_results(brief.findings.values())
        talk.add(*(Section("deliverable", text, name) for name, text in brief.deliverables.items()))
        talk.add(Section("repository_changes", brief.changes))
        _add_corrections(talk, brief)
        talk.add(Section("faults", brief.objection))
        reply = await talk.answer(partial(_read_flagged, "ok", '{"ok": true} or {"ok": false, "feedback": "..."}'))
        return Verdict(ok=_is_true(reply["ok"]), feedback=str(reply.get("feedback") or ""), by=talk.answered_by)


async def _execute_items(at: Place, brief: Brief) -> Result:
    """The prompt is as short as it can be, since it is paid for once an item."""
    task = brief.task
    subtask = task.subtask
    prompts = ["batch" if items.is_batch(task) else "item"]
    if items.has_tools(task):
        prompts.append(subtask.kind)
    if at.run.spec.repository and "repo" in [executor.partition("__")[0] for executor in subtask.executors]:
        prompts = ["repository"]  # The item's own prompt asks for an answer, where this one is to make edits.
    talk = Conversation(at, "executor", prompts, kind=subtask.kind)
    if any(item.image for item in task.items.values()) and not (await talk.model.traits()).vision:
        raise Failure("unseen", f"It is an image, which {talk.model.name} cannot see. Rerun with a model that can.")
    if items.has_tools(task):
        await _give_tools(talk, subtask.kind)
    _add_last_attempt(talk, brief)
    talk.add(items.section(task.items))
    if not items.is_batch(task):
        return await _conclude(talk)

    talk.prompt.wants_json = True
    talk.prompt.reply_schema = items.batch_schema(task)
    if task.output_schema is not None:
        talk.add(Section("format", f"Each result must satisfy:\n{_written(task.output_schema)}"))
    values = await talk.answer(partial(items.read_batch, task))
    result = talk.bibliography.result("", own=talk.host_sources, marked=False)
    result.data = values
    result.gaps = talk.gaps
    return result


async def _give_tools(talk: Conversation, kind: Kind | None) -> None:
    at = talk.at
    executors = at.task.subtask.executors
    talk.prompt.tools = await at.run.toolbox.select(executors, kind)
    if executors and not talk.prompt.tools and not (at / "turn1").is_known:
        raise Failure("tool_error", at.run.toolbox.complaint(executors[0]))


async def _add_exact_tools(talk: Conversation, names: Sequence[str] = EXACT_TOOLS) -> None:
    """SQL and the calculator, where the run has them. A server that has taken one's name may not change things."""
    found = await talk.at.run.toolbox.select(names)
    harmless = {name: tool for name, tool in found.items() if tool.effects == "none" and not tool.needs_approval}
    talk.prompt.tools = {**talk.prompt.tools, **harmless}


def _has_table(findings: Iterable[Finding]) -> bool:
    return any(finding.result.table for finding in findings)


async def _with_all_inputs(at: Place, prompts: list[str]) -> Conversation:
    """An executor's conversation. A leaf that builds on many results reads them all, as notes if they are too long."""
    task = at.task
    kind = task.subtask.kind
    are_many = len(task.inputs) >= MANY_INPUTS or any(found.result.joined for found in task.inputs)
    began_without_notes = (at / "turn1").is_known and not any(path.startswith("notes") for path in at.paths_below())
    if not are_many or began_without_notes:
        return Conversation(at, "executor", prompts, kind=kind)

    def conversation(inputs: Iterable[Finding]) -> Conversation:
        place = Place(at.run, task.model_copy(update={"inputs": tuple(inputs)}), at.path)
        return Conversation(place, "executor", prompts, kind=kind)

    empty = conversation(())
    talk = conversation(await notes.condense(empty, list(task.inputs)))
    talk.gaps = empty.gaps
    return talk


def _may_be_a_collection(at: Place) -> bool:
    """The pattern takes many words to teach, and needs the tool that lists items."""
    spec = at.run.spec
    if spec.repository and not spec.files:
        return False  # Its advice on batches and tables is wrong for edits.
    return "files" in at.run.toolbox.toolkits


def _add_inventory(talk: Conversation) -> None:
    """Every role is shown the names of a few files, or else the inventory. Those who split the work get both."""
    spec = talk.at.run.spec
    if spec.repository:
        talk.add_first(Section("repository", spec.repository.summary))
    if spec.project_summary:
        talk.add_first(Section("project_files", spec.project_summary))
    if len(spec.files) <= MOST_FILES_NAMED:
        talk.add_first(Section("inventory", spec.inventory))


def _planning_limits(at: Place, brief: Brief, most: int) -> str:
    depth = brief.task.depth
    sentences = [f"At most {most} subtasks."]
    if depth + 1 < at.run.limits.max_depth:
        sentences.append("Those not atomic may be split again.")
    else:
        sentences.append("None is split again.")
    if at.run.spec.must_plan and depth == 0 and brief.attempt is None:
        sentences.append("The caller wants a plan.")
    return " ".join(sentences)


async def _read_plan(at: Place, brief: Brief, most: int, text: str) -> Plan:
    """A plan's faults go back to the model, which can correct them."""
    plan = plans.read_plan(text)
    if plan is None:
        return Plan()
    plan.subtasks = plans.still_needed(plan.subtasks, brief.findings)
    if brief.attempt and not plan.subtasks:
        return Plan()
    faults = plans.structural_faults(plan.subtasks, most=most, existing=brief.findings)
    if not faults:
        faults = plans.repetition_faults(plan.subtasks, brief.task.goal)
        faults += await plans.executor_faults(plan.subtasks, at.run.toolbox, brief.task.subtask.executors)
    if faults:
        raise Unusable(f"The plan cannot be used. {plans.describe(faults)} Reply with the corrected plan.")
    return plan


def _add_corrections(talk: Conversation, brief: Brief) -> None:
    corrections = [line for finding in brief.findings.values() for line in finding.result.corrections]
    talk.add(Section("feedback", "\n".join(corrections), "the user, on parts of this task"))


def _add_last_attempt(talk: Conversation, brief: Brief) -> None:
    if brief.attempt:
        talk.add(Section("last_attempt", talk.bibliography.adopt(brief.attempt)))
    talk.add(Section("objection", brief.objection))


def _gives_up(text: str) -> bool:
    return len(text) < LONGEST_GIVING_UP and next(values(text), None) == {"atomic": False}


async def _conclude(talk: Conversation, check: Callable[[str], None] | None = None) -> Result:
    """The final reply as a result, and as data where the task has a schema."""
    schema = talk.at.task.output_schema
    if schema is not None:
        talk.prompt.reply_schema = schema
        talk.add(Section("format", f"{instructions(talk.at.run, 'format')}\n{_written(schema)}"))

    def read(text: str) -> Result:
        if check:
            check(text)
        if schema is None:
            return talk.bibliography.result(text, own=talk.host_sources)
        data = read_data(text, schema)
        result = talk.bibliography.result(json.dumps(data, ensure_ascii=False), own=talk.host_sources, marked=False)
        result.data = data
        return result

    result: Result = await talk.answer(read)
    result.gaps = talk.gaps
    return result


def _written(schema: dict[str, Any]) -> str:
    """Labels and names in any script stand as they are. Escaped, they take more tokens and mean less to a model."""
    return json.dumps(schema, ensure_ascii=False)


def _read_flagged(name: str, wanted: str, text: str) -> Any:
    """The object in which `name` is true or false. Small models write those as strings."""

    def has_flag(value: Any) -> bool:
        return isinstance(value, dict) and str(value.get(name)).lower() in ("true", "false")

    return read_json(text, has_flag, wanted)


def _is_true(flag: Any) -> bool:
    return str(flag).lower() == "true"
