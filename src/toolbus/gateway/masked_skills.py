"""Manifests for skills whose files are masked. A client refuses a file that does not match its listed digest."""

import asyncio
import logging

from toolbus.catalog.catalog import Catalog
from toolbus.catalog.names import prefixed_uri
from toolbus.client.masking import HIDDEN
from toolbus.gateway.pipeline import Pipeline, Slot
from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.errors import McpError, UsageError, not_found
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import RESOURCE, RESOURCES_READ
from toolbus.protocol.skills import DYNAMIC, check_skill, content_of, digest_of
from toolbus.upstreams.pool import Pool

log = logging.getLogger("toolbus.bus")
READ_TIMEOUT = 10.0  # Seconds for reading the files of one server's skills.
_MAX_REMEMBERED = 50_000  # Files.


class MaskedSkills:
    """Reads files as a caller would get them, to learn their digests. No caller gets them, so this is not audited."""

    def __init__(self, catalog: Catalog, pool: Pool, pipeline: Pipeline) -> None:
        self._catalog = catalog
        self._pool = pool
        self._read = pipeline.chain([Slot.RESULT], self._send)
        self._redacts = any(each.middleware.get(Slot.RESULT) for each in pipeline.contributions)
        # By server, user, URI and listed digest: the file's item in a manifest, and the frontmatter if it is masked.
        self._files: dict[tuple[str, str, str, str], tuple[JsonObject, JsonObject | None]] = {}

    async def as_served(self, server: str, skills: list[JsonObject], ctx: RequestContext) -> list[JsonObject]:
        """Describe skills as this caller will get them. A skill that cannot be read in time stays as it was listed."""
        settings = self._catalog.servers.get(server)
        if not (skills and settings and (self._redacts or settings.caller_secrets or settings.given_secrets())):
            return skills
        user = ctx.caller.user if settings.caller_secrets else ""
        deadline = asyncio.get_running_loop().time() + READ_TIMEOUT
        served = []
        for skill in skills:
            try:
                async with asyncio.timeout_at(deadline):
                    served.append(await self._skill(server, user, skill, ctx))
            except (McpError, UsageError, ValueError, TimeoutError) as error:
                log.warning("%s: clients may refuse %s if masking changes it: %r", server, skill["uri"], error)
                served.append(skill)
        return served

    async def _skill(self, server: str, user: str, skill: JsonObject, ctx: RequestContext) -> JsonObject:
        if skill["resources"] == DYNAMIC:
            return skill
        served: JsonObject = skill | {"resources": []}
        for file in skill["resources"]:
            key = (server, user, file["uri"], file["digest"])
            if key not in self._files:
                content = await self._content(server, file["uri"], ctx)
                if len(self._files) >= _MAX_REMEMBERED:
                    self._files.clear()
                self._files[key] = _described(file, content, has_frontmatter=file["uri"] == skill["uri"])
            item, frontmatter = self._files[key]
            served["resources"].append(item)
            if frontmatter is not None:
                served["frontmatter"] = frontmatter
        check_skill(served)
        return served

    async def _content(self, server: str, uri: str, ctx: RequestContext) -> bytes:
        entry = self._catalog.find(RESOURCE, prefixed_uri(server, uri))
        if entry is None:
            raise not_found(RESOURCE.noun, uri)
        return content_of(await self._read(Request(RESOURCES_READ, {"uri": uri}, target=entry), ctx))

    async def _send(self, request: Request, ctx: RequestContext) -> JsonObject:
        upstream = self._pool.servers.get(request.target.server)
        if upstream is None:
            raise not_found(RESOURCE.noun, request.params["uri"])
        return await upstream.handle(Request(request.method, request.params), ctx)


def _described(file: JsonObject, content: bytes, *, has_frontmatter: bool) -> tuple[JsonObject, JsonObject | None]:
    """A file that differs for any other reason than masking keeps its listed digest, so that clients refuse it."""
    if HIDDEN.encode() not in content:
        return file, None
    from toolbus.server.kit.skills import frontmatter_of  # A gateway otherwise starts without the kit.

    item = file | {"digest": digest_of(content), "size": len(content)}
    return item, frontmatter_of(content, file["uri"]) if has_frontmatter else None
