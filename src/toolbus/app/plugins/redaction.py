"""Adds `redact:` to the pipeline. The secrets that toolbus gave a server are masked earlier, at its connection."""

from collections.abc import Awaitable

from toolbus.app.plugin import Plugin
from toolbus.config.settings import Config
from toolbus.gateway.pipeline import Contribution, Slot
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.json import JsonObject


class RedactionPlugin(Plugin):
    async def configure(self, config: Config) -> Contribution | None:
        everywhere = config.settings.redact
        by_server = {name: server.redact for name, server in config.settings.servers.items() if server.redact}
        if not (everywhere or by_server):
            return None
        from toolbus.policy.redaction import Redactor

        default = Redactor(everywhere) if everywhere else None
        redactors = {name: Redactor([*everywhere, *kinds]) for name, kinds in by_server.items()}

        def redact(request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
            redactor = redactors.get(request.target.server, default)
            return redactor.call(call_next, request, ctx) if redactor else call_next(request, ctx)

        return Contribution({Slot.RESULT: redact}, allows_relaying=True)
