"""Packs the project's wheel, the pins of constraints.txt and the manifest as an MCP bundle: build.py FOLDER."""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
ENVIRONMENT = """\
[project]
name = "roma-mcp-bundle"
version = "{version}"
requires-python = "{python}"
dependencies = ["roma-mcp"]

[tool.uv]
constraint-dependencies = {pins}

[tool.uv.sources]
roma-mcp = {{ path = "{wheel}" }}
"""


def build_wheel(folder: str) -> Path:
    with_uv = ["uv", "build", "--wheel", "--out-dir", folder]
    with_pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder]
    if subprocess.call([*(with_uv if shutil.which("uv") else with_pip), "--quiet", ROOT], stdout=sys.stderr):
        sys.exit("The wheel could not be built; the reason is above.")
    return next(Path(folder).glob("*.whl"))


def build(folder: Path) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    manifest = json.loads((HERE / "manifest.json").read_text("utf-8"))
    manifest |= {key: project[key] for key in ("version", "description", "license")}
    pins = [line for line in (ROOT / "constraints.txt").read_text("utf-8").splitlines() if line[:1].isalnum()]
    folder.mkdir(parents=True, exist_ok=True)
    target = folder.absolute() / f"roma-mcp-{project['version']}.mcpb"
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel(scratch)
        environment = ENVIRONMENT.format(
            version=project["version"],
            python=project["requires-python"],
            pins=json.dumps(pins, indent=4),
            wheel=wheel.name,
        )
        with ZipFile(target, "w", ZIP_DEFLATED) as bundle:
            bundle.writestr("manifest.json", json.dumps(manifest, indent=2))
            bundle.writestr("pyproject.toml", environment)
            for path in (HERE / "main.py", ROOT / "LICENSE", wheel):
                bundle.write(path, path.name)
    return target


if __name__ == "__main__":
    print(build(Path(sys.argv[1])))
