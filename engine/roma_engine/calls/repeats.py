"""No write happens twice unasked. A call that repeats an earlier attempt's, in this run or its family, needs consent.

One conversation may repeat its own call, since the model knows what it did. So may two subtasks of a first plan.
Where the operator wants no questions, a model is first given the earlier result. Only if it insists is a person asked.
"""

import re

from roma_engine.calls.consent import Outcome, doubtful_calls, refusal
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.tables.writes import Write, call_in_brief
from roma_engine.support.json_values import call_key
from roma_engine.text.strings import shorten
from roma_engine.values.tasks import Approval

LONGEST_KEPT_OUTCOME = 20_000  # Characters. Of a longer one, only the start of the text is kept for later attempts.
LONGEST_SHOWN = 500
_KEPT_FIELDS = {"text", "data", "sources", "is_error", "gaps"}
_REPEAT = re.compile(r"repeat(\d*)")
_HELD_BACK = (
    "This call was already made in an earlier attempt, and was NOT made again. If the task needs it a second time, "
    "make the same call once more, and a person will be asked."
)
_MODELS_OWN_CALL = re.compile(r"/turn\d+/tool\d+$")
_CONVERSATION_ENDS = re.compile(r"/(turn\d+|call)(/|$)")


class Repeats:
    """The earlier times of one call, and what a person has said about them."""

    def __init__(self, at: Place, request: Approval) -> None:
        name = request.tool or ""
        self.feedback = ""
        self._allowed = 0
        """How many earlier times there were when a person last agreed to another."""
        self._at = at
        self._request = request
        self._writes = at.run.store.writes
        self._key = call_key(name, request.arguments)
        self._in_conversation = (at.task.id, _conversation(at.path), self._key)
        self._write = Write(at.run.id, at.task.id, at.path, call_in_brief(name, request.arguments))

    async def hold_back(self) -> Outcome | None:
        """The earlier result in place of the call, the first time that a conversation asks for it."""
        at = self._at
        if self._in_conversation in at.run.cached(_held_back) or not _MODELS_OWN_CALL.search(at.path):
            return None
        made = next((write for write in await self.earlier() if write.output), None)
        if made is None:
            return None
        outcome = _as_made_before(made, _HELD_BACK)
        outcome.held_back = True
        return outcome

    def note_held_back(self) -> None:
        self._at.run.cached(_held_back).add(self._in_conversation)

    def were_asked(self) -> list[int]:
        """For each question that an earlier owner asked, how many earlier times there were."""
        found = map(_REPEAT.fullmatch, self._at.paths_below())
        return sorted(int(match[1] or 1) for match in found if match)

    async def replay(self) -> Outcome | None:
        """Go through those questions. Any outcome stands in for the call."""
        for times in self.were_asked():
            if outcome := await self._ask(times, await self.earlier()):
                return outcome
        return None

    async def announce(self, *, must_ask: bool) -> Outcome | None:
        """The last thing before the call, since another run may have made it while this one waited for consent."""
        if must_ask:
            earlier = await self.earlier()
            if outcome := await self._ask(max(len(earlier), 1), earlier):
                return outcome
        while True:
            await self._writes.announce(self._at.run.family, self._key, self._write)
            earlier = await self.earlier()
            is_in_doubt = self._key in self._at.run.cached(doubtful_calls)
            times = max(len(earlier), int(is_in_doubt))
            if times <= self._allowed:
                return None
            await self._writes.withdraw(self._write)
            if outcome := await self._ask(times, earlier):
                return outcome

    def note(self, outcome: Outcome, *, began_work: bool) -> None:
        """Call this right before the call's step is recorded. A nested run may have written before it failed."""
        if outcome.is_error and not began_work:
            self._writes.queue_outcome(self._write, None)
            return
        written = outcome.model_dump_json(include=_KEPT_FIELDS, exclude_defaults=True)
        if len(written) > LONGEST_KEPT_OUTCOME:
            start = shorten(outcome.text, LONGEST_KEPT_OUTCOME)
            shorter = Outcome(text=start, is_error=outcome.is_error, gaps=outcome.gaps)
            written = shorter.model_dump_json(exclude_defaults=True)
        self._writes.queue_outcome(self._write, written)

    async def earlier(self) -> list[Write]:
        at = self._at
        run = at.run
        if at.may_redo:
            writes = await self._writes.of_call(run.family, self._key)
        else:
            writes = await self._writes.of_other_runs_or_node(run.family, self._key, run.id, at.task.id)
        own = (run.id, at.task.id, _conversation(at.path))
        return [write for write in writes if (write.made_in, write.node_id, _conversation(write.path)) != own]

    async def _ask(self, times: int, earlier: list[Write]) -> Outcome | None:
        made = next((write for write in earlier if write.output), None)
        request = self._request.model_copy(update={"kind": "retry", "note": _note(made)})
        decision = await (self._at / (f"repeat{times}" if times > 1 else "repeat")).ask(request)
        if decision.decision == "approve":
            self._allowed = times
            self.feedback = decision.feedback
            return None
        if made is None:
            return refusal("It is unknown whether this call took effect. A person chose not to repeat it.", decision)
        remark = "This call was already made, and a person chose not to repeat it."
        if decision.feedback:
            remark += f" They say: {decision.feedback}"
        return _as_made_before(made, remark)


def _held_back(run: Run) -> set[tuple[str, str, str]]:
    """The node, conversation and key of each call that was answered with an earlier result."""
    return set()


def _conversation(path: str) -> str:
    return _CONVERSATION_ENDS.split(path)[0]


def _note(made: Write | None) -> str:
    if made is None:
        return (
            "This is a repeat. The same call was made before, with no reply. It may or may not have taken effect: "
            "check, and approve only to make it again."
        )
    returned = shorten(Outcome.model_validate_json(made.output).text, LONGEST_SHOWN)
    return (
        f"This is a repeat. The same call was already made, by node {made.node_id} of run {made.made_in}. Approve only "
        f"to make it again. Reject to go on with what it returned then: {returned}"
    )


def _as_made_before(made: Write, remark: str) -> Outcome:
    """The work is done, so declining to repeat it is no failure."""
    outcome = Outcome.model_validate_json(made.output)
    outcome.text = f"({remark} It had returned:)\n{outcome.text}"
    outcome.reused = True
    return outcome
