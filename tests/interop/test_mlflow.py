"""A run's tree arrives in a real MLflow server."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from tests.harness import inside
from tests.outside import program
from tests.provider import splitting

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


@pytest.fixture
def mlflow(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [program("mlflow"), "server", "--port", str(port), "--workers", "1"]
    command += ["--host", "127.0.0.1", "--backend-store-uri", "sqlite:///mlflow.db"]
    with (
        subprocess.Popen(command, cwd=tmp_path, env=os.environ | OFFLINE, start_new_session=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            while True:
                assert process.poll() is None
                with suppress(httpx.TransportError):
                    client.get("/api/2.0/mlflow/experiments/get", params={"experiment_id": "0"}).raise_for_status()
                    break
                time.sleep(0.2)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.timeout(400)
async def test_the_tree_arrives_with_types_tokens_and_text(mlflow, home, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(mlflow.base_url))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-mlflow-experiment-id=0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "60")
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    monkeypatch.setattr("roma_server.telemetry.span_export.FLUSH_SECONDS", 60)
    sum_up = {"id": "sum", "executors": ["calculator__evaluate"], "arguments": {"expression": "6*7"}}
    async with inside(splitting("job", "think", sum_up)) as host:
        result = await host.solve(goal="job")

    where = {"locations": [{"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}]}
    [info] = mlflow.post("/api/3.0/mlflow/traces/search", json=where).json()["traces"]
    assert info["state"] == "OK"
    assert "job" in info["request_preview"] and "result of job" in info["response_preview"]
    tokens = json.loads(info["trace_metadata"]["mlflow.trace.tokenUsage"])
    assert tokens["input_tokens"] == result["usage"]["input_tokens"]

    spans = mlflow.get("/api/3.0/mlflow/traces/get", params={"trace_id": info["trace_id"]}).json()["trace"]["spans"]
    names = {span["span_id"]: span["name"] for span in spans}
    tree = {
        (names.get(span.get("parent_span_id")), span["name"], attribute["value"]["string_value"])
        for span in spans
        for attribute in span["attributes"]
        if attribute["key"] == "mlflow.spanType"
    }
    assert tree >= {
        (None, "invoke_agent node 0", "AGENT"),
        ("invoke_agent node 0", "invoke_agent node 0.1", "AGENT"),
        ("invoke_agent node 0.1", "chat scripted", "CHAT_MODEL"),
        ("invoke_agent node 0.2", "execute_tool calculator__evaluate", "TOOL"),
    }
