"""The official conformance suite against the real server.

Its other scenarios call fixtures of their own, such as a tool named test_sampling, or need logging or completion,
which this server does not offer.
"""

import json
import subprocess

import pytest

from tests.harness import http_server
from tests.outside import program

BOTH = ["tools-list", "resources-list", "prompts-list", "server-sse-multiple-streams", "dns-rebinding-protection"]
SCENARIOS = {
    "2025-11-25": [*BOTH, "server-initialize", "server-session-lifecycle", "ping"],
    "2026-07-28": [*BOTH, "server-stateless", "caching", "http-header-validation", "sep-2164-resource-not-found"],
}
# These two checks of server-stateless call a fixture tool.
NEED_A_FIXTURE = {"sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """One run of the whole suite for each era, which is quicker than a run for each scenario."""
    suite, folder = program("mcp-conformance"), tmp_path_factory.mktemp("reports")
    with http_server(tmp_path_factory.mktemp("home")) as server:
        for version in SCENARIOS:
            options = ["--url", f"{server.url}/mcp", "--spec-version", version, "--output-dir", folder / version]
            subprocess.run([suite, "server", "--suite", "all", *options], timeout=150, check=False)
    return folder


@pytest.mark.parametrize(("version", "scenario"), [(v, name) for v, names in SCENARIOS.items() for name in names])
def test_a_scenario_passes(reports, version, scenario):
    [report] = (reports / version).glob(f"server-{scenario}-2*/checks.json")
    checks = json.loads(report.read_text())
    assert any(check["status"] == "SUCCESS" for check in checks)
    assert [check for check in checks if check["status"] == "FAILURE" and check["id"] not in NEED_A_FIXTURE] == []
