"""One call of `work`, once its answers are stored: claim requests for the worker, or tell it to wait or to stop.

A reply may be lost on its way. So what it holds counts as had only when the worker answers one of its requests. A
worker that calls again with no new answer is sent what it holds once more, with all that came with it.
"""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

import anyio
from pydantic import BaseModel, Field

from roma_engine import RomaError
from roma_engine.roles.sections import SEPARATOR
from roma_engine.runtime.journal import dump
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.storage.tables.claims import Claim, Waiting, Worker
from roma_server.config.settings import Settings
from roma_server.contract import arguments, results
from roma_server.runner import Runner
from roma_server.service.delegation.choice import Choice
from roma_server.service.delegation.memory import Memory
from roma_server.service.hosting import advice
from roma_server.service.hosting.prompts import asks_for_whole
from roma_server.service.replies import state
from roma_server.service.replies.fitting import COMMA, LARGEST_RESULT, request_within, weight

# How long a call waits for work that others hold, by the number of empty replies just before it. The first comes at
# once. The last stays under the 30 s after which Codex spends a turn on the wait.
PATIENCE_SECONDS = (0, 1, 5, 25)
SETTLE_SECONDS = 2  # For the requests that follow from the worker's own answers.
LOOK_SECONDS = 1  # Nothing signals that a claim has lapsed.
PRESENT_SECONDS = 90  # A worker that holds nothing and has not called for this long is not waited for.
IDLE_LAPSES = 3  # A worker with nothing to do stays for this many times `claim_seconds`, to take over lapsed claims.
LOOK_AHEAD = 60  # Free requests that are considered, so that a call's cost does not grow with the tree.
RECENT_NODES = 100  # Where a worker's own requests and their later turns are looked for.
_OWN_FIELDS = 700  # Bytes of a result beside `shared` and `requests`.


class _Overtaken(Exception):
    """Another call changed what this one had read."""


class _Record(BaseModel):
    """What is stored of a worker between its calls."""

    had: Memory = Field(default_factory=Memory)
    sent: Memory | None = None
    """`had` and the latest reply, until the worker shows that the reply arrived."""
    latest: list[str] = Field(default_factory=list)
    """The ids of the requests in that reply."""
    holds: bool = False
    nodes: list[str] = Field(default_factory=list)
    bytes_seen: int = 0
    empty_replies: int = 0
    last_served: float = Field(default_factory=time.time)


async def check_in(store: Store, run: RunRecord, worker_id: str | None, answered: Sequence[Step]) -> Worker:
    """The worker that calls, or a new one."""
    if not worker_id:
        worker_id = (await store.claims.add_worker(run.id, f"w{secrets.token_hex(4)}")).id
    answering = [Waiting(step.node_id, step.path, step.role) for step in answered]
    worker = await store.claims.check_in(run.id, worker_id.strip(), answering)
    if worker is None:
        raise RomaError(f"This run has no worker {worker_id[:50]!r}. Leave worker out, and you are given one.")
    return worker


async def record_prompts_as_sent(store: Store, worker: Worker, answered: Sequence[Step]) -> None:
    """Guidance may have joined a prompt after the worker got it. The journal must not say that the answer heeded it."""
    record = _Record.model_validate_json(worker.record)
    memory = record.sent or record.had
    restored = []
    for step in answered:
        inputs = json.loads(step.inputs)
        prompt = memory.as_sent(step.id, inputs["prompt"])
        if prompt != inputs["prompt"]:
            restored.append(replace(step, inputs=dump({**inputs, "prompt": prompt}), output="", usage=None))
    if restored:
        await store.add_steps(worker.run_id, restored)


