import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anyio
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from roma_engine import Reply
from roma_engine.errors import Failure
from roma_engine.models.protocol import Call
from tests.harness import cli, inside
from tests.provider import splitting

TRACE, PARENT = "ab" * 16, "cd" * 8
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LEAF = """
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("leaf")
@server.tool()
def parent(context: Context) -> str:
    return context.request_context.meta["traceparent"]
server.run()
"""


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((self.headers, body))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resource = values(group.resource.attributes)
            self.server.spans += [plain(span) for scope in group.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def values(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


def plain(span):
    return SimpleNamespace(
        name=span.name,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        error=span.status.message,
        attributes=values(span.attributes),
    )


@pytest.fixture
def collector(home, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans, server.received = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def edges(spans):
    """Each span's name with its parent's. It also checks that the spans are one whole tree."""
    by_id = {span.id: span for span in spans}
    assert len(by_id) == len(spans) and len({span.trace for span in spans}) == 1
    assert [span.name for span in spans if span.parent not in by_id] == ["invoke_agent node 0"]
    assert all(by_id[span.parent].start <= span.start <= span.end for span in spans if span.parent in by_id)
    return {
        (by_id[span.parent].name.removeprefix("invoke_agent "), span.name) for span in spans if span.parent in by_id
    }


def named(spans, name):
    return next(span for span in spans if span.name == name)


def working(call):
    if call.task == "PRIVATE bad":
        raise Failure("provider", "PRIVATE refusal")
    if call.task == "PRIVATE sum" and not call.tool_outputs:
        return Reply(
            calls=[Call(id="c", name="code__run", arguments={"code": "await calculator__evaluate(expression='6*7')"})]
        )
    return None


SCRIPT = splitting("PRIVATE job", {"id": "PRIVATE sum", "kind": "code"}, "PRIVATE bad", then=working)


async def test_a_run_arrives_as_one_tree_without_its_text(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    async with inside(SCRIPT) as host:
        result = await host.solve(goal="PRIVATE job")
    assert edges(spans := collector.spans) >= {
        ("node 0", "chat scripted"),
        ("node 0", "invoke_agent node 0.1"),
        ("node 0.1", "execute_tool code__run"),
        ("execute_tool code__run", "execute_tool calculator__evaluate"),
        ("node 0.2", "chat scripted"),
    }
    assert named(spans, "invoke_agent node 0").parent == ""
    assert {span.attributes["gen_ai.conversation.id"] for span in spans} == {result["run_id"]}
    assert sum(s.attributes.get("gen_ai.usage.input_tokens", 0) for s in spans) == result["usage"]["input_tokens"] > 0
    assert {(s.attributes["roma.node.id"], s.error) for s in spans if s.error} == {("0.2", "provider")}
    assert all(b"PRIVATE" not in body and headers["x-team"] == "blue" for headers, body in collector.received)
    assert collector.resource["service.name"] == "roma-mcp"


async def test_text_is_sent_on_request(collector, monkeypatch):
    monkeypatch.setenv(CAPTURE, "true")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "research")
    async with inside(SCRIPT) as host:
        await host.solve(goal="PRIVATE job")
    spans = collector.spans
    root = named(spans, "invoke_agent node 0").attributes
    assert json.loads(root["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "PRIVATE job"}]}
    ]
    assert "result of PRIVATE job" in root["gen_ai.output.messages"]
    assert "<task>PRIVATE job</task>" in named(spans, "chat scripted").attributes["gen_ai.input.messages"]
    assert any('"tool_call"' in span.attributes.get("gen_ai.output.messages", "") for span in spans)
    assert "42" in named(spans, "execute_tool calculator__evaluate").attributes["gen_ai.tool.call.result"]
    assert named(spans, "invoke_agent node 0.2").error == "PRIVATE refusal"
    assert collector.resource["service.name"] == "research"


async def test_answers_of_hosts_and_people_join_the_tree_across_a_restart(collector):
    script = splitting("job", "a", "b")
    async with inside() as host:
        run_id = (await host.play(await host.plan(goal="job"), script))["run_id"]
    async with inside() as host:
        result = await host.play(await host.approve(run_id=run_id), script)
    assert edges(collector.spans) >= {("node 0", "approval"), ("node 0", "chat host"), ("node 0.2", "chat host")}
    assert sum(span.name == "chat host" for span in collector.spans) == result["usage"]["model_calls"]
    assert named(collector.spans, "approval").attributes["roma.approval.decision"] == "approve"


async def test_the_callers_trace_goes_on_to_a_leaf_server(collector, home):
    (home / "roma.toml").write_text('[servers.leaf]\napproval = "never"\n')
    (home / "mcp.json").write_text(
        json.dumps({"mcpServers": {"leaf": {"command": sys.executable, "args": ["-c", LEAF]}}})
    )
    subtask = {"id": "a", "goal": "ask", "executors": ["leaf__parent"], "arguments": {}}
    async with inside(lambda call: None) as host:
        arguments, meta = {"goal": "job", "subtasks": [subtask]}, {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        result = (await host.client.call_tool("solve", arguments, meta=meta)).structured_content
        heard = (await host.get_trace(run_id=result["run_id"], node_id="0.1"))["result"]
    root = named(collector.spans, "invoke_agent node 0")
    assert (root.trace, root.parent) == (TRACE, PARENT)
    assert f"00-{TRACE}-{named(collector.spans, 'execute_tool leaf__parent').id}-01" in heard


async def test_a_cancelled_run_still_has_a_whole_tree(collector):
    async with inside() as host:
        subtasks = [{"id": key, "goal": key, "atomic": True} for key in "ab"]
        run_id, [first, _] = (result := await host.solve(goal="job", subtasks=subtasks))["run_id"], result["requests"]
        await host.respond(run_id=run_id, answers=[{"id": first["id"], "text": "done"}])
    async with inside() as host:
        await host.cancel(run_id=run_id)
    assert edges(collector.spans) >= {("node 0.1", "chat host"), ("node 0.2", "chat host")}
    assert [span.error for span in collector.spans if span.name.startswith("invoke")].count("cancelled") == 2


async def test_a_rerun_sends_only_what_it_redid(collector):
    async with inside(splitting("job", "a", "b")) as host:
        first = await host.solve(goal="job")
        second = await host.rerun(run_id=first["run_id"], node_id="0.2")
    spans = [span for span in collector.spans if span.attributes["gen_ai.conversation.id"] == second["run_id"]]
    assert {parent for parent, _ in edges(spans)} == {"node 0", "node 0.2"}
    assert min(span.start for span in spans) > named(collector.spans, "invoke_agent node 0").start


async def test_runs_are_sampled_whole(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    async with inside(splitting("job", "a", "b")) as host:
        await host.solve(goal="job")
        for trace, flags in ((TRACE, "01"), ("ef" * 16, "00")):
            await host.client.call_tool("solve", {"goal": "job"}, meta={"traceparent": f"00-{trace}-{PARENT}-{flags}"})
    assert edges(collector.spans) and collector.spans[0].trace == TRACE


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "true", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "Install opentelemetry-exporter-zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "Use http/protobuf or grpc"),
        ("OTEL_TRACES_EXPORTER", "otlp", "roma-mcp[observability] is not installed"),
    ],
)
async def test_runs_go_on_when_nothing_is_sent(collector, monkeypatch, caplog, name, value, warning):
    monkeypatch.setenv(name, value)
    if not warning or "not installed" in warning:  # Any import of the SDK now fails, and is warned of.
        monkeypatch.delitem(sys.modules, "roma_server.telemetry.span_export", raising=False)
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    async with inside(lambda call: None) as host:
        assert (await host.solve(goal="job"))["status"] == "completed"
    assert collector.spans == []
    assert warning in caplog.text if warning else not caplog.text


async def test_a_collector_that_hangs_holds_up_no_run_and_no_exit(collector, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Receiver, "do_POST", lambda self, answer=Receiver.do_POST: released.wait() and answer(self))
    monkeypatch.setattr("roma_server.telemetry.span_export.FLUSH_SECONDS", 0.2)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    try:
        with anyio.fail_after(25):
            async with inside(lambda call: None) as host:
                assert (await host.solve(goal="job"))["status"] == "completed"
    finally:
        released.set()


def test_the_console_exporter_leaves_stdout_alone(home):
    model = json.dumps([sys.executable, "-c", 'print(\'{"atomic": true, "ok": true}\')'])
    (home / "roma.toml").write_text(f"[models.default]\ncommand = {model}\n")
    done = cli(home, "solve", "job", "--json", OTEL_TRACES_EXPORTER="console")
    assert json.loads(done.stdout)["status"] == "completed"
    assert '"invoke_agent node 0"' in done.stderr
