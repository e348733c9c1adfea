"""The reference names everything that tests/released/surface.txt promises."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SURFACE = (ROOT / "tests/released/surface.txt").read_text("utf-8")
CRYPTO_TOOLKITS = ("arkham", "binance", "coingecko", "defillama")


def released(pattern):
    found = re.findall(f"^{pattern}$", SURFACE, re.MULTILINE)
    assert found
    return found


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def with_linked_pages(name):
    linked = re.findall(r"\]\(([\w-]+)\.md", page(name))
    return "\n".join(map(page, {name, *linked}))


def names_in(text):
    """The words that are set as code."""
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(code)))


def lines_naming(name, text):
    return "\n".join(line for line in text.splitlines() if re.search(rf"`{name}\b", line))


def test_every_tool_argument_and_result_field():
    names = {
        *released(r"tool (\w+)"),
        *released(r"tool \S+\.(\w+)"),
        *released(r"response (?:Result|RunList|Trace|Work)\S*\.(\w+)"),
        *released(r"result describe\.(?:executors\[\]\.)?(\w+)"),
    }
    assert names - names_in(page("tools")) == set()


def test_every_command_and_flag():
    text = page("cli")
    assert [command for command in released(r"command roma-mcp ([a-z ]+)") if not lines_naming(command, text)] == []
    missing = []
    for command, flag in released(r"command roma-mcp ([a-z ]+)\.(-[\w-]+)"):
        row = lines_naming(command, text)
        if "On its page" in row:
            row = page(re.search(r"\]\(([\w-]+)\.md", row)[1])
        if flag not in names_in(row):
            missing.append(f"{command} {flag}")
    assert missing == []


def test_every_setting():
    assert set(released(r"setting roma\.(?:limits\.)?(\w+)")) - names_in(page("settings")) == set()
    nested = set(released(r"setting roma\S*\.(\w+)"))
    assert nested - names_in(with_linked_pages("settings")) == set()


def test_every_tool_of_a_toolkit_and_its_arguments():
    text = with_linked_pages("toolkits")
    missing = []
    for toolkit, tool, argument in released(r"toolkit ([a-z]+)__(\w+)(?:\.(\w+))?"):
        row = lines_naming(f"{toolkit}__{tool}", text)
        if toolkit == "web":
            row = lines_naming(tool, page("web"))
        if toolkit in CRYPTO_TOOLKITS:
            row = lines_naming(tool, page("crypto"))
            argument = ""  # Only models call these, and they are given the schemas.
        if not row or (argument and argument not in names_in(row)):
            missing.append(f"{toolkit}__{tool} {argument}")
    assert missing == []
