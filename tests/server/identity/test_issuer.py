import time

import anyio
import jwt
import pytest

from tests.identities import AUDIENCE, RUNS, issuing, team

DISCOVERY, KEYS = "/realm/.well-known/openid-configuration", "/realm/keys"


@pytest.fixture
def issuer(home):
    with issuing() as server:
        (home / "roma.toml").write_text(server.settings('admins = ["boss"]\nscopes = ["roma", "offline_access"]'))
        yield server


async def status(server, token):
    return (await server.get(token=token)).status_code


async def test_a_refusal_leads_a_host_to_the_issuer(issuer, monkeypatch):
    monkeypatch.setenv("ROMA_PUBLIC_URLS", "https://roma.example.com,https://second.example.com")
    async with team() as server:
        path = "/.well-known/oauth-protected-resource/mcp"
        challenge = (await server.get("/mcp")).headers["www-authenticate"]
        assert challenge == f'Bearer resource_metadata="https://roma.example.com{path}", scope="roma offline_access"'
        metadata = (await server.get(path)).json()
        assert (metadata["resource"], metadata["authorization_servers"]) == (AUDIENCE, [issuer.url])
        assert metadata["scopes_supported"] == ["roma", "offline_access"]
        other = await server.get(path.removesuffix("/mcp"), Host="second.example.com")
        assert other.json()["resource"] == "https://second.example.com/mcp"


async def test_subjects_are_identities_apart_from_each_other_and_from_named_tokens(issuer):
    async with team() as server:
        run = f"{RUNS}/{(await server.post(issuer.token(), goal='g')).json()['run_id']}"
        callers = [issuer.token(), issuer.token(sub="boss"), issuer.token(sub="b"), await server.member("a")]
        callers.append(await server.member("boss"))
        assert [(await server.get(run, token)).status_code for token in callers] == [200, 200, 404, 404, 404]


async def test_each_kind_of_asymmetric_key_works(issuer):
    algorithms = ("RS256", "PS256", "ES256", "EdDSA")
    issuer.documents[KEYS]["keys"] += ["junk", {"kty": "unheard of"}, {"kty": "RSA"}]
    for algorithm in algorithms:
        issuer.add_key(algorithm, algorithm)
    async with team() as server:
        for algorithm in algorithms:
            assert await status(server, issuer.token(algorithm, aud=["other", AUDIENCE])) == 200
            assert await status(server, issuer.token(algorithm, header={})) == 200


async def test_a_wrong_token_is_refused_with_its_reason(issuer):
    issuer.add_key("unpublished", publish=False)
    issuer.add_key("for encryption", use="enc")
    issuer.add_key("for another algorithm", "PS256", alg="RS256")
    issuer.documents[KEYS]["keys"].append({"kty": "oct", "kid": "shared", "k": "a2tr" * 16})
    cases = [
        (issuer.token(exp=time.time() - 120), "expired"),
        (issuer.token(nbf=time.time() + 600), "not valid yet"),
        (issuer.token(aud="other"), "another audience"),
        (issuer.token(iss=issuer.url[:-1]), "another issuer"),
        *((issuer.token(**{claim: None}), "lacks") for claim in ("iss", "aud", "sub", "exp")),
        *((issuer.token(sub=subject), "sub must") for subject in ("", "a\0", "x" * 256)),
        *((issuer.token(key), "not signed") for key in list(issuer.keys)[1:]),
        (issuer.token("unpublished", header={"kid": "first"}), "not signed"),
        (jwt.encode(issuer.claims(), None, "none"), "must be signed"),
        (jwt.encode(issuer.claims(), "k" * 48, "HS256", {"kid": "shared"}), "must be signed"),
        ("not.a.token", "malformed"),
    ]
    async with team() as server:
        for token, reason in cases:
            refusal = await server.get(token=token)
            assert (refusal.status_code, reason in refusal.text) == (401, True), (reason, refusal.text)
            assert 'error="invalid_token"' in refusal.headers["www-authenticate"]


async def test_keys_are_fetched_once_and_again_for_a_new_key_but_not_for_every_unknown_one(issuer, monkeypatch):
    monkeypatch.setattr("roma_server.identity.issuer.PAUSE_SECONDS", 600)
    async with team() as server:
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(status, server, issuer.token())
        assert issuer.asked == [DISCOVERY, KEYS]
        issuer.documents[KEYS]["keys"].clear()
        issuer.add_key("second")
        assert await status(server, issuer.token("second")) == 200
        assert {await status(server, issuer.token()) for _ in range(10)} == {401}
        assert issuer.asked.count(KEYS) == 3


async def test_a_withdrawn_key_stops_working_when_the_cache_ages(issuer, monkeypatch):
    async with team() as server:
        assert await status(server, issuer.token()) == 200
        issuer.documents[KEYS]["keys"].clear()
        monkeypatch.setattr("roma_server.identity.issuer.FRESH_SECONDS", 0)
        assert await status(server, issuer.token()) == 401


async def test_known_keys_outlast_a_short_outage_and_named_tokens_a_long_one(issuer, monkeypatch):
    async with team() as server:
        assert await status(server, issuer.token()) == 200
        issuer.documents.clear()
        monkeypatch.setattr("roma_server.identity.issuer.FRESH_SECONDS", 0)
        assert await status(server, issuer.token()) == 200
        monkeypatch.setattr("roma_server.identity.issuer.STALE_SECONDS", 0)
        assert await status(server, issuer.token()) == 503
        assert await status(server, await server.member("a")) == 200


async def test_an_issuer_without_openid_discovery_is_found_by_rfc_8414(issuer):
    issuer.documents["/.well-known/oauth-authorization-server/realm"] = issuer.documents.pop(DISCOVERY)
    async with team() as server:
        assert await status(server, issuer.token()) == 200


async def test_an_issuer_that_goes_by_another_name_is_not_trusted(issuer, caplog):
    issuer.documents[DISCOVERY]["issuer"] += "/"
    async with team() as server:
        assert await status(server, issuer.token()) == 503
    assert "must match exactly" in caplog.text
