"""Profiles, and citations checked by code."""

import json
import re

import pytest

from roma_engine import Source, Tool, Toolkit, ToolResult
from tests.harness import Refused, inside
from tests.provider import plan, splitting

PAGES = {"a": "Alpha was founded in the year 1901.", "b": "Beta makes bicycles.", "both": "Both are old."}


def library(fetched):
    async def read(name: str) -> ToolResult:
        """Read a page."""
        fetched.append(name)
        return ToolResult(text=PAGES[name], sources=[Source(uri=f"https://example.org/{name}", title=name)])

    return [Toolkit("pages", "Pages.", [Tool.of(read)])]


def reading(*names):
    return [{"tool": "pages__read", "arguments": {"name": name}} for name in names]


def claims(text):
    return " ".join(re.findall(r"claim-\w+ \[\d+\]", text))


async def test_marks_survive_every_level_and_identical_calls_are_made_once(home):
    def leaves(call):
        if call.role == "executor":
            return f"claim-{call.task} [2] claim-both [1]" if call.tool_outputs else reading("both", call.task)
        return claims(call.text) if call.role == "aggregator" else None

    fetched = []
    script = splitting("root", "b", {"id": "inner", "atomic": False}, then=splitting("inner", "a", then=leaves))
    async with inside(script, toolkits=library(fetched)) as host:
        result = await host.solve(goal="root", profile="search")
    assert (result["status"], result["answer"]) == (
        "completed",
        "claim-b [1] claim-both [2] claim-a [3] claim-both [2]",
    )
    assert [source["title"] for source in result["sources"]] == ["b", "both", "a"]
    assert sorted(fetched) == ["a", "b", "both"]
    assert "[3] a <https://example.org/a>" in (home / "runs" / result["run_id"] / "files" / "answer.md").read_text()
    assert all(re.search(r"<today>\n\d{4}-", call.text) for call in host.calls)


async def test_a_hosts_own_sources_continue_the_numbering(home):
    async with inside() as host:
        state = await host.solve(goal="root", profile="search", subtasks=plan("a", "b")["subtasks"])
        answers = [
            {"id": request["id"], "text": f"claim-{name} [1]", "sources": [{"uri": f"https://example.org/{name}"}]}
            for request, name in zip(state["requests"], "ab", strict=True)
        ]
        state = await host.respond(run_id=state["run_id"], answers=answers)
        result = await host.play(state, lambda call: claims(call.text) if call.role == "aggregator" else None)
    assert result["answer"] == "claim-a [1] claim-b [2]"
    assert [source["origin"] for source in result["sources"]] == ["host", "host"]


@pytest.mark.parametrize("mended", [True, False])
async def test_an_invented_citation_goes_to_the_verifier_and_is_flagged_if_it_stays(home, mended):
    invented = 'It "was founded in the year 1800" [1], says https://example.org/invented [7].'

    def script(call):
        if call.role == "verifier":
            return {"ok": not (mended and "<faults>" in call.text)}
        if call.role != "executor":
            return None
        honest = 'It "was founded in the year 1901" [1], says https://example.org/a.'
        return (honest if "<objection>" in call.text else invented) if call.tool_outputs else reading("a")

    async with inside(script, toolkits=library([])) as host:
        result = await host.solve(goal="root", profile="search")
    before, _, shown = next(call.text for call in host.calls if call.role == "verifier").partition("<faults>")
    assert f"<source_excerpts>\n[1] {PAGES['a']}" in before
    assert all(fault in shown for fault in ("[?]", "example.org/invented", "year 1800"))
    assert (result["status"], [gap["code"] for gap in result["gaps"]]) == (
        ("completed", []) if mended else ("partial", ["citation"] * 3)
    )


async def test_brackets_that_are_no_marks_survive_levels_with_more_sources(home):
    plain = "Ages [1-3] are in items[2], and the pair is [1, 2]."

    def leaves(call):
        if call.role == "executor" and call.task == "a":
            return f"{plain} Alpha[1]" if call.tool_outputs else reading("a")
        if call.role == "executor":
            return "Beta [2, 1] [1, 2]" if call.tool_outputs else reading("b", "both")
        return None

    inner = splitting("inner", "b", "a", combine="concat", then=leaves)
    script = splitting("root", {"id": "inner", "atomic": False}, "c", combine="concat", then=inner)
    async with inside(script, toolkits=library([])) as host:
        result = await host.solve(goal="root", profile="write")
    assert result["status"] == "completed"
    assert result["answer"] == f"Beta [1][2] [2][1]\n\n{plain} Alpha [3]\n\nBeta [1][2] [2][1]"
    assert "in a file that you write, cite by address" in next(c.text for c in host.calls if c.role == "executor")


