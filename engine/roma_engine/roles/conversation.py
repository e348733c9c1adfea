"""A role's talk with its model: tools are called and bad replies corrected until there is a usable answer."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from roma_engine.calls.consent import Outcome
from roma_engine.calls.model import call_model
from roma_engine.calls.tool import use_tool
from roma_engine.citations.bibliography import Bibliography
from roma_engine.citations.marks import lookalikes
from roma_engine.errors import Failure
from roma_engine.models.protocol import Call, Reply, Request, Traits
from roma_engine.roles.references import readers
from roma_engine.roles.request import Prompt, RequestWriter, Turn
from roma_engine.roles.sections import Section, background, finding_section, instructions
from roma_engine.roles.text_calls import read_calls
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.text.json_replies import Unusable, without_reasoning
from roma_engine.tools import search
from roma_engine.tools.protocol import call_key
from roma_engine.values.tasks import Finding, Gap, Result, Source

MOST_CORRECTIONS = 2
MOST_REPEATS = 2  # Turns that only repeat earlier calls with the same results.
MOST_CALLS_A_TURN = 20


class Conversation:
    def __init__(
        self,
        at: Place,
        role: str,
        prompts: Sequence[str],
        *,
        kind: str = "",
        reply_schema: dict[str, Any] | None = None,
    ) -> None:
        """`prompts` names the instructions. An executor's `kind` may have a model of its own."""
        run = at.run
        self.at = at
        self.model = run.model(kind, role)
        self.bibliography = Bibliography(run.spec.citations, run.cached(_callers_brackets))
        self.bibliography.keep(at.task.goal)
        sections = [*background(at, self.bibliography), Section("task", at.task.goal)]
        self.prompt = Prompt(role, instructions(run, *prompts), sections)
        self.prompt.wants_json = reply_schema is not None
        self.prompt.reply_schema = reply_schema
        self.gaps: list[Gap] = []
        """What nested agents could not do."""
        self.host_sources: list[Source] = []
        """What the host says that it consulted for its latest reply."""

    @property
    def answered_by(self) -> str:
        return self.prompt.turns[-1].reply.model or self.model.name

    def add(self, *sections: Section) -> None:
        self.prompt.sections += [section for section in sections if section.body]

    def add_first(self, section: Section) -> None:
        """For a section that many nodes share, so that the provider's cache holds it."""
        if section.body:
            self.prompt.sections.insert(0, section)

    def add_results(self, findings: Iterable[Finding]) -> None:
        self.add(*(finding_section("subtask_result", finding, self.bibliography) for finding in findings))

    async def answer(self, read: Callable[[str], Any]) -> Any:
        """The first final reply that `read` accepts. It raises Unusable, or is a coroutine function that does."""
        corrections = 0
        repeats = 0
        seen: set[str] = set()
        while True:
            number = len(self.prompt.turns) + 1
            is_last = number - corrections > self.at.run.limits.max_turns or repeats >= MOST_REPEATS
            at = self.at / f"turn{number}"
            turn = await self._ask(at, is_last=is_last)
            reply = turn.reply
            try:
                self._recognise_calls(reply, number)
                self._check(reply, is_last=is_last)
                if not reply.calls:
                    answer = read(reply.text)
                    return await answer if inspect.isawaitable(answer) else answer
            except Unusable as unusable:
                corrections += 1
                if corrections > MOST_CORRECTIONS:
                    raise _given_up(reply, unusable) from None
                reply.calls = []
                turn.correction = str(unusable)
                continue

            await self._use_tools(at, turn)
            exchanges = _exchanges(turn)
            if exchanges <= seen:
                repeats += 1
            seen |= exchanges

    async def _ask(self, at: Place, *, is_last: bool) -> Turn:
        async def draft(traits: Traits, step: Step) -> Request:
            return await RequestWriter(self.at, self.prompt, traits, step).write(is_last=is_last)

        reply = await call_model(at, self.prompt.role, self.model, draft)
        if reply.refused:
            raise Failure("refused", f"{self.model.name} refused the request, or its content filter ended the reply.")
        reply.text = without_reasoning(reply.text)
        self.host_sources = [source.model_copy(update={"node_id": at.task.id}) for source in reply.sources]
        turn = Turn(reply)
        self.prompt.turns.append(turn)
        return turn

    def _recognise_calls(self, reply: Reply, turn_number: int) -> None:
        """Take calls that are written in the text, and give every call an id."""
        if not reply.calls:
            reply.calls = read_calls(reply.text, wants_data=bool(self.at.task.output_schema))
            if reply.calls:
                reply.text = ""
        del reply.calls[MOST_CALLS_A_TURN:]
        for index, call in enumerate(reply.calls, 1):
            call.id = call.id or f"call{turn_number:03}{index:02}"

    def _check(self, reply: Reply, *, is_last: bool) -> None:
        if reply.cut_off:
            raise Unusable(instructions(self.at.run, "cut_off"))
        if reply.calls and is_last:
            raise Unusable(instructions(self.at.run, "wrap_up"))
        if not reply.calls and not reply.text:
            raise Unusable("Your reply was empty.")

    async def _use_tools(self, at: Place, turn: Turn) -> None:
        calls = turn.reply.calls
        tools = self.prompt.tools
        allowed = {**tools, **readers()}
        if tools and any(call.name == search.FIND for call in calls):
            allowed[search.FIND] = search.finder(tools)
        outcomes: dict[int, Outcome | Failure] = {}

        async def use(number: int, call: Call) -> None:
            try:
                outcomes[number] = await use_tool(at / f"tool{number}", call.name, call.arguments, allowed)
            except Failure as failure:  # Raising it here would cancel the other calls in flight.
                outcomes[number] = failure

        async with at.run.activity.branches() as start:
            for number, call in enumerate(calls, 1):
                start(partial(use, number, call))

        self.bibliography.key(self.host_sources)
        for _, outcome in sorted(outcomes.items()):
            if isinstance(outcome, Failure):
                raise outcome
            turn.citation_keys.append(self._number_sources(outcome))
            turn.outcomes.append(outcome)
            self.gaps += at.task.adopt(outcome.gaps)

    def _number_sources(self, outcome: Outcome) -> str:
        """The lines that say how to cite the outcome. A nested agent's text has marks already, and is renumbered."""
        if not outcome.cites:
            return self.bibliography.key(outcome.sources)
        outcome.text = self.bibliography.adopt(Result(text=outcome.text, sources=outcome.sources))
        self.bibliography.key(outcome.sources)
        return ""


def _callers_brackets(run: Run) -> set[str]:
    """The brackets in the caller's own words that look like citation marks and are not."""
    if not run.spec.citations:
        return set()
    return lookalikes(f"{run.spec.goal}\n\n{run.spec.context}")


def _exchanges(turn: Turn) -> set[str]:
    """A key for each call together with its output."""
    pairs = zip(turn.reply.calls, turn.outcomes, strict=True)
    return {call_key(call.name, [call.arguments, outcome.text]) for call, outcome in pairs}


def _given_up(reply: Reply, unusable: Unusable) -> Failure:
    if reply.cut_off:
        return Failure("cut_off", "The model's reply was cut off at its token limit, three times.")
    if reply.calls:
        return Failure("no_answer", "The model kept calling tools and gave no answer.")
    return Failure("bad_reply", f"The model gave no usable reply in three tries. {unusable}")
