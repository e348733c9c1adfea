"""Telling subscribers that a resource has changed. Each subscription reads the database as its own caller."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourcesListChanged, ResourceUpdated

from roma_engine.errors import NotFound, RomaError, StoreError
from roma_engine.storage.workspace import history
from roma_server.contract.caller import Caller
from roma_server.mcp.resources import Address
from roma_server.mcp.tasks import require_declared
from roma_server.mcp.wire import caller_of, protocol_errors
from roma_server.service.runs import Runs
from roma_server.service.watching import edition

LOOK_SECONDS = 0.5  # Also the least time between two notifications for one resource.
LIST_SECONDS = 2
MOST_SUBSCRIPTIONS = 200  # On one stream or session.
Request = ServerRequestContext[Any, Any]
Notify = Callable[[], Awaitable[None]]
Follower = Callable[[Notify], Coroutine[Any, Any, None]]


@asynccontextmanager
async def background(_: object) -> AsyncIterator[TaskGroup]:
    """The server's lifespan, where subscriptions that outlive their request run."""
    async with anyio.create_task_group() as tasks:
        yield tasks
        tasks.cancel_scope.cancel()


class Subscriptions:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def listen(
        self, request: Request, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        """From 2026 a subscription is one long request. It has a bus of its own, so nobody hears another's news."""
        if (request.params or {})["notifications"].get("taskIds"):
            require_declared(request)
        caller, bus = caller_of(request), InMemorySubscriptionBus()
        uris = set(params.notifications.resource_subscriptions or ())
        _check_count(len(uris))
        followers: list[tuple[Follower, ResourceUpdated | ResourcesListChanged]] = [
            (await self._resource(caller, uri), ResourceUpdated(uri)) for uri in uris
        ]
        if params.notifications.resources_list_changed:
            followers.append((await _follower(partial(self._listed, caller), LIST_SECONDS), ResourcesListChanged()))
        async with background(self) as tasks:
            for follow, event in followers:
                tasks.start_soon(follow, partial(bus.publish, event))
            return await ListenHandler(bus)(request, params)

    async def subscribe(self, request: Request, params: types.SubscribeRequestParams) -> types.EmptyResult:
        """Before 2026 a subscription lasts as long as its session."""
        follow, scopes = await self._resource(caller_of(request), params.uri), _session_scopes(request)
        if params.uri not in scopes:
            _check_count(len(scopes) + 1)
            scope = scopes[params.uri] = anyio.CancelScope()

            async def keep() -> None:
                with scope:
                    await follow(partial(request.session.send_resource_updated, params.uri))

            request.lifespan_context.start_soon(keep)
        return types.EmptyResult()

    async def unsubscribe(self, request: Request, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        if scope := _session_scopes(request).pop(params.uri, None):
            scope.cancel()
        return types.EmptyResult()

    async def _resource(self, caller: Caller, uri: str) -> Follower:
        with protocol_errors(uri=uri):
            if address := Address.of(uri):
                return await _follower(partial(self._edition, caller, address), LOOK_SECONDS)
            if uri.startswith("ui://"):  # The App's page never changes.
                return lambda notify: anyio.sleep_forever()
            raise NotFound(f"The resource {uri[:200]!r} was not found. resources/list gives the addresses.")

    async def _edition(self, caller: Caller, address: Address) -> object:
        run = await self._runs.get(caller, address.run_id)
        if not address.file:
            return await edition(self._runs, run)
        return history(await self._runs.store.file_steps(run.id)).get(address.file)

    async def _listed(self, caller: Caller) -> object:
        return await self._runs.store.run_list_version(None if caller.admin else caller.name)


async def _follower(look: Callable[[], Awaitable[object]], seconds: float) -> Follower:
    """Look once now, so that nothing after the acknowledgement is missed. The follower reports each later change."""
    seen = await look()

    async def follow(notify: Notify) -> None:
        nonlocal seen
        with suppress(NotFound):
            while True:
                await anyio.sleep(seconds)
                with suppress(StoreError):  # The database may be back at the next look.
                    if seen != (seen := await look()):
                        await notify()
        await notify()  # The run was deleted.

    return follow


def _session_scopes(request: Request) -> dict[str, anyio.CancelScope]:
    connection = request.session._connection  # The SDK gives handlers no public way to their session's lifetime.

    def end_all() -> None:
        for scope in scopes.values():
            scope.cancel()

    if __name__ not in connection.state:
        connection.state[__name__] = {}
        connection.exit_stack.callback(end_all)
    scopes: dict[str, anyio.CancelScope] = connection.state[__name__]
    return scopes


def _check_count(count: int) -> None:
    with protocol_errors():
        if count > MOST_SUBSCRIPTIONS:
            raise RomaError(f"At most {MOST_SUBSCRIPTIONS} resources can be followed at once. Drop some first.")
