"""Attending one session: its actions and its spending are recorded, and its requests are put to a person."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable

import anyio

from roma_engine.calls.consent import Outcome
from roma_engine.errors import Failure
from roma_engine.runtime.journal import dump
from roma_engine.runtime.limits.budget import passed
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.support.json_values import call_key
from roma_engine.text.strings import scrub, shorten, tagged
from roma_engine.tools.agent import Action, Agent, Answer, Event, Permission, Session, Spending
from roma_engine.values.tasks import Approval, Notice, Usage

OUTSIDE = "outside"
"""The step that is recorded once the agent may have changed something outside its copy."""
LONGEST_TEXT = 20_000  # Characters of an action's output, or of one of its arguments, that the trace keeps.
GRACE_SECONDS = 3  # Agents report their cost just before they answer, and that answer is paid for.
_CHANGE_NOTHING = ("read", "search", "think")
_WARNING = (
    "The agent {name} asks for this. It is done on this machine and with your rights, and may reach beyond the "
    "agent's copy of the files."
)
_GO_ON = "Go on with the task in the light of this, and then give your whole answer."

Guidance = Callable[[], Awaitable[list[str]]]
"""All that people have said about the task since the run began, as parts of a prompt."""


class Supervisor:
    """Events are taken one at a time, so a session is one branch of its run, however much the agent does at once."""

    def __init__(self, at: Place, step: Step, agent: Agent, session: Session) -> None:
        self._at = at
        self._run = at.run
        self._step = step
        self._agent = agent
        self._session = session
        self._numbers: Counter[str] = Counter()
        self._is_outside = False
        self._refused: set[str] = set()
        self._has_just_refused = False
        self._remarks: list[str] = []
        """What people said with their decisions, and the agent has not been told. The protocol carries no reasons."""
        self._spent = Usage(unpriced_calls=1)
        self._recorded = Usage()
        self._limit_met: Failure | None = None
        self._deadline = math.inf

    async def converse(self, prompt: str, guidance: Guidance) -> str:
        """The agent's answer. What people say during a turn is the next turn's prompt."""
        told = await guidance()
        prompts = ["\n\n".join([prompt, *told])]
        self._step.inputs = dump({"prompt": prompts[0]})
        await self._run.journal.begin(self._step, durably=True)
        # Until `end` takes this back, the run's cost is unknown. So it stays unknown after a cancel or a kill.
        await self._record_usage(self._at / "start", Usage(unpriced_calls=1))
        if not self._agent.asks_first:
            await self._note_outside("This agent is not known to ask before it acts.")
        try:
            while True:
                answer = await self._turn(prompts[-1])
                news = [part for part in await guidance() if part not in told]
                told += news
                news += self._take_remarks(answer)
                if not news:
                    break
                if self._limit_met:
                    raise self._limit_met
                prompts.append("\n\n".join([*news, _GO_ON]))
                self._step.inputs = dump({"prompt": "\n\n".join(prompts)})
        finally:
            self._count_rest()
        await self._record_usage(self._at / "end", Usage(unpriced_calls=-1))
        return answer.text

    async def _turn(self, prompt: str) -> Answer:
        self._has_just_refused = False
        self._session.send(prompt)
        while True:
            match await self._next_event():
                case Answer() as answer:
                    return answer
                case Action() as action:
                    await self._record_action(action)
                case Permission() as permission:
                    self._session.decide(permission, allow=await self._allows(permission.action))
                case Spending(total):
                    await self._record_spending(total)

    async def _next_event(self) -> Event:
        with anyio.CancelScope(deadline=self._deadline):
            return await self._session.next_event()
        assert self._limit_met
        raise self._limit_met

    def _take_remarks(self, answer: Answer) -> list[str]:
        remarks = self._remarks
        self._remarks = []
        if self._has_just_refused and answer.ended_on_action and not remarks:  # Some agents stop at any refusal.
            return [tagged("feedback", "The user refused what you asked for. Do without it, or say what is missing.")]
        return remarks

    # Actions

    async def _allows(self, action: Action) -> bool:
        if self._limit_met:
            raise self._limit_met
        if action.stays_inside:
            return True
        name = self._tool_name(action)
        arguments = scrub(action.arguments, self._run.secrets)
        key = call_key(name, arguments)
        if key in self._refused:
            return False
        note = _WARNING.format(name=self._agent.name)
        request = Approval(kind="tool", goal=self._at.task.goal, tool=name, arguments=arguments, note=note)
        decision = await self._next_place("consent").ask(request, keeps_run=True)
        is_approved = decision.decision == "approve"
        if decision.feedback:
            label = f"the user, who {'allowed' if is_approved else 'refused'}: {arguments.get('title', name)}"
            self._remarks.append(tagged("feedback", decision.feedback, shorten(label, 200)))
        if not is_approved:
            self._refused.add(key)
            self._has_just_refused = True
        elif action.kind not in _CHANGE_NOTHING:
            await self._note_outside(f"A person allowed {name}.")
        return is_approved

    async def _record_action(self, action: Action) -> None:
        is_harmless = action.stays_inside or action.kind in _CHANGE_NOTHING
        if action.state in ("in_progress", "completed") and not is_harmless:
            await self._note_outside(f"The agent used {self._tool_name(action)}.")
        if action.state not in ("completed", "failed"):
            return
        secrets = self._run.secrets

        async def record(step: Step) -> Outcome:
            step.inputs = dump({"tool": self._tool_name(action), "arguments": _cut(scrub(action.arguments, secrets))})
            return Outcome(text=shorten(scrub(action.output, secrets), LONGEST_TEXT), is_error=action.state == "failed")

        await self._next_place("tool").step("tool", Outcome, record)

    async def _note_outside(self, why: str) -> None:
        async def note(step: Step) -> Notice:
            return Notice(text=why)

        if not self._is_outside:
            self._is_outside = True
            await (self._at / OUTSIDE).step("checkpoint", Notice, note)

    def _tool_name(self, action: Action) -> str:
        return f"{self._agent.name}__{action.kind}"

    def _next_place(self, name: str) -> Place:
        self._numbers[name] += 1
        return self._at / f"{name}{self._numbers[name]}"

    # Spending

    async def _record_spending(self, total: Usage) -> None:
        run = self._run
        self._spent = total
        if total.cost_usd > self._recorded.cost_usd:  # Its tokens may be a guess until the turn ends.
            rise = Usage(cost_usd=self._unrecorded().cost_usd)
            self._recorded.add(rise)
            await self._record_usage(self._next_place("usage"), rise)
        spent = (await run.store.run(run.id)).usage
        spent.add(self._unrecorded())
        if not self._limit_met and (limit := passed(run.limits, spent)):
            self._limit_met = Failure(limit.code, f"{limit} The agent {self._agent.name} was stopped.")
            self._deadline = anyio.current_time() + GRACE_SECONDS

    def _unrecorded(self) -> Usage:
        rise = Usage(**{name: max(amount - getattr(self._recorded, name), 0) for name, amount in self._spent})
        rise.unpriced_calls = 0
        return rise

    def _count_rest(self) -> None:
        """The attempt's own step has what no other has. A session counts as one call, since agents report no more."""
        usage = self._unrecorded()
        usage.model_calls = 1
        usage.unpriced_calls = self._spent.unpriced_calls
        self._step.usage = usage
        self._run.budget.count(usage)

    async def _record_usage(self, at: Place, usage: Usage) -> None:
        async def record(step: Step) -> Usage:
            step.usage = usage
            self._run.budget.count(usage)
            return usage

        await at.step("usage", Usage, record)


def _cut(value: object) -> object:
    if isinstance(value, dict):
        return {key: _cut(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_cut(inner) for inner in value]
    return shorten(value, LONGEST_TEXT) if isinstance(value, str) else value
