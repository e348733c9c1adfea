"""What each identity may spend in a day, and how many runs it may have open.

Both are settled when a run is created. Until it ends, a run holds its place and the unspent part of its max_cost_usd,
whether it works, waits or is interrupted. So resuming needs no check, and the run's own budget does the enforcing.
"""

import time
from typing import Any

from roma_engine import RomaError
from roma_engine.storage.database import Transaction
from roma_engine.storage.store import Store
from roma_engine.storage.tables.identities import Spending
from roma_engine.values.spec import Spec
from roma_server.config.settings import Quota, Settings
from roma_server.contract.caller import Caller

DAY_SECONDS = 86_400
MOST_RUNS_NAMED = 10  # In a refusal.
SMALLEST_SHARE = 0.01  # Of the cap. A run that is left less would only end at once on its limit.


class OverQuota(RomaError):
    status = 429


def quota_of(settings: Settings, caller: Caller) -> Quota:
    """The identity's own table over the default one. The operator has no quota."""
    if not caller.name:
        return Quota()
    values: dict[str, Any] = {}
    for name in ("default", caller.name.lower(), caller.name):  # A variable's name is read in lower case.
        if name in settings.quotas:
            values |= settings.quotas[name].model_dump(exclude_unset=True)
    return Quota(**values)


async def admit(store: Store, quota: Quota, caller: Caller, spec: Spec, transaction: Transaction) -> None:
    """Refuse a new run, or lower its max_cost_usd to what is left. This goes in the transaction that stores it."""
    if quota == Quota():
        return
    spending = await store.identities.spending(caller.name, _midnight(), locked_in=transaction)
    if quota.max_concurrent_runs is not None:
        _check_open_runs(caller, spending, quota.max_concurrent_runs)
    cap = quota.daily_cost_usd
    if cap is None:
        return
    left = round(cap - spending.spent - spending.held, 9)  # Rounding drops the error of summing floats.
    if left <= 0 or left < min(spec.limits.max_cost_usd, cap * SMALLEST_SHARE):
        raise _over_daily_cap(caller, spending, cap)
    spec.limits = spec.limits.lowered(max_cost_usd=left)


async def report(store: Store, quota: Quota, caller: Caller) -> dict[str, Any]:
    spending = await store.identities.spending(caller.name, _midnight())
    return {
        **dict(quota),
        "spent_today_usd": round(spending.spent, 6),
        "held_usd": round(spending.held, 6),
        "open_runs": len(spending.open_runs),
    }


def _check_open_runs(caller: Caller, spending: Spending, limit: int) -> None:
    if len(spending.open_runs) < limit:
        return
    remedy = "Ask"
    if spending.open_runs:
        remedy = f"Finish or cancel an open run ({_open_run_ids(spending)}), or ask"
    raise OverQuota(
        f"{caller.name} has reached the limit max_concurrent_runs = {limit}. "
        f"{remedy} the operator to raise it under [quotas]."
    )


def _over_daily_cap(caller: Caller, spending: Spending, cap: float) -> OverQuota:
    facts = f"${spending.spent:.4g} is spent today"
    remedy = "Wait until 00:00 UTC"
    if spending.held:
        facts += f", and open runs may still spend ${spending.held:.4g}"
        remedy = f"Finish or cancel one ({_open_run_ids(spending)}) and give runs a lower max_cost_usd"
    return OverQuota(
        f"{caller.name} has reached the daily spending cap daily_cost_usd = {cap:g}: {facts}. "
        f"{remedy}, or ask the operator to raise it under [quotas]."
    )


def _open_run_ids(spending: Spending) -> str:
    return ", ".join(spending.open_runs[:MOST_RUNS_NAMED])


def _midnight() -> float:
    return time.time() // DAY_SECONDS * DAY_SECONDS
