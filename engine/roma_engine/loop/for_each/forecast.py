"""What a for_each will cost: roughly before it starts, and closely once a sample is done."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from roma_engine.errors import Failure
from roma_engine.history import reuse
from roma_engine.loop.for_each.items import Template, subtask_id
from roma_engine.loop.node import Judgement, Node, Retry, earlier_results
from roma_engine.models.protocol import CHARACTERS_A_TOKEN
from roma_engine.roles import items as item_prompts
from roma_engine.runtime.limits.budget import WORKING_SHARE
from roma_engine.runtime.run import Place
from roma_engine.storage.records import USAGE
from roma_engine.values.tables import markdown
from roma_engine.values.tasks import Approval, Item, Result, Subtask, Usage

TOKENS_A_FIELD = 10
TOKENS_OF_FREE_TEXT = 150
CLOSING_INPUT_TOKENS = 1000  # An aggregator or verifier is shown a table's description, and not its rows.
CLOSING_OUTPUT_TOKENS = 200
HEADROOM = 1.2  # A suggested limit is this much above the forecast.
MOST_ROWS_SHOWN = 50


@dataclass(frozen=True)
class Forecast:
    calls: float
    input_tokens: float
    output_tokens: float

    @property
    def tokens(self) -> int:
        return round(self.input_tokens + self.output_tokens)


async def confirm_if_over_budget(node: Node, items: Sequence[Item]) -> None:
    """Before any item is paid for, ask a person if they would not all fit."""
    at = node.at("plan/budget")
    forecast = await _rough(node, _not_reusable(node, items))
    cost = await _price(node, forecast)
    warning = await _warning(node, forecast.tokens, cost)
    if not warning and not at.is_known:
        return
    note = f"{len(items):,} items are to be done. {warning} Approve to do as many as fit, or reject to do none."
    estimate = _estimate(forecast.calls, forecast.tokens, cost, len(items), "Rough: from the items' sizes alone.")
    approval = Approval(kind="plan", goal=node.task.goal, note=note, estimate=estimate, rows=[])
    decision = await at.ask(approval)
    if decision.decision == "reject":
        raise Failure("rejected", f"A person stopped the items before they began. {warning}")
    node.plan_feedback = decision.feedback


async def review_sample(node: Node, result: Result) -> Judgement:
    """Show the sample's rows with a forecast for all. The person then has the rest done, or the sample again."""
    items = node.items or []
    at = node.at("sample")
    approval = Approval(kind="plan", goal=node.task.goal)
    if not at.is_done:
        approval = await _sample_approval(node, items, result)
    decision = await at.ask(approval)
    if decision.decision == "reject":
        return Judgement(node.task.failure("rejected", f"A person rejected the sample. {decision.feedback}".strip()))
    node.steer(decision.feedback)
    if decision.decision == "revise":
        return Judgement(result, Retry("person", result, f"A person asks for a change: {decision.feedback}"))
    node.is_sampled = True
    if len(node.findings) >= len(items):
        return Judgement(result)
    return Judgement(result, Retry("sample", result, ""))


async def _sample_approval(node: Node, items: Sequence[Item], result: Result) -> Approval:
    template = node.task.subtask
    by_id = {subtask_id(template, index): item for index, item in enumerate(items)}
    sampled = [item for key, item in by_id.items() if key in node.findings]
    rest = [item for key, item in by_id.items() if key not in node.findings]

    spent = await _usage_of_items(node)
    forecast = _calibrated(await _rough(node, rest), await _rough(node, sampled), spent)
    cost = await _cost_like(node, forecast, spent)
    warning = await _warning(node, forecast.tokens, cost)

    closing = _closing_calls(node)
    so_far = (await node.run.store.run(node.run.id)).usage
    closing_cost = await _price(node, closing) or 0.0
    estimate = _estimate(
        calls=so_far.model_calls + forecast.calls + closing.calls,
        tokens=so_far.tokens + forecast.tokens + closing.tokens,
        cost=None if cost is None else so_far.cost_usd + cost + closing_cost,
        items=len(items),
        note="For the run with all of these items, projected from the sample. Other subtasks and repairs add to it.",
    )

    rows = _sample_rows(node, by_id, result)[:MOST_ROWS_SHOWN]
    lead = f"A sample of {len(sampled):,} of {len(items):,} items is done."
    choice = "Approve to do the rest, or revise to do the sample again with feedback."
    note = " ".join(filter(None, [lead, choice, warning])) + f"\n\n{markdown(rows)}"
    return Approval(kind="plan", goal=node.task.goal, note=note, estimate=estimate, rows=rows)


def _sample_rows(node: Node, by_id: dict[str, Item], result: Result) -> list[Any]:
    if node.task.subtask.output_schema is not None and isinstance(result.data, list):
        return [row for row in result.data if isinstance(row, dict) and row["node_id"]]
    rows = []
    for key, found in node.findings.items():
        text = found.result.gaps[0].reason if found.result.failed else found.result.text
        name = by_id[key].name if key in by_id else key
        rows.append({"item": name, "node_id": found.node_id, "status": found.result.status, "result": text})
    return rows