async def test_data_is_checked_and_not_rewritten(home):
    data = {"claim": "Alpha is quite old [1]", "bad": "So is Beta [9]", "sizes": [7]}

    def script(call):
        return (data if call.tool_outputs else reading("a")) if call.role == "executor" else None

    async with inside(script, toolkits=library([])) as host:
        result = await host.solve(goal="root", profile="search", max_depth=0, output_schema={"type": "object"})
    assert result["data"] == data
    assert [gap["reason"] for gap in result["gaps"]] == ["A mark [9] cites no source that a tool returned."]


async def test_ten_thousand_words_come_out_whole_in_a_file(home):
    needs = lambda number: ["outline", *([f"s{number - 1}"] if number else [])]  # noqa: E731
    sections = [{"id": f"s{number}", "kind": "write", "depends_on": needs(number)} for number in range(10)]

    def write(call):
        return f"{call.task} " * 1000 if call.role == "executor" and call.task != "outline" else None

    async with inside(splitting("root", "outline", *sections, combine="concat", then=write)) as host:
        result = await host.solve(goal="root", profile="write")
    words = (home / "runs" / result["run_id"] / "files" / "answer.md").read_text().split()
    assert words == [f"s{number}" for number in range(10) for _ in range(1000)]
    last = next(call.text for call in host.calls if call.task == "s9")
    assert ("result of outline" in last, "s8 s8" in last, "s7 s7" in last) == (True, True, False)


async def test_a_shipped_profile_adds_toolkits_and_restores_none(home):
    (home / "roma.toml").write_text('toolkits = ["calculator"]')
    async with inside() as host:
        prompt = (await host.solve(goal="root", profile="crypto"))["requests"][0]["prompt"]
    assert all(f"\n{name}: " in prompt for name in ("calculator", "coingecko", "binance", "defillama", "data"))
    assert "\nweb: " not in prompt


async def test_an_operators_profile_changes_settings_and_prompts(home):
    (home / "mine").mkdir()
    (home / "mine" / "executor.md").write_text("Be brief.")
    (home / "mine" / "think.more.md").write_text("Rhyme.")
    profile = '[limits]\nmax_depth = 5\n[profiles.mine]\nprompts = "mine"\nverify = "off"\nlimits.max_depth = 0'
    (home / "roma.toml").write_text(profile)
    async with inside(lambda call: None) as host:
        await host.solve(goal="root", profile="mine")
        assert set((await host.describe())["profiles"]) == {"search", "write", "crypto", "mine"}
        (home / "mine" / "excutor.md").write_text("")
        with pytest.raises(Refused, match="Did you mean 'executor'"):
            await host.solve(goal="root", profile="mine")
    [call] = host.calls
    assert re.fullmatch(r"Be brief\.\n\nReason.*\n\nRhyme\.", call.request.messages[0].content)


async def test_the_search_profile_reads_private_documents_offline(home, tmp_path):
    (root := tmp_path / "papers").mkdir()
    (root / "alpha.md").write_text("# Alpha\n\nAlpha was founded in the year 1901.")
    (home / "roma.toml").write_text(f"toolkits = []\nroots = {json.dumps([str(root)])}")

    def script(call):
        if call.role != "executor":
            return None
        search = {"tool": "documents__search", "arguments": {"query": "When was Alpha founded?"}}
        return '"founded in the year 1901" [1]' if call.tool_outputs else search

    async with inside(script) as host:
        result = await host.solve(goal="root", profile="search")
    assert result["status"] == "completed"
    assert result["sources"][0]["uri"].startswith((root / "alpha.md").as_uri())


async def test_a_nested_agents_marks_are_renumbered_for_the_leaf_that_called_it(home):
    async def ask() -> ToolResult:
        """Ask an agent."""
        return ToolResult(text="claim-inner [1]", sources=[Source(uri="https://example.org/inner")], cites=True)

    def script(call):
        calls = [*reading("a"), {"tool": "agent__ask", "arguments": {}}]
        return (claims(call.text) if call.tool_outputs else calls) if call.role == "executor" else None

    async with inside(script, toolkits=[*library([]), Toolkit("agent", "An agent.", [Tool.of(ask)])]) as host:
        result = await host.solve(goal="root", profile="search")
    assert (result["answer"], result["sources"][0]["uri"]) == ("claim-inner [1]", "https://example.org/inner")
