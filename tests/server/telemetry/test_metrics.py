from prometheus_client.parser import text_string_to_metric_families

from roma_engine import Reply
from roma_engine.values.tasks import Usage
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from tests.identities import team


def samples(response):
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = text_string_to_metric_families(response.text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_metrics_count_what_is_stored_so_every_server_reports_the_same(home):
    def script(call):
        usage = Usage(model_calls=1, input_tokens=100, output_tokens=7, cost_usd=0.25)
        return Reply(text='{"atomic": true, "ok": true}', usage=usage)

    odd = Caller('oauth:"x\\y"', admin=False)
    async with team(script) as first, team() as second:
        assert set(samples(await second.get("/metrics")).values()) == {0}
        a, boss = await first.member("a"), await first.member("boss", admin=True)
        usage = (await first.post(a, goal="g")).json()["usage"]
        await first.runs.wait(odd, await first.runs.solve(odd, arguments.Solve(goal="g", review=["answer"])), 60)
        found = samples(await second.get("/metrics", boss))
        assert found == samples(await first.get("/metrics", boss))
        assert [(await first.get("/metrics", token)).status_code for token in (None, a)] == [401, 403]
    assert {key[1:] for key, value in found.items() if key[0] == "roma_runs" and value} == {
        ("a", "completed"),
        (odd.name, "waiting"),
    }
    assert usage["cost_usd"] > 0
    for name in ("model_calls", "input_tokens", "output_tokens", "cost_usd"):
        assert found[f"roma_{name}", "a"] == usage[name]