async def _rough(node: Node, items: Sequence[Item]) -> Forecast:
    """From sizes alone, supposing that each call needs one turn."""
    subtask = node.task.subtask
    items = [item for item in items if not item.error]
    if not subtask.uses_model or not items:
        return Forecast(0, 0, 0)
    at = Place(node.run, Template(node.task).base)
    room = await item_prompts.room_for_items(at)
    sizes = [item_prompts.size_of(item) for item in items]
    calls = _count_calls(sizes, subtask.batch, room)
    characters = sum(sizes) + calls * item_prompts.fixed_size(at)
    votes = subtask.votes
    return Forecast(calls * votes, votes * characters / CHARACTERS_A_TOKEN, votes * len(items) * _reply_tokens(subtask))


def _count_calls(sizes: Sequence[int], batch: int, room: int) -> int:
    calls = 0
    for start in range(0, len(sizes), batch):
        left = 0
        for size in sizes[start : start + batch]:
            if size > room:
                calls += math.ceil(size / room) + 1  # Its parts, and putting them together.
            elif size > left:
                calls += 1
                left = room - size
            else:
                left -= size
    return calls


def _reply_tokens(subtask: Subtask) -> int:
    if subtask.output_schema is None:
        return TOKENS_OF_FREE_TEXT
    return TOKENS_A_FIELD * max(len(subtask.output_schema.get("properties", ())), 1)


def _calibrated(rest: Forecast, sample: Forecast, spent: Usage) -> Forecast:
    """The rough forecast for the rest, corrected by how far the one for the sample was off."""
    if not sample.calls or not spent.model_calls:
        return rest
    return Forecast(
        rest.calls * spent.model_calls / sample.calls,
        rest.input_tokens * spent.input_tokens / sample.input_tokens,
        rest.output_tokens * spent.output_tokens / sample.output_tokens,
    )


def _closing_calls(node: Node) -> Forecast:
    spec = node.run.spec
    calls = 0
    if spec.subtasks is None or spec.combine == "synthesize":
        calls += 1
    if spec.verifies(0) and spec.combine != "count":
        calls += 1
    return Forecast(calls, calls * CLOSING_INPUT_TOKENS, calls * CLOSING_OUTPUT_TOKENS)


async def _usage_of_items(node: Node) -> Usage:
    """What the latest sample cost, with all that is below its items."""
    item_ids = {found.node_id for found in node.findings.values()}
    depth = node.task.id.count(".") + 2
    usage = Usage()
    for node_id, totals in (await node.run.store.node_totals(node.run.id, ())).items():
        if ".".join(node_id.split(".")[:depth]) in item_ids:
            usage.add(Usage.model_validate(dict(zip(USAGE, totals.usage, strict=True))))
    return usage


def _not_reusable(node: Node, items: Sequence[Item]) -> Sequence[Item]:
    earlier = node.run.cached(earlier_results)
    if not earlier:
        return items
    if node.feed_in:
        return []  # Which of them have changed is not known yet.
    template = Template(node.task)
    tasks = (template.item_task("", index, item)[0] for index, item in enumerate(items))
    return [item for item, task in zip(items, tasks, strict=True) if reuse.fingerprint(task) not in earlier]


async def _price(node: Node, forecast: Forecast) -> float | None:
    traits = await node.run.model(node.task.subtask.kind, "executor").traits()
    if traits.input_price is None or traits.output_price is None:
        return None
    return forecast.input_tokens * traits.input_price + forecast.output_tokens * traits.output_price


async def _cost_like(node: Node, forecast: Forecast, spent: Usage) -> float | None:
    """Listed prices are the most that a token can cost, so the sample's real bill scales them."""
    if spent.unpriced_calls:
        return None
    listed = await _price(node, forecast)
    listed_for_sample = await _price(node, Forecast(0, spent.input_tokens, spent.output_tokens))
    if listed is not None and listed_for_sample:
        return listed * spent.cost_usd / listed_for_sample
    return spent.cost_usd * forecast.tokens / spent.tokens if spent.tokens else listed


async def _warning(node: Node, tokens: int, cost: float | None) -> str:
    """Which limit the items would pass, and what would let them finish. Nothing if they fit."""
    limits = node.run.limits
    used = await node.run.budget.used()
    sentences = []
    if cost and used.cost + cost > limits.max_cost_usd * WORKING_SHARE:
        enough = _with_headroom(used.cost + cost)
        is_callers = node.run.spec.asked_cost_usd == limits.max_cost_usd
        where = "give rerun" if is_callers else "set under [limits] in roma.toml"
        sentences.append(
            f"They are projected to cost ${cost:.4g}, for which max_cost_usd = {limits.max_cost_usd:g} leaves no room. "
            f"To finish them all, {where} max_cost_usd = {enough:g}, and rerun this run."
        )
    if used.tokens + tokens > limits.max_tokens * WORKING_SHARE:
        enough = _with_headroom(used.tokens + tokens)
        sentences.append(
            f"They are projected to take {tokens:,} tokens, for which max_tokens = {limits.max_tokens:,} leaves no "
            f"room. To finish them all, set under [limits] in roma.toml max_tokens = {enough:.0f}, and rerun this run."
        )
    return " ".join(sentences)


def _with_headroom(amount: float) -> float:
    """A limit whose working share holds the amount, to two significant digits."""
    return float(f"{amount * HEADROOM / WORKING_SHARE:.2g}")


def _estimate(calls: float, tokens: int, cost: float | None, items: int, note: str) -> dict[str, Any]:
    cost_usd = None if cost is None else round(cost, 6)
    return {"model_calls": round(calls), "cost_usd": cost_usd, "tokens": tokens, "items": items, "note": note}
