"""The five roles, each played by a model."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from roma_engine import plans
from roma_engine.citations.bibliography import Bibliography
from roma_engine.errors import Failure
from roma_engine.models.protocol import Host
from roma_engine.roles import notes as combining
from roma_engine.roles.conversation import Conversation
from roma_engine.roles.sections import Section, background, finding_section, instructions
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import Unusable, read_data, read_json, values
from roma_engine.values.tasks import Brief, Finding, Plan, Result, Verdict


class ModelRoles:
    """Subclass this to replace a role."""

    async def atomize(self, at: Place, brief: Brief) -> bool:
        """Whether the task can be done in one piece."""
        talk = converse(at, "atomizer", ["atomizer"], wants_json=True)
        wanted = '{"atomic": true} or {"atomic": false}'
        return bool(
            await talk.answer(lambda text: _flag(read_json(text, partial(_has_flag, "atomic"), wanted)["atomic"]))
        )

    async def plan(self, at: Place, brief: Brief) -> Plan:
        """A checked plan; or, for a repair, only what is to be added. No subtasks means: do not split."""
        run, task = at.run, brief.task
        most = min(run.limits.max_subtasks, run.limits.max_nodes - run.journal.nodes)
        repairing = brief.attempt is not None
        talk = converse(at, "planner", ["planner", "repair"] if repairing else ["planner"], wants_json=True)
        talk.add_before(Section("executors", await run.toolbox.catalogue(task.subtask.executors, task.goal)))
        talk.add(*(finding_section("subtask_result", found, talk.bibliography) for found in brief.findings.values()))
        talk.add(*_last_attempt(brief, talk.bibliography))
        talk.add(Section("joining", instructions(run, "joining") if brief.combine == "concat" else ""))
        must_split = run.spec.must_plan and not task.depth and not repairing
        deeper = (
            "Those not atomic may be split again." if task.depth + 1 < run.limits.max_depth else "None is split again."
        )
        talk.add(Section("limits", f"At most {most} subtasks. {deeper}" + " The caller wants a plan." * must_split))

        async def read(text: str) -> Plan:
            plan = plans.read_plan(text)
            if plan:
                plan.subtasks = plans.still_needed(plan.subtasks, brief.findings)
            if not plan or (repairing and not plan.subtasks):
                return Plan()
            faults = plans.structural_faults(plan.subtasks, most=most, existing=brief.findings) or [
                *(f"{s.id!r} only repeats the task." for s in plan.subtasks if plans.same_goal(s.goal, task.goal)),
                *await plans.executor_faults(plan.subtasks, run.toolbox, task.subtask.executors),
            ]
            if faults:
                raise Unusable(f"The plan cannot be used. {' '.join(faults[:10])} Reply with the corrected plan.")
            return plan

        plan: Plan = await talk.answer(read)
        return plan

    async def execute(self, at: Place, brief: Brief) -> Result:
        run, task = at.run, brief.task
        kind, executors = task.subtask.kind, task.subtask.executors
        may_give_up = brief.attempt is None and not task.is_repair and may_split(at) and run.limits.max_repairs > 0
        is_host = isinstance(run.model(kind, "executor"), Host)
        prompts = ["executor", kind, *["too_hard"] * may_give_up, *_citing(at), *["host"] * is_host]
        talk = converse(at, "executor", prompts, kind)
        # The root had no planner to choose its kind, so it gets every tool.
        talk.tools = await run.toolbox.select(executors, kind if task.depth else None)
        if executors and not talk.tools and (at / "turn1").id not in run.journal.recorded:
            raise Failure("tool_error", run.toolbox.complaint(executors[0]))
        talk.add(*_last_attempt(brief, talk.bibliography))

        def read(text: str) -> None:
            if len(text) < 200 and not task.output_schema and next(values(text), None) == {"atomic": False}:
                if may_give_up:
                    raise Failure("too_hard", "The executor found the task too big to do in one piece.")
                raise Unusable("This task cannot be split. Do as much of it as you can, and say what is missing.")

        return await _conclude(talk, read)

    async def aggregate(self, at: Place, brief: Brief) -> Result:
        talk = converse(at, "aggregator", ["aggregator", *_citing(at)])
        findings = await combining.reduce(talk, list(brief.findings.values()), self._take_notes)
        talk.add(*(finding_section("subtask_result", finding, talk.bibliography) for finding in findings))
        talk.add(*_last_attempt(brief, talk.bibliography))
        return await _conclude(talk)

    async def _take_notes(self, at: Place, findings: Sequence[Finding], length: int) -> Result:
        talk = converse(at, "aggregator", ["notes", *_citing(at)])
        talk.add(*(finding_section("subtask_result", finding, talk.bibliography) for finding in findings))
        talk.add(Section("limits", f"At most {length} characters."))
        return talk.bibliography.result(await talk.answer(str))

    async def verify(self, at: Place, brief: Brief) -> Verdict:
        """Judge `brief.attempt`. `brief.objection` holds the faults that code has found in it."""
        assert brief.attempt
        talk = converse(at, "verifier", ["verifier"], wants_json=True)
        answer = Finding(key="", goal="", result=brief.attempt)
        talk.add(finding_section("answer", answer, talk.bibliography))
        excerpts = Result(text=brief.evidence, sources=brief.attempt.sources)
        talk.add(Section("source_excerpts", talk.bibliography.adopt(excerpts, with_key=False)))
        talk.add(*(finding_section("subtask_result", found, talk.bibliography) for found in _evidence(brief)))
        talk.add(Section("faults", brief.objection))
        wanted = '{"ok": true} or {"ok": false, "feedback": "..."}'
        value = await talk.answer(lambda text: read_json(text, partial(_has_flag, "ok"), wanted))
        by = talk.turns[-1].reply.model or talk.model.name
        return Verdict(ok=bool(_flag(value["ok"])), feedback=str(value.get("feedback") or ""), by=by)


def converse(at: Place, role: str, prompts: Sequence[str], kind: str = "", *, wants_json: bool = False) -> Conversation:
    bibliography = Bibliography(at.run.spec.citations, at.run.lookalikes)
    bibliography.keep(at.task.goal)
    sections = [*background(at, bibliography), Section("task", at.task.goal)]
    model = at.run.model(kind, role)
    return Conversation(at, role, model, instructions(at.run, *prompts), sections, bibliography, wants_json=wants_json)


def may_split(at: Place) -> bool:
    return at.task.uses_model and at.task.depth < at.run.limits.max_depth


def _citing(at: Place) -> list[str]:
    return ["citations"] if at.run.spec.citations else []


def _evidence(brief: Brief) -> list[Finding]:
    """The results behind an answer, except those that it holds word for word."""
    return list(brief.findings.values()) if brief.combine == "synthesize" else []


def _last_attempt(brief: Brief, bibliography: Bibliography) -> list[Section]:
    attempt = bibliography.adopt(brief.attempt) if brief.attempt else ""
    return [Section("last_attempt", attempt), Section("objection", brief.objection)]


async def _conclude(talk: Conversation, check: Any = None) -> Result:
    """The final reply as a result, and as data where the task has a schema."""
    schema = talk.at.task.output_schema
    if schema is not None:
        talk.add(Section("format", f"Your final reply must be only JSON that satisfies:\n{json.dumps(schema)}"))

    def read(text: str) -> Result:
        if check:
            check(text)
        if schema is None:
            return talk.bibliography.result(text, own=talk.host_sources)
        data = read_data(text, schema)
        result = talk.bibliography.result(json.dumps(data, ensure_ascii=False), own=talk.host_sources, marked=False)
        return result.model_copy(update={"data": data})

    result: Result = await talk.answer(read)
    result.gaps = talk.gaps
    return result


def _flag(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).lower())


def _has_flag(name: str, value: Any) -> bool:
    return isinstance(value, dict) and _flag(value.get(name)) is not None
