"""The environment of a command in a working copy. Only listed variables are passed on, so no key is."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

_PASSED_ON = """
    PATH HOME USER LOGNAME SHELL LANG LANGUAGE TZ TMPDIR TEMP TMP SSL_CERT_FILE SSL_CERT_DIR
    LD_LIBRARY_PATH DYLD_LIBRARY_PATH PKG_CONFIG_PATH CC CXX SDKROOT DEVELOPER_DIR
    VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION PYTHONPATH NODE_PATH NVM_DIR
    JAVA_HOME GOPATH GOROOT GOCACHE GOMODCACHE CARGO_HOME RUSTUP_HOME GEM_HOME GEM_PATH DOTNET_ROOT
    SYSTEMROOT COMSPEC PATHEXT USERPROFILE APPDATA LOCALAPPDATA PROGRAMFILES
"""
_PREFIXES_PASSED_ON = ("LC_", "XDG_")
_PYTHON_PATH = Path(__file__).with_name("python_path")


def environment_for(original: Path, copy: Path, also: Collection[str], mask: Callable[[str], str]) -> dict[str, str]:
    """`also` names further variables. Even of those, one that holds a secret of the run is left out."""
    names = {*_PASSED_ON.split(), *also}
    environment = {
        name: moved(value, original, copy)
        for name, value in os.environ.items()
        if (name in names or name.startswith(_PREFIXES_PASSED_ON)) and mask(value) == value
    }
    programs = [copy / "node_modules/.bin"]
    for name in ("venv", ".venv"):
        if (copy / name / "pyvenv.cfg").exists():
            programs.insert(0, copy / name / ("Scripts" if os.name == "nt" else "bin"))
            environment["VIRTUAL_ENV"] = str(copy / name)
    return environment | {
        "PATH": _joined(*programs, environment.get("PATH", os.defpath)),
        "PYTHONPATH": _joined(_PYTHON_PATH, environment.get("PYTHONPATH", "")),
        "IN_ROMA_COPY_OF": str(original),
        "IN_ROMA_COPY_AT": str(copy),
        "PYTHONDONTWRITEBYTECODE": "1",  # It would be written into the user's virtual environment.
        "UV_NO_SYNC": "1",  # Or `uv run` would install the copy into that environment.
        "CI": "1",  # Test runners then neither watch nor ask.
        "NO_COLOR": "1",
    }


def moved(text: str, original: Path, copy: Path) -> str:
    """The text with each path in the user's tree leading into the copy."""
    return re.sub(rf"(?<![\w./-]){re.escape(str(original))}(?![\w.-])", lambda _: str(copy), text)


def _joined(*entries: Path | str) -> str:
    return os.pathsep.join(str(entry) for entry in entries if entry)
