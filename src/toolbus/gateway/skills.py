"""The skills of all the servers, under the URIs that callers see, and limited to what each caller may read."""

import asyncio
import logging
from collections.abc import Callable

from toolbus.catalog.catalog import Catalog, VisibilityFilter
from toolbus.catalog.entry import Entry, ListedSkill
from toolbus.catalog.implied import usable_skills
from toolbus.catalog.names import prefixed_uri
from toolbus.client.pagination import read_list
from toolbus.client.session import is_toolbus
from toolbus.gateway.masked_skills import MaskedSkills
from toolbus.gateway.middleware.resolve import Resolver
from toolbus.protocol.endpoint import Caller, Handler, Request, RequestContext
from toolbus.protocol.errors import INTERNAL, METHOD_NOT_FOUND, McpError
from toolbus.protocol.extensions import SKILLS, extension_settings
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import RESOURCE, SKILL
from toolbus.protocol.skills import DIRECTORY_TYPE, DYNAMIC, check_skill, children_of, file_uris
from toolbus.upstreams.pool import Pool

log = logging.getLogger("toolbus.bus")
LIST_TIMEOUT = 10.0  # Seconds that a list of skills waits for one server.


def _refreshed(known: list[JsonObject], current: list[JsonObject]) -> list[JsonObject]:
    """Take only the contents from another gateway's list. It also has our own skills, which `known` leaves out."""
    contents = {skill["uri"]: {key: skill[key] for key in ("frontmatter", "resources")} for skill in current}
    return [skill | contents[skill["uri"]] for skill in known if skill["uri"] in contents]


