"""Prometheus metrics. They are read from the database, so every server of a team reports the same."""

from operator import attrgetter

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Gauge, generate_latest

from roma_engine.storage.records import FINAL
from roma_engine.storage.store import Store

MEDIA_TYPE = CONTENT_TYPE_PLAIN_0_0_4
STATES = ("working", "waiting", "unattended", "interrupted", *FINAL)
_TOTALS = {
    "roma_model_calls": ("usage.model_calls", "Model calls of the stored runs."),
    "roma_unpriced_model_calls": ("usage.unpriced_calls", "Model calls of the stored runs that have no known price."),
    "roma_input_tokens": ("usage.input_tokens", "Input tokens of the stored runs."),
    "roma_output_tokens": ("usage.output_tokens", "Output tokens of the stored runs."),
    "roma_cost_usd": ("usage.cost_usd", "Dollars that the stored runs have spent."),
    "roma_finished_nodes": ("finished_nodes", "Finished nodes of the stored runs."),
    "roma_work_seconds": ("seconds", "Seconds that the stored runs have worked."),
}
"""For each metric, its field in a caller's totals, and its meaning."""


async def exposition(store: Store) -> bytes:
    """All are gauges, since deleting runs lowers them."""
    totals = await store.totals_by_caller()
    registry = CollectorRegistry()

    runs = Gauge("roma_runs", "Stored runs.", ["identity", "state"], registry=registry)
    # A series that is absent at zero would break alerts, so each identity has every state.
    counts_by_caller = {caller: total.runs for caller, total in totals.items()} or {"": {}}
    for caller, counts in counts_by_caller.items():
        for state in STATES:
            runs.labels(caller, state).set(counts.get(state, 0))

    for name, (field, meaning) in _TOTALS.items():
        gauge = Gauge(name, meaning, ["identity"], registry=registry)
        for caller, total in totals.items():
            gauge.labels(caller).set(attrgetter(field)(total))
    return generate_latest(registry)
