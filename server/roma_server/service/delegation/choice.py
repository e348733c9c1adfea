"""Which of the waiting requests a worker gets.

A later turn goes to the worker that has the conversation. A verdict goes to one that did not write the answer, and a
vote to one that has not voted on that item. A request is kept for a better worker only while that one is present.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from roma_engine.storage.tables.claims import Claim, Claims, Waiting
from roma_server.service.delegation.memory import conversation_of

_WRITERS = ("executor", "aggregator")
_VOTE = re.compile(r"/vote\d+\b")


class Choice:
    def __init__(self, store: Claims, run_id: str, worker_id: str, others: Collection[str]) -> None:
        """`others` are the other workers that are present."""
        self._store = store
        self._run_id = run_id
        self._worker_id = worker_id
        self._others = set(others)
        self._claims_at: dict[str, list[Claim]] = defaultdict(list)

    async def among(self, free: Sequence[Waiting], limit: int) -> list[Claim]:
        for claim in await self._store.at(self._run_id, {request.node_id for request in free}):
            self._claims_at[claim.request.node_id].append(claim)
        own = [request for request in free if self._holder_of_conversation(request) == self._worker_id]
        chosen = [Claim(request, self._worker_id) for request in own[:limit]]
        left = [request for request in free if request not in own]
        left = [request for request in left if self._holder_of_conversation(request) not in self._others]

        for accepts_bias in (False, True):
            for request in list(left):
                if len(chosen) == limit:
                    return chosen
                biased = await self._biased_workers(request)
                is_biased = self._worker_id in biased
                if is_biased and not (accepts_bias and self._others <= biased):
                    continue
                claim = Claim(request, self._worker_id, is_biased)
                chosen.append(claim)
                left.remove(request)
                self._claims_at[request.node_id].append(claim)
        return chosen

    def _holder_of_conversation(self, request: Waiting) -> str | None:
        """The worker that answered the turn before this one."""
        conversation, _, number = request.path.rpartition("/turn")
        if not number.isdecimal():
            return None
        before = f"{conversation}/turn{int(number) - 1}"
        return next((claim.worker for claim in self._claims_at[request.node_id] if claim.request.path == before), None)

    async def _biased_workers(self, request: Waiting) -> set[str]:
        """Those who could not answer the request independently."""
        this_round = request.path.partition("/")[0]
        claims = [
            claim
            for claim in self._claims_at[request.node_id]
            if claim.request.path.startswith(f"{this_round}/")
            and conversation_of(claim.request.id) != conversation_of(request.id)
        ]
        if request.role == "verifier":
            writers = {claim.worker for claim in claims if _wrote_the_answer(claim.request)}
            # Where code joined the answer, its words are those of the nodes below.
            return writers or await self._store.writers_below(self._run_id, request.node_id)
        if vote := _vote_of(request):
            return {claim.worker for claim in claims if _vote_of(claim.request) not in (None, vote)}
        return set()


def _wrote_the_answer(request: Waiting) -> bool:
    return request.role in _WRITERS and "/notes" not in request.path


def _vote_of(request: Waiting) -> str | None:
    found = _VOTE.search(request.path)
    return found[0] if found else None
