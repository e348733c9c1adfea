import anyio
import pytest

from roma_engine import ToolError, ToolkitConfig
from roma_toolkits.files import toolkit as files
from tests.toolkits.context import Context
from tests.toolkits.pdf import pdf


@pytest.fixture
def context(tmp_path):
    for name in ("work", "root/home"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "private.txt").write_text("private")
    (tmp_path / "root/home/roma.toml").write_text("private")
    return Context(tmp_path / "work")


@pytest.fixture
def use(context, tmp_path):
    def call(tool, options=None, **arguments):
        config = ToolkitConfig(tmp_path / "root/home", (tmp_path / "root",), options or {})
        return context.use(files.toolkit(config), tool, **arguments)

    return call


async def test_a_file_is_written_listed_read_and_deleted(use, context):
    await context.write(".results/1.txt", b"the engine's")
    await use("mkdir", path="empty")
    await use("write", path="notes/é #1.md", content="# Título\nbody")
    assert (await use("list")).text.splitlines()[:2] == ["empty/", "notes/"]
    assert (await use("list", path="notes")).text == "notes/é #1.md (14 bytes)"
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
        assert result.sources[0].uri == f"{path.as_uri()}#part=2"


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
    assert (await use("search", pattern="filler")).text.endswith("Narrow the pattern, path or glob.")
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
    assert order == ["a.txt (61 bytes)", "stopped"]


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
