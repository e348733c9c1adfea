import os

import pytest


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A fresh ROMA_HOME, with none of the developer's own settings."""
    for name in [name for name in os.environ if name.startswith("ROMA_")]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("ROMA_HOME", str(folder))
    return folder
