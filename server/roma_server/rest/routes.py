"""The REST face. Every route sits behind the guard, and reaches a run only through `Runs`, as its caller."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Path, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from sse_starlette import EventSourceResponse

from roma_server.contract import arguments, results
from roma_server.contract.caller import Caller, caller_of_request
from roma_server.contract.verbs import input_schema
from roma_server.rest.events import run_events
from roma_server.rest.uploads import upload_routes
from roma_server.rest.wire import DATA_HEADERS, REFUSED_ERRORS, read_body, read_trace_query, refuse, reply
from roma_server.service.replies.state import mime_type
from roma_server.service.runs import Runs
from roma_server.viewer import page, views

SEND_SECONDS = 60  # A client that takes no event for this long is dropped.
_INERT_TYPES = ("text/plain", "text/markdown", "text/csv", "application/json", "image/png", "image/jpeg")
# In place of warnings that name the server's own paths.
_FRAGMENTS_REMAIN = (
    "Fragments of the run's text may remain on the server's disk. The operator's next prune tries again."
)
_LIST_PARAMETERS = ("cursor", "query")
_TRACE_PARAMETERS = ("node_id", "format", "cursor")


async def _runs(request: Request) -> Runs:
    runs: Runs = request.app.state.runs
    return runs


async def _caller(request: Request) -> Caller:
    return caller_of_request(request)


Service = Annotated[Runs, Depends(_runs)]
CurrentCaller = Annotated[Caller, Depends(_caller)]
RunId = Annotated[str, Path(max_length=500, pattern=r"^[^\x00]*$")]


def _verb_docs(model: type[arguments.Arguments], gives: type[results.Output] = results.Result) -> dict[str, Any]:
    """How a verb's route is documented. Its arguments are the tool's, less a run_id that the path gives."""
    schema = input_schema(model)
    if "run_id" in schema.get("required", ()):
        schema["required"].remove("run_id")
        del schema["properties"]["run_id"]
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {"response_model": gives, "openapi_extra": {"requestBody": body}}


def _query_docs(names: Sequence[str]) -> dict[str, Any]:
    fields = input_schema(arguments.GetTrace)["properties"]
    return {"parameters": [{"name": name, "in": "query", "schema": fields[name]} for name in names]}


api = APIRouter(
    prefix="/api/v1/runs",
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # For the document. The guard does the checking.
    responses={
        "4XX": {"model": results.Refusal, "description": "The request is wrong, or not allowed."},
        503: {"model": results.Refusal, "description": "The database or file store cannot be reached."},
    },
)


@api.post("", **_verb_docs(arguments.Solve))
async def solve(request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """Start a run; or, with `run_id`, wait for one and resume it if need be."""
    given = await read_body(request, arguments.Solve)
    run_id = await runs.solve(caller, given)
    return reply(await runs.wait(caller, run_id, given.wait_seconds))


@api.get("", response_model=results.RunList, openapi_extra=_query_docs(_LIST_PARAMETERS))
async def list_runs(request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """The caller's runs, newest first."""
    return reply(await runs.trace(caller, read_trace_query(request, _LIST_PARAMETERS)))


@api.get("/{run_id}", response_model=results.Result)
async def get_run(run_id: RunId, runs: Service, caller: CurrentCaller) -> Response:
    """The result as it stands, with the answer whole. This never resumes the run."""
    run = await runs.get(caller, run_id)
    return reply(await runs.state(run))


@api.delete("/{run_id}", response_model=results.Deleted)
async def delete_run(run_id: RunId, runs: Service, caller: CurrentCaller) -> Response:
    """Delete the run and its files, for good. One that has not ended is cancelled first."""
    warnings = await runs.delete(caller, run_id)
    if warnings and not caller.admin:
        warnings = [_FRAGMENTS_REMAIN]
    return reply(results.Deleted(run_id=run_id, warnings=warnings).as_json())


