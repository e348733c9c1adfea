"""Prometheus metrics. They are read from the database, so every server of a team reports the same."""

from collections.abc import Iterable

from roma_engine.storage.database import Database, Row
from roma_engine.storage.records import FINAL

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STATES = ("working", "waiting", "unattended", "interrupted", *FINAL)
_TOTALS = {
    "roma_model_calls": ("model_calls", "Model calls of the stored runs."),
    "roma_unpriced_model_calls": ("unpriced_calls", "Model calls of the stored runs that have no known price."),
    "roma_input_tokens": ("input_tokens", "Input tokens of the stored runs."),
    "roma_output_tokens": ("output_tokens", "Output tokens of the stored runs."),
    "roma_cost_usd": ("cost_usd", "Dollars that the stored runs have spent."),
    "roma_finished_nodes": ("done", "Finished nodes of the stored runs."),
    "roma_work_seconds": ("seconds", "Seconds that the stored runs have worked."),
}


async def exposition(database: Database) -> str:
    """All are gauges, since deleting runs lowers them. Steps are not scanned, so a scrape stays cheap."""
    state = (
        "CASE WHEN status <> 'running' THEN status WHEN idle <> 0 THEN 'waiting'"
        f" WHEN lease_until > {database.now} THEN 'working' ELSE 'unattended' END"
    )
    counts = await database.read(f"SELECT caller, {state}, count(*) FROM runs GROUP BY 1, 2")
    sums = ", ".join(f"sum({column})" for column, _ in _TOTALS.values())
    totals = await database.read(f"SELECT caller, {sums} FROM runs GROUP BY caller ORDER BY caller")
    # A series that is absent at zero would break alerts, so each identity has every state.
    runs = {(row[0], name): 0 for row in totals or [("",)] for name in STATES} | {(c, s): n for c, s, n in counts}
    families = [_gauge("roma_runs", "Stored runs.", ("identity", "state"), ((*key, n) for key, n in runs.items()))]
    for place, (name, (_, meaning)) in enumerate(_TOTALS.items(), 1):
        families.append(_gauge(name, meaning, ("identity",), ((row[0], row[place]) for row in totals)))
    return "".join(families)


def _gauge(name: str, meaning: str, labels: tuple[str, ...], samples: Iterable[Row]) -> str:
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
    for *values, amount in samples:
        pairs = ",".join(f'{label}="{_escaped(value)}"' for label, value in zip(labels, values, strict=True))
        lines.append(f"{name}{{{pairs}}} {float(amount):.15g}")
    return "\n".join(lines) + "\n"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
