"""GEPA's search for the best guidance.

GEPA blocks, so it runs in a thread and calls back into the event loop. Its choices are seeded, and every trial and
reflection is a stored run. So a search is resumed by starting it again: it takes the same path, and pays for nothing
until it comes to something new.
"""

import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from anyio import from_thread, to_thread
from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch, GEPAAdapter
from gepa.core.state import GEPAState

from roma_server.tuning.reflection import Reflector
from roma_server.tuning.subject import Example, Subject, Trial

MINIBATCH = 8  # Examples for one reflection. With fewer, a model that is mostly right would seldom show a mistake.

Value = TypeVar("Value")


class _Halt(BaseException):
    """Ends the search at once. GEPA would log an Exception in a reflection, and go on."""


class Search(Generic[Example]):
    """It is GEPA's adapter and logger too. There, an example is its position in `training` and then `validation`."""

    def __init__(
        self,
        subject: Subject[Example],
        reflector: Reflector,
        training: Sequence[Example],
        validation: Sequence[Example],
        tell: Callable[[str], None],
    ) -> None:
        self.best = dict.fromkeys(subject.instructions, "")
        """By its score on the validation examples. Of equals, the earliest."""
        self.scores: list[float] = []
        """On the validation examples: without guidance, and then with each proposal that got so far."""
        self.rounds = 0
        self.useless_replies = 0
        self.is_finished = False
        self._subject = subject
        self._reflector = reflector
        self._examples = [*training, *validation]
        self._training_size = len(training)
        self._minibatch = min(MINIBATCH, len(training))
        self._tell = tell
        self._idle_steps = 0
        self._error: Exception | None = None

    async def run(self, most_rounds: int, seed: int) -> None:
        positions = list(range(len(self._examples)))
        run_gepa = partial(
            optimize,
            seed_candidate=dict(self.best),
            trainset=positions[: self._training_size],
            valset=positions[self._training_size :],
            adapter=cast(GEPAAdapter[int, Trial, Trial], self),  # It wants propose_new_texts to be assignable.
            reflection_minibatch_size=self._minibatch,
            stop_callbacks=partial(self._should_stop, most_rounds),
            logger=self,
            seed=seed,
        )

        def search() -> None:
            with suppress(_Halt):
                run_gepa()
                self.is_finished = True

        await to_thread.run_sync(search)
        if self._error:
            raise self._error

    def _should_stop(self, most_rounds: int, gepa_state: GEPAState[Any, Any]) -> bool:
        """GEPA asks before each step, which is when its findings are taken."""
        scores = gepa_state.program_full_scores_val_set
        for score in scores[len(self.scores) :]:
            self._tell(f"{f'Round {self.rounds}' if self.scores else 'At first'}: validation score {score:.1%}")
            self.scores.append(score)
        self.best = gepa_state.program_candidates[scores.index(max(scores))]

        # A step without a mistake leads to no reflection. After two passes of such steps, there is nothing to learn.
        self._idle_steps += 1
        is_idle = self._idle_steps > 2 * math.ceil(self._training_size / self._minibatch)
        return self.rounds >= most_rounds or is_idle or max(scores) == 1

    def _wait_for(self, action: Callable[[], Coroutine[Any, Any, Value | None]]) -> Value:
        try:
            value = from_thread.run(action)
        except Exception as error:
            self._error = error
            raise _Halt from None
        if value is None:
            raise _Halt
        return value

    # What GEPA calls

    def evaluate(
        self, batch: list[int], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[Trial, Trial]:
        distinct = sorted(set(batch))  # GEPA pads the last minibatch with repeats.
        examples = [self._examples[position] for position in distinct]
        found = self._wait_for(partial(self._subject.attempt, examples, candidate))
        by_position = dict(zip(distinct, found, strict=True))
        trials = [by_position[position] for position in batch]
        return EvaluationBatch(outputs=trials, scores=[trial.score for trial in trials], trajectories=trials)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: EvaluationBatch[Trial, Trial], components_to_update: list[str]
    ) -> dict[str, list[dict[str, Trial]]]:
        return {name: [{"trial": trial} for trial in eval_batch.outputs] for name in components_to_update}

    def propose_new_texts(
        self,
        candidate: dict[str, str],
        reflective_dataset: Mapping[str, Sequence[Mapping[str, Any]]],
        components_to_update: list[str],
    ) -> dict[str, str]:
        [name] = components_to_update  # GEPA takes them in turn.
        trials = [record["trial"] for record in reflective_dataset[name]]
        instruction = self._subject.instructions[name]
        text = self._wait_for(partial(self._reflector.propose, self.rounds + 1, instruction, candidate[name], trials))
        self.rounds += 1
        self._idle_steps = 0
        if not text:
            self.useless_replies += 1
        return {name: text} if text and text != candidate[name] else {}

    def log(self, message: str) -> None:
        """GEPA's own account would go to standard output. The runs' traces hold all that is in it."""
