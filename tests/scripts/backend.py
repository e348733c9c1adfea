"""Builds a stand-in for the project, which installs in a moment and with no network.

Its roma-mcp prints its arguments, working directory and input. Each build adds a line to the file `builds`, waits
while there is a file `hold`, and fails if there is a file `fail`.
"""

import time
from pathlib import Path
from zipfile import ZipFile

FILES = {
    "stand_in.py": "import json, os, sys\ndef main(): print(json.dumps([sys.argv[1:], os.getcwd(), sys.stdin.read()]))",
    "stand_in-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: stand-in\nVersion: 1\nProvides-Extra: all\n",
    "stand_in-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "stand_in-1.dist-info/entry_points.txt": "[console_scripts]\nroma-mcp = stand_in:main\n",
}


def build_editable(folder, config_settings=None, metadata_directory=None):
    with Path("builds").open("a") as builds:
        builds.write("build\n")
    while Path("hold").exists():
        time.sleep(0.02)
    if Path("fail").exists():
        raise SystemExit("The build was told to fail.")
    record = "stand_in-1.dist-info/RECORD"
    with ZipFile(path := Path(folder, "stand_in-1-py3-none-any.whl"), "w") as wheel:
        for name, text in (FILES | {record: "".join(f"{name},,\n" for name in [*FILES, record])}).items():
            wheel.writestr(name, text)
    return path.name
