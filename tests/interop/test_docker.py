"""The Dockerfile and compose.yaml, as far as they can be tried with no container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.harness import connect, http_server
from tests.outside import program
from tests.provider import splitting
from tests.team import PASSWORD, postgres_server, query, s3_server, workers

ROOT = Path(__file__).parents[2]
DOCKERFILE = [line.split(" ", 1) for line in (ROOT / "Dockerfile").read_text().splitlines() if line]
SECRETS = {"POSTGRES_PASSWORD": PASSWORD, "S3_PASSWORD": "s3-password", "ROMA_TOKEN": "a-token-for-the-test"}
pytestmark = pytest.mark.timeout(600)  # With a cold cache, every dependency is downloaded.


def compose_config(folder, variables):
    shutil.copy(ROOT / "compose.yaml", folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    command = [program("docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True, timeout=60)


def build(context, target):
    """Follow the build stage in a folder that holds only what it copies. This machine's uv stands in for its own."""
    allowed = (ROOT / ".dockerignore").read_text().split()
    program("uv")
    for instruction, rest in DOCKERFILE:
        if instruction == "COPY" and not rest.startswith("--from"):
            for name in rest.split()[:-1]:
                assert f"!{name}" in allowed
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
        elif instruction == "RUN" and rest.startswith("uv "):
            variables = os.environ | {"UV_PYTHON": sys.executable}
            subprocess.run(rest.replace("/opt/roma", str(target)), shell=True, cwd=context, env=variables, check=True)
    shutil.rmtree(context)


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_password(tmp_path, missing):
    refused = compose_config(tmp_path, {name: value for name, value in SECRETS.items() if name != missing})
    assert refused.returncode
    assert f"Set {missing} in .env" in refused.stderr


def test_the_image_is_not_root_and_no_port_faces_the_network(tmp_path):
    assert [rest for instruction, rest in DOCKERFILE if instruction == "USER"] == ["10001"]
    services = json.loads(compose_config(tmp_path, SECRETS).stdout)["services"]
    assert services.keys() == {"server", "worker", "postgres", "s3", "bucket", "mlflow"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}


async def test_what_the_dockerfile_installs_solves_a_goal_on_composes_settings(tmp_path, monkeypatch):
    services = json.loads(compose_config(tmp_path, SECRETS).stdout)["services"]
    (tmp_path / "src").mkdir()
    build(tmp_path / "src", image := tmp_path / "image")
    for module in ("harness", "team"):
        monkeypatch.setattr(f"tests.{module}.COMMAND", [str(image / "bin" / "roma-mcp")])
    with postgres_server() as postgres, s3_server() as s3:
        for _ in range(2):  # It runs again at each start.
            await anyio.run_process([image / "bin" / "python", *services["bucket"]["entrypoint"][1:]])
        # The services' names become loopback addresses, and MLflow, which has a test of its own, is left out.
        variables = {k: v for k, v in services["server"]["environment"].items() if not k.startswith(("AWS_", "OTEL_"))}
        url = postgres.new_database()
        variables["ROMA_DATABASE_URL"] = re.sub(r":[^:]*@", "@", url)
        with workers(tmp_path / "worker", **variables), http_server(tmp_path / "server", **variables) as server:
            probe = services["server"]["healthcheck"]["test"][-1].replace("http://127.0.0.1:8765", server.url)
            await anyio.run_process([sys.executable, "-c", probe])
            headers = {"Authorization": f"Bearer {SECRETS['ROMA_TOKEN']}"}
            async with (
                httpx2.AsyncClient(headers=headers, timeout=100, trust_env=False) as client,
                connect(streamable_http_client(f"{server.url}/mcp", http_client=client)) as host,
            ):
                result = await host.play(await host.solve(goal="root"), splitting("root", "a", "b"))
        assert (result["status"], result["answer"]) == ("completed", "result of root")
        assert query(url, "SELECT status FROM roma.runs") == [("completed",)]
        assert s3.client.list_objects_v2(Bucket="roma")["KeyCount"] == 1
