"""Approvals: a call that matches a rule is held until a person has approved exactly that call."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Literal

import sqlalchemy as sa

from toolbus._util.task_set import TaskSet
from toolbus.catalog.entry import Entry, entry_of
from toolbus.policy.approval_store import ApprovalStore, as_json
from toolbus.policy.patterns import Patterns, condition
from toolbus.policy.settings import PolicySettings, Rule
from toolbus.protocol.endpoint import Caller, Handler, Request, RequestContext
from toolbus.protocol.errors import ToolError, UsageError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.outcome import Outcome
from toolbus.protocol.revisions import TOOLS_CALL
from toolbus.server.bounded_schema import BoundedSchema
from toolbus.store.outages import despite_outage
from toolbus.telemetry.logs import fields

log = logging.getLogger("toolbus.policy")
_PROGRESS_INTERVAL = 5  # Seconds between progress notifications while a call waits.
_APPROVAL_ID = re.compile(r"toolbus approve (\w+)")


@dataclass(frozen=True)
class _CompiledRule:
    role: str | None  # None: the rule applies to every caller.
    patterns: Patterns
    unless: BoundedSchema | None  # A call whose arguments fit this needs no approval.

    def applies_to(self, caller: Caller, entry: Entry) -> bool:
        return (self.role is None or self.role in caller.roles) and entry in self.patterns


def _compile(rules: Sequence[str | Rule], role: str | None, aliases: Mapping[str, str]) -> Iterator[_CompiledRule]:
    where = "approve" if role is None else f"roles.{role}.approve"
    plain = [rule for rule in rules if isinstance(rule, str)]
    if plain:
        yield _CompiledRule(role, Patterns(plain, aliases, where), None)
    for rule in rules:
        if isinstance(rule, Rule):
            patterns = Patterns([rule.tool], aliases, where)
            unless = None if rule.unless is None else condition(rule.unless, f"{where}.unless")
            yield _CompiledRule(role, patterns, unless)


class ApprovalMiddleware:
    """The middleware for the `approve` slot. `recheck` raises if a call that has waited is no longer allowed."""

    def __init__(
        self,
        settings: PolicySettings,
        aliases: Mapping[str, str],
        approvals: ApprovalStore,
        recheck: Callable[[Request, RequestContext], Awaitable[None]],
    ) -> None:
        self._settings = settings.approval
        self._approvals = approvals
        self._recheck = recheck
        if not (self._settings.webhook or "http://").startswith(("http://", "https://")):
            raise UsageError("approval.webhook must start with http:// or https://.")
        self.rules = list(_compile(settings.approve, None, aliases))
        for name, role in settings.roles.items():
            self.rules.extend(_compile(role.approve, name, aliases))
        self._webhook_posts = TaskSet()

    def needed(self, caller: Caller, entry: Entry) -> Literal["always", "sometimes", "never"]:
        """Whether this caller's calls of a tool wait for approval. With `sometimes`, the arguments decide."""
        rules = [rule for rule in self.rules if rule.applies_to(caller, entry)]
        if not rules:
            return "never"
        return "always" if any(rule.unless is None for rule in rules) else "sometimes"

    def __call__(self, request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
        if request.method != TOOLS_CALL:
            return call_next(request, ctx)
        arguments = request.params.get("arguments") or {}
        entry = entry_of(request)
        unmet = [
            rule.unless
            for rule in self.rules
            if rule.applies_to(ctx.caller, entry)
            if rule.unless is None or not rule.unless.accepts_at_once(arguments)
        ]
        if unmet:
            return self._hold_unless_exempt(unmet, arguments, request, ctx, call_next)
        return call_next(request, ctx)

    async def _hold_unless_exempt(
        self,
        conditions: list[BoundedSchema | None],
        arguments: JsonObject,
        request: Request,
        ctx: RequestContext,
        call_next: Handler,
    ) -> JsonObject:
        for unless in conditions:
            if unless is None or await unless.problems(arguments, ctx.caller.name):
                return await self._hold(request, arguments, ctx, call_next)
        return await call_next(request, ctx)

    async def _hold(
        self, request: Request, arguments: JsonObject, ctx: RequestContext, call_next: Handler
    ) -> JsonObject:
        tool = request.target.id
        row, is_new = await self._approvals.join(ctx, tool, arguments)
        if is_new:
            log.info("a call waits for approval", extra=fields(approval=row.id, caller=row.caller, tool=tool))
            if self._settings.webhook:
                self._webhook_posts.start(_post_to_webhook(self._settings.webhook, row))
        has_to_wait = row.state == "pending"
        if has_to_wait:
            if request.defer_approval:
                request.defer_approval(partial(self._wait, row))
                raise _refusal(row)
            # If the call is a part of a larger one, other parts may have run.
            await self._wait(row, ctx, is_whole_call=request.id is not None)
            await self._recheck(request, ctx)
        row, may_run = await self._approvals.take(row.id)
        if not may_run:
            raise _refusal(row)
        request.record.approved_by = row.decided_by
        if has_to_wait:  # Otherwise a client would go on showing that the call waits.
            _tell(ctx, "Approved. The call is running.")
        return await call_next(request, ctx)

    async def _wait(self, row: sa.Row[Any], ctx: RequestContext, *, is_whole_call: bool = False) -> bool:
        """A task waits for as long as the request is open. It can be restarted until it takes the approval."""
        until_expiry = row.expires - time.time()
        if ctx.task and await ctx.task.start(_waiting_message(row), restartable=is_whole_call):
            is_decided = await self._wait_at_most(until_expiry, row, ctx)
            await despite_outage(ctx.task.start)
            return is_decided
        return await self._wait_at_most(min(self._settings.wait, until_expiry), row, ctx)

    async def _wait_at_most(self, timeout: float, row: sa.Row[Any], ctx: RequestContext) -> bool:
        deadline = min(time.monotonic() + timeout, ctx.deadline or inf)
        while (remaining := deadline - time.monotonic()) > 0:
            _tell(ctx, _waiting_message(row))
            if await self._approvals.wait(row.id, min(remaining, _PROGRESS_INTERVAL)):
                return True
        return False

    async def close(self) -> None:
        await asyncio.gather(*self._webhook_posts)


def approval_ids(text: str) -> list[str]:
    """The requests that are named in what a held call is told: in its progress, or in its refusal."""
    return _APPROVAL_ID.findall(text)


def _tell(ctx: RequestContext, message: str) -> None:
    """Progress must increase, and the tool's own progress comes after this, so it stays near zero."""
    ctx.progress({"progress": max(float(ctx.progressed), 0) + 1e-6, "message": message})


def _waiting_message(row: sa.Row[Any]) -> str:
    return f"Waiting for approval: toolbus approve {row.id}"


def _refusal(row: sa.Row[Any]) -> ToolError:
    if row.state == "pending":
        return ToolError(
            f"{row.tool} has not run: it is waiting for a person's approval. Ask an approver to run "
            f"`toolbus approve {row.id}`, then make the same call again, with the same arguments.",
            outcome=Outcome.WAITING,
        )
    why = {
        "denied": f"it was denied{f' by {row.decided_by}' if row.decided_by else ''}. {row.reason or ''}",
        "expired": "its request for approval expired. Make the call again to ask for a new approval.",
        "cancelled": "its request for approval was cancelled.",
        "used": "its approval was spent on an identical call of yours, which was sent. Another needs a new approval.",
    }
    return ToolError(f"This call of {row.tool} has not run: {why[row.state]}".rstrip(), outcome=Outcome.DENIED)


async def _post_to_webhook(webhook: str, row: sa.Row[Any]) -> None:
    import html

    import aiohttp

    # Chat services show `text`, and would take <...> in it for a link or a mention.
    text = html.escape(f"{row.caller} wants to call {row.tool}. Approval {row.id} waits.", quote=False)
    body = {name: value for name, value in as_json(row).items() if name != "arguments"} | {"text": text}
    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), trust_env=True) as session:
            await session.post(webhook, json=body, allow_redirects=False, raise_for_status=True)
    except (aiohttp.ClientError, TimeoutError) as error:  # Its address is often a secret, so it is not logged.
        log.warning("the approval webhook failed: %s", getattr(error, "status", type(error).__name__))
