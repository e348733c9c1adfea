"""The REST face. Every route sits behind the guard, and reaches a run only through `Runs`, as its caller."""

import json
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import ValidationError
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from roma_engine import RomaError
from roma_engine.errors import NotFound, StoreError, explain, unknown
from roma_engine.text.strings import scrub
from roma_server.contract import arguments
from roma_server.contract import results as schemas
from roma_server.contract.caller import Caller, caller_of_request
from roma_server.contract.verbs import input_schema
from roma_server.service import changes as events
from roma_server.service import state as results
from roma_server.service.runs import Runs, State
from roma_server.viewer import page, views

LARGEST_BODY = 16 * 2**20  # Bytes. The longest context fits, in any script.
DATA_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_PLAIN_TYPES = ("text/plain", "text/markdown", "text/csv", "application/json", "image/png", "image/jpeg")
Given = TypeVar("Given", bound=arguments.Arguments)


def reply(content: State, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse(content, status, DATA_HEADERS | (headers or {}))


async def _runs(request: Request) -> Runs:
    runs: Runs = request.app.state.runs
    return runs


async def _caller(request: Request) -> Caller:
    return caller_of_request(request)


Service = Annotated[Runs, Depends(_runs)]
Asker = Annotated[Caller, Depends(_caller)]
RunId = Annotated[str, Path(max_length=500, pattern=r"^[^\x00]*$")]


async def _body(request: Request, model: type[Given], **from_path: str) -> Given:
    """A form on another site cannot send this content type, so it cannot act here even where Origin is missing."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the arguments as JSON, with Content-Type: application/json.")
    too_large = HTTPException(413, f"The body is over {LARGEST_BODY // 2**20} MiB. Pass long texts in files.")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise too_large
    try:
        given = json.loads(body or "{}")
        if not isinstance(given, dict):
            raise RomaError('The body must be a JSON object of arguments, such as {"goal": "..."}.')
        if any(given.get(name, value) != value for name, value in from_path.items()):
            raise RomaError("The body names another run than the path does. Leave run_id out of the body.")
        return model.model_validate(given | from_path)
    except ValidationError:
        raise
    except RecursionError:
        raise RomaError("The body is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise RomaError(f"The body is not valid JSON: {error}.") from None


def _query(request: Request, allowed: tuple[str, ...], **from_path: str) -> arguments.GetTrace:
    for name in request.query_params:
        if name not in allowed:
            raise RomaError(unknown("parameter", name, allowed))
    return arguments.GetTrace.model_validate({**request.query_params, **from_path})


def _takes(model: type[arguments.Arguments]) -> dict[str, Any]:
    """How a verb's route is documented. Its arguments are the tool's, less a run_id that the path gives."""
    schema = input_schema(model)
    if "run_id" in schema.get("required", ()):
        schema["required"].remove("run_id")
        del schema["properties"]["run_id"]
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {"response_model": schemas.Result, "openapi_extra": {"requestBody": body}}


def _asks(*names: str) -> dict[str, Any]:
    fields = input_schema(arguments.GetTrace)["properties"]
    return {"parameters": [{"name": name, "in": "query", "schema": fields[name]} for name in names]}


api = APIRouter(
    prefix="/api/v1/runs",
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # For the document. The guard does the checking.
    responses={
        "4XX": {"model": schemas.Refusal, "description": "The request is wrong, or not allowed."},
        503: {"model": schemas.Refusal, "description": "The database or file store cannot be reached."},
    },
)


@api.post("", **_takes(arguments.Solve))
async def solve(request: Request, runs: Service, caller: Asker) -> Response:
    """Start a run; or, with `run_id`, wait for one and resume it if need be."""
    given = await _body(request, arguments.Solve)
    return reply(await runs.wait(caller, await runs.solve(caller, given), given.wait_seconds))


@api.get("", response_model=schemas.RunList, openapi_extra=_asks("cursor"))
async def list_runs(request: Request, runs: Service, caller: Asker) -> Response:
    """The caller's runs, newest first."""
    return reply(await runs.trace(caller, _query(request, ("cursor",))))


@api.get("/{run_id}", response_model=schemas.Result)
async def get_run(run_id: RunId, runs: Service, caller: Asker) -> Response:
    """The result as it stands, with the answer whole. This never resumes the run."""
    return reply(await runs.state(await runs.get(caller, run_id)))


@api.get("/{run_id}/trace", response_model=schemas.Trace, openapi_extra=_asks("node_id", "format", "cursor"))
async def get_trace(run_id: RunId, request: Request, runs: Service, caller: Asker) -> Response:
    """A page of the run's nodes; or, with `node_id`, of that node's result and steps."""
    return reply(await runs.trace(caller, _query(request, ("node_id", "format", "cursor"), run_id=run_id)))


@api.get("/{run_id}/artifacts", response_model=schemas.Artifacts)
async def list_artifacts(run_id: RunId, runs: Service, caller: Asker) -> Response:
    """The files that the run made, the answer first."""
    run = await runs.get(caller, run_id)
    return reply({"artifacts": await results.artifacts(runs.store, runs.wiring.workspace(run.id))})


@api.get("/{run_id}/artifacts/{name:path}", response_class=Response, responses={200: {"content": {"*/*": {}}}})
async def get_artifact(run_id: RunId, name: str, runs: Service, caller: Asker) -> Response:
    """A file, as a download. Any type that a browser might run is sent as application/octet-stream."""
    content, kind = await runs.file(caller, run_id, name), results.mime_type(name)
    disposition = f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2], safe='')}"
    headers = DATA_HEADERS | {"Content-Disposition": disposition}
    return Response(content, headers=headers, media_type=kind if kind in _PLAIN_TYPES else "application/octet-stream")


