"""The audit middleware. A call is in the spool before its reply leaves, and a write is there before it is sent."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from random import Random
from time import perf_counter_ns, time_ns
from typing import Any

from toolbus.audit.causes import Causes
from toolbus.audit.refusals import REFUSALS, Refusals
from toolbus.audit.spool import Spool
from toolbus.catalog.entry import entry_of
from toolbus.policy.rbac import MaskedDenial
from toolbus.protocol.call_record import CallRecord
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.errors import McpError, OutcomeUnknown, ToolError
from toolbus.protocol.json import JsonObject, encode
from toolbus.protocol.outcome import OK, Outcome
from toolbus.protocol.results import Result
from toolbus.protocol.revisions import LISTEN, RESOURCES_READ
from toolbus.protocol.subscriptions import URIS
from toolbus.store.outages import Outage, despite_outage
from toolbus.telemetry.fingerprints import Fingerprints
from toolbus.telemetry.logs import traceparent

log = logging.getLogger("toolbus.policy")

MAX_VALUE_SIZE = 2000
_LARGE_VALUE = 2**12
TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_random_bits = Random().getrandbits


def _line(record: CallRecord) -> bytes:
    """Return the record as a line of the spool, in the order of the fields of `SpoolEntry`."""
    values = (
        record.number,
        record.outcome,
        record.tool,
        record.routed_to,
        record.micros,
        1 if record.replayed else None,
        record.approved_by,
        record.at,
        record.caller,
        record.via or None,
        record.method,
        record.trace,
        record.arguments,
    )
    return encode(values) + b"\n"


def _ignore_end(request: Request, ctx: RequestContext, outcome: Outcome, micros: int) -> None:
    pass


class AuditMiddleware:
    def __init__(self, spool: Spool, refusals: Refusals, key: bytes) -> None:
        self._refusals = refusals
        self._spool = spool
        self._fingerprints = Fingerprints(key, large=_LARGE_VALUE)
        self._numbers = count()
        self.causes = Causes()
        self.keeps_values = False
        self.on_end: Callable[[Request, RequestContext, Outcome, int], None] = _ignore_end
        self.problem: str | None = None  # Why the spool cannot be written just now.

    async def record(self, request: Request, ctx: RequestContext, call_next: Handler) -> JsonObject:
        """The middleware for the `audit` slot."""
        if self.problem:
            try:
                self._recover()
            except McpError as error:
                self.on_end(request, ctx, error.outcome, 0)
                raise
        at = time_ns() // 1000
        began = perf_counter_ns()
        caller = ctx.caller
        trace = ctx.trace
        has_own_trace = True
        if type(trace) is not str or not TRACEPARENT.fullmatch(trace):
            has_own_trace = False
            # An id that starts with the time goes at the end of the store's index, which is far cheaper.
            ids = (at >> 8 << 144 | _random_bits(144)).to_bytes(24).hex("-", -16)
            trace = f"00-{ids}-01"
            ctx.trace = trace
        arguments = self._describe_arguments(request)
        record = CallRecord(
            next(self._numbers), at, caller.name, caller.via, request.method, trace[3:35], arguments, []
        )
        request.record = record
        traceparent.set(trace)  # For log lines.
        outcome = None
        is_cancelled = False
        try:
            result = await call_next(request, ctx)
            outcome = OK
            if result.get("isError"):
                outcome = record.failure(Outcome.ERROR)
                self.causes.add(caller.account, record, Result(result).text)
            return result
        except (McpError, ToolError) as error:
            outcome = record.failure(Outcome.DENIED if type(error) is MaskedDenial else error.outcome)
            self.causes.add(caller.account, record, str(error))
            raise record.corrected(error) from None
        except asyncio.CancelledError as error:
            is_cancelled = True
            outcome = next((each for each in error.args if isinstance(each, Outcome)), Outcome.CANCELLED)
            raise
        finally:
            if record.outcome is None:
                outcome = outcome or record.failure(Outcome.FAILED)
                micros = (perf_counter_ns() - began) // 1000
                record.outcome = outcome
                record.micros = micros
                record.tool = request.target.id[:1000] if request.target else _requested_name(request)
                try:
                    if record.routed_to is None and outcome in REFUSALS:
                        self._refusals.append(_line(record), has_own_trace)
                    else:
                        self._spool.append(_line(record))
                except OSError as error:
                    refusal = self._failed(error, sent=record.sent or record.replayed)
                    if not is_cancelled and not await self._append_late(record, ctx):
                        outcome = refusal.outcome
                        raise refusal from None
                finally:
                    self.on_end(request, ctx, outcome, micros)

    async def _append_late(self, record: CallRecord, ctx: RequestContext) -> bool:
        """Wait until the row of an agent's call can be written, and return whether it was.

        The run then gets the result, and need not ask a person whether the call took effect.
        """

        async def append() -> None:
            try:
                self._spool.append(_line(record))
            except OSError as error:
                raise self._failed(error, sent=False) from None

        if record.sent and ctx.caller.only is not None:
            with suppress(Outage):
                await despite_outage(append)
                return True
        return False

    def record_intent(self, request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
        """The middleware for the `audit_intent` slot."""
        record = request.record
        entry = entry_of(request)
        routed_before = record.routed_to
        record.routed_to = entry.id
        if not entry.read_only or request.method == LISTEN or record.outcome:
            if request.method == LISTEN:  # A subscription may last for ever, so its start is what is recorded.
                record.outcome = Outcome.OK
            elif record.outcome:  # Its caller has disconnected. It is still sent, because it has an idempotency key.
                record.outcome = Outcome.UNKNOWN
            record.tool = entry.id
            try:
                self._spool.append(_line(record))
            except OSError as error:
                record.routed_to = routed_before
                raise self._failed(error, sent=False) from None
        return call_next(request, ctx)

    def _describe_arguments(self, request: Request) -> JsonObject | str:
        """Return each argument's name, with `hash:size` in place of its value unless values are kept."""
        if request.method == RESOURCES_READ:
            arguments: Any = {"uri": request.params.get("uri")}
        else:
            arguments = request.params.get("arguments")
        if not isinstance(arguments, dict):
            arguments = {}
        if not self.keeps_values:
            return self._fingerprints.arguments(arguments)
        # As text, values cannot upset the database's parser, whose numbers have a smaller range than JSON's.
        return encode(self._fingerprints.arguments(arguments, keep=_is_small)).decode()

    def _failed(self, error: OSError, sent: bool) -> McpError:
        if not self.problem:
            log.error("calls are refused, as the audit cannot be written to %s: %s", self._spool.folder, error)
        self.problem = f"the audit cannot be written: {error.strerror or error}"
        if sent:
            return OutcomeUnknown(f"The call was sent, but its result is withheld, as {self.problem}.")
        return Outage(f"Calls are refused, as {self.problem}.")

    def is_ready(self) -> bool:
        """Return whether calls would be accepted. This also tries to recover, because an unready node gets no calls."""
        if self.problem:
            with suppress(McpError):
                self._recover()
        return not self.problem

    def _recover(self) -> None:
        try:
            if not self._spool.is_ready:
                self._spool.start_segment()
        except OSError as error:
            raise self._failed(error, sent=False) from None
        self.problem = None


def _is_small(data: bytes) -> bool:
    return len(data) <= MAX_VALUE_SIZE and data.count(b"[") + data.count(b"{") < 100


def _requested_name(request: Request) -> str:
    """Return the name in a request that has no target. The request may be malformed in any way."""
    ref = request.params.get("ref")
    params = ref if isinstance(ref, dict) else request.params
    name = params["notifications"][URIS][0] if request.method == LISTEN else params.get("name") or params.get("uri")
    return name[:200] if isinstance(name, str) else ""
