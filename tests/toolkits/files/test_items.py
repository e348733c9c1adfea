import os
from functools import partial

import pytest

from roma_engine import ToolError
from roma_engine.text.strings import mask
from roma_toolkits.files.inventory import describe
from roma_toolkits.files.items import Request, list_in_worker
from roma_toolkits.files.reader import Reader
from roma_toolkits.paths import PathGuard
from tests.toolkits.pdf import pdf


def names(result):
    return [item.name for item in result.items]


async def test_a_folder_is_listed_whole_in_natural_order(use, context):
    for name in ("c/10.txt", "c/2.txt", "c/Sub/a [1].TXT", "other.txt"):
        await context.write(name, name.encode())
    await context.write("c/3.png", b"\0\0\0\rIHDR\0\0")
    result = await use("items", path="c")
    assert names(result) == result.data == ["c/2.txt", "c/3.png", "c/10.txt", "c/Sub/a [1].TXT"]
    assert (result.items[0].content, result.items[0].fields) == ("c/2.txt", {"path": "c/2.txt", "file": "2.txt"})
    assert [bool(item.error) for item in result.items] == [False, True, False, False]
    assert "Items: 4" in result.text
    assert "cannot be read (1): c/3.png" in result.text

    for glob, count in {"c/*.txt": 2, "**/*.txt": 4, "c/**": 4, "c/*.{png,txt}": 3, "c/Sub/a [1].TXT": 1}.items():
        assert len((await use("items", path=glob)).items) == count, glob
    with pytest.raises(ToolError, match=r"No file matches c/\*.pdf. c has: c/10.txt"):
        await use("items", path="c/*.pdf")


async def test_what_a_root_hides_is_counted(use, tmp_path):
    for name in ("a.md", ".env"):
        (tmp_path / "root" / name).write_text("x")
    (tmp_path / "root/out").symlink_to(tmp_path / "private.txt")
    result = await use("items", path="**/*")
    assert names(result) == [str(tmp_path / "root/a.md")]
    assert ".env" in result.text
    assert "lead outside (1)" in result.text


async def test_chunks_lose_nothing_and_keep_their_line_numbers(use, context):
    text = "".join(f"line {number}\n" if number % 7 else "\n" for number in range(1, 300)) + "x" * 250
    await context.write("a.py", text.encode())
    chunks = (await use("items", path="a.py", by="chunk", size=100)).items
    assert "".join(chunk.content for chunk in chunks) == text
    assert max(len(chunk.content) for chunk in chunks) == 100
    second = (await use("items", path="a.py", by="chunk", size=100, line_numbers=True)).items[1]
    start = second.fields["start_line"]
    assert (second.name, second.content.split("\n")[0]) == ("a.py#chunk=2", f"{start}: line {start}")


async def test_a_pdf_is_listed_by_its_own_pages(use, context):
    await context.write("a.pdf", pdf("one", "two"))
    items = (await use("items", path="a.pdf", by="page")).items
    assert [(item.name, item.fields["page"]) for item in items] == [("a.pdf#page=1", 1), ("a.pdf#page=2", 2)]
    assert items[1].content == "[PDF page 2]\ntwo"


async def test_a_row_is_typed_and_shown_as_written(use, context):
    await context.write("a.csv", b"zip,card,price,day\n00042,12345678901234567890,$1.50,2024-01-02\n")
    [row] = (await use("items", path="a.csv", by="row")).items
    assert row.name == "a.csv#row=1"
    assert row.value == {"zip": "00042", "card": 12345678901234567890, "price": 1.5, "day": "2024-01-02"}
    assert row.content == '{"zip":"00042","card":"12345678901234567890","price":"$1.50","day":"2024-01-02"}'


async def test_no_cut_splits_a_secret(use, context):
    secret = "QQQQQQQQQQZZZZZZZZZZ"
    context.mask = partial(mask, [secret])
    await context.write("a.js", ("x" * 6_790 + secret + "y" * 500).encode())
    results = [await use("read", path="a.js", page=page) for page in (1, 2)]
    results += [await use("items", path="a.js", by="page"), await use("items", path="a.js", by="chunk", size=6_800)]
    results.append(await use("search", pattern="y"))
    assert not any(half in result.model_dump_json() for result in results for half in ("QQQ", "ZZZ"))


async def test_the_inventory_gives_counts_and_columns(context):
    for number in range(300):
        await context.write(f"contracts/{number}.txt", b"x" * 100)
    await context.write("orders.csv", b"vendor,amount\nAcme,1\nZenith,2\n")
    files = {path.relative_to(context.folder).as_posix(): path for path in context.folder.rglob("*.*")}
    assert (await describe(files)).splitlines() == [
        "301 files, 30 kB in all. A typical one has 100 bytes, and the largest 100 bytes.",
        "By folder: contracts/ 300, (top) 1",
        "By kind: .txt 300, .csv 1",
        "First: contracts/0.txt, contracts/1.txt, contracts/2.txt, contracts/3.txt, contracts/4.txt",
        "Table orders.csv: 2 rows of vendor, amount",
    ]


class CrashingReader(Reader):
    def read(self, file, as_written=False):
        if file.name == "b.txt":
            os._exit(1)
        return super().read(file, as_written)


async def test_a_file_that_ends_the_worker_costs_only_its_own_item(context, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv(
        "PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep
    )  # For the worker to find the class.
    monkeypatch.setattr("roma_toolkits.isolated._idle", [])
    monkeypatch.setattr("roma_toolkits.isolated.MAX_IDLE", 0)
    for name in "abc":
        (context.folder / f"{name}.txt").write_text(name)
    request = Request(".", "file", size=100, line_numbers=False, seconds=120)
    result = await list_in_worker(PathGuard(context.folder), CrashingReader("", tmp_path), request)
    assert [item.content for item in result.items] == ["a", None, "c"]
    assert "b.txt crashes its parser" in result.items[1].error
