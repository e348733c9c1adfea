"""A filled-in value stays a value in SQL, Python and commands."""

import subprocess

import duckdb
import pytest

from roma_engine.text.templates import fill

TEXTS = [
    "plain",
    "O'Brien",
    'say "hi"',
    "x'; DROP TABLE t; --",
    "a\\",
    "a\\'b",
    "$$ || $(id) `id`",
    "{x}\n'''\"\"\"",
    "",
]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("form", ["{v}", "'{v}'", "e'{v}'", "$${v}$$", "/* it's */ '{v}' -- {v}", "left('{v}.', -1)"])
def test_in_sql(form, text):
    sql = fill({"sql": f"SELECT {form}"}, {"v": text})["sql"]
    assert duckdb.sql(sql).fetchall() == [(text,)]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("form", ["{v}", "'{v}'", '"{v}"', "r'{v}'", "f'{v}'", "'''{v}'''", "'{v}.'[:-1]  # it's {v}"])
def test_in_python(form, text):
    names = {}
    exec(fill({"code": f"got = {form}"}, {"v": text})["code"], names)
    assert names["got"] == text


@pytest.mark.parametrize("form", ["{v}", "'{v}'", '"{v}"'])
def test_in_a_command(form):
    command = "; ".join(fill({"command": f"printf '%s|' {form}"}, {"v": text})["command"] for text in TEXTS)
    assert subprocess.check_output(["sh", "-c", command], text=True) == "|".join(TEXTS) + "|"


def test_numbers_keep_their_types_and_other_braces_stay():
    template = {"n": "{v}", "sql": "SELECT 1-{v}", "query": "SELECT * FROM t WHERE a = {w}", "q": "{w} {other}"}
    assert fill(template, {"v": -2, "w": "it's"}) == {
        "n": -2,
        "sql": "SELECT 1-(-2)",
        "query": "SELECT * FROM t WHERE a = 'it''s'",
        "q": "it's {other}",
    }
