import json

from roma_engine import ToolkitConfig
from roma_toolkits.data import toolkit as data
from tests.toolkits.context import Context


async def test_a_typed_table_is_served_exactly_in_place_of_its_csv(tmp_path):
    types = {"item": "text", "amount": "number", "id": "integer", "day": "date", "due": "date", "tags": "json"}
    rows = [
        ["Cafe\u0301", 0.1, 2**70, "2024-01-02", "2024-01-02", ["a"]],
        ["Café", 0.2, 1, None, "soon", None],
        ["", 1e-7, None, None, None, "x"],
        ["007", None, None, None, None, {"k": 1}],
    ]
    context = Context(tmp_path)
    columns = [{"name": name, "type": kind} for name, kind in types.items()]
    await context.write(".results/tables/deals.json", json.dumps({"columns": columns, "rows": rows}).encode())
    await context.write(".results/tables/none.json", json.dumps({"columns": columns, "rows": []}).encode())
    await context.write("deals.csv", b"item\nwrong\n")
    toolkit = data.toolkit(ToolkitConfig(tmp_path))

    async def query(sql):
        return [list(row.values()) for row in (await context.use(toolkit, "query", sql=sql)).data]

    assert await query("FROM deals WHERE item = 'Cafe\u0301'") == [[*rows[0][:5], '["a"]']]
    assert await query("SELECT item, tags->>'k' FROM deals OFFSET 2") == [["", None], ["007", "1"]]
    assert await query("SELECT sum(amount) = 0.3000001, sum(id) FROM deals") == [[True, 2**70 + 1]]
    assert await query("SELECT typeof(day), typeof(due) FROM deals LIMIT 1") == [["DATE", "VARCHAR"]]
    assert await query("SELECT count(*), sum(amount) FROM none") == [[0, None]]
    await context.cleanups[0]()
