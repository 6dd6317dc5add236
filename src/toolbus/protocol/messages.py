"""JSON-RPC 2.0 messages, and the envelope that the modern revision puts in `_meta`."""

from collections.abc import Sequence
from typing import Any

from toolbus.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, UNSUPPORTED_VERSION, McpError
from toolbus.protocol.json import MAX_MESSAGE, JsonObject, decode
from toolbus.protocol.revisions import META_CAPABILITIES, META_CLIENT_INFO, META_LOG_LEVEL, META_PROTOCOL_VERSION

# These belong to one hop, so they move into the context. The rest of `_meta` is relayed.
ENVELOPE = frozenset(
    {META_PROTOCOL_VERSION, META_CAPABILITIES, META_CLIENT_INFO, META_LOG_LEVEL, "progressToken", "traceparent"}
)
ID_TYPES = (int, str)


def request(id: Any, method: str, params: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def notification(method: str, params: JsonObject | None = None) -> JsonObject:
    return {"jsonrpc": "2.0", "method": method} | ({"params": params} if params else {})


def response(id: Any, result: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "id": id, "result": result}


def parse(data: bytes) -> Any:
    try:
        return decode(data)
    except ValueError as error:
        raise McpError(PARSE_ERROR, f"Parse error: {error}") from None


def too_large() -> McpError:
    return McpError(INVALID_REQUEST, f"A message may be at most {MAX_MESSAGE // 2**20} MiB.")


def id_of(message: Any) -> Any:
    """The id to answer under, even for a broken message."""
    id = message.get("id") if type(message) is dict else None
    return id if type(id) in ID_TYPES else None


def check(message: Any) -> JsonObject:
    """Refuse whatever is not a request, a notification or a response. Return the `_meta` of its params."""
    if type(message) is not dict or message.get("jsonrpc") != "2.0":
        raise McpError(INVALID_REQUEST, 'Invalid request: expected an object with "jsonrpc": "2.0".')
    if "method" not in message:
        if "result" not in message and "error" not in message:
            raise McpError(INVALID_REQUEST, 'Invalid request: "method" is missing.')
        return {}
    if type(message["method"]) is not str or type(message.get("id", 0)) not in ID_TYPES:
        raise McpError(INVALID_REQUEST, 'Invalid request: "method" must be a string, and "id" a string or an integer.')
    params = message.get("params")
    if params is None:
        return {}
    if type(params) is dict:
        meta = params.get("_meta") or {}
        if type(meta) is dict:
            return meta
    raise McpError(INVALID_PARAMS, 'Invalid params: "params" and its "_meta" must be objects.')


def without_envelope(params: JsonObject, meta: JsonObject) -> JsonObject:
    """Take the envelope out of params that were just parsed."""
    if "_meta" not in params:
        return params
    if ENVELOPE.issuperset(meta):
        del params["_meta"]
    else:
        params["_meta"] = {key: value for key, value in meta.items() if key not in ENVELOPE}
    return params


def check_envelope(meta: JsonObject) -> str:
    """The revision that a modern request is in."""
    version = meta.get(META_PROTOCOL_VERSION)
    if type(version) is not str or type(meta.get(META_CAPABILITIES)) is not dict:
        raise McpError(INVALID_PARAMS, f"Invalid params: _meta needs {META_PROTOCOL_VERSION} and {META_CAPABILITIES}.")
    return version


def unsupported(requested: Any, supported: Sequence[str]) -> McpError:
    message = f"Unsupported protocol version. This server speaks {', '.join(supported)}."
    return McpError(UNSUPPORTED_VERSION, message, {"supported": list(supported), "requested": requested})


def string_param(params: JsonObject, name: str) -> str:
    value = params.get(name)
    if type(value) is not str:
        raise McpError(INVALID_PARAMS, f"Invalid params: {name!r} must be a string.")
    return value


def object_param(params: JsonObject, name: str) -> JsonObject:
    """An object that may be left out."""
    value = params.get(name)
    if value is None:
        return {}
    if type(value) is not dict:
        raise McpError(INVALID_PARAMS, f"Invalid params: {name!r} must be an object.")
    return value


def page(field: str, items: Sequence[Any], params: JsonObject, size: int) -> JsonObject:
    """The page of a list that the request's cursor points at."""
    cursor = params.get("cursor")
    if cursor is not None and not (type(cursor) is str and cursor.isdecimal() and len(cursor) < 10):
        raise McpError(INVALID_PARAMS, "Invalid cursor: start again without one.")
    start = int(cursor or 0)
    more = {"nextCursor": str(start + size)} if start + size < len(items) else {}
    return {field: items[start : start + size], **more}
