"""Runs, their traces and their files as MCP resources. Reading one never resumes a run."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from anyio import to_thread
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.types import ListResourcesResult, PaginatedRequestParams, Resource, ResourceTemplate

from roma_engine import RomaError
from roma_engine.history.tree import read_tree
from roma_engine.storage.workspace import REFERENCES, history
from roma_engine.text.strings import shorten
from roma_server.contract.caller import Caller
from roma_server.mcp.wire import caller_of, protocol_errors
from roma_server.service import state as results
from roma_server.service import traces
from roma_server.service.runs import Runs

LARGEST_FILE = 20 * 2**20  # Bytes. A resource is one message, which both ends hold in memory.
FILES_LISTED = 20  # Of one run. Its own resource names them all.
JSON = "application/json"
TEMPLATES = [
    ResourceTemplate(
        uri_template="roma://runs/{id}",
        name="run",
        description="A run's status, whole answer, sources, gaps and whatever it waits for.",
        mime_type=JSON,
    ),
    ResourceTemplate(
        uri_template="roma://runs/{id}/trace",
        name="trace",
        description="Every node of a run, with its goal, status, dependencies, timing and usage.",
        mime_type=JSON,
    ),
    ResourceTemplate(uri_template="roma://runs/{id}/files/{name}", name="file", description="A file that a run made."),
]


@dataclass(frozen=True)
class Address:
    uri: str
    run_id: str
    trace: bool
    file: str | None

    @classmethod
    def of(cls, uri: str) -> "Address | None":
        match = re.fullmatch(r"roma://runs/([\w-]{1,100})(?:(/trace)|/files/(.{1,4000}))?", uri)
        return cls(uri, match[1], bool(match[2]), match[3] and unquote(match[3])) if match else None


async def page(
    runs: Runs,
    fixed: Callable[[], Awaitable[list[Resource]]],
    context: ServerRequestContext[Any, Any],
    params: PaginatedRequestParams,
) -> ListResourcesResult:
    """The caller's runs, newest first. The first page also has the resources that belong to no run."""
    resources = [] if params.cursor else await fixed()
    with protocol_errors():
        listed = await traces.runs_page(runs.store, caller_of(context), params.cursor, runs.runner.is_attended)
        for run in listed["runs"]:
            run_id, goal = run["run_id"], shorten(" ".join(run["goal"].split()), 80)
            uri, about = f"roma://runs/{run_id}", f"Started {run['started_at']}; {run['status']}."
            resources += [
                Resource(uri=uri, name=run_id, title=goal, description=about, mime_type=JSON),
                Resource(uri=f"{uri}/trace", name=f"{run_id}/trace", title=f"Trace: {goal}", mime_type=JSON),
            ]
            made = history(step for step in await runs.store.file_steps(run_id) if step.role != "files")
            names = [name for name, versions in made.items() if versions[-1] and not name.startswith(f"{REFERENCES}/")]
            resources += [
                Resource(uri=f"{uri}/files/{quote(name)}", name=f"{run_id}/{name}", mime_type=results.mime_type(name))
                for name in names[-FILES_LISTED:]
            ]
    return ListResourcesResult(resources=resources, next_cursor=listed["next_cursor"], cache_scope="private")


async def read(runs: Runs, caller: Caller, address: Address) -> ReadResourceContents:
    with protocol_errors(uri=address.uri):
        if address.file:
            return _file(address.file, await runs.file(caller, address.run_id, address.file))
        run = await runs.get(caller, address.run_id)
        if address.trace:
            tree = await read_tree(runs.store, run)
            value = await results.summary(runs.store, run, kept=runs.runner.is_attended(run))
            value["nodes"] = await to_thread.run_sync(lambda: [traces.node_entry(node) for node in tree.values()])
        else:
            value = await runs.state(run)
    return ReadResourceContents(json.dumps(value, ensure_ascii=False), JSON)


def _file(name: str, data: bytes) -> ReadResourceContents:
    if len(data) > LARGEST_FILE:
        raise RomaError(f"{name} is over {LARGEST_FILE >> 20} MiB. Open it at the path that the run's result gives.")
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return ReadResourceContents(data.decode(), results.mime_type(name))
    return ReadResourceContents(data, results.mime_type(name))
