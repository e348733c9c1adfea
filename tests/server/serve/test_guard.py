import httpx
import pytest

from roma_engine import RomaError
from roma_engine.errors import StoreError
from roma_server.app import open_runs
from roma_server.config import settings
from roma_server.identity import tokens
from roma_server.serve.guard import guarded
from tests.harness import http_server
from tests.identities import RUNS, bearer, team

PATHS = ("/", "/health", "/openapi.json", "/mcp", "/metrics", "/viewer/runs", RUNS)


def test_the_real_server_binds_loopback_and_guards_every_route(home):
    with http_server(home, ROMA_TOKEN="the-operators-token") as server, httpx.Client(base_url=server.url) as client:
        assert server.url.startswith("http://127.0.0.1:")
        token = bearer("the-operators-token")
        for path in PATHS:
            assert client.get(path, headers=token | {"Host": "other.example"}).status_code == 421
            assert client.get(path, headers=token | {"Origin": "http://other.example"}).status_code == 403
            assert client.get(path).status_code == (200 if path in PATHS[:3] else 401)
        assert client.get(RUNS, headers=token | {"Origin": server.url}).status_code == 200


async def test_a_local_server_answers_only_to_local_names(home):
    async with team() as server:
        for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8765", "[::1]:8765"):
            assert (await server.get(Host=host)).status_code == 200
        for host in ("other.example", "localhost.other.example", "x@localhost", "localhost/x", "192.0.2.1", "[", ""):
            assert (await server.get(Host=host)).status_code == 421


async def test_only_the_servers_own_pages_may_call_it(home):
    async with team() as server:
        assert (await server.get(Origin="http://127.0.0.1:8765")).status_code == 200
        for origin in ("null", "", "http://127.0.0.1:3000", "http://other.example", "http://127.0.0.1:8765.example"):
            assert (await server.get(Origin=origin)).status_code == 403


@pytest.mark.parametrize(
    ("address", "public"), [("0.0.0.0", ""), ("::", ""), ("roma.example", ""), ("127.0.0.1", "https://roma.example")]
)
async def test_serving_beyond_this_machine_needs_a_token(home, monkeypatch, address, public):
    monkeypatch.setenv("ROMA_PUBLIC_URLS", public)
    async with open_runs() as runs:
        with pytest.raises(RomaError, match="set ROMA_TOKEN"):
            await guarded(None, runs, settings.load(), address)
        token = await tokens.add(runs.store, "a")
    async with team(address=address) as server:
        assert (await server.get(Host="roma.example")).status_code == 401
        assert (await server.get(token=token, Host="roma.example")).status_code == 200


async def test_only_the_whole_token_in_its_header_admits(home, monkeypatch):
    monkeypatch.setenv("ROMA_TOKEN", "open.sesame.now\n")
    async with team() as server:
        for header in ("Bearer open.sesame.now", "bearer  open.sesame.now"):
            assert (await server.get(Authorization=header)).status_code == 200
        for header in ("Bearer", "Bearer open", "Bearer open.sesame.now2", "Basic open.sesame.now", b"Bearer \xe9"):
            refusal = await server.get(Authorization=header)
            assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, 'Bearer error="invalid_token"')
            assert "sesame" not in refusal.text
        assert (await server.get(f"{RUNS}?token=open.sesame.now")).headers["www-authenticate"] == "Bearer"
        assert (await server.get("/.well-known/oauth-protected-resource")).status_code == 404


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
async def test_public_urls_are_the_names_and_origins_behind_a_proxy(home, address):
    (home / "roma.toml").write_text('token = "secret-token"\npublic_urls = ["https://Roma.example:443/mcp"]')
    async with team(address=address) as server:

        async def status(**headers):
            return (await server.get(token="secret-token", **headers)).status_code

        assert await status(Host="roma.example", Origin="https://roma.example") == 200
        assert await status(Host="127.0.0.1:8765", Origin="https://roma.example") == 200
        assert await status(Host="roma.example", Origin="http://roma.example") == 403
        assert await status(Host="other.example") == 421
        assert await status(Host="192.0.2.1:8765") == (200 if address == "0.0.0.0" else 421)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('public_urls = ["roma.example"]', "such as https://"),
        ('public_urls = ["https://example.com/roma"]', "no path"),
        ('[oauth]\nissuer = "http://login.example"\naudience = "x"', "https://"),
        ('[oauth]\nissuer = "https://login.example"', "audience"),
        ("[quotas.default]\ndaily_cost = 1", "daily_cost_usd"),
    ],
)
def test_wrong_settings_say_what_would_be_right(home, text, complaint):
    (home / "roma.toml").write_text(text)
    with pytest.raises(RomaError, match=complaint):
        settings.load()


async def test_a_database_fault_admits_nobody_and_tells_a_stranger_nothing(home, monkeypatch):
    async def fail(*_):
        raise StoreError("Cannot use the database /secret/place")

    async with team() as server:
        monkeypatch.setattr(server.store.database, "read", fail)
        refusal = await server.get()
    assert refusal.status_code == 503
    assert "secret" not in refusal.text
