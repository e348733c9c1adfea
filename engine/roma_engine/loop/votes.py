"""Asking the same question several times, independently, and letting the majority stand."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from roma_engine.runtime.run import Run
from roma_engine.text.strings import shorten
from roma_engine.text.templates import as_text
from roma_engine.values.spec import LIMIT_CODES
from roma_engine.values.tasks import Result, Task

DISPUTED = "disputed"
LONGEST_ANSWER_QUOTED = 100

Vote = Callable[[str], Awaitable[dict[str, Result]]]
"""Answers every task once, by key. It is given the name under which to record its steps; for a lone vote, none."""


async def poll(run: Run, tasks: Mapping[str, Task], times: int, vote: Vote) -> dict[str, Result]:
    if times == 1:
        return await vote("")
    ballots: dict[int, dict[str, Result]] = {}

    async def cast(number: int) -> None:
        ballots[number] = await vote(f"vote{number}")

    async with run.activity.branches() as start:
        for number in range(1, times + 1):
            start(partial(cast, number))
    return {key: _tally(task, [ballots[number][key] for number in sorted(ballots)]) for key, task in tasks.items()}


def _tally(task: Task, ballots: Sequence[Result]) -> Result:
    """A majority is more than half of the votes that were asked for, so a failed vote never decides."""
    answered = [ballot for ballot in ballots if not ballot.failed]
    if not answered:
        return ballots[0]
    needed = len(ballots) // 2 + 1
    values = [ballot.text if task.output_schema is None else ballot.data for ballot in answered]
    winner, count = _commonest(values)
    result = answered[winner].model_copy()
    if count >= needed:
        return result

    doubts = [_split(values)]
    if all(isinstance(value, dict) for value in values):
        result.data, doubts = _by_field(values, needed)
        result.text = as_text(result.data)
    if doubts:
        reason = f"No answer had {needed} of the {len(ballots)} votes. {' '.join(doubts)}"
        limits_met = [gap for ballot in ballots for gap in ballot.gaps if gap.code in LIMIT_CODES]
        result.gaps = [*result.gaps, limits_met[0] if limits_met else task.gap(DISPUTED, reason)]
    return result


def _by_field(values: Sequence[Any], needed: int) -> tuple[dict[str, Any], list[str]]:
    """Objects rarely agree whole, so each field has its own majority. Also says which fields have none."""
    merged = {}
    doubts = []
    for name in dict.fromkeys(name for value in values for name in value):
        answers = [value.get(name) for value in values]
        winner, count = _commonest(answers)
        if name in values[winner]:
            merged[name] = answers[winner]
        if count < needed:
            doubts.append(f"{name}: {_split(answers)}")
    return merged, doubts


def _commonest(values: Sequence[Any]) -> tuple[int, int]:
    """The position of the commonest value, and how often it occurs."""
    keys = [json.dumps(_comparable(value), sort_keys=True) for value in values]
    [(key, count)] = Counter(keys).most_common(1)
    return keys.index(key), count


def _comparable(value: Any) -> Any:
    """Answers agree in spite of case, spacing, and 1 against 1.0."""
    if isinstance(value, str):
        return " ".join(value.casefold().split())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {name: _comparable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_comparable(inner) for inner in value]
    return value


def _split(values: Sequence[Any]) -> str:
    return " / ".join(shorten(as_text(value), LONGEST_ANSWER_QUOTED) for value in values) + "."
