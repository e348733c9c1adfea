"""The public surface may only grow. surface.txt lists it."""

import re
from pathlib import Path

import pytest

from tests.released.surface import breaks, offered, pinned, schema_names

DOCS = Path(__file__).parents[2] / "docs"


async def test_the_product_offers_exactly_what_is_pinned(home):
    now = await offered(home)
    if faults := breaks(pinned(), now):
        pytest.fail("\n".join(["These changes would break users' programs:", *faults]), pytrace=False)
    if new := sorted(now - pinned()):
        advice = "If these names are to be public for good, run: .venv/bin/python -m tests.released.surface"
        pytest.fail("\n".join([advice, *new]), pytrace=False)


@pytest.mark.parametrize("page", ["library.md", "toolkits.md"])
def test_the_manual_imports_only_pinned_names(page):
    imports = re.findall(r"from (roma_[\w.]+) import (\([^)]*\)|.*)", (DOCS / page).read_text("utf-8"))
    names = {f"python {module}.{name}" for module, listed in imports for name in re.findall(r"\w+", listed)}
    assert names
    assert names <= pinned()


def tool(*required, **properties):
    return set(schema_names("tool t", {"properties": properties, "required": required}))


@pytest.mark.parametrize(
    ("before", "now", "fault"),
    [
        (tool(a={}), tool(), "no longer offered: tool t.a"),
        (tool(a={"enum": [1, 2]}), tool(a={"enum": [1]}), "no longer offered: tool t.a = 2"),
        (tool(a={"type": "number"}), tool(a={"type": "string"}), "no longer offered: tool t.a: number"),
        (tool(a={}), tool("a", a={}), "newly required: tool t.a"),
        (tool(), tool("a", a={}), "newly required: tool t.a"),
        (tool("a", a={}) | tool(a={}), tool("a", a={}), "no longer offered: tool t.a (optional)"),
    ],
)
def test_a_breaking_change_is_named(before, now, fault):
    assert fault in breaks(before, now)


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (tool(), tool(a={})),
        (tool("a", a={}), tool(a={})),
        (tool(), tool(a={"properties": {"b": {}}, "required": ["b"]})),
        (set(), tool("a", a={})),
    ],
)
def test_growth_is_no_break(before, now):
    assert breaks(before, now) == []
