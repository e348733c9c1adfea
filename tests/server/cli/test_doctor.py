"""`roma-mcp doctor`."""

import json
import sqlite3
import sys
import threading
from collections import Counter
from contextlib import closing

from roma_server.cli import doctor
from tests.harness import cli, inside
from tests.provider import Raw, calling, error, provider
from tests.toolkits.scripted.support import MODERN


async def examine(home, settings=None, servers=None):
    if settings:
        (home / "roma.toml").write_text(settings)
    if servers:
        (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return {check.name: check for check in await doctor.examine()}


def failures(checks):
    return {name: check.detail for name, check in checks.items() if check.status == "failed"}


def test_a_new_set_up_is_well_and_gains_no_run(home):
    ran = cli(home, "doctor")
    assert ran.returncode == 0 and ran.stdout.endswith("All is well.\n")
    assert "ok      toolkit files: " in ran.stdout and "needs no key" in ran.stdout
    assert list(home.glob("runs/*")) == []


def test_broken_settings_and_a_broken_database_are_both_reported_and_servers_still_tried(home):
    (home / "roma.toml").write_text("verfy = 'off'")
    (home / "roma.db").write_bytes(junk := b"not a database" * 100)
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"good": MODERN}}))
    ran = cli(home, "doctor", "--json")
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["ok"]) == (1, False)
    assert [(check["name"], check["status"]) for check in report["checks"]] == [
        ("settings", "failed"),
        ("models and toolkits", "skipped"),
        ("database", "failed"),
        ("server good", "ok"),
    ]
    assert "Did you mean 'verify'" in ran.stdout and "move it aside" in ran.stdout
    assert (home / "roma.db").read_bytes() == junk


async def test_damage_that_opening_does_not_notice_is_found(home):
    async with inside() as host:
        await host.solve(goal="x")
    with closing(sqlite3.connect(home / "roma.db")) as database:
        [(size,)] = database.execute("PRAGMA page_size")
        [(page,)] = database.execute("SELECT max(rootpage) FROM sqlite_master WHERE tbl_name = 'steps'")
    with (home / "roma.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    [(name, detail)] = failures(await examine(home)).items()
    assert name == "database" and "damaged" in detail and "Restore a backup" in detail


async def test_a_file_store_that_cannot_be_written_is_found(home):
    (home / "runs").touch()
    assert str(home.resolve() / "runs") in failures(await examine(home))["database"]


async def test_each_distinct_model_gets_small_calls_and_each_fault_its_remedy(home):
    replies = {
        "planner": error(401, "Incorrect key sk-scripted-key"),
        "atomizer": error(404, "model not found"),
        "aggregator": error(400, "no"),
        "verifier": Raw({"content": ""}, "length"),
    }
    with provider(lambda call: replies.get(call.role, "ok")) as service:
        checks = await examine(home, service.settings() + '[profiles.own.models.write]\nmodel = "openai/poet"')
    found = failures(checks)
    assert set(found) == {"model planner", "model atomizer", "model aggregator"}
    assert "Set the provider's key" in found["model planner"] and "sk-scripted-key" not in str(checks)
    assert "Correct the model's name" in found["model atomizer"] and "[models]" in found["model aggregator"]
    answering = ("executor", "verifier", "poet")
    assert "openai/poet answered" in checks["model own.write"].detail
    assert Counter(call.role for call in service.calls) == dict.fromkeys(replies, 1) | dict.fromkeys(answering, 3)
    assert {call.body.get("max_tokens") or call.body["max_completion_tokens"] for call in service.calls} == {2048}


async def test_each_model_is_tried_with_a_tool_and_a_schema_and_what_fell_back_is_said(home):
    def script(call):
        if call.role == "planner" and call.tools:
            return error(400, "This model does not support tools")
        if call.role == "verifier":
            return "ok"
        if call.tools:
            return calling((call.tools[0], {"city": "Oslo"}))
        if "Oslo" in call.task:
            return {"tool": "weather__today", "arguments": {"city": "Oslo"}}
        return {"sum": 5}

    with provider(script) as service:
        checks = await examine(home, service.settings())
    able, textual, weak = (checks[f"model {role}"] for role in ("executor", "planner", "verifier"))
    assert able.detail.splitlines()[1:] == ["It called a tool natively.", "Its reply fitted a schema."]
    assert "not natively. " in textual.detail and not textual.warns
    assert weak.warns and "did not call a tool" in weak.detail and "did not fit" in weak.detail
    assert not failures(checks)


async def test_a_setting_that_a_program_would_ignore_is_reported(home):
    checks = await examine(home, '[models.default]\ncli = "claude"\ntemperature = 0')
    assert list(failures(checks)) == ["models"] and "temperature" in checks["models"].detail


async def test_a_model_and_its_fallback_are_judged_apart(home):
    with provider(lambda call: error(401, "no") if call.role == "first" else "ok") as service:
        table = f'model = "openai/first"\nfallback = "openai/second"\napi_base = "{service.url}"\napi_key = "sk-test"'
        checks = await examine(home, f"[models.default]\n{table}")
    assert (checks["model default"].status, checks["model default fallback"].status) == ("failed", "ok")


async def test_command_models_are_run(home):
    commands = {"default": [sys.executable, "-c", "print('ok')"], "planner": ["no-such-agent"], "verifier": ["true"]}
    checks = await examine(home, "".join(f"[models.{k}]\ncommand = {json.dumps(v)}\n" for k, v in commands.items()))
    assert checks["model default"].status == "ok"
    assert "absolute path" in failures(checks)["model planner"] and "empty" in failures(checks)["model verifier"]


async def test_a_model_that_never_answers_is_given_up_on(home, monkeypatch):
    monkeypatch.setattr(doctor, "CHECK_SECONDS", 1)
    released = threading.Event()
    with provider(lambda call: released.wait(60) and "late") as service:
        checks = await examine(home, f'[models.default]\nmodel = "openai/m"\napi_base = "{service.url}"\napi_key = "k"')
        released.set()
    assert "No answer came within 1 s" in failures(checks)["model default"]


async def test_each_toolkit_and_server_is_judged_by_itself(home):
    dying = {"command": sys.executable, "args": ["-c", "import sys; sys.exit('no licence')"]}
    servers = {"good": MODERN, "missing": {"command": "no-such-server"}, "dying": dying, "odd": {}}
    checks = await examine(home, 'toolkits = ["calculator", "filez", "code"]\n[tools.code]\nbogus = 1', servers)
    found = failures(checks)
    assert checks["toolkit calculator"].status == checks["server good"].status == "ok"
    assert "Did you mean 'files'" in found["toolkit filez"] and "[tools.code]" in found["toolkit code"]
    assert "absolute path" in found["server missing"] and "no licence" in found["server dying"]
    assert '"command" or a "url"' in found["server odd"]


async def test_folders_that_the_settings_name_must_exist(home):
    assert "take it out of roots" in failures(await examine(home, 'roots = ["gone"]'))["settings"]
    assert "does not exist" in failures(await examine(home, '[profiles.own]\nprompts = "gone"'))["settings"]
