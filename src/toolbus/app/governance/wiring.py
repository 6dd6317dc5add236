"""Putting the configuration's policy on the road, and the issuer's metadata on the HTTP face."""

from collections.abc import Awaitable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from toolbus.app.governance.access import Access
from toolbus.app.governance.oversight import Oversight
from toolbus.app.settings import Config, Settings
from toolbus.bus.resolve import named
from toolbus.policy.approvals import Approvals
from toolbus.policy.audit import Audit
from toolbus.policy.grants import CLIENT, Grants
from toolbus.policy.holding import Holding
from toolbus.policy.patterns import TAG, Patterns
from toolbus.policy.settings import Rule
from toolbus.policy.tokens import Tokens
from toolbus.protocol.endpoint import OWNER, Caller, Context, Handler, Middleware, Request
from toolbus.protocol.errors import McpError, UsageError, did_you_mean
from toolbus.protocol.revisions import KINDS, TOOL
from toolbus.protocol.wire import Json
from toolbus.server.asgi import HttpError, Receive, Scope, Transmit, respond

if TYPE_CHECKING:
    from toolbus.app.node import Node
    from toolbus.app.serving import Service
    from toolbus.policy.rates import Rates


class Governance(Access, Oversight):
    def __init__(self, node: "Node") -> None:
        super().__init__(node)
        self.on_decision = []
        self._holding: Holding | None = None
        self._rates: Rates | None = None
        self._service: Service | None = None

    async def apply(self, config: Config) -> None:
        node, settings = self.node, config.settings
        if not hasattr(self, "trail"):
            self.named, self.requests = Tokens(node.store), Approvals(node.store)
            self.grants = Grants(node.catalog, self._unknown)
            self.trail = await Audit.open(node.store, node.state.directory("journal"))
        if "tag" in settings.servers and any(pattern.startswith(TAG) for _, pattern in _patterns(settings)):
            raise UsageError("A pattern that starts with `tag:` means a tag. Rename the server that is called `tag`.")
        earlier = self.grants.roles
        self.grants.configure(settings.roles, settings.aliases)
        for kind in KINDS if self.grants.roles != earlier else ():
            node.listeners.changed(kind)
        self._holding = Holding(settings, settings.aliases, self.requests)
        self._apply_issuer(settings)
        stages, recorder = node.stages, self.trail.recorder
        stages.rate, stages.approve = self._limiting(settings), self._holding if self._holding.rules else None
        stages.record, stages.intend = recorder.record, recorder.intend
        stages.permit, stages.sees = self.grants.permit, self.grants.sees
        self.trail.configure(settings.audit)
        self.requests.lifetime, self.requests.keep = settings.approval.expires, settings.audit.keep

    def add_limit(self, check: Middleware) -> None:
        """Put one more check, such as a budget, after the rate limits. A later part calls this in each `apply`."""
        stages = self.node.stages
        stages.rate = partial(_both, stages.rate, check) if stages.rate else check

    def _unknown(self, request: Request, caller: Caller) -> McpError:
        return self.node.road.resolve.unknown(*named(request), caller)

    def _limiting(self, settings: Settings) -> Middleware | None:
        roles = settings.roles.values()
        if not (settings.rates or any(role.rate or role.quota or role.rates or role.shared_rate for role in roles)):
            return None
        from toolbus.policy.rates import Rates, limits_of

        redis = getattr(self.node.cluster, "redis", None)
        if self._rates is None or self._rates.redis != redis:
            self._rates = Rates(self.node.store, redis)
        self._rates.limits = limits_of(settings, settings.aliases)
        return self._rates

    def _apply_issuer(self, settings: Settings) -> None:
        if settings.oidc:
            from toolbus.policy.oidc import Issuer

            self.issuer = Issuer(settings.oidc, settings.roles)
        else:
            self.issuer = None
        self._set_challenge()

    def extend(self, service: "Service") -> None:
        service.routes[".well-known"] = self._metadata
        lasting = {self.client_token: CLIENT, self.owner_token: OWNER}
        service.http.gate.lasting |= {f"Bearer {token}".encode(): caller for token, caller in lasting.items()}

    async def serve(self, service: "Service") -> None:
        self._service = service
        self._set_challenge()

    def _set_challenge(self) -> None:
        if service := self._service:
            service.http.gate.challenge = self.issuer.challenge(f"{service.port.url}/mcp") if self.issuer else b"Bearer"

    async def _metadata(self, scope: Scope, receive: Receive, send: Transmit) -> None:
        if not (self.issuer and self._service and "/.well-known/oauth-protected-resource" in scope["path"]):
            raise HttpError(404, "Nothing is here.")
        await respond(send, 200, self.issuer.metadata(f"{self._service.port.url}/mcp"))

    def _troubles(self) -> list[str]:
        refusing, lagging = self.trail.recorder.problem, self.trail.problem
        troubles = [
            refusing and f"Calls are refused, as {refusing}.",
            lagging and f"The audit waits in its journal. {lagging}",
        ]
        return [each for each in troubles if each]

    async def report(self) -> Json:
        try:
            waiting = await self.requests.count()
        except McpError as error:
            return {"notes": [error.message, *self._troubles()]}
        notes = [f"Calls that wait for approval: {waiting}. See `toolbus approvals`."] if waiting else []
        return {"approvals": waiting, "notes": notes + self._troubles()}

    async def examine(self) -> list[Json]:
        """A misspelled pattern silently guards nothing."""
        settings, catalog = self.node.config.settings, self.node.catalog
        findings = [{"subject": "audit", "ok": False, "cause": each} for each in self._troubles()]
        for at, pattern in _patterns(settings):
            patterns = Patterns([pattern], settings.aliases, at)
            entries = [each for kind in ([TOOL] if at.endswith("approve") else KINDS) for each in catalog.entries(kind)]
            if pattern != "*" and "/" not in pattern and not any(each in patterns for each in entries):
                cause = f"{pattern!r} matches nothing.{did_you_mean(pattern, (each.id for each in entries))}"
                findings.append({"subject": at, "ok": False, "cause": cause})
        return findings

    async def close(self) -> None:
        if self._holding:
            await self._holding.close()
        if hasattr(self, "trail"):
            await self.trail.close()


def _both(first: Middleware, second: Middleware, request: Request, ctx: Context, onward: Handler) -> Awaitable[Json]:
    return first(request, ctx, lambda request, ctx: second(request, ctx, onward))


def _patterns(settings: Settings) -> Iterator[tuple[str, str]]:
    """Every pattern in the configuration, after the key that it is under."""
    owners = [("", settings), *((f"roles.{name}.", role) for name, role in settings.roles.items())]
    for at, owner in owners:
        for key in ("allow", "deny", "when", "approve", "rates"):
            yield from ((at + key, each.tool if isinstance(each, Rule) else each) for each in getattr(owner, key, ()))
