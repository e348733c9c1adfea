import anyio
import pytest

from roma_engine import ToolError
from tests.toolkits.pdf import pdf


async def test_a_file_is_written_listed_read_and_deleted(use, context):
    await context.write(".results/1.txt", b"the engine's")
    await use("mkdir", path="empty")
    await use("write", path="notes/é #1.md", content="# Título\nbody")
    assert (await use("list")).text.splitlines()[:2] == ["empty/", "notes/"]
    assert (await use("list", path="notes")).text == "notes/é #1.md (14 bytes)\n(entries: 1)"
    result = await use("read", path="notes/é #1.md")
    assert result.text == "# Título\nbody"
    assert [(s.uri, s.title) for s in result.sources] == [("workspace:notes/é #1.md", "Título")]
    await use("delete", path="notes")
    assert sorted(path.name for path in context.folder.iterdir()) == [".results", "empty"]
    with pytest.raises(ToolError, match="no file notes"):
        await use("delete", path="notes")


async def test_a_root_is_read_in_pages_by_any_spelling(use, tmp_path):
    path = tmp_path / "root/long report.pdf"
    path.write_bytes(pdf("first " * 1000, "second " * 500 + "end"))
    for spelling in (str(path), path.as_uri(), path.name):
        result = await use("read", path=spelling, page=2)
        assert result.text.endswith("end\n\n[page 2 of 2]")
        assert result.sources[0].uri == f"{path.as_uri()}#page=2"


@pytest.mark.parametrize("path", ["../private.txt", "{}/private.txt", "{}/missing", "{}/root/home/roma.toml"])
async def test_reads_stay_in_the_workspace_and_roots(use, tmp_path, path):
    with pytest.raises(ToolError, match=r"`roots` in roma\.toml"):
        await use("read", path=path.format(tmp_path))


async def test_links_do_not_lead_out(use, context, tmp_path):
    for folder in (context.folder, tmp_path / "root"):
        (folder / "link").symlink_to(tmp_path)
        (folder / "loop").symlink_to(folder)
    with pytest.raises(ToolError, match="outside"):
        await use("read", path="link/private.txt")
    assert (await use("search", pattern="private")).text == "No match."


@pytest.mark.parametrize("tool", ["write", "mkdir", "delete"])
@pytest.mark.parametrize(
    "path", ["../private.txt", "{}/root/a", "link/private.txt", ".", ".results/a", "a\0", "a" * 300]
)
async def test_changes_stay_in_the_workspace(use, context, tmp_path, tool, path):
    (context.folder / "link").symlink_to(tmp_path)
    with pytest.raises(ToolError):
        await use(tool, path=path.format(tmp_path), **({"content": "x"} if tool == "write" else {}))
    assert (tmp_path / "private.txt").read_text() == "private"


async def test_search_gives_the_page_and_line(use, context, tmp_path):
    await context.write("a.txt", ("filler\r\n" * 1500 + "Cafe\u0301 opens\r\n").encode("utf-16"))
    (tmp_path / "root/b.pdf").write_bytes(pdf("It opens late"))
    assert (await use("search", pattern="CAFÉ op")).text == "a.txt, page 2, line 1501: Café opens"
    assert len((await use("search", pattern="open[s]")).sources) == 2
    assert [s.title for s in (await use("search", pattern="opens", glob="*.pdf")).sources] == ["b.pdf"]
    with pytest.raises(ToolError, match="not a regular expression"):
        await use("search", pattern="(")


async def test_search_sees_through_ligatures(use, context):
    await context.write("a.txt", "proﬁt".encode())
    await context.write("b.pdf", pdf("pro\\256t"))
    for pattern in ("profit", "proﬁt"):
        assert len((await use("search", pattern=pattern)).sources) == 2


async def test_a_pathological_pattern_is_stopped_while_other_calls_are_answered(use, context):
    await context.write("a.txt", b"a" * 60 + b"!")
    order = []

    async def runaway():
        with pytest.raises(ToolError, match="time limit of 1 s"):
            await use("search", {"timeout_seconds": 1}, pattern="(a+)+$")
        order.append("stopped")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runaway)
        await anyio.wait_all_tasks_blocked()
        order.append((await use("list", path="a.txt")).text)
    assert order == ["a.txt (61 bytes)\n(entries: 1)", "stopped"]


async def test_an_image_is_given_as_a_workspace_file(use, context, tmp_path):
    await context.write("a.png", b"\x89PNG one")
    (tmp_path / "root/b.PNG").write_bytes(b"\x89PNG two")
    assert (await use("read", path="a.png")).images == ["a.png"]
    [copy] = (await use("read", path="b.PNG")).images
    assert (context.folder / copy).read_bytes() == b"\x89PNG two"


async def test_a_huge_file_is_refused_unread(use, context):
    with (context.folder / "huge.txt").open("wb") as file:
        file.truncate(200_000_000)
    with pytest.raises(ToolError, match="limit of 100 MB"):
        await use("read", path="huge.txt")


async def test_a_cut_search_or_listing_gives_its_total_and_the_rest(use, context):
    for number in range(400):
        await context.write(f"module_with_a_long_name_{number}.py", b"import os\nsend(text)\n")
    first = await use("search", pattern="send")
    assert "of 400 matches" in first.text
    assert first.data[0] == {"path": "module_with_a_long_name_0.py", "line": 2, "text": "send(text)"}
    texts = [(await use("search", pattern="send", page=page)).text for page in range(1, 6)]
    assert len(first.data) == "".join(texts).count("send(text)") == 400
    listing = await use("list")
    assert listing.text.endswith("[page 1 of 3]\n(entries: 400)")
    assert len(listing.data) == 400


async def test_lines_are_read_with_their_numbers(use, context):
    await context.write("a.html", b"<html>\r\n\r\n<p>one\x0c</p>\r\n</html>\r\n")
    assert (
        await use("read", path="a.html", start_line=2, end_line=3)
    ).text == "2: \n3: <p>one\f</p>\n[lines 2 to 3 of 4]"
    assert (await use("read", path="a.html", start_line=4, end_line=99)).text == "4: </html>\n[lines 4 to 4 of 4]"
    with pytest.raises(ToolError, match="ends at line 4"):
        await use("read", path="a.html", start_line=5)


async def test_a_diverted_write_gives_the_new_name(use, context):
    async def divert(name, content):
        return "a-2.md"

    context.write = divert
    assert (await use("write", path="a.md", content="x")).text.startswith("Wrote a-2.md (1 bytes), as a.md is")
