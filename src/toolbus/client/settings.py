"""What the client needs to know about one server."""

from dataclasses import dataclass, field
from typing import Literal

from toolbus.protocol.revisions import LEGACY, Revision


@dataclass(frozen=True, slots=True)
class ClientSettings:
    """How to talk to a server. Times are in seconds."""

    protocol_versions: tuple[Revision, ...]
    call_timeout: float
    max_call_time: float
    roots: tuple[str, ...]
    shared: bool
    """Whether several callers may use the same connection."""
    peer: bool
    """Whether the server is another gateway, which is told who is calling."""
    apps: bool = True
    """Whether to declare MCP Apps in a handshake. It is false only if the connection's one client lacks them."""

    @property
    def legacy_versions(self) -> list[Revision]:
        """The allowed revisions that begin with a handshake, the newest first."""
        return [version for version in LEGACY if version in self.protocol_versions]


@dataclass(frozen=True)
class Command:
    """How to start a child process."""

    program: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None


TransportChoice = Literal["stdio", "http", "sse", "auto"]  # "auto" tries Streamable HTTP, and then SSE.
