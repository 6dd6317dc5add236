"""Holds the calls that need a person's approval, and lets approvers decide on them."""

from collections.abc import Awaitable, Callable

from toolbus.app.operations import Limit, Offset, Reason, operation
from toolbus.app.plugin import Plugin
from toolbus.app.plugins.policy import PolicyPlugin
from toolbus.auth.tokens import ApiTokens
from toolbus.catalog.entry import Entry
from toolbus.config.settings import Config
from toolbus.gateway.gateway import Gateway
from toolbus.gateway.middleware.validate import validate
from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.policy.approval_store import ApprovalStore
from toolbus.policy.approvals import ApprovalMiddleware
from toolbus.protocol.endpoint import Caller, Request, RequestContext, chain
from toolbus.protocol.errors import McpError
from toolbus.protocol.json import JsonObject
from toolbus.store.database import Store


class ApprovalsPlugin(Plugin):
    def __init__(self, store: Store, gateway: Gateway, tokens: ApiTokens, policy: PolicyPlugin) -> None:
        self._gateway = gateway
        self._tokens = tokens
        self._policy = policy
        self._middleware: ApprovalMiddleware | None = None
        self.store = ApprovalStore(store)
        self.on_decision: list[Callable[[], Awaitable[None]]] = []  # Each is called after an approver decides.

    async def configure(self, config: Config) -> Contribution | None:
        settings = config.settings
        self._middleware = ApprovalMiddleware(settings, settings.aliases, self.store, self._recheck)
        self.store.lifetime = settings.approval.expires
        return Contribution({Slot.APPROVE: self._middleware}) if self._middleware.rules else None

    async def _recheck(self, request: Request, ctx: RequestContext) -> None:
        """Check a call again. While it waited, its token, its role or its tool may have changed."""

        async def passed(again: Request, ctx: RequestContext) -> JsonObject:
            request.target = again.target
            return {}

        await self._tokens.require(ctx.caller)
        again = Request(request.method, request.params | {"name": request.target.id})  # An alias may have moved.
        await chain([self._gateway.resolver.resolve, self._policy.authorizer.authorize, validate], passed)(again, ctx)

    def needed(self, caller: Caller, entry: Entry) -> str:
        return self._middleware.needed(caller, entry) if self._middleware else "never"

    async def status(self) -> JsonObject:
        try:
            waiting = await self.store.count()
        except McpError as error:
            return {"notes": [error.message]}
        notes = [f"Calls that wait for approval: {waiting}. See `toolbus approvals`."] if waiting else []
        return {"approvals": waiting, "notes": notes}

    async def close(self) -> None:
        if self._middleware:
            await self._middleware.close()

    @operation("approvals", needs="approver")
    async def approvals(
        self, ctx: RequestContext, all: bool = False, limit: Limit = 1000, offset: Offset = 0
    ) -> list[JsonObject]:
        """The calls that wait, oldest first, with their exact arguments. `all` gives past ones too, newest first."""
        return await self.store.listed(all, limit, offset)

    @operation("own_approvals", needs="anyone")
    async def own_approvals(self, ctx: RequestContext, trace: str) -> list[JsonObject]:
        """The caller's own calls in a trace that wait for an approver, each with its `id`, `tool` and `arguments`."""
        pending = await self.store.pending_of(ctx.caller.name, trace)
        return [{key: each[key] for key in ("id", "tool", "arguments")} for each in pending]

    @operation("approve", needs="approver")
    async def approve(self, ctx: RequestContext, id: str, reason: Reason | None = None) -> JsonObject:
        """Let a waiting call run, once."""
        return await self._decide(id, ctx, True, reason)

    @operation("deny", needs="approver")
    async def deny(self, ctx: RequestContext, id: str, reason: Reason | None = None) -> JsonObject:
        """Refuse a waiting call, or take back an approval that has not been used. Its caller is told the reason."""
        return await self._decide(id, ctx, False, reason)

    @operation("cancel_approval", needs="anyone")
    async def cancel_approval(self, ctx: RequestContext, id: str) -> JsonObject:
        """Cancel the caller's own request for approval. `cancelled` is false if it was not open any more."""
        return {"cancelled": bool(await self.store.cancel([id], ctx.caller.name))}

    async def _decide(self, id: str, ctx: RequestContext, approved: bool, reason: str | None) -> JsonObject:
        decided = await self.store.decide(id, ctx.caller, approved, reason)
        for callback in self.on_decision:
            await callback()
        return decided
