"""A server's two logs, `toolbus.transport` and `toolbus.protocol`. Below DEBUG they hold no values or credentials."""

from collections.abc import Awaitable, Container, MutableMapping
from time import perf_counter
from typing import Any

from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.results import Result
from toolbus.server.exchange import AsgiExchange, Exchange, ExchangeHandler
from toolbus.telemetry import spans
from toolbus.telemetry.fingerprints import LONGEST_NAME, Fingerprints, redacted
from toolbus.telemetry.logs import Sampled, trace_id, traceparent

_fingerprints = Fingerprints(large=2**19)  # Few requests are logged, so only a very large value is worth an import.


def _milliseconds_since(start: float) -> float:
    return round((perf_counter() - start) * 1000, 2)


def log_requests(handle: Handler, names: Container[str]) -> Handler:
    """`names` are those of the server's tools and prompts. Only they may become part of a span's name."""
    log = Sampled("toolbus.protocol")

    async def logged(request: Request, ctx: RequestContext) -> JsonObject:
        request_fields = _request_fields(request, ctx)
        start = perf_counter()
        outcome = Outcome.CANCELLED
        result = None
        try:
            result = await handle(request, ctx)
            outcome = Outcome.ERROR if result.get("isError") else Outcome.OK
            return result
        except Exception as error:
            outcome = spans.outcome_of(error)
            raise
        finally:
            took = _milliseconds_since(start)
            size = result and _size(result)
            payloads = {"params": request.params, "result": result} if log.verbose else {}
            log.write(request.method[:LONGEST_NAME], **request_fields, outcome=outcome, ms=took, size=size, **payloads)

    def start(request: Request, ctx: RequestContext, in_span: bool = False) -> Awaitable[JsonObject]:
        if spans.exporter and not in_span:
            return spans.traced("server", request, ctx, lambda request, ctx: start(request, ctx, True), names)
        if ctx.trace or traceparent.get():
            traceparent.set(ctx.trace)
        # A request with no id comes from a gateway that has mounted this server and is reading its lists.
        return logged(request, ctx) if request.id is not None and log.wanted() else handle(request, ctx)

    return start


def _size(result: JsonObject) -> int:
    """Count the characters of the content, which needs no encoding. With no content, count the result's bytes."""
    blocks = (block.get("resource", block) for block in Result(result).content)
    parts = (block.get(name) for block in blocks for name in ("text", "data", "blob"))
    return sum(len(part) for part in parts if isinstance(part, str)) or len(encode(result))


def _request_fields(request: Request, ctx: RequestContext) -> JsonObject:
    name = request.params.get("name")
    uri = request.params.get("uri")
    arguments = request.params.get("arguments")
    return {
        "id": request.id[:LONGEST_NAME] if isinstance(request.id, str) else request.id,
        "caller": ctx.caller.name,
        "trace": trace_id(ctx.trace),
        "name": name[:LONGEST_NAME] if isinstance(name, str) else None,
        "uri": uri and _fingerprints.of(encode(uri)),  # A template's values are in it.
        "arguments": _fingerprints.arguments(arguments) if isinstance(arguments, dict) else None,
    }


def log_http(handle: ExchangeHandler) -> ExchangeHandler:
    log = Sampled("toolbus.transport")

    def logged(exchange: Exchange) -> Awaitable[None]:
        start = perf_counter()

        def send_and_log(event: MutableMapping[str, Any]) -> Awaitable[None]:
            if "status" in event:  # The query is left out: a session's id travels there.
                head = exchange.head
                line = f"{head.method} {head.path[:LONGEST_NAME]} HTTP/{exchange.scope.get('http_version')}"
                headers = redacted(dict(exchange.scope["headers"]))
                log.write(line, status=event["status"], ms=_milliseconds_since(start), headers=headers)
            return exchange.send(event)

        return handle(AsgiExchange(exchange.scope, exchange.receive, send_and_log))

    return lambda exchange: logged(exchange) if log.wanted() else handle(exchange)