@api.get("/{run_id}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def follow(run_id: RunId, runs: Service, caller: Asker) -> Response:
    """Server-sent events until the run is final: `nodes` (those new or changed), `state` (the result), or `error`."""
    run = await runs.get(caller, run_id)

    async def stream() -> AsyncIterator[dict[str, str]]:
        try:
            async for name, data in events.changes(runs, caller, run.id):
                yield {"event": name, "data": json.dumps(data)}
        except RomaError as error:
            yield {"event": "error", "data": json.dumps({"error": str(error)})}

    return EventSourceResponse(stream(), headers=DATA_HEADERS, sep="\n", send_timeout=60)


@api.post("/{run_id}/approve", **_takes(arguments.Approve))
async def approve(run_id: RunId, request: Request, runs: Service, caller: Asker) -> Response:
    """Approve, revise or reject pending approvals."""
    given = await _body(request, arguments.Approve, run_id=run_id)
    return reply(await runs.wait(caller, await runs.approve(caller, given), given.wait_seconds))


@api.post("/{run_id}/respond", **_takes(arguments.Respond))
async def respond(run_id: RunId, request: Request, runs: Service, caller: Asker) -> Response:
    """Answer requests, as the run's model."""
    given = await _body(request, arguments.Respond, run_id=run_id)
    return reply(await runs.wait(caller, await runs.respond(caller, given), given.wait_seconds))


@api.post("/{run_id}/cancel", **_takes(arguments.Cancel))
async def cancel(run_id: RunId, request: Request, runs: Service, caller: Asker) -> Response:
    """Stop the run, and keep what is finished."""
    given = await _body(request, arguments.Cancel, run_id=run_id)
    return reply(await runs.wait(caller, await runs.cancel(caller, given), 0))


@api.post("/{run_id}/rerun", **_takes(arguments.Rerun))
async def rerun(run_id: RunId, request: Request, runs: Service, caller: Asker) -> Response:
    """Start a new run from this one, with a node redone or corrected."""
    given = await _body(request, arguments.Rerun, run_id=run_id)
    return reply(await runs.wait(caller, await runs.rerun(caller, given), given.wait_seconds))


async def health() -> Response:
    """Whether the server answers."""
    return reply({"status": "ok"})


async def viewer_page() -> Response:
    return HTMLResponse(page.html(), headers=page.headers())


async def viewer_data(name: str, request: Request, runs: Service, caller: Asker) -> Response:
    return reply(await views.read(runs, caller, name, request.query_params))


async def _refuse(request: Request, error: Exception) -> Response:
    status, message, headers = 400, str(error), {}
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
        message += ". /openapi.json lists the routes." if status in (404, 405) else ""
    elif isinstance(error, ValidationError):
        message = f"Wrong arguments: {explain(error)}"
    elif isinstance(error, RequestValidationError):
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
    else:
        usual = 404 if isinstance(error, NotFound) else 503 if isinstance(error, StoreError) else 400
        status = getattr(error, "status", usual)
    return reply({"error": scrub(message)}, status, headers)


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
    app.get("/health", response_model=schemas.Health)(health)
    app.get("/", include_in_schema=False)(viewer_page)
    app.get("/viewer/{name}", include_in_schema=False)(viewer_data)
    for kind in (RomaError, ValidationError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return app
