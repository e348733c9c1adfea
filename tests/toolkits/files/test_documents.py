import json
import sqlite3
from contextlib import closing

import pytest

from roma_engine import ToolError, ToolkitConfig
from roma_toolkits.files.library import documents
from tests.toolkits.context import Context
from tests.toolkits.pdf import pdf


@pytest.fixture
def root(tmp_path):
    for name in ("root", "work"):
        (tmp_path / name).mkdir()
    return tmp_path / "root"


@pytest.fixture
def context(tmp_path):
    return Context(tmp_path / "work")


def toolkit(root, **options):
    return documents.toolkit(ToolkitConfig(root.parent / "home", (root,), options))


async def titles(context, kit, query):
    return [hit["title"] for hit in (await context.use(kit, "search", query=query)).data]


async def test_each_format_is_found_and_read_at_its_place(root, context):
    records = [{"title": "Moles", "text": "They dig."}, {"title": "Otters", "text": "They swim in rivers."}]
    (root / "animals #1.jsonl").write_text("\n".join(map(json.dumps, records)))
    (root / "a.pdf").write_bytes(pdf("Glaciers retreat", title="Ice"))
    (root / "b.html").write_text("<title>Tides</title><p>The moon pulls the sea.</p>")
    (root / "c.txt").write_bytes("The café in Zürich".encode("cp1252"))
    (root / "d.txt").write_text("東京は日本の首都です。", encoding="utf-8")
    await context.write("long.md", b"# Diary\n" + b"Nothing happened.\n" * 500 + b"A comet appeared.")
    kit = toolkit(root)
    for query, title, place, text in [
        ("what swims?", "Otters", "animals%20%231.jsonl#line=2", "Otters\n\nThey swim in rivers."),
        ("glacier", "Ice", "a.pdf", "Glaciers retreat"),
        ('moon" OR (NEAR* -', "Tides", "b.html", "The moon pulls"),
        ("zurich cafe", "c", "c.txt", "Zürich"),
        ("首都はどこ", "d", "d.txt", "東京は日本の首都です。"),
        ("comets", "Diary", "workspace:long.md#part=2", "A comet appeared."),
    ]:
        found = await context.use(kit, "search", query=query, limit=1)
        [hit] = found.data
        assert (hit["title"], hit["place"].endswith(place), text[-15:] in found.text) == (title, True, True)
        read = await context.use(kit, "read", place=hit["place"])
        assert text in read.text
        assert read.sources[0].uri == found.sources[0].uri == hit["place"]


async def test_the_index_follows_changes_and_keeps_what_is_unchanged(root, context):
    for name in "abc":
        (root / f"{name}.txt").write_text("walrus")
    hurried = toolkit(root, index_seconds=1e-9)
    assert "not indexed yet: 2" in (await context.use(hurried, "search", query="walrus")).text
    assert sorted(await titles(context, hurried, "walrus")) == ["a", "b"]
    (root / "a.txt").unlink()
    (root / "b.txt").write_text("narwhal")
    assert await titles(context, toolkit(root), "walrus") == ["c"]
    assert await titles(context, toolkit(root), "narwhal") == ["b"]


async def test_a_run_sees_only_its_own_files_and_leaves_none_in_the_index(root, context, tmp_path):
    other, kit = Context(tmp_path / "other"), toolkit(root)
    await other.write("theirs.txt", b"walrus")
    await context.write("mine.txt", b"walrus")
    await context.write(".results/engine.txt", b"walrus")
    assert await titles(other, kit, "walrus") == ["theirs"]
    assert await titles(context, kit, "walrus") == ["mine"]
    with pytest.raises(ToolError, match="outside"):
        await context.use(kit, "read", place=(other.folder / "theirs.txt").as_uri())
    await other.cleanups[0]()
    with closing(sqlite3.connect(tmp_path / "home/documents-2.db")) as index:
        assert index.execute("SELECT title FROM passages").fetchall() == [("mine",)]


async def test_what_cannot_be_searched_is_said(root, context):
    assert "`roots`" in (await context.use(toolkit(root), "search", query="x")).text
    (root / "scan.pdf").write_bytes(pdf(""))
    assert "scan.pdf has no text" in (await context.use(toolkit(root), "search", query="x")).text
    with pytest.raises(ToolError, match="no words"):
        await context.use(toolkit(root), "search", query="?")


async def test_many_hits_are_cut_around_the_match(root, context):
    for number in range(20):
        (root / f"{number}.txt").write_text("filler " * 150 + "walrus " + "filler " * 30)
    text = (await context.use(toolkit(root), "search", query="walrus", limit=20)).text
    assert (text.count("walrus"), len(text) < 8000) == (20, True)
