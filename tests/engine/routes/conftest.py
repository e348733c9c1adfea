import pytest


@pytest.fixture
def home(home, monkeypatch):
    monkeypatch.setenv("ROMA_LIMITS__OUTAGE_SECONDS", "0")  # So that a broken route shows its error at once.
    return home
