"""Finding runs by their words, and deleting them, on every face and in both databases."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from roma_engine.storage.tables import search
from roma_engine.values.spec import Spec
from roma_server.contract.caller import Caller
from tests.harness import cli, inside
from tests.identities import RUNS, bearer, team
from tests.team import postgres_server

ANSWERS = {
    "Check the INVOICES": "The late fee at Café Straße is 5%.",
    "東京都の人口を調べる": "約１４００万人です。データは推計。",
    "Name the fee that is late": 'Use snake_case, or "quotes" AND *stars*.',
}
INVOICES, TOKYO, FEE = ANSWERS
FOUND = {
    "voice": [INVOICES],
    "cafe STRASSE": [INVOICES],
    "fee late": [FEE, INVOICES],
    '"late fee"': [INVOICES],
    "invoices fee": [INVOICES],
    "東京": [TOKYO],
    "京": [TOKYO],
    "人口　1400万": [TOKYO],
    "ﾃﾞｰﾀ": [TOKYO],
    "東京都の人口を調べる": [TOKYO],
    "%": [INVOICES],
    "e_c": [FEE],
    '*stars* and "': [FEE],
    "invoices 東京": [],
    "大阪": [],
    "unindexed": [],
    " ": [FEE, TOKYO, INVOICES],
}


def answering(call):
    return ANSWERS.get(call.task) if call.role == "executor" else None


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, home, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("ROMA_DATABASE_URL", request.getfixturevalue("postgres").new_database())


async def goals(host, query):
    return [run["goal"] for run in (await host.get_trace(query=query))["runs"]]


async def test_any_part_of_a_goal_or_an_answer_is_found(database):
    async with inside(answering) as host:
        run_ids = [(await host.solve(goal=goal))["run_id"] for goal in ANSWERS]
        assert {query: await goals(host, query) for query in FOUND} == FOUND
        await host.runs.delete(Caller(), run_ids[2])
        await host.solve(goal="Another")
        assert await goals(host, "fee") == [INVOICES]


async def test_matches_come_in_pages_and_a_text_too_varied_to_index_is_found(database, monkeypatch):
    monkeypatch.setattr(search, "MOST_TERMS", 100)
    async with inside() as host:
        for number in range(70):
            await host.runs.store.create(f"r{number}", Spec(goal="odd" if number % 2 else "even"))
        first = await host.get_trace(query="odd")
        second = await host.get_trace(query="odd", cursor=first["next_cursor"])
        assert [run["run_id"] for run in first["runs"] + second["runs"]] == [f"r{n}" for n in range(69, 0, -2)]
        assert second["next_cursor"] is None

        await host.runs.store.create("long", Spec(goal=" ".join(map(str, range(1000))) + " needle"))
        assert [run["run_id"] for run in (await host.get_trace(query="needle"))["runs"]] == ["long"]
        assert await goals(host, "thimble") == []
        refused = await host.client.call_tool("get_trace", {"run_id": "long", "query": "needle"})
        assert "leave out run_id" in refused.content[0].text


async def test_over_rest_a_caller_finds_and_deletes_only_its_own(database):
    async with team(answering) as server:
        ann = await server.member("ann")
        bob = await server.member("bob")
        run_id = (await server.post(ann, goal=INVOICES)).json()["run_id"]

        async def found(token):
            return [run["run_id"] for run in (await server.get(f"{RUNS}?query=late+fee", token)).json()["runs"]]

        assert (await server.client.delete(f"{RUNS}/{run_id}", headers=bearer(bob))).status_code == 404
        assert (await found(ann), await found(bob)) == ([run_id], [])
        deleted = await server.client.delete(f"{RUNS}/{run_id}", headers=bearer(ann))
        assert deleted.json() == {"run_id": run_id, "warnings": []}
        assert await found(ann) == []


async def test_a_deleted_run_leaves_no_piece_of_its_words_in_the_file(home):
    async with inside(answering) as host:
        await host.solve(goal=INVOICES)
        run_id = (await host.solve(goal=TOKYO))["run_id"]
        await host.solve(goal=FEE)
        await host.runs.delete(Caller(), run_id)
        stored = b"".join(path.read_bytes() for path in home.glob("roma.db*"))
    assert not [character for character in "東京都人口調推計" if character.encode() in stored]
    with closing(sqlite3.connect(home / "roma.db")) as connection:
        connection.execute("INSERT INTO search_index (search_index, rank) VALUES ('integrity-check', 1)")


async def test_the_command_line_finds_runs_of_format_1_by_their_answers(home):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1", home, dirs_exist_ok=True)
    listed = await anyio.to_thread.run_sync(cli, home, "trace", "--query", "result of", "--json")
    assert [run["goal"] for run in json.loads(listed.stdout)["runs"]] == ["finished"]
    async with inside() as host:
        assert await goals(host, "consent") == ["consent"]
        assert "has those words" in (await host.get_trace(query="absent", format="text"))["text"]
