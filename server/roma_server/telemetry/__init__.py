"""OpenTelemetry spans and Prometheus metrics."""