@api.get("/{run_id}/trace", response_model=results.Trace, openapi_extra=_query_docs(_TRACE_PARAMETERS))
async def get_trace(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """A page of the run's nodes; or, with `node_id`, of that node's result and steps."""
    return reply(await runs.trace(caller, read_trace_query(request, _TRACE_PARAMETERS, run_id=run_id)))


@api.get("/{run_id}/artifacts", response_model=results.Artifacts)
async def list_artifacts(run_id: RunId, runs: Service, caller: CurrentCaller) -> Response:
    """The files that the run made, the answer first."""
    run = await runs.get(caller, run_id)
    return reply(results.Artifacts(artifacts=await runs.artifacts(run)).as_json())


@api.get("/{run_id}/artifacts/{name:path}", response_class=Response, responses={200: {"content": {"*/*": {}}}})
async def get_artifact(run_id: RunId, name: str, runs: Service, caller: CurrentCaller) -> Response:
    """A file, as a download. Any type that a browser might run is sent as application/octet-stream."""
    content = await runs.file(caller, run_id, name)
    media_type = mime_type(name)
    if media_type not in _INERT_TYPES:
        media_type = "application/octet-stream"
    filename = quote(name.rpartition("/")[2], safe="")
    headers = DATA_HEADERS | {"Content-Disposition": f"attachment; filename*=UTF-8''{filename}"}
    return Response(content, headers=headers, media_type=media_type)


@api.get("/{run_id}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def follow(run_id: RunId, runs: Service, caller: CurrentCaller) -> Response:
    """Server-sent events until the run is final: `nodes` (those new or changed), `state` (the result), or `error`."""
    run = await runs.get(caller, run_id)
    return EventSourceResponse(
        run_events(runs, caller, run.id), headers=DATA_HEADERS, sep="\n", send_timeout=SEND_SECONDS
    )


@api.post("/{run_id}/approve", **_verb_docs(arguments.Approve))
async def approve(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """Approve, revise or reject pending approvals."""
    given = await read_body(request, arguments.Approve, run_id=run_id)
    dropped = await runs.approve(caller, given)
    return reply(await runs.wait(caller, run_id, given.wait_seconds, dropped=dropped))


@api.post("/{run_id}/respond", **_verb_docs(arguments.Respond))
async def respond(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """Answer requests, as the run's model."""
    given = await read_body(request, arguments.Respond, run_id=run_id)
    await runs.respond(caller, given)
    return reply(await runs.wait(caller, run_id, given.wait_seconds))


@api.post("/{run_id}/work", **_verb_docs(arguments.Work, results.Work))
async def work(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """As one of several workers: hand in answers, and claim requests that nobody else holds."""
    return reply(await runs.work(caller, await read_body(request, arguments.Work, run_id=run_id)))


@api.post("/{run_id}/steer", **_verb_docs(arguments.Steer))
async def steer(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """Add guidance to every request that the run, or one subtree, has not yet made."""
    given = await read_body(request, arguments.Steer, run_id=run_id)
    await runs.steer(caller, given)
    return reply(await runs.wait(caller, run_id, given.wait_seconds))


@api.post("/{run_id}/cancel", **_verb_docs(arguments.Cancel))
async def cancel(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """Stop the run, and keep what is finished."""
    given = await read_body(request, arguments.Cancel, run_id=run_id)
    await runs.cancel(caller, given)
    return reply(await runs.wait(caller, run_id, 0))


@api.post("/{run_id}/rerun", **_verb_docs(arguments.Rerun))
async def rerun(run_id: RunId, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    """Start a new run from this one, with a node redone or corrected."""
    given = await read_body(request, arguments.Rerun, run_id=run_id)
    new_id = await runs.rerun(caller, given)
    return reply(await runs.wait(caller, new_id, given.wait_seconds))


async def health() -> Response:
    """Whether the server answers."""
    return reply(results.Health(status="ok").as_json())


async def viewer_page() -> Response:
    return HTMLResponse(page.html(), headers=page.headers())


async def viewer_data(name: str, request: Request, runs: Service, caller: CurrentCaller) -> Response:
    return reply(await views.read(runs, caller, name, request.query_params))


def rest_app(runs: Runs) -> FastAPI:
    """No documentation page is served, since FastAPI's load their scripts from elsewhere."""
    app = FastAPI(
        title="roma-mcp",
        summary="Start, follow and steer runs.",
        version=version("roma-mcp"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.runs = runs
    app.include_router(api)
    app.include_router(upload_routes())
    app.get("/health", response_model=results.Health)(health)
    app.get("/", include_in_schema=False)(viewer_page)
    app.get("/viewer/{name}", include_in_schema=False)(viewer_data)
    for kind in REFUSED_ERRORS:
        app.add_exception_handler(kind, refuse)
    return app
