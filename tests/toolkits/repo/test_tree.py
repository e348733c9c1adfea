"""What a leaf can reach, and what becomes of the user's tree."""

import os
import stat

import pytest

from roma_engine import RomaError, ToolError
from tests.repositories import everything, git, repository, write

LINES = "".join(f"line {number}\n" for number in range(1, 21))


async def test_no_path_leaves_the_repository_or_enters_what_is_not_the_jobs(home, opened):
    folder = repository(home, {"src/a.py": "a\n", ".gitignore": ".env\n.venv/\n"})
    write(folder, {".env": "KEY=1", ".venv/lib/x.py": "x"})
    write(home.parent, {"outside/private.txt": "private"})
    (folder / "out").symlink_to(home.parent / "outside")
    (folder / "file-link").symlink_to(home.parent / "outside/private.txt")
    (folder / "inner").symlink_to(".git")
    closed = [
        *("../outside/private.txt", "src/../../x", "..\\x", str(home.parent / "outside/private.txt"), f"{folder}2/x"),
        *("C:\\x", "~/x", ".git/config", ".GIT/config", "src/.git/x", ".git./x", "GIT~1/x", ".g\u200cit/x", "a\0b"),
        *("out/private.txt", "out/new.txt", "OUT/new.txt", "file-link", "inner/config", ".env", ".ENV", ".venv/new.py"),
        *("SRC/b.py", "src/A.py", "src/a.py/b", "src", "", "x" * 300),
    ]
    async with opened(folder) as leaf:
        for path in closed:
            for tool, arguments in {"read": {}, "write": {"content": "x"}}.items():
                with pytest.raises(ToolError):
                    await leaf.use(tool, path=path, **arguments)
            with pytest.raises(ToolError):
                await leaf.use("move", path=".gitignore", to=path)
        assert leaf.draft.edited == {}
        assert (await leaf.use("search", pattern="private$|KEY")).data == []
        assert (await leaf.use("read", path=str(folder / "src/a.py"))).text == "a\n"


async def test_the_users_git_is_untouched_and_none_of_their_programs_run(home, opened):
    folder = repository(home, {"a.txt": b"one\r\n$Id$\r\n", "run.sh": "old\n"})
    write(folder, {"a.txt": "stashed"})
    git(folder, "stash")
    write(folder, {"staged.txt": "staged\n"})
    git(folder, "add", "staged.txt")
    (folder / "run.sh").chmod(0o750)
    mark = home / "ran"
    write(folder, {".gitattributes": "* text=auto eol=lf ident filter=f diff=f merge=f\n"})
    for hook in ("post-checkout", "post-index-change", "reference-transaction", "watch"):
        write(folder, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {mark}\n"})
        (folder / ".git/hooks" / hook).chmod(0o755)
    for key in ("filter.f.clean", "filter.f.smudge", "diff.f.textconv", "merge.f.driver", "core.fsmonitor"):
        git(folder, "config", key, str(folder / ".git/hooks/watch"))
    before = everything(folder)

    async with opened(folder) as leaf:
        await leaf.use("edit", path="a.txt", old="one", new="two")
        await leaf.use("edit", path="run.sh", old="old", new="new")
        await leaf.use("diff")
        assert (await leaf.check("test -x run.sh && cat a.txt staged.txt")).output == "two\r\n$Id$\r\nstaged\n"
        await leaf.apply()
    after = everything(folder)
    assert {name for name in before | after if before.get(name) != after.get(name)} == {"a.txt", "run.sh"}
    assert after["a.txt"][0] == b"two\r\n$Id$\r\n"
    assert stat.S_IMODE((folder / "run.sh").stat().st_mode) == 0o750
    assert not mark.exists()


async def test_applying_merges_with_what_the_user_did_meanwhile_and_can_be_repeated(home, opened):
    folder = repository(home, {"a.txt": LINES, "old/b.txt": "b", "c": "c", "d/e": "e"})
    async with opened(folder) as leaf:
        await leaf.use("edit", path="a.txt", old="line 2\n", new="ours\n")
        await leaf.use("move", path="old", to="new/deep")
        for removed, added in {"c": "c/inner", "d": "d"}.items():
            await leaf.use("delete", path=removed)
            await leaf.use("write", path=added, content="swapped")
        write(folder, {"a.txt": LINES.replace("line 19", "theirs")})
        await leaf.apply()
        await leaf.apply()
    assert (folder / "a.txt").read_text() == LINES.replace("line 19", "theirs").replace("line 2\n", "ours\n")
    assert sorted(os.listdir(folder)) == [".git", "a.txt", "c", "d", "new"]
    assert [(folder / name).read_text() for name in ("new/deep/b.txt", "c/inner", "d")] == ["b", "swapped", "swapped"]


def replace_folder_with_link(folder):
    (folder / "sub").rename(folder.parent / "elsewhere")
    (folder / "sub").symlink_to(folder.parent / "elsewhere")


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda folder: write(folder, {"sub/b.txt": "theirs\n"}),
        lambda folder: write(folder, {"new.txt": "theirs\n"}),
        lambda folder: write(folder, {"gone.txt": "theirs\n"}),
        lambda folder: (folder / "sub/b.txt").unlink(),
        replace_folder_with_link,
    ],
)
async def test_applying_changes_nothing_if_anything_conflicts(home, opened, meanwhile):
    folder = repository(home, {"a.txt": "a\n", "sub/b.txt": "b\n", "gone.txt": "g\n"})
    async with opened(folder) as leaf:
        for path in ("a.txt", "sub/b.txt", "new.txt"):
            await leaf.use("write", path=path, content="ours\n")
        await leaf.use("delete", path="gone.txt")
        meanwhile(folder)
        before = everything(folder)
        with pytest.raises(ToolError, match="Nothing was applied"):
            await leaf.apply()
    assert everything(folder) == before


