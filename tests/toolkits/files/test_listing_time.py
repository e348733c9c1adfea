"""A listing that runs out of time says so."""

import json

from tests.harness import inside
from tests.items import listing, write_contracts


async def test_items_seconds_bounds_a_listing(home):
    folder = write_contracts(home, 3, 'verify = "off"\n[tools.files]\nitems_seconds = 0.000001\n')
    async with inside(lambda call: None) as host:
        result = await host.solve(goal="List", subtasks=[listing(folder)], combine="last")
    assert result["status"] != "completed"
    assert "time limit of 1e-06 s" in json.dumps(result["gaps"])
