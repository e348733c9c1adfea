"""The pool of connections to PostgreSQL: under load, after errors, and while the server is down."""

import anyio
import pytest

from roma_engine.errors import StoreError
from roma_engine.storage.database import Disconnected
from roma_server.wiring.storage import open_server
from tests.team import PASSWORD, postgres_server

postgres_module = pytest.importorskip("roma_engine.storage.databases.postgres")


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


async def test_many_tasks_share_a_few_connections_and_a_wait_is_no_outage(postgres):
    backends = []

    async def read(database):
        [(backend, _)] = await database.read("SELECT pg_backend_pid(), pg_sleep(0.05)")
        backends.append(backend)

    async with open_server(postgres.new_database()) as database, anyio.create_task_group() as tasks:
        for _ in range(60):
            tasks.start_soon(read, database)
    assert len(backends) == 60
    assert 1 < len(set(backends)) <= postgres_module.MOST_CONNECTIONS
    assert database.last_outage < 0


async def test_errors_and_cancellations_lose_no_connection(postgres):
    async with open_server(postgres.new_database()) as database:
        for _ in range(2 * postgres_module.MOST_CONNECTIONS):
            with pytest.raises(StoreError, match="absent"):
                async with database.transaction() as transaction:
                    await transaction.execute("INSERT INTO specs VALUES ('r1', '{}')")
                    await transaction.execute("SELECT * FROM absent")
            with anyio.move_on_after(0.001):
                await database.read("SELECT pg_sleep(0.01)")
        assert await database.read("SELECT * FROM specs") == []


async def test_a_long_outage_is_reported_with_its_cause_and_then_forgotten(postgres, monkeypatch, caplog):
    async with open_server(postgres.new_database()) as database:
        postgres.stop()
        try:
            with monkeypatch.context() as patch, pytest.raises(Disconnected, match="refused") as raised:
                patch.setattr(postgres_module, "OUTAGE_SECONDS", 1)
                await database.read("SELECT 1")
        finally:
            postgres.start()
        assert await database.read("SELECT 1") == [(1,)]
    assert database.last_outage > 0
    assert PASSWORD not in str(raised.value)
    assert caplog.text == ""
