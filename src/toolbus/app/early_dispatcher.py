"""The dispatcher of `serve --stdio`, which serves its client while the node is still being imported and opened."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from toolbus._util.task_set import TaskSet
from toolbus.app.saved_lists import SavedLists
from toolbus.client.session import CLIENT_INFO
from toolbus.config.settings import Settings
from toolbus.protocol.endpoint import Caller, Request, RequestContext
from toolbus.protocol.errors import McpError
from toolbus.protocol.headers import Headers
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.revisions import DISCOVER, LISTEN, LISTS, TOOL
from toolbus.server.dispatcher import Dispatcher, SendMessage
from toolbus.store.listing_rows import ListingRows

if TYPE_CHECKING:
    from toolbus.app.node import Node
    from toolbus.app.service import Service

_SAVED_METHODS = frozenset({DISCOVER, *LISTS})
_HEAD_START = 0.1  # Seconds.
_SAVE_TIMEOUT = 1.0


class EarlyDispatcher(Dispatcher):
    """Until `attach`, it answers discovery and lists from `saved` where it can. All other requests wait."""

    def __init__(self, settings: Settings, saved: SavedLists) -> None:
        super().__init__(self, CLIENT_INFO, settings.protocol_versions, bridge_tasks=settings.bridge_tasks)
        self._saved = saved
        self._node_wanted = asyncio.Event()
        self._attached = asyncio.Event()
        self._unsaved_methods = set(_SAVED_METHODS if saved.is_enabled else ())  # Each is saved only once.
        self._background = TaskSet()

    async def head_start(self) -> None:
        """Wait briefly for the client's first requests. Importing the node at the same time would slow them."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._node_wanted.wait(), _HEAD_START)

    def attach(self, service: "Service") -> None:
        self._service = service
        self.tasks = service.node.tasks
        self._attached.set()

    async def dispatch(
        self, message: JsonObject, meta: JsonObject, caller: Caller, send: SendMessage, headers: Headers | None
    ) -> JsonObject:
        if not self._attached.is_set() and message["method"] not in _SAVED_METHODS:
            await self._wait_for_node(message["method"])  # The request may need the node's tasks.
        return await super().dispatch(message, meta, caller, send, headers)

    def handle(self, request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        if request.method in self._unsaved_methods and request.params.get("cursor") is None:
            self._unsaved_methods.remove(request.method)
            return self._first_list(request, ctx)
        if self._attached.is_set():
            return self._service.dispatcher.endpoint.handle(request, ctx)
        return self._ask_node(request, ctx)

    async def _wait_for_node(self, method: str) -> None:
        if method != LISTEN:  # Each session listens from its start, and no reply waits for that.
            self._node_wanted.set()
        await self._attached.wait()

    async def _ask_node(self, request: Request, ctx: RequestContext) -> JsonObject:
        await self._wait_for_node(request.method)
        return await self._service.dispatcher.endpoint.handle(request, ctx)

    async def _first_list(self, request: Request, ctx: RequestContext) -> JsonObject:
        file = self._saved.file(request.method, ctx)
        saved = None if self._attached.is_set() else self._saved.read(file)
        result = await self._ask_node(request, ctx) if saved is None else saved
        if request.method == TOOL.method:
            self._node_wanted.set()
        self._background.start(self._save_current(request, ctx, file, saved))
        return result

    async def _save_current(self, request: Request, ctx: RequestContext, file: Path, given: JsonObject | None) -> None:
        """Save the node's result once it knows every server. If the client was `given` another, tell it so."""
        await self._attached.wait()
        node = self._service.node
        await node.pool.settled()
        try:
            result = await self._ask_node(request, ctx)
        except McpError:
            return
        if result == given:
            return
        if given is not None and request.method in LISTS:
            node.listeners.changed(LISTS[request.method])
        if node.pool.servers.keys() == node.config.settings.servers.keys():  # A registration ends with this process.
            await asyncio.to_thread(self._saved.write, file, result, node.config, _rows_in_use(node))

    async def finish(self) -> None:
        """Call this before the node closes. A client may leave as soon as it has a list that is still to be saved."""
        if self._background:
            await asyncio.wait(self._background, timeout=_SAVE_TIMEOUT)
        await self._background.stop()


def _rows_in_use(node: "Node") -> ListingRows:
    """The rows as this node knows them. Another process may have stored others since."""
    rows = ListingRows({}, {})
    for name, server in node.pool.servers.items():
        if listing := node.pool.published.get(server):
            rows.listings[name] = (server.settings.fingerprint(), encode(listing))
        if pending := node.versions.standings.get(name):
            rows.changes[name] = (pending.digest, encode(pending.waiting))
    return rows
