"""The viewer as an MCP App. The page acts through the ordinary tools, and reads through unlisted resources."""

import json
from urllib.parse import parse_qsl

from mcp.server.apps import APP_MIME_TYPE, EXTENSION_ID
from mcp.server.extension import ResourceProvider
from mcp.server.mcpserver.exceptions import ResourceError, ResourceNotFoundError
from mcp.types import ReadResourceRequestParams, ReadResourceResult, Resource, TextResourceContents
from pydantic import ValidationError

from roma_engine import RomaError
from roma_engine.errors import NotFound, explain
from roma_server.contract.caller import Caller
from roma_server.mcp.tools import APP_URI
from roma_server.mcp.wire import RequestContext, caller_of
from roma_server.service.runs import Runs

VIEWS_URI = "ui://roma/views/"
_META = {"ui": {"csp": {}, "prefersBorder": True}}  # No domain is declared, so the host lets the page reach none.


class ViewerApp(ResourceProvider):
    identifier = EXTENSION_ID

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def list_resources(self, ctx: RequestContext) -> list[Resource]:
        description = "A run's live tree, with its approvals."
        return [Resource(uri=APP_URI, name="viewer", description=description, mime_type=APP_MIME_TYPE, _meta=_META)]

    async def read_resource(self, ctx: RequestContext, params: ReadResourceRequestParams) -> ReadResourceResult | None:
        # The viewer is imported on first use, so that a host without Apps never loads it.
        uri = str(params.uri)
        if uri == APP_URI:
            return ReadResourceResult(contents=[_page()])
        if uri.startswith(VIEWS_URI):
            return ReadResourceResult(contents=[await self._view(caller_of(ctx), uri)])
        return None

    async def _view(self, caller: Caller, uri: str) -> TextResourceContents:
        from roma_server.viewer import views

        name, _, query = uri.removeprefix(VIEWS_URI).partition("?")
        try:
            view = await views.read(self._runs, caller, name, dict(parse_qsl(query)))
        except ValidationError as error:
            raise ResourceError(explain(error)) from None
        except NotFound as error:
            raise ResourceNotFoundError(str(error)) from None
        except RomaError as error:
            raise ResourceError(str(error)) from None
        return TextResourceContents(uri=uri, mime_type="application/json", text=json.dumps(view))


def _page() -> TextResourceContents:
    from roma_server.viewer import page

    return TextResourceContents(uri=APP_URI, mime_type=APP_MIME_TYPE, text=page.html(in_host=True), _meta=_META)
