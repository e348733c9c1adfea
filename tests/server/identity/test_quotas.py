import time
from types import SimpleNamespace

import anyio
import pytest

from roma_engine import Reply, Traits
from roma_engine.errors import Interruption
from roma_engine.values.tasks import Usage
from roma_server.config import settings
from roma_server.contract.caller import Caller
from roma_server.identity import quotas, tokens
from tests.identities import RUNS, issuing, team
from tests.provider import splitting

PRICED = Traits(max_tokens=1000, input_price=0.0, output_price=0.001)


def a_dollar_a_leaf(call):
    if call.role == "executor":
        length = call.request.max_tokens
        return Reply(text="done", usage=Usage(model_calls=1, output_tokens=length, cost_usd=length / 1000))
    return Reply(text='{"atomic": true, "ok": true}', usage=Usage(model_calls=1))


async def allowance(server, response):
    assert response.status_code == 200, response.text
    return (await server.runs.store.spec(response.json()["run_id"])).limits.max_cost_usd


async def at_once(servers, token, requests):
    responses = []

    async def send(server, arguments):
        responses.append(await server.post(token, goal="g", wait_seconds=0, **arguments))

    async with anyio.create_task_group() as tasks:
        for number, arguments in enumerate(requests):
            tasks.start_soon(send, servers[number % len(servers)], arguments)
    assert {response.status_code for response in responses} <= {200, 429}
    return [response for response in responses if response.status_code == 200]


async def test_simultaneous_requests_to_two_servers_meet_both_limits_exactly(home):
    (home / "roma.toml").write_text("[quotas.a]\nmax_concurrent_runs = 3\n[quotas.b]\ndaily_cost_usd = 7")
    async with team() as first, team() as second:
        assert len(await at_once([first, second], await first.member("a"), [{}] * 20)) == 3
        started = await at_once([first, second], await first.member("b"), [{"max_cost_usd": 2}] * 20)
        assert sorted([await allowance(first, response) for response in started]) == [1, 2, 2, 2]
        assert len(await first.runs.store.recent_runs()) == 7


async def test_a_repeated_request_is_never_refused(home):
    (home / "roma.toml").write_text("[quotas.default]\nmax_concurrent_runs = 1\ndaily_cost_usd = 1")
    async with team() as first, team() as second:
        token, same = await first.member("a"), [{"request_id": "same"}]
        responses = [*await at_once([first, second], token, same * 10), *await at_once([first], token, same)]
    assert (len(responses), len({response.json()["run_id"] for response in responses})) == (11, 1)


async def test_a_run_keeps_its_place_until_it_ends_so_no_resume_or_rerun_adds_one(home):
    def script(call):
        if call.task == "broken":
            raise Interruption("no_credit", "No credit.")

    (home / "roma.toml").write_text("[quotas.default]\nmax_concurrent_runs = 2")
    async with team(script) as server:
        token = await server.member("a")
        runs = [
            (await server.post(token, goal=g, review=["answer"] * (g == "waits"))).json()
            for g in ("ends", "broken", "waits")
        ]
        assert [run["status"] for run in runs] == ["completed", "interrupted", "needs_approval"]
        ended, broken, waiting = (run["run_id"] for run in runs)
        for path, arguments in (("", {"goal": "g"}), (f"/{ended}/rerun", {"node_id": "0"})):
            refusal = await server.post(token, path, **arguments)
            assert refusal.status_code == 429
            assert all(word in refusal.text for word in ("max_concurrent_runs = 2", "cancel", broken, waiting))
        assert len((await server.get(RUNS, token)).json()["runs"]) == 3
        assert (await server.post(token, run_id=broken)).status_code == 200
        assert (await server.post(token, f"/{waiting}/approve")).json()["status"] == "completed"
        assert (await server.post(token, goal="g")).status_code == 200


