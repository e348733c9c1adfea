import sys

import pytest

from roma_engine import RomaError
from roma_server.config import settings
from tests.harness import inside


def test_the_environment_wins_over_the_file(home, monkeypatch):
    (home / "roma.toml").write_text(
        'roots = ["papers"]\n[limits]\nmax_depth = 1\nmax_nodes = 9\n'
        '[models.default]\ncommand = ["x"]\napi_key = "${MY_KEY}"'
    )
    variables = {
        "ROMA_LIMITS__MAX_DEPTH": "2",
        "ROMA_MODEL": "openai/x",
        "ROMA_TOOLKITS": "files, web",
        "MY_KEY": "123",
    }
    for name, value in (variables | {"ROMA_SOMEONE_ELSES": "1"}).items():
        monkeypatch.setenv(name, value)
    loaded = settings.load()
    model = loaded.models["default"]
    assert (loaded.limits.max_depth, loaded.limits.max_nodes, loaded.toolkits) == (2, 9, ["files", "web"])
    assert (model.model, model.command, model.api_key.get_secret_value()) == ("openai/x", None, "123")
    assert loaded.roots == [home / "papers"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_the_file_reads_as_any_editor_saves_it(home, encoding):
    (home / "roma.toml").write_bytes('# mine\r\n[profiles.a]\r\ndescription\xa0= "café"\r\n'.encode(encoding))
    assert settings.load().profiles["a"].description == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('verfy = "off"', "Did you mean 'verify'"),
        ("[limits]\nmax_dept = 1", "limits: Unknown key 'max_dept'. Did you mean 'max_depth'"),
        ('[models.planer]\nmodel = "x"', "Did you mean 'planner'"),
        ("[limits]\nmax_concurrency = 0", "limits.max_concurrency"),
        ('toolkits = ["wbe"]', "Did you mean 'web'"),
        ('[tools.web]\napi_ky = "sk-very-secret"', "Did you mean 'api_key'"),
        ('[models.default]\napi_key = ["sk-very-secret"]', "api_key"),
        ('token = "${NOT_SET_ANYWHERE}"', "NOT_SET_ANYWHERE"),
        ('roots = ["C:\\Users\\me"]', "single"),
    ],
)
async def test_a_wrong_setting_is_named_with_its_remedy(home, text, message):
    (home / "roma.toml").write_text(text)
    with pytest.raises(RomaError, match=message) as refusal:
        async with inside():
            pass
    assert "sk-very-secret" not in str(refusal.value)


@pytest.mark.parametrize(("name", "meant"), [("ROMA_MODLE", "ROMA_MODEL"), ("ROMA_LIMITS_MAX_DEPTH", "ROMA_LIMITS")])
def test_a_misspelt_variable_is_an_error(home, monkeypatch, name, meant):
    monkeypatch.setenv(name, "1")
    with pytest.raises(RomaError, match=f"Did you mean {meant}"):
        settings.load()


async def test_another_package_adds_a_toolkit_by_entry_point(home, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "greeter-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: greeter\nVersion: 1.0")
    (info / "entry_points.txt").write_text("[roma_mcp.toolkits]\nhello = greeter:toolkit\nbroken = greeter:absent")
    (info.parent / "greeter.py").write_text(
        "from roma_engine import Tool, Toolkit\n"
        "async def greet(name: str) -> str:\n    'Greet.'\n    return 'Hello ' + name\n"
        "def toolkit(config):\n    return Toolkit('hello', 'Greetings.', [Tool.of(greet)])\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    (home / "roma.toml").write_text('toolkits = ["hello", "broken"]')
    async with inside() as host:
        hello, broken = (await host.describe())["executors"]
    del sys.modules["greeter"]
    assert (hello["health"], hello["tools"]) == ("ok", ["hello__greet"])
    assert "could not be loaded" in broken["health"]
