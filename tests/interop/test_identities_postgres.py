"""The tests of tokens, quotas and metrics that depend on their SQL, again on a real PostgreSQL."""

import pytest

from tests.server.identity import test_identities, test_quotas
from tests.server.telemetry import test_metrics
from tests.team import postgres_server


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.mark.parametrize(
    "test",
    [
        test_identities.test_revoking_the_last_token_leaves_the_server_closed_even_after_a_restart,
        test_identities.test_a_name_keeps_its_runs_when_its_token_is_replaced,
        test_quotas.test_simultaneous_requests_to_two_servers_meet_both_limits_exactly,
        test_quotas.test_an_oauth_user_is_limited_from_the_first_request,
        test_quotas.test_a_repeated_request_is_never_refused,
        test_quotas.test_an_open_run_holds_what_it_has_not_spent_and_frees_it_when_it_ends,
        test_metrics.test_metrics_count_what_is_stored_so_every_server_reports_the_same,
    ],
)
async def test_on_postgres(test, postgres, home, monkeypatch):
    monkeypatch.setenv("ROMA_DATABASE_URL", postgres.new_database())
    await test(home)
    assert not (home / "roma.db").exists()