class WorkCall:
    def __init__(self, store: Store, runner: Runner, settings: Settings, worker: Worker, given: arguments.Work) -> None:
        self._store = store
        self._runner = runner
        self._lapse = settings.claim_seconds
        self._capacity = settings.worker_bytes
        self._worker = worker
        self._given = given
        self._record = _Record.model_validate_json(worker.record)

    async def reply(self, answered: Sequence[Step]) -> results.Work:
        """`answered` are the requests for which this call's answers were stored."""
        self._take_note_of(answered)
        started = anyio.current_time()
        if answered:
            await self._let_settle()
        while True:
            signal = self._store.signal(self._worker.run_id)
            run = await self._store.run(self._worker.run_id)
            seconds_left = started + self._patience(run) - anyio.current_time()
            try:
                reply = await self._look(run, resends=not answered, may_wait=seconds_left > 0)
            except _Overtaken:
                if await self._store.claims.is_latest_call(self._worker):
                    continue
                return await self._without_requests(run, advice.SUPERSEDED)
            if reply:
                return reply
            await signal.wait(min(seconds_left, LOOK_SECONDS))

    def _take_note_of(self, answered: Sequence[Step]) -> None:
        record = self._record
        answers = self._given.answers
        last_number = (record.sent or record.had).last_number
        if any(asks_for_whole(answer.text) for answer in answers):
            record.had = Memory()
            record.sent = None
        elif record.sent and any(answer.id in record.latest for answer in answers):
            record.had = record.sent
            record.sent = None
        elif not answered:
            record.sent = None
        record.had.last_number = last_number  # The worker may have the reply after all, so no number is used again.
        for step in answered:
            record.had.note_answer(step.id)
            record.bytes_seen += len(step.output.encode())

    async def _let_settle(self) -> None:
        """So that the worker's next turn is there to be handed out before any new task."""
        run_id = self._worker.run_id
        with anyio.move_on_after(SETTLE_SECONDS):
            while True:
                signal = self._store.signal(run_id)
                if (await self._store.run(run_id)).settled or run_id in self._runner.faults:
                    return
                await signal.wait(SETTLE_SECONDS)

    def _patience(self, run: RunRecord) -> float:
        if not run.settled:
            return PATIENCE_SECONDS[-1]
        return PATIENCE_SECONDS[min(self._record.empty_replies, len(PATIENCE_SECONDS) - 1)]

    async def _look(self, run: RunRecord, *, resends: bool, may_wait: bool) -> results.Work | None:
        """None if it is worth waiting for a change."""
        record = self._record
        if run.final:
            return await self._dismiss(run, advice.ENDED)
        if self._given.limit == 0:
            return await self._dismiss(run, advice.LEFT)
        if record.bytes_seen >= self._capacity:
            return await self._dismiss(run, advice.FULL)

        held, claims = await self._choose(resends=resends)
        if claims:
            return await self._hand_out(run, claims)
        record.holds = bool(held)
        if held:
            ids = ", ".join(request.id for request in held)
            return await self._keep(run, advice.STILL_HELD.format(ids=ids))
        is_stuck = run.settled or run.id in self._runner.faults
        if is_stuck and not await self._store.waiting_steps(run.id, "host", limit=1):
            if (await self._store.run(run.id)).answers != run.answers:
                raise _Overtaken
            return await self._dismiss(run, advice.NEEDS_THE_HOST)
        if time.time() - record.last_served > max(IDLE_LAPSES * self._lapse, PRESENT_SECONDS):
            return await self._dismiss(run, advice.IDLE)
        if may_wait:
            return None
        record.empty_replies += 1
        return await self._keep(run, advice.CALL_AGAIN)

    # Choosing

    async def _choose(self, *, resends: bool) -> tuple[list[Waiting], list[Claim]]:
        """The requests that the worker holds, and those to send it now."""
        claims = self._store.claims
        worker = self._worker
        limit = self._given.limit
        nearby = await claims.waiting_at(worker.run_id, self._record.nodes)
        claimed = await claims.at(worker.run_id, {request.node_id for request in nearby})
        holders = {claim.request: claim.worker for claim in claimed}
        held = [request for request in nearby if holders.get(request) == worker.id]
        if held and resends:
            return held, [Claim(request, worker.id) for request in held[:limit]]
        if held and (self._record.sent or len(held) >= limit):
            return held, []  # New prompts must not point to a reply that may have been lost.

        free = [request for request in nearby if request not in holders]
        free += await claims.unclaimed(worker.run_id, self._lapse, LOOK_AHEAD + limit)
        if not free:
            return held, []
        choice = Choice(claims, worker.run_id, worker.id, await self._others_present())
        return held, await choice.among(list(dict.fromkeys(free)), limit - len(held))

    async def _others_present(self) -> set[str]:
        seen = await self._store.claims.seen_within(self._worker.run_id, self._lapse)
        seen.pop(self._worker.id, None)
        return {
            worker_id
            for worker_id, (absence, record) in seen.items()
            if absence < PRESENT_SECONDS or json.loads(record).get("holds")
        }

    # Replying

    async def _hand_out(self, run: RunRecord, claims: Sequence[Claim]) -> results.Work:
        memory, shared, requests = await self._word(claims)
        reply = results.Work(
            run_id=run.id,
            worker=self._worker.id,
            status="needs_input",
            next=advice.ANSWER if self._record.had.turns else advice.FIRST_ANSWER,
            shared=SEPARATOR.join(shared),
            requests=requests,
        )
        record = self._record.model_copy()
        record.sent = memory
        record.latest = [request.id for request in requests]
        record.holds = True
        nodes = [request.node_id for request in requests]
        record.nodes = list(dict.fromkeys([*nodes, *record.nodes]))[:RECENT_NODES]
        record.empty_replies = 0
        record.last_served = time.time()
        return await self._check_out(record, reply, claims[: len(requests)])

    async def _word(self, claims: Sequence[Claim]) -> tuple[Memory, list[str], list[results.PendingRequest]]:
        """As many of the requests as fit, with their shared parts, and what the worker has had once they arrive."""
        memory = self._record.had
        shared: list[str] = []
        requests: list[results.PendingRequest] = []
        room = LARGEST_RESULT - _OWN_FIELDS
        for claim in claims:
            step = await self._store.step(self._worker.run_id, claim.request.node_id, claim.request.path, inputs=True)
            if step is None:
                raise _Overtaken
            whole = state.pending_request(step)
            extended = memory.copied()
            lacking, prompt = extended.word(whole.id, whole.prompt)
            request = whole.model_copy(update={"prompt": prompt})
            room -= weight(lacking) + weight(request.as_json()) + COMMA
            if room < 0:
                if not requests:  # It goes cut, and nothing in it counts as had.
                    cut = request_within(whole.as_json(), LARGEST_RESULT - _OWN_FIELDS)
                    requests.append(results.PendingRequest(**cut))
                break
            memory = extended
            shared += lacking
            requests.append(request)
        return memory, shared, requests

    async def _keep(self, run: RunRecord, words: str) -> results.Work:
        return await self._check_out(self._record.model_copy(), await self._without_requests(run, words))

    async def _dismiss(self, run: RunRecord, words: str) -> results.Work:
        reply = await self._without_requests(run, words)
        reply.next = words.format(status=reply.status)
        return await self._check_out(self._record.model_copy(), reply, leaves=True)

    async def _without_requests(self, run: RunRecord, words: str) -> results.Work:
        status = (await state.summary(self._store, self._runner, run)).status
        if not run.final and run.id in self._runner.faults:
            status = "interrupted"
        return results.Work(run_id=run.id, worker=self._worker.id, status=status, next=words, shared="", requests=[])

    async def _check_out(
        self, record: _Record, reply: results.Work, claims: Sequence[Claim] = (), *, leaves: bool = False
    ) -> results.Work:
        record.bytes_seen += weight(reply.as_json())
        self._worker.record = record.model_dump_json()
        if not await self._store.claims.check_out(self._worker, claims, self._lapse, leaves=leaves):
            raise _Overtaken
        return reply
