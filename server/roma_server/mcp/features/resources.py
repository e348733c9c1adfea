"""Runs, their traces and their files as MCP resources. Reading one never resumes a run."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote

from anyio import to_thread
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.types import ListResourcesResult, Resource, ResourceTemplate

from roma_engine import RomaError
from roma_engine.storage.records import RunRecord
from roma_engine.text.strings import shorten
from roma_server.contract.caller import Caller
from roma_server.contract.results import Json, ListedRun
from roma_server.mcp.wire import protocol_errors
from roma_server.service.replies.state import mime_type
from roma_server.service.replies.traces import node_entry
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


_ADDRESS = re.compile(r"roma://runs/(?P<run_id>[\w-]{1,100})(?:(?P<trace>/trace)|/files/(?P<file>.{1,4000}))?")


@dataclass(frozen=True)
class Address:
    """A URI that matches one of TEMPLATES."""

    uri: str
    run_id: str
    trace: bool
    file: str | None

    @classmethod
    def parse(cls, uri: str) -> "Address | None":
        match = _ADDRESS.fullmatch(uri)
        if not match:
            return None
        file = unquote(match["file"]) if match["file"] else None
        return cls(uri, match["run_id"], trace=bool(match["trace"]), file=file)


async def list_page(runs: Runs, caller: Caller, cursor: str | None) -> ListResourcesResult:
    """The resources of a page of the caller's runs, newest first."""
    resources = []
    with protocol_errors():
        listing = await runs.listing(caller, cursor)
        for run in listing.runs:
            resources += _resources_of(run, await runs.files_made(run.run_id))
    return ListResourcesResult(resources=resources, next_cursor=listing.next_cursor, cache_scope="private")


def _resources_of(run: ListedRun, files: list[str]) -> list[Resource]:
    uri = f"roma://runs/{run.run_id}"
    goal = shorten(" ".join(run.goal.split()), 80)
    description = f"Started {run.started_at}; {run.status}."
    resources = [
        Resource(uri=uri, name=run.run_id, title=goal, description=description, mime_type=JSON),
        Resource(uri=f"{uri}/trace", name=f"{run.run_id}/trace", title=f"Trace: {goal}", mime_type=JSON),
    ]
    for name in files[-FILES_LISTED:]:
        file_uri = f"{uri}/files/{quote(name)}"
        resources.append(Resource(uri=file_uri, name=f"{run.run_id}/{name}", mime_type=mime_type(name)))
    return resources


async def read(runs: Runs, caller: Caller, address: Address) -> ReadResourceContents:
    with protocol_errors(uri=address.uri):
        if address.file:
            return _file_contents(address.file, await runs.file(caller, address.run_id, address.file))
        run = await runs.get(caller, address.run_id)
        value = await _whole_trace(runs, run) if address.trace else await runs.state(run)
    return ReadResourceContents(json.dumps(value, ensure_ascii=False), JSON)


async def _whole_trace(runs: Runs, run: RunRecord) -> Json:
    tree = await runs.tree(run)
    summary = await runs.summary(run)
    nodes = await to_thread.run_sync(lambda: [node_entry(node) for node in tree.values()])
    return {**summary, "nodes": nodes}


def _file_contents(name: str, data: bytes) -> ReadResourceContents:
    """As text if it is UTF-8, and otherwise as a blob."""
    if len(data) > LARGEST_FILE:
        raise RomaError(f"{name} is over {LARGEST_FILE // 2**20} MiB. Open it at the path that the run's result gives.")
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return ReadResourceContents(data.decode(), mime_type(name))
    return ReadResourceContents(data, mime_type(name))
