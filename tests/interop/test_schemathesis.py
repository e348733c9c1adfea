"""Generated requests, valid and not, against the real server's own OpenAPI document."""

import subprocess
import sys

import httpx

from tests.harness import http_server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_schemathesis_finds_no_server_error_and_no_undocumented_reply(home, tmp_path):
    (home / "roma.toml").write_text("toolkits = []")
    with http_server(home) as server, httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        plan = {"goal": "job", "subtasks": [{"id": "a", "goal": "a"}], "review": ["plan"]}
        waiting, ended, spare = (http.post("/api/v1/runs", json=plan).json()["run_id"] for _ in range(3))
        http.post(f"/api/v1/runs/{ended}/cancel", json={})
        # Real ids take requests past the 404. The events of a run that has not ended would never end.
        (tmp_path / "schemathesis.toml").write_text(
            f'[parameters]\n"path.run_id" = "{waiting}"\n'
            f'[[operations]]\ninclude-operation-id = ["follow", "cancel"]\nparameters = {{ "path.run_id" = "{ended}" }}'
            f'\n[[operations]]\ninclude-operation-id = ["delete_run"]\nparameters = {{ "path.run_id" = "{spare}" }}'
        )
        options = f"--checks {CHECKS} --phases coverage,fuzzing --max-examples 25 --seed 1 --request-timeout 60"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options.split()]
        done = subprocess.run(
            [*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        operations = sum(map(len, http.get("/openapi.json").json()["paths"].values()))
        assert f"Tested: {operations}" in done.stdout, done.stdout
