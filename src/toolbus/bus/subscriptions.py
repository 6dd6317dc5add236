"""Listening to the bus. List changes come from the catalog; each resource is subscribed to along the road."""

import asyncio

from toolbus.protocol.endpoint import Channel, Context, Handler, Request
from toolbus.protocol.errors import McpError, ToolError
from toolbus.protocol.listeners import URIS, Listeners, Subscription, wanted
from toolbus.protocol.revisions import ACKNOWLEDGED, UPDATED
from toolbus.protocol.wire import Json

_LONGEST_PAUSE = 30.0


async def listen(request: Request, ctx: Context, listeners: Listeners, road: Handler) -> Json:
    asked = wanted(request)
    held: list[tuple[str, Json]] = []  # Nothing may come before the acknowledgement.
    uris: list[str] | None = None

    def deliver(method: str, params: Json) -> None:
        held.append((method, params)) if uris is None else ctx.channel.notify(method, params)

    resources = {uri: Subscription(_Lasting(road, uri), {URIS: [uri]}, ctx, deliver) for uri in {*asked.pop(URIS, ())}}
    try:
        uris = [uri for uri, subscription in resources.items() if await _is_granted(subscription)]
        for notice in held:
            asyncio.get_running_loop().call_soon(deliver, *notice)
        await listeners.listen(asked | ({URIS: uris} if uris else {}), ctx)
    finally:
        for subscription in resources.values():
            subscription.cancel()


async def _is_granted(subscription: Subscription) -> bool:
    try:
        granted = bool((await subscription.granted()).get(URIS))
    except (McpError, ToolError):
        granted = False
    if not granted:
        subscription.cancel()
    return granted


class _Lasting(Channel):
    """A subscription that outlasts its server's restarts."""

    def __init__(self, road: Handler, uri: str) -> None:
        self._road, self._uri, self._began = road, uri, False

    async def handle(self, request: Request, ctx: Context) -> Json:
        self._channel, ctx.channel, self._pause = ctx.channel, self, 0.25
        while True:
            try:
                await self._road(Request(request.method, request.params), ctx)
            except McpError as error:
                if not self._began or error.failure != "transport":
                    raise
            if not self._began:
                return {}
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(self._pause)

    def notify(self, method: str, params: Json) -> None:
        if method == ACKNOWLEDGED and self._began:  # It may have changed while we were not listening.
            method, params, self._pause = UPDATED, {"uri": self._uri}, 0.25
        self._began = True
        self._channel.notify(method, params)
