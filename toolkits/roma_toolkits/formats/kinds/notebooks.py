"""A Jupyter notebook as Markdown: its cells, each with what it printed."""

import json
import re
from typing import Any

from roma_toolkits.formats.document import Document, storable
from roma_toolkits.formats.kinds.html import read_html

_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


def read_notebook(text: str) -> Document:
    notebook = json.loads(text)
    if "worksheets" in notebook:  # The format before 2015.
        cells = [cell for sheet in notebook["worksheets"] for cell in sheet["cells"]]
    else:
        cells = notebook["cells"]
    metadata = notebook.get("metadata", {})
    language = metadata.get("language_info", {}).get("name", "")
    blocks = []
    for number, cell in enumerate(cells, 1):
        source = _joined(cell.get("source") or cell.get("input"))
        if cell.get("cell_type") == "code":
            source = f"```{language}\n{source}\n```"
        blocks.append(f"[Cell {number}]\n{source}")
        blocks += [f"[Output]\n{_output(output)}" for output in cell.get("outputs", [])]
    title = storable(str(metadata.get("title", "")))
    return Document(title, storable("\n\n".join(blocks)), is_reduced=True)


def _output(output: dict[str, Any]) -> str:
    if "ename" in output:
        return f"{output['ename']}: {output.get('evalue', '')}"
    data = output.get("data", {})
    if any(kind.startswith("image/") for kind in data):
        return "(a picture, which is not read)"
    if "text/html" in data and (text := read_html(_joined(data["text/html"]), "An output").text):
        return text
    return _COLOUR_CODE.sub("", _joined(output.get("text") or data.get("text/markdown") or data.get("text/plain")))


def _joined(lines: str | list[str] | None) -> str:
    return "".join(lines or "").replace("\r\n", "\n").rstrip()
