"""`roma-mcp doctor` on a real PostgreSQL and a real S3 server."""

from roma_server.cli import doctor
from tests.team import postgres_server, s3_server


async def database_check():
    return next(check for check in await doctor.examine() if check.name == "database")


async def test_a_shared_database_and_bucket_are_tried_and_left_clean(home, monkeypatch):
    with postgres_server() as postgres, s3_server() as s3:
        monkeypatch.setenv("ROMA_DATABASE_URL", postgres.new_database())
        monkeypatch.setenv("ROMA_STORAGE_URL", "s3://team/runs")
        check = await database_check()
        assert (check.status, check.detail) == ("ok", "PostgreSQL answers, with 0 runs. Files can be stored.")
        assert s3.client.list_objects_v2(Bucket="team")["KeyCount"] == 0
        assert not (home / "roma.db").exists()

        monkeypatch.setenv("ROMA_STORAGE_URL", "s3://absent")
        check = await database_check()
        assert check.status == "failed" and "absent" in check.detail
