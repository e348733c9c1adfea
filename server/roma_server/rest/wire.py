"""Between HTTP's messages and the service: arguments from a request, and a result or an error as a response."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from roma_engine import RomaError
from roma_engine.errors import NotFound, StoreError, explain, unknown
from roma_engine.text.strings import scrub
from roma_server.contract import arguments
from roma_server.contract.results import Json, Refusal

LARGEST_BODY = 16 * 2**20  # Bytes. The longest context fits, in any script.
DATA_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
}
REFUSED_ERRORS = (RomaError, ValidationError, RequestValidationError, HTTPException, ClientDisconnect)
Given = TypeVar("Given", bound=arguments.Arguments)


async def read_body(request: Request, model: type[Given], run_id: str | None = None) -> Given:
    """A verb's arguments from a JSON body. `run_id` is the one in the path, if it has one."""
    # A form on another site cannot send this content type, so it cannot act here even where Origin is missing.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send the arguments as JSON, with Content-Type: application/json.")
    body = await _limited_body(request)
    try:
        given = _json_object(body)
        if run_id is not None and given.setdefault("run_id", run_id) != run_id:
            raise RomaError("The body names another run than the path does. Leave run_id out of the body.")
        return model.model_validate(given)
    except RecursionError:
        raise RomaError("The body is nested too deeply. Flatten it.") from None


async def _limited_body(request: Request) -> bytearray:
    too_large = HTTPException(413, f"The body is over {LARGEST_BODY // 2**20} MiB. Pass long texts in files.")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise too_large
    return body


def _json_object(body: bytearray) -> dict[str, Any]:
    try:
        value = json.loads(body or "{}")
    except ValueError as error:
        raise RomaError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RomaError('The body must be a JSON object of arguments, such as {"goal": "..."}.')
    return value


def read_trace_query(request: Request, allowed: Sequence[str], run_id: str | None = None) -> arguments.GetTrace:
    for name in request.query_params:
        if name not in allowed:
            raise RomaError(unknown("parameter", name, allowed))
    return arguments.GetTrace.model_validate({**request.query_params, "run_id": run_id})


def reply(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse(content, status, DATA_HEADERS | (headers or {}))


async def refuse(request: Request, error: Exception) -> Response:
    """The response to one of REFUSED_ERRORS."""
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else None
    return reply(Refusal(error=scrub(_message(error))).as_json(), _status(error), headers)


def _message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        if error.status_code in (404, 405):
            return f"{error.detail}. /openapi.json lists the routes."
        return error.detail
    if isinstance(error, ValidationError):
        return f"Wrong arguments: {explain(error)}"
    if isinstance(error, RequestValidationError):
        return "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
    return str(error)


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    own_status: int | None = getattr(error, "status", None)  # Such as a used-up quota's 429.
    if own_status:
        return own_status
    if isinstance(error, NotFound):
        return 404
    if isinstance(error, StoreError):
        return 503
    return 400
