"""Sending steps to OpenTelemetry's exporters as they are committed, away from the work itself."""

import logging
import math
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import entry_points, version

import anyio
from anyio import to_thread
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, StatusCode, TraceFlags, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from roma_engine import RomaError
from roma_engine.errors import NotFound
from roma_engine.runtime.run import trace_ids
from roma_engine.storage.records import RunRecord, Step
from roma_engine.storage.store import Store
from roma_engine.values.spec import Spec
from roma_server.telemetry import spans
from roma_server.wiring.services import Wiring

FLUSH_SECONDS = 10  # The most that a slow collector can delay an exit.
QUEUED_SPANS = 32_768  # The SDK's default would drop spans of one wide plan.
NANOSECONDS = 1e9  # In a second.
log = logging.getLogger(__name__)


class _Sender(IdGenerator):
    """Spans take their ids from the journal, so that those of every process that works on a run form one tree.

    The provider is not made global: the MCP SDK would then trace each poll, and send leaf servers ids of its own.
    """

    def __init__(self, exporters: list[SpanExporter]) -> None:
        own = Resource({"service.name": "roma-mcp", "service.version": version("roma-mcp")})
        resource = Resource.create().merge(own).merge(OTELResourceDetector().detect())
        self.provider = TracerProvider(resource=resource, id_generator=self, shutdown_on_exit=False)
        size = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else QUEUED_SPANS
        for exporter in exporters:
            self.provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=size))
        self._tracer = self.provider.get_tracer("roma-mcp", version("roma-mcp"))
        capture = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
        self._content = capture.strip().lower() in ("true", "span_only", "span_and_event")
        self._trace_id = 0
        self._span_id = 0

    def generate_trace_id(self) -> int:
        return self._trace_id

    def generate_span_id(self) -> int:
        return self._span_id

    async def send(self, store: Store, run: RunRecord, spec: Spec, committed: Step) -> None:
        caller = TraceContextTextMapPropagator().extract({"traceparent": spec.traceparent or ""}, Context())
        trace_id, _ = _ids(run, spec, "")
        if self.provider.sampler.should_sample(caller, trace_id, "").decision != Decision.RECORD_AND_SAMPLE:
            return
        for step in await spans.ended_with(store, run, committed):
            await anyio.lowlevel.checkpoint()
            self._send_span(run, spec, step, caller)

    def _send_span(self, run: RunRecord, spec: Spec, step: Step, caller: Context) -> None:
        # The SDK asks its id generator, which is this object, when the span starts.
        self._trace_id, self._span_id = _ids(run, spec, step.id)
        context = caller
        if parent_step := spans.parent_of(step):
            _, parent_id = _ids(run, spec, parent_step)
            parent = SpanContext(self._trace_id, parent_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))
            context = set_span_in_context(NonRecordingSpan(parent), Context())
        described = spans.describe(run, step, content=self._content)
        started = int(step.started * NANOSECONDS)
        span = self._tracer.start_span(
            described.name, context, described.kind, described.attributes, start_time=started
        )
        if described.error:
            span.set_status(StatusCode.ERROR, described.error)
        span.end(int((step.ended or step.started) * NANOSECONDS))


def _ids(run: RunRecord, spec: Spec, step_id: str) -> tuple[int, int]:
    trace_id, span_id = trace_ids(run.id, spec, step_id)
    return int(trace_id, 16), int(span_id, 16)


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # Stdout belongs to the protocol.
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol not in (None, "", "http/protobuf", "grpc"):
            raise RomaError(f"The OTLP protocol {protocol!r} is not supported. Use http/protobuf or grpc.")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = found.load()()
        return exporter
    raise RomaError(f"The exporter {name!r} is missing. Install opentelemetry-exporter-{name.replace('_', '-')}.")


@asynccontextmanager
async def sending(wiring: Wiring, exporters: list[str]) -> AsyncIterator[None]:
    """Leaving sends what is queued."""
    sender = _Sender([_exporter(name) for name in exporters])
    shield = anyio.CancelScope(shield=True)
    queue, queued = anyio.create_memory_object_stream[tuple[RunRecord, Spec, Step]](math.inf)

    def observe(run: RunRecord, spec: Spec, step: Step) -> None:
        queue.send_nowait((run, spec, step))

    async def drain() -> None:
        with shield, queued:
            async for run, spec, step in queued:
                try:
                    await sender.send(wiring.store, run, spec, step)
                except NotFound:
                    continue  # The run was deleted meanwhile.
                except Exception as error:  # A lost span must not cost a run.
                    log.warning("The span of %s in run %s was not sent: %s", step.id, run.id, type(error).__name__)
            await to_thread.run_sync(sender.provider.shutdown, abandon_on_cancel=True)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(drain)
        wiring.observers.append(observe)
        try:
            yield
        finally:
            wiring.observers.remove(observe)
            queue.close()
            shield.deadline = anyio.current_time() + FLUSH_SECONDS
