"""Jobs over many items: their files, their plans, and a model that reads each item it is shown."""

import csv
import io
import json
import re
from pathlib import Path

CONTRACT = {
    "type": "object",
    "properties": {"vendor": {"type": "string"}, "amount": {"type": "number"}},
    "required": ["vendor", "amount"],
}


def write_contracts(home, count, settings=""):
    """A root with the folder `contracts`, which is returned."""
    folder = home.parent / "root" / "contracts"
    folder.mkdir(parents=True)
    for number in range(1, count + 1):
        (folder / f"c{number}.txt").write_text(f"Vendor: V{number}\nAmount: {number}.10\n")
    (home / "roma.toml").write_text(f"roots = [{json.dumps(str(folder.parent))}]\n{settings}")
    return folder


def listing(path, **arguments):
    return {"id": "list", "goal": "List", "executors": ["files__items"], "arguments": {"path": str(path), **arguments}}


def each(**fields):
    return {"id": "rows", "goal": "Extract", "for_each": "list", "output_schema": CONTRACT, **fields}


def items_of(call):
    """The items in a call's prompt: their contents by id."""
    return dict(re.findall(r'<item id="(\w+)">\n(.*?)\n</item>', call.text, re.DOTALL))


def read_contract(content):
    vendor, amount = re.search(r"Vendor: (.*)\nAmount: (.*)", content).groups()
    return {"vendor": vendor, "amount": float(amount)}


def reading(read=read_contract, then=lambda call: None):
    """A script that gives `read(content)` for each item, and leaves out those for which that is None."""

    def script(call):
        items = items_of(call) if call.role == "executor" else {}
        if not items:
            return then(call)
        values = {item_id: read(content) for item_id, content in items.items()}
        if len(values) == 1:
            return json.dumps(*values.values())
        return {item_id: value for item_id, value in values.items() if value is not None}

    return script


def item_calls(calls):
    """For each call that had items, their contents."""
    return [list(items.values()) for call in calls if call.role == "executor" and (items := items_of(call))]


def table_of(result, name="rows"):
    [path] = [artifact["path"] for artifact in result["artifacts"] if artifact["name"] == f"{name}.csv"]
    return list(csv.DictReader(io.StringIO(Path(path).read_bytes().decode())))
