"""What an HTTP request's head asks of an MCP server, whatever its body."""

from toolbus.protocol.headers import McpHeaders
from toolbus.server.auth import HttpGuard
from toolbus.server.http_head import RequestHead

_MCP_PATHS = ("/mcp", "/sse", "/messages")
_JSON = b"application/json"


class Route:
    """A route depends only on a head and on a port's fixed settings, so the repeats of that head can share it."""

    __slots__ = ("base", "caller", "has_message", "has_origin", "is_json", "is_mcp", "mcp", "path", "view")

    def __init__(self, head: RequestHead, guard: HttpGuard, prefix: str, has_views: bool) -> None:
        """Raises `HttpError` if the Host is not allowed."""
        headers = head.headers
        guard.check_host(headers)
        self.base = head.root_path + prefix
        self.path = head.path if head.path == "/mcp" else head.path.removeprefix(self.base).rstrip("/")
        self.view: str | None = None
        if has_views and self.path.startswith("/mcp/"):
            self.view = self.path.removeprefix("/mcp/")
            self.path = "/mcp"
        self.is_mcp = self.path in _MCP_PATHS
        self.has_origin = b"origin" in headers
        self.caller = guard.static_tokens.get(headers.get(b"authorization"))  # None if each request must be verified.
        self.has_message = head.method == "POST" and self.path != "/sse"
        self.is_json = headers.get(b"content-type", _JSON).startswith(_JSON)
        self.mcp = McpHeaders(headers)
