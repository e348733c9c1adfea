"""Telling subscribers that a resource has changed. Each subscription reads the database as its own caller."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup
from mcp import types
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourcesListChanged, ResourceUpdated

from roma_engine.errors import NotFound, RomaError, StoreError
from roma_server.contract.caller import Caller
from roma_server.mcp import sdk
from roma_server.mcp.features.resources import Address
from roma_server.mcp.features.tasks import require_declared
from roma_server.mcp.wire import RequestContext, caller_of, protocol_errors
from roma_server.service.runs import Runs

POLL_SECONDS = 0.5  # Also the least time between two notifications for one resource.
LIST_SECONDS = 2
MOST_SUBSCRIPTIONS = 200  # On one stream or session.
Notify = Callable[[], Awaitable[None]]
ReadEdition = Callable[[], Awaitable[object]]


@asynccontextmanager
async def background(_: object) -> AsyncIterator[TaskGroup]:
    """The server's lifespan, where subscriptions that outlive their request run."""
    async with anyio.create_task_group() as tasks:
        yield tasks
        tasks.cancel_scope.cancel()


class _Watch:
    """Polls one resource's edition. `seen` is read before the subscription is acknowledged, so no change is missed."""

    def __init__(self, read_edition: ReadEdition, seen: object, seconds: float) -> None:
        self._read_edition = read_edition
        self._seen = seen
        self._seconds = seconds

    @classmethod
    async def begin(cls, read_edition: ReadEdition, seconds: float) -> "_Watch":
        return cls(read_edition, await read_edition(), seconds)

    async def follow(self, notify: Notify) -> None:
        """Notify of each change, and a last time when the run is deleted."""
        while True:
            await anyio.sleep(self._seconds)
            try:
                edition = await self._read_edition()
            except StoreError:
                continue  # The database may be back at the next poll.
            except NotFound:
                await notify()
                return
            if edition != self._seen:
                self._seen = edition
                await notify()


class Subscriptions:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def listen(
        self, request: RequestContext, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        """From 2026 a subscription is one long request."""
        if (request.params or {})["notifications"].get("taskIds"):
            require_declared(request)
        caller = caller_of(request)
        uris = set(params.notifications.resource_subscriptions or ())
        _check_count(len(uris))

        watches: list[tuple[_Watch, ResourceUpdated | ResourcesListChanged]] = []
        for uri in uris:
            watches.append((await self._watch_resource(caller, uri), ResourceUpdated(uri)))
        if params.notifications.resources_list_changed:
            watch = await _Watch.begin(partial(self._runs.listing_edition, caller), LIST_SECONDS)
            watches.append((watch, ResourcesListChanged()))

        bus = InMemorySubscriptionBus()  # One for each request, so that no caller hears of another's runs.
        async with background(self) as tasks:
            for watch, event in watches:
                tasks.start_soon(watch.follow, partial(bus.publish, event))
            return await ListenHandler(bus)(request, params)

    async def subscribe(self, request: RequestContext, params: types.SubscribeRequestParams) -> types.EmptyResult:
        """Before 2026 a subscription lasts as long as its session."""
        watch = await self._watch_resource(caller_of(request), params.uri)
        scopes = _session_subscriptions(request)
        if params.uri in scopes:
            return types.EmptyResult()
        _check_count(len(scopes) + 1)
        scope = anyio.CancelScope()
        scopes[params.uri] = scope

        async def follow_until_unsubscribed() -> None:
            with scope:
                await watch.follow(partial(request.session.send_resource_updated, params.uri))

        request.lifespan_context.start_soon(follow_until_unsubscribed)
        return types.EmptyResult()

    async def unsubscribe(self, request: RequestContext, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        scope = _session_subscriptions(request).pop(params.uri, None)
        if scope:
            scope.cancel()
        return types.EmptyResult()

    async def _watch_resource(self, caller: Caller, uri: str) -> _Watch:
        with protocol_errors(uri=uri):
            address = Address.parse(uri)
            if address:
                return await _Watch.begin(partial(self._edition, caller, address), POLL_SECONDS)
            if uri.startswith("ui://"):  # The App's page never changes.
                return _Watch(anyio.sleep_forever, seen=None, seconds=0)
            raise NotFound(f"The resource {uri[:200]!r} was not found. resources/list gives the addresses.")

    async def _edition(self, caller: Caller, address: Address) -> object:
        run = await self._runs.get(caller, address.run_id)
        if address.file:
            return await self._runs.file_versions(run, address.file)
        return await self._runs.edition(run)


def _session_subscriptions(request: RequestContext) -> dict[str, anyio.CancelScope]:
    """The cancel scope of each subscription, by URI. All are cancelled when the session ends."""
    state = sdk.session_state(request)
    if __name__ not in state:
        state[__name__] = {}
        sdk.session_exit_stack(request).callback(_cancel_all, state[__name__])
    scopes: dict[str, anyio.CancelScope] = state[__name__]
    return scopes


def _cancel_all(scopes: dict[str, anyio.CancelScope]) -> None:
    for scope in scopes.values():
        scope.cancel()


def _check_count(count: int) -> None:
    with protocol_errors():
        if count > MOST_SUBSCRIPTIONS:
            raise RomaError(f"At most {MOST_SUBSCRIPTIONS} resources can be followed at once. Drop some first.")
