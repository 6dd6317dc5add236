"""Whatever answers MCP requests is an `Endpoint`: a kit server, a client session, the gateway or an agent.

Endpoints speak the 2026-07-28 revision without its envelope. The transports turn the envelope into a `RequestContext`
and back. A result is always complete: an endpoint that needs input from its caller awaits `ctx.ask`.
Params and results may be shared, so copy one before you change it.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass, field, replace
from decimal import Decimal
from functools import partial
from math import inf
from typing import Any, Protocol

from toolbus.protocol.call_record import CallRecord
from toolbus.protocol.errors import METHOD_NOT_FOUND, MISSING_CAPABILITY, McpError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param
from toolbus.protocol.revisions import INPUT_REQUESTS, LOG, LOG_LEVELS, PROGRESS
from toolbus.protocol.revocation import Credential
from toolbus.protocol.tasks import TaskControl

HOLDER_CLAIM = "toolbus/holder"  # Tells apart the people who have had a token of the same name.


class _CallerFacts:
    """What follows from a caller's fields. These are not fields, so that `asdict` gives plain data to store."""

    credential: Credential | None  # The lifetime of its token. None for a built-in caller, which cannot be revoked.
    account: str  # The name under which its share of a limit is counted. All callers behind a peer use the peer's.
    user: str  # Whose instances, files and secrets it uses.
    _in_views: dict[str, "Caller"]


@dataclass(frozen=True, slots=True)
class Caller(_CallerFacts):
    """Who a request is from."""

    name: str
    roles: tuple[str, ...] = ()
    only: frozenset[str] | None = None  # If set, the ids that it may use, within what its roles allow.
    via: tuple[str, ...] = ()  # The agents and gateways that act for it, outermost first.
    claims: Mapping[str, Any] = field(default_factory=dict, compare=False)
    view: str | None = field(default=None, compare=False, kw_only=True)  # The view that narrows its roles.
    issued_by: InitVar[Credential | None] = None  # It becomes `credential`. `replace` carries it over.

    def __post_init__(self, issued_by: Credential | None) -> None:
        set_fact = partial(object.__setattr__, self)
        set_fact("issued_by", issued_by)
        set_fact("credential", issued_by)
        set_fact("account", issued_by.holder if issued_by else self.name)
        set_fact("user", self._user())
        set_fact("_in_views", {})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is made through the constructor, so that it has the facts too."""
        fields = (self.name, self.roles, self.only, self.via, self.claims, self.credential)
        return partial(Caller, view=self.view), fields

    def _user(self) -> str:
        """The `client` token is the owner's. A token's name may pass to another person, so an id follows that name."""
        if self.name == "client":
            return "owner"
        holder = self.claims.get(HOLDER_CLAIM)
        return f"{self.name}\n{holder}" if holder else self.name

    def in_view(self, view: str) -> "Caller":
        """The same caller, narrowed to a view. It is made only once."""
        if view not in self._in_views:
            self._in_views[view] = replace(self, view=view)
        return self._in_views[view]

    def on_revoked(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Call back when its token is revoked, by any process, or expires. Returns a function that cancels this."""
        return self.credential.on_revoked(callback) if self.credential else lambda: None


OWNER = Caller("owner", ("owner",))
CLIENT = Caller("client", ("client",))  # May use every tool, and administer nothing.


class Target(Protocol):
    """The tool, prompt or resource that a request uses, as middleware sees it in the gateway and in a kit server."""

    @property
    def id(self) -> str:
        """`server:name`, whichever name or alias the caller used."""

    @property
    def server(self) -> str:
        """The name of the server that has it."""


@dataclass(slots=True)
class Request:
    method: str
    params: JsonObject
    id: Any = None
    # Always set for users' middleware. In the gateway, it is None until the `resolve` slot sets a catalog `Entry`.
    target: Target = None  # type: ignore[assignment]
    # Set by the gateway's audit middleware. To keep it in a changed request, use `dataclasses.replace`.
    record: CallRecord = None  # type: ignore[assignment]
    # The arguments object, once it is known to fit the tool's schema. It is then not checked a second time.
    valid_arguments: JsonObject | None = None
    # If set, a call that needs approval is refused at once as `waiting`, and this is given the way to wait for it.
    defer_approval: Callable[["ApprovalWait"], None] | None = None
    # Nothing will read the result before it is encoded, so its large parts may be left as in `protocol/unparsed.py`.
    is_relayed: bool = False


