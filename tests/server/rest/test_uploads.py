"""Files sent over HTTP, and runs that name them."""

import os
import time
from urllib.parse import quote

import pytest

from roma_engine import RomaError
from roma_server.contract.caller import Caller
from roma_server.identity import tokens
from roma_server.service.inputs import uploads
from tests.items import each, listing, reading, table_of
from tests.served import served

UPLOADS = "/api/v1/uploads"
RUNS = "/api/v1/runs"


def stored(home):
    return sorted(path.name for path in (home / "uploads").rglob("*") if path.is_file())


async def put(host, name, content=b"Vendor: V\nAmount: 1\n", upload="u", **options):
    return await host.http.put(f"{UPLOADS}/{upload}/{quote(name, safe='')}", content=content, **options)


async def test_uploads_are_a_runs_files_and_a_rerun_does_not_miss_them(home):
    async with served(reading()) as host:
        for name in ("contracts/a.txt", "contracts/2026/東京 [1].txt", "contracts/b.md"):
            await put(host, name)
        assert (await put(host, "notes.txt", b"hello")).json() == {"file": "upload:u/notes.txt", "bytes": 5}
        everything = ["contracts/2026/東京 [1].txt", "contracts/a.txt", "contracts/b.md", "notes.txt"]
        for files, names in [
            (["upload:u"], everything),
            (["upload:u/contracts", "upload:u/notes.txt"], everything),
            (["upload:u/contracts/*.txt"], ["contracts/a.txt"]),
        ]:
            result = await host.solve(goal="job", files=files, subtasks=[listing("contracts"), each()])
            assert sorted((await host.runs.store.spec(result["run_id"])).files) == names

        assert (await host.http.delete(f"{UPLOADS}/u/contracts")).status_code == 204
        assert stored(home) == ["notes.txt"]
        assert (await host.http.delete(f"{UPLOADS}/u")).status_code == 204
        assert (await host.http.delete(f"{UPLOADS}/u")).status_code == 404
        for change in ({"node_id": "0.2"}, {"refresh": True}):
            again = await host.rerun(run_id=result["run_id"], **change)
            assert [row["item"] for row in table_of(again)] == ["contracts/a.txt"]
            assert not [warning for warning in again["warnings"] if "file" in warning]


async def test_a_refresh_reads_the_roots_again_and_keeps_what_was_uploaded(home, tmp_path):
    (tmp_path / "own.txt").write_text("Vendor: Old\nAmount: 2\n")
    (home / "roma.toml").write_text(f"roots = ['{tmp_path}']")
    async with served(reading()) as host:
        await put(host, "sent.txt")
        first = await host.solve(goal="job", files=["upload:u/sent.txt", "own.txt"], subtasks=[listing("."), each()])
        await host.http.delete(f"{UPLOADS}/u")
        (tmp_path / "own.txt").write_text("Vendor: New\nAmount: 2\n")
        again = await host.rerun(run_id=first["run_id"], refresh=True)
    assert {row["item"]: row["vendor"] for row in table_of(again)} == {"own.txt": "New", "sent.txt": "V"}


async def test_an_upload_is_only_its_senders(home):
    async with served(lambda call: None) as host:
        ann = {"authorization": f"Bearer {await tokens.add(host.runs.store, 'ann')}"}
        admin = {"authorization": f"Bearer {await tokens.add(host.runs.store, 'bo', admin=True)}"}
        await put(host, "a.txt", headers=ann)
        for entry in ("upload:u/a.txt", "upload:u", "upload:u/*"):
            refused = await host.http.post(RUNS, json={"goal": "job", "files": [entry]}, headers=admin)
            assert "not among your uploads" in refused.json()["error"]
        assert (await host.http.delete(f"{UPLOADS}/u", headers=admin)).status_code == 404
        accepted = await host.http.post(RUNS, json={"goal": "job", "files": ["upload:u/a.txt"]}, headers=ann)
        assert accepted.json()["status"] == "completed"


async def test_a_name_that_is_not_plain_is_refused_everywhere(home):
    async with served() as host:
        await put(host, "folder/a.txt")
        for name in ("../a", "a/../../b", "/etc/a", "a//b", "a\\b", "C:a", "a\x00", "a\tb", "é" * 200, "a/" * 201):
            assert "cannot name" in (await put(host, name)).json()["error"], name
            assert (await host.http.delete(f"{UPLOADS}/u/{quote(name, safe='')}")).status_code == 400
            refused = await host.http.post(RUNS, json={"goal": "job", "files": [f"upload:u/{name}"]})
            assert refused.status_code == 400
        assert "64 letters" in (await put(host, "a", upload=".arriving")).json()["error"]
        for name in ("folder", "folder/a.txt/b"):
            assert "both a file and a folder" in (await put(host, name)).json()["error"]
    assert stored(home) == ["a.txt"]


async def test_each_limit_refuses_and_deleting_makes_room(home, monkeypatch):
    async def of_unknown_length():
        yield b"a"

    for name, value in {"LARGEST_FILE": 6, "MOST_BYTES": 10, "MOST_FILES": 3}.items():
        monkeypatch.setattr(uploads, name, value)
    async with served() as host:
        sizes = {"large": 7, "a": 6, "over": 5, "b": 1, "c": 1, "fourth": 1}
        statuses = [(await put(host, name, b"x" * size, upload=name)).status_code for name, size in sizes.items()]
        assert statuses == [413, 200, 413, 200, 200, 413]
        await host.http.delete(f"{UPLOADS}/a")
        assert (await put(host, "d", b"x" * 6)).status_code == 200
        assert (await put(host, "e", of_unknown_length())).status_code == 411
    assert stored(home) == ["b", "c", "d"]


async def test_a_file_that_is_cut_short_is_not_kept_and_old_uploads_are_swept(home):
    async def chunks(*, fails=False):
        yield b"a"
        if fails:
            raise RomaError("The caller hung up.")

    receiver = uploads.Uploads()
    for name in ("old", "new"):
        await receiver.put(Caller(), name, name, 1, chunks())
    with pytest.raises(RomaError, match="hung up"):
        await receiver.put(Caller(), "new", "half", 2, chunks(fails=True))
    assert stored(home) == ["new", "old"]

    long_ago = time.time() - (uploads.KEPT_HOURS + 1) * 3600
    os.utime(uploads.path_of(Caller(), "upload:old"), (long_ago, long_ago))
    uploads.sweep()
    assert stored(home) == ["new"]
