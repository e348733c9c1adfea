"""A role's talk with its model: tools are called and bad replies corrected until there is a usable answer."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from roma_engine.calls.consent import Outcome
from roma_engine.calls.model import call_model
from roma_engine.citations.bibliography import Bibliography
from roma_engine.citations.marks import lookalikes
from roma_engine.errors import Failure
from roma_engine.models.protocol import Call, Host, Reply, Request, Traits
from roma_engine.roles import news
from roma_engine.roles.references import READ, readers
from roma_engine.roles.replies.reasoning import without_reasoning
from roma_engine.roles.replies.text_calls import DOUBTFUL, Doubtful, read_calls, tool_names
from roma_engine.roles.request import RequestWriter, recorded_request
from roma_engine.roles.sections import Section, background, finding_section, instructions
from roma_engine.roles.turns.offer import CALL_FOUND, unwrapped
from roma_engine.roles.turns.prompt import Prompt, Turn
from roma_engine.roles.turns.tool_use import use_tools
from roma_engine.roles.turns.window import Window
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.records import Step
from roma_engine.support.json_values import call_key
from roma_engine.text.json_replies import Unusable
from roma_engine.tools import search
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
        self._sent: Request | None = None
        """The latest turn's request, unless that turn was replayed."""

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
            turn = await self._ask(number, is_last=is_last)
            reply = turn.reply
            try:
                self._check_whole(reply)
                self._recognise_calls(turn, number)
                self._check_content(reply, is_last=is_last)
                answer = None if reply.calls else await _accepted(read, reply.text)
                if self._was_corrected(number):
                    raise Unusable("Your reply could not be used. Reply again.")
            except Unusable as unusable:
                corrections += 1
                if corrections > MOST_CORRECTIONS:
                    raise _given_up(reply, unusable) from None
                _send_back(turn, unusable)
                continue
            if not reply.calls:
                return answer

            await self._use_tools(self._turn(number), turn)
            exchanges = _exchanges(turn)
            if exchanges <= seen:
                repeats += 1
            seen |= exchanges

    def _turn(self, number: int) -> Place:
        return self.at / f"turn{number}"

    async def _ask(self, number: int, *, is_last: bool) -> Turn:
        written: Request | None = None

        async def draft(traits: Traits, step: Step) -> Request:
            nonlocal written
            previous = self._sent
            if previous is None and number > 1:
                previous = await recorded_request(self._turn(number - 1), self.prompt.role, self.model)
            await self._add_news()
            writer = RequestWriter(self.at, self.prompt, self._window(traits), step, is_last=is_last)
            written = await writer.write(previous)
            return written

        reply = await call_model(self._turn(number), self.prompt.role, self.model, draft)
        self._sent = written
        if reply.refused:
            raise Failure("refused", f"{self.model.name} refused the request, or its content filter ended the reply.")
        reply.text = without_reasoning(reply.text)
        self.host_sources = [source.model_copy(update={"node_id": self.at.task.id}) for source in reply.sources]
        turn = Turn(reply)
        self.prompt.turns.append(turn)
        return turn

    async def _add_news(self) -> None:
        prompt = self.prompt
        may_write = prompt.role == "planner" or any(tool.effects == "outside" for tool in prompt.tools.values())
        was_told = any(section.tag == "already_done" for section in prompt.sections)  # A request may be written twice.
        if may_write and not prompt.turns and not was_told:
            self.add(await news.already_done(self.at))
        self.add(*(section for section in await news.guidance(self.at) if section not in prompt.sections))

    def _window(self, traits: Traits) -> Window:
        return Window(traits, is_host=isinstance(self.model, Host))

    # Reading a reply

    def _check_whole(self, reply: Reply) -> None:
        if reply.cut_off:
            raise Unusable(instructions(self.at.run, "cut_off"))
        if reply.broken:
            raise Unusable("Your reply arrived malformed or unfinished, so none of it was used. Reply again.")

    def _recognise_calls(self, turn: Turn, number: int) -> None:
        """Take calls that are written in the text, and give every call an id."""
        reply = turn.reply
        if not reply.calls:
            reply.calls = self._written_calls(reply.text, number)
            if reply.calls:
                reply.text = ""
        if len(reply.calls) > MOST_CALLS_A_TURN:
            turn.notice = (
                f"Only the first {MOST_CALLS_A_TURN} of your {len(reply.calls)} calls were made, which is the limit "
                "for one reply. Make the others now."
            )
            del reply.calls[MOST_CALLS_A_TURN:]
        for index, call in enumerate(reply.calls, 1):
            call.id = call.id or f"call{number:03}{index:02}"

    def _written_calls(self, text: str, number: int) -> list[Call]:
        schemas = {name: tool.parameters for name, tool in {**self.prompt.tools, **readers()}.items()}
        if self.prompt.tools:
            schemas[search.FIND] = search.finder({}).parameters if search.FIND in text else {}
            schemas[CALL_FOUND.name] = CALL_FOUND.parameters
        if self._made_calls(number):  # A replay must find them again, though their server may be down by now.
            schemas = {name: {} for name in tool_names(text)} | schemas
        try:
            return read_calls(text, schemas, wants_data=bool(self.at.task.output_schema))
        except Doubtful:
            if any(earlier.correction == DOUBTFUL for earlier in self.prompt.turns[-2:-1]):
                return []  # It was asked whether this is its answer, and stands by it.
            raise

    def _check_content(self, reply: Reply, *, is_last: bool) -> None:
        if reply.calls and is_last:
            raise Unusable(instructions(self.at.run, "wrap_up"))
        if not reply.calls and not reply.text:
            raise Unusable("Your reply was empty.")

    def _made_calls(self, number: int) -> bool:
        return any(path.startswith("tool") for path in self._turn(number).paths_below())

    def _was_corrected(self, number: int) -> bool:
        """Whether the journal shows that this reply was sent back. That stands, however it would be read today."""
        return self._turn(number + 1).is_known and not self._made_calls(number)

    # Calling tools

    async def _use_tools(self, at: Place, turn: Turn) -> None:
        calls = [unwrapped(call) for call in turn.reply.calls]
        names = {call.name for call in calls}
        tools = self.prompt.tools
        allowed = {**tools, **readers()}
        if READ in names:
            allowed |= readers(await self._page_bytes())
        if tools and search.FIND in names:
            allowed[search.FIND] = search.finder(tools)
        citable = tuple(self.bibliography.sources) if self.bibliography.citing else ()
        outcomes = await use_tools(at, calls, allowed, citable)

        self.bibliography.key(self.host_sources)
        for outcome in outcomes:
            turn.citation_keys.append(self._number_sources(outcome))
            turn.outcomes.append(outcome)
            self.gaps += at.task.adopt(await self._unresolved(outcome))

    async def _unresolved(self, outcome: Outcome) -> list[Gap]:
        """A scanned page that came as an image is not lacking, if the model can see."""
        if outcome.images and (await self.model.traits()).vision:
            return [gap for gap in outcome.gaps if gap.code != "unseen"]
        return outcome.gaps

    async def _page_bytes(self) -> int:
        return self._window(await self.model.traits()).for_one_page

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


async def _accepted(read: Callable[[str], Any], text: str) -> Any:
    answer = read(text)
    return await answer if inspect.isawaitable(answer) else answer


def _send_back(turn: Turn, unusable: Unusable) -> None:
    """The reply's calls are not made. Reasoning goes back only with the whole reply that it led to."""
    reply = turn.reply
    if reply.calls or reply.cut_off or reply.broken or not reply.text:
        reply.carry = None
    reply.calls = []
    turn.correction = str(unusable)
    turn.notice = ""


def _exchanges(turn: Turn) -> set[str]:
    """A key for each call together with its output."""
    pairs = zip(turn.reply.calls, turn.outcomes, strict=True)
    return {call_key(call.name, [call.arguments, outcome.text]) for call, outcome in pairs}


def _given_up(reply: Reply, unusable: Unusable) -> Failure:
    if reply.cut_off:
        return Failure("cut_off", "The model's reply was cut off at its token limit, three times.")
    if reply.calls and not reply.broken:
        return Failure("no_answer", "The model kept calling tools and gave no answer.")
    return Failure("bad_reply", f"The model gave no usable reply in three tries. {unusable}")
