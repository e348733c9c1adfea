"""The viewer as an MCP App. The page acts through the ordinary tools, and reads through unlisted resources."""

import json
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from mcp.server.apps import APP_MIME_TYPE, EXTENSION_ID
from mcp.server.context import ServerRequestContext
from mcp.server.extension import ResourceProvider
from mcp.server.mcpserver.exceptions import ResourceError, ResourceNotFoundError
from mcp.types import ReadResourceRequestParams, ReadResourceResult, Resource, TextResourceContents
from pydantic import ValidationError

from roma_engine import RomaError
from roma_engine.errors import NotFound, explain
from roma_server.mcp.tools import APP_URI
from roma_server.mcp.wire import caller_of

if TYPE_CHECKING:
    from roma_server.service.runs import Runs

VIEWS_URI = "ui://roma/views/"
_META = {"ui": {"csp": {}, "prefersBorder": True}}  # No domain is declared, so the host lets the page reach none.


class _App(ResourceProvider):
    identifier = EXTENSION_ID

    def __init__(self, runs: "Runs") -> None:
        self._runs = runs

    async def list_resources(self, ctx: ServerRequestContext[Any, Any]) -> list[Resource]:
        description = "A run's live tree, with its approvals."
        return [Resource(uri=APP_URI, name="viewer", description=description, mime_type=APP_MIME_TYPE, _meta=_META)]

    async def read_resource(
        self, ctx: ServerRequestContext[Any, Any], params: ReadResourceRequestParams
    ) -> ReadResourceResult | None:
        if (uri := str(params.uri)) != APP_URI and not uri.startswith(VIEWS_URI):
            return None
        from roma_server.viewer import page, views  # Here, so that a host without Apps never loads the viewer.

        if uri == APP_URI:
            text = page.html(in_host=True)
            return ReadResourceResult(
                contents=[TextResourceContents(uri=uri, mime_type=APP_MIME_TYPE, text=text, _meta=_META)]
            )
        name, _, query = uri.removeprefix(VIEWS_URI).partition("?")
        try:
            text = json.dumps(await views.read(self._runs, caller_of(ctx), name, dict(parse_qsl(query))))
        except ValidationError as error:
            raise ResourceError(explain(error)) from None
        except RomaError as error:
            raise (ResourceNotFoundError if isinstance(error, NotFound) else ResourceError)(str(error)) from None
        return ReadResourceResult(contents=[TextResourceContents(uri=uri, mime_type="application/json", text=text)])


def extension(runs: "Runs") -> ResourceProvider:
    return _App(runs)