class Skills:
    def __init__(
        self,
        catalog: Catalog,
        pool: Pool,
        resolver: Resolver,
        visibility: Callable[[Caller], VisibilityFilter | None],
        handle_call: Handler,
        masked: MaskedSkills,
    ) -> None:
        self._catalog = catalog
        self._pool = pool
        self._resolver = resolver
        self._visibility = visibility
        self._handle_call = handle_call
        self._masked = masked

    async def visible(self, ctx: RequestContext) -> list[ListedSkill]:
        """Return the skills of which a caller may read every file."""
        await self._pool.settled()
        servers = [server for server in self._catalog.servers if self._may_ask(server, ctx.caller)]
        lists = await asyncio.gather(*(self._readable_skills(server, ctx) for server in servers))
        return [
            ListedSkill(
                f"{server}:{skill['frontmatter']['name']}", server, skill["uri"], self._public_skill(server, skill)
            )
            for server, skills in zip(servers, lists, strict=True)
            for skill in skills
        ]

    async def get(self, request: Request, ctx: RequestContext) -> JsonObject:
        """Answer `skills/get`. It passes the pipeline as a use of the skill's `SKILL.md`."""
        try:
            result = await self._handle_call(request, ctx)
        except McpError as error:
            if error.code == METHOD_NOT_FOUND:  # It is a resource of a server that has no skills.
                raise self._unknown(request, ctx) from None
            raise
        entry = self._target(request, ctx)
        skill = result.get("skill", {})
        try:
            check_skill(skill)
        except ValueError as error:
            raise McpError(INTERNAL, f"The server {entry.server!r} sent a malformed skill: {error}.") from None
        if not self._may_read(entry.server, file_uris(skill), ctx.caller):
            raise self._unknown(request, ctx)
        [skill] = await self._masked.as_served(entry.server, [skill], ctx)
        prefixed = request.params["uri"] == prefixed_uri(entry.server, entry.upstream_name)
        return result | {"skill": self._public_skill(entry.server, skill, prefixed), "cacheScope": "private"}

    async def read_directory(self, request: Request, ctx: RequestContext) -> JsonObject:
        """Answer `resources/directory/read`. For a server that lacks the method, the answer comes from the catalog."""
        try:
            result = await self._handle_call(request, ctx)
        except McpError as error:
            if error.code != METHOD_NOT_FOUND:
                raise
            result = {"resources": self._known_children(self._target(request, ctx))}
            if not result["resources"]:
                raise self._unknown(request, ctx) from None
        entry = self._target(request, ctx)
        prefixed = request.params["uri"] == prefixed_uri(entry.server, entry.upstream_name)
        children = []
        for child in result.get("resources") or ():
            uri = child.get("uri") if isinstance(child, dict) else None
            if isinstance(uri, str) and self._may_read(entry.server, [uri], ctx.caller):
                public = prefixed_uri(entry.server, uri) if prefixed else self._catalog.public_uri(entry.server, uri)
                children.append(child | {"uri": public})
        return result | {"resources": children, "cacheScope": "private"}

    def _known_children(self, directory: Entry) -> list[JsonObject]:
        known = [entry.definition for entry in self._catalog.entries(RESOURCE, server=directory.server)]
        return children_of(directory.upstream_name, [each for each in known if each.get("mimeType") != DIRECTORY_TYPE])

    def _target(self, request: Request, ctx: RequestContext) -> Entry:
        entry = self._catalog.find(RESOURCE, request.params["uri"])
        if entry is None:
            raise self._unknown(request, ctx)
        return entry

    def _unknown(self, request: Request, ctx: RequestContext) -> McpError:
        return self._resolver.unknown(RESOURCE, request.params["uri"], ctx.caller)

    def _may_ask(self, server: str, caller: Caller) -> bool:
        capabilities = self._catalog.listings.get(server, {}).get("capabilities")
        return extension_settings(capabilities, SKILLS) is not None and self._resolver.may_start(server, caller)

    async def _readable_skills(self, server: str, ctx: RequestContext) -> list[JsonObject]:
        skills = await self._current_skills(server, ctx)
        readable = [skill for skill in skills if self._may_read(server, file_uris(skill), ctx.caller)]
        return await self._masked.as_served(server, readable, ctx)

    async def _current_skills(self, server: str, ctx: RequestContext) -> list[JsonObject]:
        """Ask the server, because no notification says that a file, and so its digest, has changed."""
        upstream = self._pool.servers.get(server)
        if upstream is None:
            return []
        listing = self._catalog.listings.get(server, {})
        known, _ = usable_skills(listing.get(SKILL.field, []))  # The catalog reports the problems.
        is_gateway = is_toolbus(listing.get("serverInfo"))
        # Gateways that list each other would ask each other without end.
        if is_gateway and (is_toolbus(ctx.client) or not known):
            return known
        try:
            async with asyncio.timeout(LIST_TIMEOUT):
                current, _ = usable_skills(await read_list(upstream, SKILL, ctx))
        except (McpError, TimeoutError) as error:
            log.warning("%s did not list its skills, so its last list is used: %r", server, error)
            return known
        return _refreshed(known, current) if is_gateway else current

    def _may_read(self, server: str, uris: list[str], caller: Caller) -> bool:
        settings = self._catalog.servers.get(server)
        if settings and not all(map(settings.serves_resource, uris)):
            return False
        can_see = self._visibility(caller)
        if can_see is None:
            return True
        entries = (self._catalog.find(RESOURCE, prefixed_uri(server, uri)) for uri in uris)
        return all(entry is not None and can_see(entry) for entry in entries)

    def _public_skill(self, server: str, skill: JsonObject, prefixed: bool = False) -> JsonObject:
        """If one file needs the server's prefix, all of them get it, so that relative links keep working."""
        if not prefixed and all(self._catalog.public_uri(server, uri) == uri for uri in file_uris(skill)):
            return skill
        public = skill | {"uri": prefixed_uri(server, skill["uri"])}
        if skill["resources"] != DYNAMIC:
            public["resources"] = [file | {"uri": prefixed_uri(server, file["uri"])} for file in skill["resources"]]
        return public
