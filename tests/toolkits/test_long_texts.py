"""Texts that are too long for a prompt: secrets are masked before the cut, and code can read the whole."""

import json
import re

from roma_engine import Traits
from roma_engine.models.faults import classify
from roma_engine.text.strings import scrub
from tests.harness import inside
from tests.toolkits.http.standin import ports, server  # noqa: F401
from tests.toolkits.scripted.support import direct, legacy, set_up

KEY = "made-up-Zq81LmN0pRt5Vw3XyB7cDe9FgH2jK4sU6aT0oI1E"


async def test_no_part_of_a_secret_survives_a_page_or_a_snippet(home, server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MY_API_KEY", KEY)
    keys = KEY * 2000
    server.on("/page", (200, f"<html><title>{KEY * 9}</title><p>{keys}</p></html>", {"Content-Type": "text/html"}))
    server.on("/search", {"results": [{"title": keys, "url": "https://a.example", "content": keys}], "answers": [keys]})
    home.mkdir(exist_ok=True)
    (home / "roma.toml").write_text(f'[tools.web]\nallow_private = true\nsearxng_url = "{server.url}"')
    calls = [direct("a", "web__fetch", url=f"{server.url}/page"), direct("b", "web__search", query="keys")]
    async with inside() as host:
        run = await host.solve(goal="G", subtasks=calls)
        traces = [await host.get_trace(run_id=run["run_id"], node_id=node) for node in ("0.1", "0.2")]
    assert all("[secret]" in trace["result"] for trace in traces)
    assert "made-up" not in json.dumps([run, traces])


def test_a_models_error_is_not_cut_inside_a_key():
    for padding in range(0, len(KEY), 7):
        error = ValueError("x" * padding + f" {KEY}" * 100)
        assert "made" not in scrub(classify(error).message, [KEY])


async def test_code_opens_a_result_that_was_cut(home):
    set_up(home, '[servers.it]\napproval = "never"', it=legacy())
    settings = home / "roma.toml"
    settings.write_text(settings.read_text().replace("toolkits = []", 'toolkits = ["code"]'))

    def script(call):
        if call.role != "executor":
            return None
        if not call.tool_outputs:
            return {"tool": "it__echo", "arguments": {"text": "word " * 5000}}
        if len(call.tool_outputs) == 1:
            name = re.search(r'The whole is "(.+?)"', call.tool_outputs[0])[1]
            return {"tool": "code__run", "arguments": {"code": f"len(open({name!r}).read().split())"}}
        return call.tool_outputs[-1]

    task = {"id": "a", "goal": "Count", "atomic": True, "executors": ["it", "code"]}
    async with inside(script, traits=Traits(native_tools=False)) as host:
        run = await host.solve(goal="G", subtasks=[task])
        trace = await host.get_trace(run_id=run["run_id"], node_id="0.1")
    assert trace["result"] == "5000"
