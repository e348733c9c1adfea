import json

import httpx
import pytest

from roma_engine import RomaError
from roma_server.contract.caller import Caller
from roma_server.identity import tokens
from tests.harness import cli, http_server
from tests.identities import RUNS, bearer, team

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def test_tokens_from_the_command_line_govern_a_running_server(home):
    with http_server(home) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        assert client.get(RUNS).status_code == 200
        printed = [cli(home, "token", "add", *words).stdout for words in (["a"], ["boss", "--admin"])]
        assert [len(text.split()) for text in printed] == [1, 1]
        a, boss = (bearer(text.strip()) for text in printed)
        assert [client.get("/metrics", headers=who).status_code for who in ({}, a, boss)] == [401, 403, 200]
        stored = b"".join(path.read_bytes() for path in home.glob("roma.db*"))
        assert not any(text.strip().encode() in stored for text in printed)

        def post(who, method, session=None, **params):
            headers = {"Accept": "application/json, text/event-stream", **who, **(session or {})}
            return client.post(
                "/mcp", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, headers=headers
            )

        session = {"Mcp-Session-Id": post(a, "initialize", **HELLO).headers["mcp-session-id"]}
        assert post(boss, "ping", session).status_code == 404
        assert client.get("/mcp", headers=boss | session | {"Accept": "text/event-stream"}).status_code == 404
        assert client.delete("/mcp", headers=boss | session).status_code == 404
        assert post(a, "ping", session).status_code == 200

        run = f"{RUNS}/{client.post(RUNS, json={'goal': 'g'}, headers=a).json()['run_id']}"
        with client.stream("GET", f"{run}/events", headers=a) as stream:
            lines = stream.iter_lines()
            assert any("needs_input" in line for line in lines)
            assert cli(home, "token", "revoke", "a").returncode == 0
            assert client.post(f"{run}/cancel", json={}, headers=boss).json()["status"] == "cancelled"
            assert "cancelled" not in "".join(lines)
        assert post(a, "ping", session).status_code == 401

    listed = json.loads(cli(home, "token", "list", "--json").stdout)["tokens"]
    assert [(t["name"], t["admin"], t["revoked"]) for t in listed] == [("a", False, True), ("boss", True, False)]
    assert [line.split()[:2] for line in cli(home, "token", "list").stdout.splitlines()] == [
        ["a", "revoked"],
        ["boss", "admin"],
    ]


async def test_revoking_the_last_token_leaves_the_server_closed_even_after_a_restart(home):
    async with team() as server:
        token = await server.member("a")
        assert (await server.get(token=token)).status_code == 200
        await tokens.revoke(server.store, "a")
        assert [(await server.get(token=given)).status_code for given in (token, None)] == [401, 401]
    async with team() as server:
        assert [(await server.get(token=given)).status_code for given in (token, None)] == [401, 401]


async def test_a_name_keeps_its_runs_when_its_token_is_replaced(home):
    async with team() as server:
        old = await server.member("a", admin=True)
        run_id = (await server.post(old, goal="g")).json()["run_id"]
        with pytest.raises(RomaError, match="token revoke a"):
            await server.member("a")
        await tokens.revoke(server.store, "a")
        new = await server.member("a")
        assert (await server.get(token=old)).status_code == 401
        assert (await server.get(f"{RUNS}/{run_id}", new)).status_code == 200
        assert (await server.get("/metrics", new)).status_code == 403


async def test_wrong_names_are_refused(home):
    async with team() as server:
        for name in ("", "oauth:a", "default", "two words", "a\n", "x" * 65):
            with pytest.raises(RomaError, match="cannot name a token"):
                await server.member(name)
        token = await server.member("builds")
        with pytest.raises(RomaError, match="Did you mean 'builds'"):
            await tokens.revoke(server.store, "build")
        with pytest.raises(RomaError) as refusal:
            await tokens.revoke(server.store, token)
        assert token not in str(refusal.value)


async def test_a_request_id_is_private_to_its_identity(home):
    async with team() as server:
        runs = [await server.post(await server.member(name), goal="g", request_id="same") for name in "ab"]
    assert len({run.json()["run_id"] for run in runs}) == 2


async def test_a_root_above_home_does_not_open_other_runs(home):
    (home / "roma.toml").write_text('roots = ["..", "shared"]')
    (home / "shared").mkdir()
    for path in (home.parent / "open.txt", home / "shared" / "open.txt"):
        path.write_text("for everyone")
    async with team(lambda call: "a private finding" if call.task == "mine" and call.role == "executor" else None) as s:
        a, b = await s.member("a"), await s.member("b")
        first = (await s.post(a, goal="mine")).json()
        answer = first["artifacts"][0]["path"]
        (home.parent / "link.md").symlink_to(answer)
        for name in (answer, f"file://{answer}", "link.md", "../roma.db", "home/roma.toml", "home/runs/absent"):
            refusal = await s.post(b, goal="g", files=[name])
            assert refusal.status_code == 400, name
            assert "outside the folders" in refusal.text or "is not a file" in refusal.text
        for name in (home.parent / "open.txt", home / "shared" / "open.txt"):
            assert (await s.post(b, goal="g", files=[str(name)])).status_code == 200

        s.calls.clear()
        read = {"id": "x", "goal": "read", "executors": ["files__read"], "arguments": {"path": answer}}
        result = await s.post(b, goal="g", subtasks=[read])
        assert "outside the workspace" in result.text
        assert "private finding" not in result.text + "".join(call.text for call in s.calls)
        described = await s.runs.describe(Caller("b", admin=False))
        assert (described["home"], described["identity"]["name"]) == (None, "b")
        assert first["run_id"] not in json.dumps(described)


@pytest.mark.parametrize("root", [".", "runs", "runs/r0123"])
async def test_a_root_that_is_home_or_its_runs_is_for_admins_alone(home, root):
    async with team(lambda call: None) as server:
        a, boss = await server.member("a"), await server.member("boss", admin=True)
        run_id = (await server.post(a, goal="g")).json()["run_id"]
        (home / "roma.toml").write_text(f'roots = ["{root}"]')
        for refusal in (await server.post(a, goal="g"), await server.post(a, f"/{run_id}/rerun", node_id="0")):
            assert "out of roots" in refusal.json()["error"]
        assert (await server.runs.describe(Caller("a", admin=False)))["roots"] == []
        assert (await server.post(boss, goal="g")).status_code == 200
