"""One HTTP request and its response, whether it came over one of our connections or from an ASGI server."""

from collections.abc import Awaitable, Callable, Hashable, MutableMapping
from typing import Any, Protocol

from toolbus.server.asgi import Receive, Scope, Send
from toolbus.server.http_head import RequestHead


class Exchange(Protocol):
    """`scope`, `receive` and `send` are ASGI's. The other members let the usual request do without them."""

    head: RequestHead
    client: Hashable
    whole_body: bytes | None  # If it is None, the body has to be read with `receive`.

    @property
    def scope(self) -> Scope: ...

    def receive(self) -> Awaitable[MutableMapping[str, Any]]: ...

    def send(self, event: MutableMapping[str, Any], /) -> Awaitable[None]: ...

    def reply_json(self, reply: Any) -> bool:
        """Answer with status 200 at once. Return False if the reply has to be sent with `send`."""


ExchangeHandler = Callable[[Exchange], Awaitable[None]]


class AsgiExchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.head = RequestHead(scope["method"], scope["path"], dict(scope["headers"]), scope.get("root_path", ""))
        self.client: Hashable = scope.get("client")
        self.whole_body: bytes | None = None

    def reply_json(self, reply: Any) -> bool:
        return False
