"""What is held for nested agents, in a cluster's budget on a real PostgreSQL."""

from types import SimpleNamespace

import anyio
import pytest

from roma_engine import Failure, Limits
from roma_engine.runtime.limits.budget import Amount, Claim
from roma_server.cluster import tables
from roma_server.cluster.budget import SharedBudget
from tests.harness import inside
from tests.team import postgres_server


async def test_a_share_is_held_for_every_worker_until_it_is_given_back(home):
    with postgres_server() as postgres:
        home.mkdir(exist_ok=True)
        (home / "roma.toml").write_text(f'database_url = "{postgres.new_database()}"')
        async with inside() as host:
            store = host.runs.store
            await store.database.prepare("claims", tables.TABLES)
            run = SimpleNamespace(id=(await host.solve(goal="G"))["run_id"], token=1)
            limits = Limits(max_tokens=10_000, max_cost_usd=1)
            first, second = (SharedBudget(store, run, limits, worker) for worker in "ab")

            assert await first.allot("one", 2) == (4250, 0.425)
            assert await second.allot("two", 2) == (4250, 0.425)
            await tables.drop_claims(store.database, run)
            assert await second.used() == (8500, 0.85)

            await first.hold("one", Amount(4250, 0.425), is_working=False)
            await second.hold("two", Amount(4250, 0.425), is_working=False)
            with pytest.raises(Failure, match="max_tokens"), anyio.fail_after(30):
                async with second.reserve(Claim(1000, 1000)):
                    pass

            await first.hold("one", Amount(0, 0), is_working=False)
            assert await second.allot_rest("two", 1) == (8500, 0.85)
