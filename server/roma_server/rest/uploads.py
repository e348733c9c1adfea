"""The routes by which a caller sends files for a run."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from roma_server.contract import results
from roma_server.contract.caller import caller_of_request
from roma_server.rest.wire import DATA_HEADERS, reply
from roma_server.service.inputs.uploads import Uploads

UploadId = Annotated[str, Path(description="A name of your choice for a set of files.")]
_ANY_CONTENT = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def upload_routes() -> APIRouter:
    uploads = Uploads()
    api = APIRouter(
        prefix="/api/v1/uploads",
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # For the document. The guard does the checking.
        responses={
            "4XX": {"model": results.Refusal, "description": "The request is wrong, or over a limit."},
            503: {"model": results.Refusal, "description": "The server's disk cannot be written."},
        },
    )

    @api.put("/{upload_id}/{name:path}", response_model=results.Uploaded, openapi_extra={"requestBody": _ANY_CONTENT})
    async def upload_file(upload_id: UploadId, name: str, request: Request) -> Response:
        """Store the body as a file, for the `files` of a run."""
        if "transfer-encoding" in request.headers:
            raise HTTPException(411, "Send the file with a Content-Length, so that its room can be checked first.")
        size = int(request.headers.get("content-length", 0))
        address = await uploads.put(caller_of_request(request), upload_id, name, size, request.stream())
        return reply(results.Uploaded(file=address, bytes=size).as_json())

    @api.delete("/{upload_id}/{name:path}", status_code=204)
    async def delete_uploaded(upload_id: UploadId, name: str, request: Request) -> Response:
        """Delete a file or a folder of an upload. Runs keep their own copies."""
        await uploads.delete(caller_of_request(request), upload_id, name)
        return Response(status_code=204, headers=DATA_HEADERS)

    @api.delete("/{upload_id}", status_code=204)
    async def delete_upload(upload_id: UploadId, request: Request) -> Response:
        """Delete a whole upload. Runs keep their own copies."""
        return await delete_uploaded(upload_id, "", request)

    return api
