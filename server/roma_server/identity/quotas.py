"""What each identity may spend in a day, and how many runs it may have open.

Both are settled when a run is created. Until it ends, a run holds its place and the unspent part of its max_cost_usd,
whether it works, waits or is interrupted. So resuming needs no check, and the run's own budget does the enforcing.
"""

import time
from typing import Any

from roma_engine import RomaError
from roma_engine.storage.database import Transaction
from roma_engine.storage.store import Store
from roma_engine.values.spec import Spec
from roma_server.config.settings import Quota, Settings
from roma_server.contract.caller import Caller

DAY_SECONDS = 86_400
SMALLEST_SHARE = 0.01  # Of the cap. A run that is left less would only end at once on its limit.


class OverQuota(RomaError):
    status = 429


def quota_of(settings: Settings, caller: Caller) -> Quota:
    """The identity's own table over the default one. The operator has no quota."""
    names = ("default", caller.name.lower(), caller.name)  # A variable's name is read in lower case.
    tables = [settings.quotas[name] for name in names if caller.name and name in settings.quotas]
    return Quota(**{key: value for table in tables for key, value in table.model_dump(exclude_unset=True).items()})


async def admit(store: Store, quota: Quota, caller: Caller, spec: Spec, transaction: Transaction) -> None:
    """Refuse a new run, or lower its max_cost_usd to what is left. This goes in the transaction that stores it."""
    if quota == Quota():
        return
    standing = await store.identities.spending(caller.name, _midnight(), locked_in=transaction)
    runs = ", ".join(standing.open_runs[:10])
    if quota.max_concurrent_runs is not None and len(standing.open_runs) >= quota.max_concurrent_runs:
        raise OverQuota(
            f"{caller.name} has reached the limit max_concurrent_runs = {quota.max_concurrent_runs}. "
            + (f"Finish or cancel an open run ({runs}), or ask" if runs else "Ask")
            + " the operator to raise it under [quotas]."
        )
    if (cap := quota.daily_cost_usd) is None:
        return
    left = round(cap - standing.spent - standing.held, 9)
    if left <= 0 or left < min(spec.limits.max_cost_usd, cap * SMALLEST_SHARE):
        remedy = (
            f", and open runs may still spend ${standing.held:.4g}. Finish or cancel one ({runs}) and give runs a "
            "lower max_cost_usd"
            if standing.held
            else ". Wait until 00:00 UTC"
        )
        raise OverQuota(
            f"{caller.name} has reached the daily spending cap daily_cost_usd = {cap:g}: ${standing.spent:.4g} is "
            f"spent today{remedy}, or ask the operator to raise it under [quotas]."
        )
    spec.limits = spec.limits.lowered(max_cost_usd=left)


async def report(store: Store, quota: Quota, caller: Caller) -> dict[str, Any]:
    standing = await store.identities.spending(caller.name, _midnight())
    amounts = {"spent_today_usd": round(standing.spent, 6), "held_usd": round(standing.held, 6)}
    return dict(quota) | amounts | {"open_runs": len(standing.open_runs)}


def _midnight() -> float:
    return time.time() // DAY_SECONDS * DAY_SECONDS
