"""docs/promises.md names a test for each promise."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_promise_names_a_test_that_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    existing = set(re.findall(r"def (test_\w+)\(", sources))
    lines = (ROOT / "docs" / "promises.md").read_text(encoding="utf-8").splitlines()
    named = {line.split("|")[2].strip(" `") for line in lines if line.startswith("| ")} - {"Test"}
    assert named
    assert named - existing == set()
