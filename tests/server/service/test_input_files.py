"""Which files `solve(files=...)` may read."""

import json

import pytest

from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from tests.harness import Refused, inside


def allow(home, *roots):
    (home / "roma.toml").write_text(f"roots = {json.dumps([str(root) for root in roots])}")


async def copy_of(host, name):
    run_id = (await host.solve(goal="read", files=[name]))["run_id"]
    return await host.runs.file(Caller(), run_id, name)


async def test_a_root_that_contains_the_home_does_not_expose_it(home):
    root = home.parent
    allow(home, root)
    (root / "notes.txt").write_text("notes")
    (root / "file-link").symlink_to(home / "roma.toml")
    (root / "folder-link").symlink_to(home)
    names = [
        str(home / "roma.toml"),
        (home / "roma.db").as_uri(),
        "home/roma.toml",
        "other/../home/roma.toml",
        "home/absent.txt",
        "file-link",
        "folder-link/roma.toml",
    ]
    async with inside() as host:
        for name in names:
            with pytest.raises(Refused, match="it is in ROMA_HOME"):
                await host.solve(goal="read", files=[name])
        assert (await host.get_trace())["runs"] == []
        assert await copy_of(host, "notes.txt") == b"notes"


async def test_a_root_inside_the_home_is_readable_but_a_link_out_of_it_is_not(home):
    inbox = home / "inbox"
    inbox.mkdir()
    (inbox / "notes.txt").write_text("notes")
    (inbox / "link").symlink_to(home / "roma.toml")
    allow(home, inbox)
    async with inside() as host:
        assert await copy_of(host, "notes.txt") == b"notes"
        with pytest.raises(Refused, match="outside the folders"):
            await host.solve(goal="read", files=["link"])


async def test_a_person_at_the_command_line_may_name_a_file_in_the_home(home):
    (home / "notes.txt").write_text("notes")
    person = Caller(any_file=True)
    async with inside() as host:
        run_id = await host.runs.solve(person, arguments.Solve(goal="read", files=[str(home / "notes.txt")]))
        assert await host.runs.file(person, run_id, "notes.txt") == b"notes"