@dataclass(eq=False)
class Session:
    """A legacy client's session. Code that keeps state for it adds a clean-up function to `on_end`."""

    id: str
    on_end: list[Callable[[], object]] = field(default_factory=list)


class BackChannel:
    """Sends messages to the caller during one request. This base class is for a caller that cannot receive any."""

    __slots__ = ()

    def notify(self, method: str, params: JsonObject) -> None:
        """Send a notification, without waiting."""

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        """Send each `{"method", "params"}` to the caller, and return its results under the same keys."""
        raise McpError(METHOD_NOT_FOUND, "This caller cannot receive input requests.")


_NO_CHANNEL = BackChannel()


@dataclass(slots=True)
class RequestContext:
    """Everything about a request that is not its method and params."""

    caller: Caller = OWNER
    channel: BackChannel = _NO_CHANNEL
    capabilities: JsonObject = field(default_factory=dict)
    client: JsonObject | None = None  # The name and version that the client reports.
    progress_token: Any = None
    log_level: str | None = None  # None: the caller wants no log messages.
    trace: str | None = None  # A W3C traceparent.
    session: Session | None = None
    headers: Mapping[bytes, bytes] | None = None  # Of a modern HTTP request, whose Mcp-Param-* must be checked.
    deadline: float | None = None  # On the clock of `time.monotonic`.
    progressed: float | Decimal = -inf
    task: TaskControl | None = None  # Set on a tool call whose caller accepts a task in place of the result.
    bridge_tasks: bool = True  # Whether a task-only tool runs as an ordinary call if the caller accepts no task.

    def progress(self, params: JsonObject) -> None:
        """Report progress. Only a rising value is sent, because a retry starts its count again."""
        done = params.get("progress")
        if self.progress_token is not None and isinstance(done, int | float | Decimal) and done > self.progressed:
            self.progressed = done
            self.channel.notify(PROGRESS, {**params, "progressToken": self.progress_token})

    def log(self, params: JsonObject) -> None:
        if self.log_level and params.get("level") in LOG_LEVELS[LOG_LEVELS.index(self.log_level) :]:
            self.channel.notify(LOG, params)

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        """Send input requests to the caller, in the way that its protocol revision has, and wait for the results."""
        for input_request in questions.values():
            self._require_capability(input_request)
        return await self.channel.ask(questions)

    def _require_capability(self, input_request: JsonObject) -> None:
        method = input_request.get("method")
        name = INPUT_REQUESTS.get(str(method))
        if name is None:
            raise McpError(METHOD_NOT_FOUND, f"{method!r} is not an input request that a server may send.")
        params = object_param(input_request, "params")
        declared = self.capabilities.get(name)
        feature = None
        if params.get("mode") == "url":
            feature = "url"
        elif params.get("tools"):
            feature = "tools"
        elif name == "elicitation" and isinstance(declared, dict) and "url" in declared:
            feature = "form"  # Support for forms is implied only when the client declares no mode.
        if not isinstance(declared, dict) or (feature and feature not in declared):
            needed: JsonObject = {name: {feature: {}} if feature else {}}
            wanted = f"{name} with {feature}" if feature else name
            message = f"This needs a client that supports {wanted}."
            raise McpError(MISSING_CAPABILITY, message, {"requiredCapabilities": needed})


# Waits for as long as an ordinary call with this context would, and returns whether a person has decided.
ApprovalWait = Callable[[RequestContext], Awaitable[bool]]


class Endpoint(Protocol):
    def handle(self, request: Request, ctx: RequestContext, /) -> Awaitable[JsonObject]:
        """Return the result, or raise `McpError`. Cancelling the task cancels the request."""
        ...


Handler = Callable[[Request, RequestContext], Awaitable[JsonObject]]
# The extension point: `async def middleware(request, ctx, call_next): return await call_next(request, ctx)`.
Middleware = Callable[[Request, RequestContext, Handler], Awaitable[JsonObject]]


def chain(middleware: Iterable[Middleware | None], last: Handler) -> Handler:
    """Compose middleware around a handler, with the first outermost. `None` stands for one that is turned off."""
    handler = last
    for each in reversed(list(middleware)):
        if each:
            handler = _bind(each, handler)
    return handler


def _bind(middleware: Middleware, call_next: Handler) -> Handler:
    # This is not a coroutine, so it adds no frame for each `await` to pass through.
    def handler(request: Request, ctx: RequestContext) -> Awaitable[JsonObject]:
        return middleware(request, ctx, call_next)

    return handler
