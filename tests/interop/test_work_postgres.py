"""Workers' claims in PostgreSQL, whose transactions run side by side."""

import anyio

from tests.harness import inside
from tests.team import postgres_server
from tests.workers import Worker


async def test_workers_of_two_servers_answer_each_request_once(home, monkeypatch):
    subtasks = [{"id": str(number), "goal": f"part {number}", "atomic": True} for number in range(12)]
    with postgres_server() as postgres:
        monkeypatch.setenv("ROMA_DATABASE_URL", postgres.new_database())
        async with inside() as first, inside() as second:
            run_id = (await first.solve(goal="root", subtasks=subtasks, combine="concat", delegate=True))["run_id"]
            workers = [Worker(host, run_id) for host in (first, second) * 2]
            async with anyio.create_task_group() as tasks:
                for worker in workers:
                    tasks.start_soon(worker.until_told_to_stop)
            assert (await second.solve(run_id=run_id))["status"] == "completed"
    ids = [request["id"] for worker in workers for result in worker.results for request in result["requests"]]
    assert len(ids) == len(set(ids)) == 13
