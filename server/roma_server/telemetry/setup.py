"""Whether to send the journal to OpenTelemetry. Its SDK is imported only if the standard variables ask for it."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from roma_engine import RomaError
from roma_server.wiring.services import Wiring

log = logging.getLogger(__name__)


def exporter_names() -> list[str]:
    """OpenTelemetry's default is a collector on localhost, but here nothing is sent unasked."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    has_endpoint = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "")
    return [name for name in names.lower().replace(",", " ").split() if name != "none"]


@asynccontextmanager
async def exporting(wiring: Wiring) -> AsyncIterator[None]:
    """The variables may be inherited from a host and meant for it, so a fault in them is only a warning."""
    async with AsyncExitStack() as stack:
        if names := exporter_names():
            try:
                from roma_server.telemetry.span_export import sending

                await stack.enter_async_context(sending(wiring, names))
            except ImportError:
                log.warning(
                    "No traces are sent: OTEL_* variables are set, but roma-mcp[observability] is not installed."
                )
            except (RomaError, ValueError) as error:
                log.warning("No traces are sent: %s", error)
        yield
