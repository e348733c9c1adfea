"""`files__items` in a run with a repository: the files come from the leaf's view, and not from the user's tree."""

from dataclasses import replace

from anyio.to_thread import run_sync

from roma_engine import ToolContext, ToolError, ToolResult
from roma_toolkits.files.items import Request, list_in_worker
from roma_toolkits.files.reader import Reader
from roma_toolkits.globs import matching
from roma_toolkits.paths import PathGuard


async def repository_items(reader: Reader, request: Request, context: ToolContext) -> ToolResult | None:
    """None if the path names nothing in the repository. It may still name the run's own files."""
    draft = context.draft
    if draft is None or request.path.startswith("workspace:"):
        return None
    try:
        path = await draft.repository.locate(draft.view, request.path)
    except ToolError:
        return None
    names = await run_sync(matching, await draft.repository.paths(draft.view), path)
    if not names:
        return None
    async with draft.repository.export(draft.view, names) as folder:
        guard = PathGuard(folder, mask=context.mask)
        everything = replace(request, path=".", as_written=True)
        listing = await list_in_worker(guard, reader, everything)
    for item in listing.items or ():
        if item.image:  # A model is shown only the workspace's images.
            item.error = f"{item.name} is an image, and only a repository's text can be read. Narrow the glob."
    return listing
