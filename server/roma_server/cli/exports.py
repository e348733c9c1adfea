"""What `export` writes, in each form."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from roma_engine import Result, RomaError, Source
from roma_engine.citations.bibliography import Bibliography
from roma_engine.citations.marks import cited
from roma_engine.errors import ToolError, unknown
from roma_engine.history.tree import read_tree
from roma_engine.text.strings import shorten
from roma_server.config.settings import load
from roma_server.contract.caller import Caller
from roma_server.service.replies.traces import moment, node_entry, step_entry
from roma_server.service.runs import Runs
from roma_server.terminal import dollars, inert, one_line
from roma_toolkits.isolated import isolated
from roma_toolkits.report import run_tables
from roma_toolkits.report.documents import Draft, write_document
from roma_toolkits.report.output import Output
from roma_toolkits.report.tables import Rows
from roma_toolkits.report.toolkit import Options

_TITLE_CHARACTERS = 120
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#]")

Run = dict[str, Any]


async def export_run(runs: Runs, caller: Caller, run_id: str, form: str, name: str, table: str | None) -> Output:
    """`name` is that of the file to be written, if there is one."""
    run = await _read_whole_run(runs, caller, run_id)
    if form in ("json", "md"):
        text = _markdown(run) if form == "md" else json.dumps(run, ensure_ascii=False, indent=2)
        return Output(f"{inert(text)}\n".encode(errors="replace"))

    made = [artifact["name"] for artifact in run["artifacts"] if artifact["name"].lower().endswith(f".{form}")]
    namesakes = [path for path in made if PurePosixPath(path).name == name]
    if len(namesakes) == 1 and not table:
        content = await runs.file(caller, run["run_id"], namesakes[0])
        output = Output(content, [f"This is a copy of the run's own {namesakes[0]}"])
    else:
        output = await _make(run, runs.wiring.workspace(run["run_id"]).folder, form, table, made)
    if run["status"] == "completed":
        return output
    return Output(output.content, [*output.notes, f"The run's status is {run['status']}, so this may be incomplete"])


async def _make(run: Run, workspace: Path, form: str, table: str | None, made: list[str]) -> Output:
    options = Options.model_validate(load().tools.get("report", {}))
    seconds = options.timeout_seconds
    hints = []
    if made and form != "csv":
        hints.append(f"The run itself made {', '.join(made[:10])}. For a copy, give -o that file's name")
    try:
        if form == "xlsx":
            output = await isolated(run_tables.as_workbook, workspace, _tables(run, table), seconds=seconds)
        elif form == "csv":
            output = await isolated(run_tables.as_csv, workspace, _one_table(run, table), seconds=seconds)
        else:
            draft = _draft(run, workspace, form)._replace(paper=options.paper)
            output = await isolated(write_document, draft, seconds=seconds)
    except (RomaError, ToolError) as error:
        raise RomaError(" ".join([str(error), *(f"{hint}." for hint in hints)])) from None
    return Output(output.content, [*output.notes, *hints])


async def _read_whole_run(runs: Runs, caller: Caller, run_id: str) -> Run:
    run = await runs.get(caller, run_id)
    spec = await runs.store.spec(run.id)
    steps = await runs.store.steps(run.id, inputs=True)
    tree = await read_tree(runs.store, run)

    nodes: dict[str, Any] = {}
    for node in tree.values():
        nodes[node.id] = node_entry(node) | {"goal": node.goal, "result": None, "steps": []}
    for step in sorted(steps, key=lambda step: step.role == "result"):  # A node's result comes last.
        if step.node_id not in nodes:
            continue
        inputs = json.loads(step.inputs or "null")
        output = json.loads(step.output or "null")
        nodes[step.node_id]["steps"].append(step_entry(step) | {"inputs": inputs, "output": output})
        if step.role == "result":
            nodes[step.node_id]["result"] = output.get("text")

    return {
        "goal": spec.goal,
        "started_at": moment(run.started),
        "settings": spec.model_dump(mode="json"),
        **await runs.state(run),
        "nodes": list(nodes.values()),
    }


def _result(node: dict[str, Any]) -> Result:
    outputs = [step["output"] for step in node["steps"] if step["role"] == "result"]
    return Result.model_validate(outputs[0]) if outputs else Result()


def _markdown(run: Run) -> str:
    """Each node numbers its own sources, so its marks are renumbered to match the one list."""
    bibliography = Bibliography(run["settings"]["citations"])
    for source in run["sources"]:
        bibliography.add(Source.model_validate(source))
    nodes = []
    for node in run["nodes"][1:]:  # The first is the root, whose result is the answer.
        text = bibliography.adopt(_result(node), with_key=False)
        nodes += [f"## {node['id']} {one_line(node['goal'])} ({node['status']})", text]

    usage = run["usage"]
    cost = dollars(usage["cost_usd"])
    parts = [
        f"# {one_line(run['goal'])}",
        f"Run {run['run_id']} of {run['started_at']}: {run['status']}. {usage['model_calls']} model calls, {cost}.",
        run["answer"] or "There is no answer.",
    ]
    if run["gaps"]:
        lines = [f"- {gap['node_id']} {one_line(gap['goal'])}: {one_line(gap['reason'])}" for gap in run["gaps"]]
        parts += ["## Gaps", "\n".join(lines)]
    if bibliography.sources:
        numbered = enumerate(bibliography.sources, 1)
        lines = [f"{number}. {one_line(source.title)} {one_line(source.uri)}" for number, source in numbered]
        parts += ["## Sources", "\n".join(lines)]
    return "\n\n".join(parts + nodes)


def _draft(run: Run, workspace: Path, form: str) -> Draft:
    """The answer as a reader is sent it: with a title, what it lacks and its references, and nothing of the run."""
    if not run["answer"]:
        raise RomaError(f"The run has no answer: its status is {run['status']}. A .md or .json file shows its work.")
    result = _result(run["nodes"][0])
    tables = run_tables.tables_in(result.data)
    body = "\n\n".join(_markdown_table(name, rows, len(tables)) for name, rows in tables.items()) or run["answer"]
    is_marked = run["settings"]["citations"] and not result.raw and result.data is None

    parts = [body]
    if not body.lstrip().startswith("# "):
        first_line = run["goal"].strip().partition("\n")[0]
        parts.insert(0, f"# {_literal(shorten(first_line, _TITLE_CHARACTERS))}")
    if run["gaps"]:
        lines = [f"- {_literal(gap['goal'])}: {_literal(gap['reason'])}" for gap in run["gaps"]]
        parts += ["## What is missing", "\n".join(lines)]

    marks = cited(body) if is_marked else []
    sources = result.sources[: max(marks)] if marks else result.sources  # Those that are cited come first.
    citable = sources if is_marked else []
    return Draft("\n\n".join(parts), workspace, f"report.{form}", citable=citable, listed=sources, is_final=True)


def _markdown_table(name: str, table: Rows, table_count: int) -> str:
    lines = [f"## {_literal(name)}", ""] if table_count > 1 else []
    for row in [table.columns, ["---"] * len(table.columns), *table.rows]:
        cells = ["" if value is None else _literal(str(value)) for value in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _literal(text: str) -> str:
    """One line of Markdown that shows the text as it is."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _tables(run: Run, only: str | None) -> dict[str, run_tables.Table]:
    """The answer's data, and then the tables that the run wrote, such as each for_each's."""
    tables: dict[str, run_tables.Table] = dict(run_tables.tables_in(run["data"]))
    for artifact in run["artifacts"]:
        path = PurePosixPath(artifact["name"])
        if path.suffix.lower() in run_tables.TABLE_FILES:
            tables[run_tables.unused_name(path.stem, tables)] = artifact["name"]
    if not tables:
        raise RomaError(
            "The run has no table: those come from an output_schema, or a CSV file that it wrote. "
            "Export its answer as .docx, .pdf, .html or .md."
        )
    if only is None:
        return tables
    if only not in tables:
        raise RomaError(unknown("table", only, tables))
    return {only: tables[only]}


def _one_table(run: Run, only: str | None) -> run_tables.Table:
    tables = _tables(run, only)
    if len(tables) > 1:
        raise RomaError(f"A CSV file holds one table. Choose with --table from {', '.join(tables)}, or write .xlsx.")
    [table] = tables.values()
    return table
