import pytest

from roma_engine.models import health, retries


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(retries, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(health, "FIRST_PROBE_SECONDS", 0.01)
