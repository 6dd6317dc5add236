"""Records every call in the audit log, and lets callers read it."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from toolbus._util.times import to_micros
from toolbus.app.operations import Constraint, Limit, operation
from toolbus.app.plugin import Plugin
from toolbus.app.state import State
from toolbus.audit.log import AuditLog
from toolbus.config.settings import Config
from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.protocol.endpoint import OWNER, RequestContext
from toolbus.protocol.errors import DENIED, McpError
from toolbus.protocol.json import JsonObject
from toolbus.protocol.outcome import Outcome
from toolbus.store.database import Store

RowId = Annotated[int, Constraint(ge=0, lt=2**63)]


class AuditPlugin(Plugin):
    def __init__(self, state: State, store: Store) -> None:
        self._state = state
        self._store = store

    async def open(self) -> None:
        self.log = await AuditLog.open(self._store, self._state.directory("journal"))

    async def configure(self, config: Config) -> Contribution:
        recorder = self.log.recorder
        recorder.keeps_values = config.settings.audit.values
        return Contribution({Slot.AUDIT: recorder.record, Slot.AUDIT_INTENT: recorder.record_intent})

    def commit(self, config: Config) -> None:
        self.log.retention = config.settings.audit

    def _problems(self) -> list[str]:
        problems = []
        if self.log.recorder.problem:
            problems.append(f"Calls are refused, as {self.log.recorder.problem}.")
        if self.log.problem:
            problems.append(f"The audit waits in its journal. {self.log.problem}")
        return problems

    async def status(self) -> JsonObject:
        try:
            damage = await self.log.damage()
        except McpError:  # The store is unreachable, which the approvals plugin reports.
            damage = []
        return {"notes": damage + self._problems()}

    async def diagnose(self) -> list[JsonObject]:
        causes = self._problems() + await self.log.damage()
        return [{"subject": "audit", "ok": False, "cause": cause} for cause in causes]

    async def close(self) -> None:
        await self.log.close()

    @operation("audit", needs="anyone")
    async def audit(
        self,
        ctx: RequestContext,
        caller: str | None = None,
        tool: str | None = None,
        outcome: Outcome | None = None,
        trace: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: RowId | None = None,
        after: RowId | None = None,
        limit: Limit = 100,
        failed: bool = False,
        last: Annotated[float, Constraint(gt=0, le=10**9)] | None = None,
    ) -> list[JsonObject]:
        """Calls, newest first; `before` is the last `id` of the previous page. With `after`, those stored since
        that `id`, in that order. `tool` may hold `*`. Repeated refusals share a row, which has their `count`.
        `failed` gives every outcome but `ok` and `waiting`, and `last` the calls of that many seconds up to now.
        The end of a `trace` id is enough. All but the owner get only their own."""
        without: tuple[str, ...] = (Outcome.OK, Outcome.WAITING) if failed else ()
        if last:
            earliest = datetime.now(UTC) - timedelta(seconds=last)
            since = max(earliest, since, key=to_micros) if since else earliest
        if ctx.caller != OWNER:
            if caller not in (None, ctx.caller.name):
                raise McpError(DENIED, "Only the owner may see another caller's calls.")
            # These two would tell what is hidden from what does not exist.
            caller = ctx.caller.name
            without += (Outcome.DENIED, Outcome.NOT_FOUND)
        asked = {"caller": caller, "tool": tool, "outcome": outcome, "trace": trace}
        equal = {name: value for name, value in asked.items() if value is not None}
        return await self.log.rows(
            equal, since=since, until=until, before=before, after=after, without=without, limit=limit
        )

    @operation("audit_end", needs="owner")
    async def audit_end(self, ctx: RequestContext) -> JsonObject:
        """The `id` after which `audit` gives only calls that are yet to be stored, and any `damage` to journals."""
        return {"id": await self.log.newest(), "damage": await self.log.damage()}
