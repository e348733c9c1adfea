"""The official client of the Tasks extension, which checks each message against the extension's schema."""

import json
import subprocess
import sys
from pathlib import Path

from tests.harness import http_server
from tests.outside import program


def test_the_official_client_follows_a_task_to_its_result(home):
    node, script = program("node-with-tasks"), Path(__file__).with_name("tasks_host.mjs").read_text()
    model = json.dumps([sys.executable, "-c", 'print(\'{"atomic": true, "ok": true}\')'])
    (home / "roma.toml").write_text(f"[models.default]\ncommand = {model}\n")
    with http_server(home) as server:
        done = subprocess.run([node, f"{server.url}/mcp"], input=script, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["methods"][0], seen["methods"][-1]) == ("tools/call", "tasks/get")
    assert seen["result"]["structuredContent"]["status"] == "completed"
