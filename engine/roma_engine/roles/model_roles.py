"""The five roles, each played by a model."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from roma_engine import plans
from roma_engine.errors import Failure
from roma_engine.roles import notes
from roma_engine.roles.conversation import Conversation
from roma_engine.roles.sections import Section, finding_section, instructions
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import Unusable, read_data, read_json, values
from roma_engine.values.tasks import Brief, Finding, Plan, Result, Verdict

LONGEST_GIVING_UP = 200  # Characters. A longer reply is an answer, even if it quotes {"atomic": false}.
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
        reply = await talk.answer(partial(_read_flagged, "atomic", '{"atomic": true} or {"atomic": false}'))
        return _is_true(reply["atomic"])

    async def plan(self, at: Place, brief: Brief) -> Plan:
        """A checked plan; or, for a repair, only what is to be added. No subtasks means: do not split."""
        run = at.run
        task = brief.task
        prompts = ["planner", "repair"] if brief.attempt else ["planner"]
        most = min(run.limits.max_subtasks, run.nodes_left)

        talk = Conversation(at, "planner", prompts, reply_schema=plans.REPLY_SCHEMA)
        talk.add_first(Section("executors", await run.toolbox.catalogue(task.subtask.executors, task.goal)))
        talk.add_results(brief.findings.values())
        _add_last_attempt(talk, brief)
        if brief.combine == "concat":
            talk.add(Section("joining", instructions(run, "joining")))
        talk.add(Section("limits", _planning_limits(at, brief, most)))
        plan: Plan = await talk.answer(partial(_read_plan, at, brief, most))
        return plan

    async def execute(self, at: Place, brief: Brief) -> Result:
        run = at.run
        task = brief.task
        kind = task.subtask.kind
        executors = task.subtask.executors
        may_give_up = brief.attempt is None and run.may_reroute(task)

        prompts = ["executor", kind]
        if may_give_up:
            prompts.append("too_hard")
        if run.spec.citations:
            prompts.append("citations")
        if run.is_hosted(kind, "executor"):
            prompts.append("host")
        talk = Conversation(at, "executor", prompts, kind=kind)
        # The root had no planner to choose its kind, so it gets every tool.
        talk.prompt.tools = await run.toolbox.select(executors, kind if task.depth else None)
        if executors and not talk.prompt.tools and not (at / "turn1").is_known:
            raise Failure("tool_error", run.toolbox.complaint(executors[0]))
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
        talk = Conversation(at, "aggregator", prompts)
        talk.add_results(await notes.condense(talk, list(brief.findings.values())))
        _add_last_attempt(talk, brief)
        return await _conclude(talk)

    async def verify(self, at: Place, brief: Brief) -> Verdict:
        """Judge `brief.attempt`. `brief.objection` holds the faults that code has found in it."""
        assert brief.attempt
        talk = Conversation(at, "verifier", ["verifier"], reply_schema=VERIFIER_REPLY)
        talk.add(finding_section("answer", Finding(key="", goal="", result=brief.attempt), talk.bibliography))
        excerpts = Result(text=brief.evidence, sources=brief.attempt.sources)
        talk.add(Section("source_excerpts", talk.bibliography.adopt(excerpts, with_key=False)))
        if brief.combine == "synthesize":  # Otherwise the answer holds the results word for word.
            talk.add_results(brief.findings.values())
        talk.add(Section("faults", brief.objection))
        reply = await talk.answer(partial(_read_flagged, "ok", '{"ok": true} or {"ok": false, "feedback": "..."}'))
        return Verdict(ok=_is_true(reply["ok"]), feedback=str(reply.get("feedback") or ""), by=talk.answered_by)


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
        talk.add(Section("format", f"{instructions(talk.at.run, 'format')}\n{json.dumps(schema)}"))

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


def _read_flagged(name: str, wanted: str, text: str) -> Any:
    """The object in which `name` is true or false. Small models write those as strings."""

    def has_flag(value: Any) -> bool:
        return isinstance(value, dict) and str(value.get(name)).lower() in ("true", "false")

    return read_json(text, has_flag, wanted)


def _is_true(flag: Any) -> bool:
    return str(flag).lower() == "true"