async def test_a_working_copy_hands_back_what_changed_in_it(home, opened):
    folder = repository(home, {"a.txt": "a", "b.txt": "b", "c.txt": "c", ".gitignore": "*.log\n.venv/\n"})
    write(folder, {".venv/pyvenv.cfg": ""})
    async with opened(folder) as leaf:
        await leaf.use("write", path="a.txt", content="from the view")
        async with leaf.repository.working_copy(leaf.draft.view) as copy:
            assert (copy.folder / "a.txt").read_text() == "from the view"
            assert git(copy.folder, "status", "--porcelain") == ""
            write(copy.folder, {"b.txt": "B", "new/d.txt": "d", "noise.log": "x"})
            (copy.folder / "c.txt").unlink()
            git(copy.folder, "commit", "--all", "--message", "An agent may commit")
            leaf.draft.record(await copy.changes())
        assert not copy.folder.exists()
        await leaf.apply()
    assert git(folder, "status", "--porcelain").splitlines() == [" M a.txt", " M b.txt", " D c.txt", "?? new/"]


async def test_a_subfolder_is_a_repository_and_a_plain_folder_is_not(home, opened):
    folder = repository(home, {"top.txt": "t", "package/a.txt": "a"})
    async with opened(folder / "package") as leaf:
        assert (await leaf.use("list")).data == ["a.txt"]
    with pytest.raises(RomaError, match="not a git repository"):
        async with opened(home):
            pass


async def test_a_search_misses_no_file_for_its_glob_or_line_ends(home, opened):
    folder = repository(home, {"web/a.ts": "old\r\n", "web/b.tsx": "old\n", "c.py": "old\n"})
    async with opened(folder) as leaf:
        found = await leaf.use("search", pattern="(?i)OLD$", path="*.{ts,tsx}", files_only=True)
        assert found.data == ["web/a.ts", "web/b.tsx"]
        assert (await leaf.use("search", pattern="absent", path="*.ts")).data == []
        with pytest.raises(ToolError, match="Nothing in the repository matches wbe"):
            await leaf.use("search", pattern="old", path="wbe")
