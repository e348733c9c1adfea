"""One contract, for files on the local disk and in S3."""

from hashlib import sha256

import pytest

from roma_engine.errors import StoreError, ToolError
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import LocalBlobs, Workspace
from roma_server.wiring.storage import open_bucket
from tests.team import ACCESS_KEY, SECRET_KEY, s3_server


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(params=["local", "s3"])
def url(request):
    return request.param == "s3" and request.getfixturevalue("s3").new_prefix()


@pytest.fixture
async def blobs(url, tmp_path):
    return await open_bucket(url) if url else LocalBlobs(tmp_path / "kept")


def step(number):
    return Step("0", f"tool{number}", "tool", "done", ended=number)


def contents(workspace):
    files = (path for path in workspace.folder.rglob("*") if path.is_file())
    return {path.relative_to(workspace.folder).as_posix(): path.read_bytes() for path in files}


async def test_another_machine_rebuilds_the_folder_from_the_steps(blobs, tmp_path):
    here, there = (Workspace(tmp_path / machine, "r1", blobs) for machine in ("here", "there"))
    first, second = step(1), step(2)
    files = {"notes/résumé ?#%.md": b"one", "empty": b"", "large": bytes(range(256)) * 50_000, "gone": b"soon"}
    for name, content in files.items():
        await here.write(first, name, content)
    await there.restore([first])
    assert contents(there) == files
    await here.write(second, "empty", b"two")
    await here.delete(second, "gone")
    await there.restore([second, first])
    assert contents(there) == contents(here) != files


async def test_a_file_that_a_person_changed_is_left_alone(blobs, tmp_path):
    workspace = Workspace(tmp_path, "r1", blobs)
    await workspace.write(first := step(1), "report.md", b"draft")
    (workspace.folder / "report.md").write_bytes(b"edited")
    await workspace.restore([first])
    assert contents(workspace) == {"report.md": b"edited"}


async def test_a_rerun_keeps_its_files_when_the_first_run_is_removed(blobs, tmp_path):
    first, second = (Workspace(tmp_path, run_id, blobs) for run_id in ("r1", "r10"))
    await first.write(kept := step(1), "kept", b"1")
    await first.write(step(2), "dropped", b"2")
    await second.adopt(first.run_id, [kept])
    await first.remove()
    await first.remove()
    await second.restore([kept])
    assert (contents(first), contents(second)) == ({}, {"kept": b"1"})
    with pytest.raises(StoreError):
        await first.restore([kept])


@pytest.mark.parametrize("name", ["../r2/files/x", "a/../../x", "C:\\x", "", ".", "a\0b"])
async def test_a_name_cannot_leave_the_workspace(blobs, tmp_path, name):
    with pytest.raises(ToolError, match="cannot name a file"):
        await Workspace(tmp_path, "r1", blobs).write(step(1), name, b"x")


async def test_keys_stay_under_the_runs_prefix(s3, tmp_path):
    blobs = await open_bucket(url := s3.new_prefix())
    await Workspace(tmp_path, "r1", blobs).write(step(1), "a/../b.txt", b"x")
    for run_id, digest in [("r1", "../r2/x"), ("..", "x"), ("", "x"), ("r1/..", "x")]:
        with pytest.raises(StoreError, match="cannot name"):
            await blobs.put(run_id, digest, b"x")
    with pytest.raises(StoreError, match="cannot name"):
        await blobs.delete("")
    assert s3.keys(url) == [f"r1/{sha256(b'x').hexdigest()}"]


async def test_files_from_before_the_bucket_are_still_read(s3, home):
    await LocalBlobs(home / "runs").put("r1", "d", b"old")
    blobs = await open_bucket(s3.new_prefix())
    assert await blobs.get("r1", "d") == b"old"
    with pytest.raises(StoreError, match="older than storage_url"):
        await blobs.get("r2", "d")


async def test_an_altered_object_is_refused(s3):
    blobs = await open_bucket(s3.new_prefix())
    await blobs.put("r1", digest := sha256(b"true").hexdigest(), b"false")
    with pytest.raises(StoreError, match="altered"):
        await blobs.get("r1", digest)


async def test_credentials_may_come_from_a_profile(s3, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(StoreError, match="no credentials"):
        await open_bucket(s3.new_prefix())
    (tmp_path / "keys").write_text(f"[team]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    await (await open_bucket(url := s3.new_prefix())).put("r1", "d", b"x")
    assert s3.keys(url) == ["r1/d"]


async def test_a_wrong_key_or_bucket_is_named_at_the_start_without_the_credentials(s3, monkeypatch):
    with pytest.raises(StoreError, match="s3://absent: NoSuchBucket"):
        await open_bucket("s3://absent")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret-key")
    with pytest.raises(StoreError, match="SignatureDoesNotMatch") as refusal:
        await open_bucket(s3.new_prefix())
    assert "a-wrong-secret-key" not in str(refusal.value)
    assert ACCESS_KEY not in str(refusal.value)


@pytest.mark.parametrize("wrong", ["team", "gs://team", "s3://", "s3://key:hidden@team", "s3://team/a/../b"])
async def test_a_wrong_url_is_refused_without_being_quoted(s3, wrong):
    with pytest.raises(StoreError, match="must be s3://bucket") as refusal:
        await open_bucket(wrong)
    assert "hidden" not in str(refusal.value)