async def test_the_daily_cap_binds_over_runs_and_reruns_until_the_next_day(home, monkeypatch):
    (home / "roma.toml").write_text("[quotas.default]\ndaily_cost_usd = 4")
    async with team(splitting("wide", *"abcdefgh", then=a_dollar_a_leaf), traits=PRICED) as server:
        token = await server.member("a")
        first = await server.post(token, goal="one")
        assert (await allowance(server, first), first.json()["usage"]["cost_usd"]) == (4, 1)
        assert await allowance(server, await server.post(token, f"/{first.json()['run_id']}/rerun", node_id="0")) == 3
        wide = await server.post(token, goal="wide")
        assert (await allowance(server, wide), wide.json()["error"]["code"]) == (2, "max_cost_usd")
        spent = 2 + (await server.runs.store.run(wide.json()["run_id"])).usage.cost_usd
        assert 3 < spent <= 4
        again = await server.post(token, f"/{wide.json()['run_id']}/rerun")
        assert await allowance(server, again) == pytest.approx(4 - spent)
        spent += (await server.runs.store.run(again.json()["run_id"])).usage.cost_usd
        assert spent <= 4

        (home / "roma.toml").write_text("[quotas]\ndefault.daily_cost_usd = 4\na.daily_cost_usd = 3")
        refusal = await server.post(token, f"/{wide.json()['run_id']}/rerun")
        assert refusal.status_code == 429
        assert f"daily_cost_usd = 3: ${spent:.4g} is spent today. Wait until 00:00 UTC" in refusal.text
        assert await allowance(server, await server.post(await server.member("b"), goal="one")) == 4

        tomorrow = time.time() + quotas.DAY_SECONDS
        monkeypatch.setattr(quotas, "time", SimpleNamespace(time=lambda: tomorrow))
        assert await allowance(server, await server.post(token, goal="one")) == 3


async def test_an_open_run_holds_what_it_has_not_spent_and_frees_it_when_it_ends(home):
    (home / "roma.toml").write_text("[quotas.default]\ndaily_cost_usd = 4")
    async with team(a_dollar_a_leaf, traits=PRICED) as server:
        token = await server.member("a")
        run_id = (await server.post(token, goal="g", review=["answer"])).json()["run_id"]
        quota = (await server.runs.describe(Caller("a", admin=False)))["identity"]["quota"]
        assert (quota["spent_today_usd"], quota["held_usd"], quota["open_runs"]) == (1, 3, 1)
        refusal = await server.post(token, goal="g")
        assert (refusal.status_code, run_id in refusal.text) == (429, True)
        await server.post(token, f"/{run_id}/cancel")
        assert await allowance(server, await server.post(token, goal="g")) == 3


@pytest.mark.parametrize(("name", "started"), [("a", 1), ("b", 3), ("c", 2), ("operator", 6)])
async def test_an_identitys_table_overrides_the_default_and_the_operator_has_none(home, name, started):
    (home / "roma.toml").write_text(
        'token = "operators-token"\n[quotas]\ndefault = {max_concurrent_runs = 1, daily_cost_usd = 10}\n'
        "b = {max_concurrent_runs = 3, daily_cost_usd = 100}\nc = {max_concurrent_runs = 3}"
    )
    async with team() as server:
        token = "operators-token" if name == "operator" else await server.member(name)
        assert len(await at_once([server], token, [{}] * 6)) == started


async def test_an_oauth_user_is_limited_from_the_first_request(home):
    with issuing() as issuer:
        (home / "roma.toml").write_text(issuer.settings('[quotas."oauth:a"]\nmax_concurrent_runs = 1'))
        async with team() as first, team() as second:
            assert len(await at_once([first, second], issuer.token(), [{}] * 12)) == 1
            assert await tokens.listed(first.store) == []


def test_a_variable_sets_the_quota_of_a_name_with_capitals(home, monkeypatch):
    monkeypatch.setenv("ROMA_QUOTAS__Alice__MAX_CONCURRENT_RUNS", "0")
    assert quotas.quota_of(settings.load(), Caller("Alice")).max_concurrent_runs == 0
