"""The admin API: `POST /api/NAME` runs the operation of that name, with a JSON object of its arguments."""

import asyncio

from toolbus.app.operations import Operations
from toolbus.protocol import messages
from toolbus.protocol.endpoint import Context
from toolbus.protocol.errors import INVALID_PARAMS, McpError, UsageError
from toolbus.protocol.revisions import TOOLBUS_VERSION
from toolbus.protocol.wire import MAX_MESSAGE
from toolbus.server.asgi import HttpError, Receive, Scope, Transmit, read_body, respond
from toolbus.server.exchange import Exchange
from toolbus.server.front import Line
from toolbus.server.gate import Gate
from toolbus.telemetry.errors import reported

_STATUS = {"invalid": 400, "not_found": 404, "denied": 403, "limited": 429, "unavailable": 503}


class Api:
    """A client that accepts `text/event-stream` by name may get progress first, and then a JSON-RPC reply."""

    def __init__(self, operations: Operations, gate: Gate) -> None:
        self._operations, self._gate = operations, gate

    async def __call__(self, scope: Scope, receive: Receive, send: Transmit) -> None:
        headers, name = dict(scope["headers"]), scope["path"].rpartition("/")[2]
        ctx = Context(
            await self._gate.caller(headers), trace=headers.get(b"traceparent", b"").decode("latin-1") or None
        )
        if name == "openapi.json":
            return await respond(send, 200, self._operations.openapi(TOOLBUS_VERSION))
        if scope["method"] != "POST":
            raise HttpError(405, "Use POST here.", [(b"allow", b"POST")])
        if not isinstance(arguments := messages.parse(await read_body(receive, MAX_MESSAGE) or b"{}"), dict):
            raise HttpError(400, "The body must be a JSON object of the operation's arguments.")
        exchange, streams = (
            Exchange(receive, send, headers, self._gate),
            b"text/event-stream" in headers.get(b"accept", b""),
        )
        work = asyncio.ensure_future(self._operations(name, ctx, arguments))
        exchange.on_hang_up = work.cancel
        if streams:
            ctx.channel, ctx.progress_token, ctx.log_level = Line(exchange.push), 0, "info"
            exchange.watch(30)
        try:
            result = await work
            await exchange.finish(messages.response(0, result) if streams else {} if result is None else result)
        except asyncio.CancelledError:
            if not exchange.closed:
                raise
            await exchange.finish(None)
        except Exception as error:
            failure = _as_mcp(error)
            await exchange.finish(failure.reply(0), _STATUS.get(failure.outcome, 502))


def _as_mcp(error: Exception) -> McpError:
    if isinstance(error, UsageError):
        return McpError(INVALID_PARAMS, str(error))
    return error if isinstance(error, McpError) else reported(error, "Internal error")
