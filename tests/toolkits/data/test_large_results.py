import json
from types import SimpleNamespace

import pytest

from roma_engine import Source, ToolkitConfig, ToolResult
from roma_toolkits.data import toolkit as data
from roma_toolkits.data.large_results import save_table
from roma_toolkits.http import rows as replies
from tests.toolkits.context import Context

ROWS = [{"id": n, "price": {"usd": n / 2}} for n in range(1000)]


@pytest.mark.parametrize(
    ("result", "kept"),
    [
        (ToolResult(text="Note: prices are old.\n...", data=ROWS, sources=[Source(uri="x:y")]), "prices are old"),
        (ToolResult(text=json.dumps(ROWS)), ""),
        (ToolResult(text=json.dumps(ROWS), data={"result": json.dumps(ROWS)}), ""),
        (ToolResult(text=json.dumps({"next": "abc", "result": {"rows": ROWS}})), '{"next": "abc"}'),
        (ToolResult(text="id,price_usd\n" + "".join(f"{n},{n / 2}\n" for n in range(1000))), ""),
    ],
)
async def test_a_tabular_result_becomes_a_table_to_query(tmp_path, result, kept):
    context = Context(tmp_path)
    saved = await save_table(result, "prices_1", context)
    for part in ("table prices_1", "1,000 rows", "id BIGINT, price_usd DOUBLE", "1 | 0.5", kept):
        assert part in saved.text
    assert len(saved.text) < 1000
    assert (saved.data, saved.sources) == (result.data, result.sources)
    total = await context.use(
        data.toolkit(ToolkitConfig(tmp_path)), "query", sql="SELECT sum(price_usd) n FROM prices_1"
    )
    await context.cleanups[0]()
    assert total.data == [{"n": 249750}]


async def test_a_services_note_outlives_its_rows(tmp_path):
    reply, note = SimpleNamespace(source=Source(uri="x:y")), "The range has more rows: go on with start=2025-01-01."
    result = await replies.table(reply, ({"id": n, "price_usd": n / 2} for n in range(1000)), note)
    saved = await save_table(result, "t", Context(tmp_path))
    assert "1,000 rows" in saved.text and note in saved.text


@pytest.mark.parametrize(
    "text",
    [
        "It rained, and we stayed in.\nThen, at last, it stopped.\n" * 500,
        "".join(f"Line {n} of a long poem, which has a comma.\n" for n in range(500)),
        json.dumps({"a": ROWS, "b": ROWS}),
        json.dumps({"article": "word " * 2000, "links": ROWS}),
        json.dumps([{"text": "word " * 2000}]),
        json.dumps(list(range(5000))),
        '"' + "open " * 5000,
    ],
    ids=range(7),
)
async def test_any_other_result_is_unchanged(tmp_path, text):
    result = ToolResult(text=text)
    assert await save_table(result, "t", Context(tmp_path)) is result
    assert not list(tmp_path.iterdir())
