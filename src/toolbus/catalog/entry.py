"""One tool, prompt, resource or template of one server."""

import logging
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from toolbus.catalog.dialects import lenient
from toolbus.protocol.apps import is_visible_to, view_uris, with_view_uris
from toolbus.protocol.endpoint import Request
from toolbus.protocol.headers import HeaderParams, header_params_of
from toolbus.protocol.json import JsonObject
from toolbus.protocol.results import RETURNS
from toolbus.protocol.revisions import TOOL, Kind
from toolbus.protocol.uri_template import UriTemplate
from toolbus.server.bounded_schema import BoundedSchema
from toolbus.upstreams.settings import ServerSettings

log = logging.getLogger("toolbus.catalog")


class _HasDict:
    """`cached_property` needs a `__dict__`. The fields are slots, which are quicker to read."""


@dataclass(eq=False, slots=True)
class Entry(_HasDict):
    """In the gateway, this is what middleware finds in `request.target`."""

    kind: Kind
    server: str
    id: str  # `server:name`.
    definition: JsonObject  # As its server gave it, with its override applied.
    settings: ServerSettings
    public_name: str = ""  # The name or URI that callers see.
    listed: bool = True  # False for a URI that its server never listed. It may be another spelling of a listed one.
    unavailable_reason: str | None = None  # Set on a placeholder for a tool whose server has never started.
    implied: bool = False  # True for a resource that only a tool or a skill names. `resources/list` leaves it out.
    group_names: tuple[str, ...] = ()  # Other names by which roles match a resource, such as its skill's name.
    original: JsonObject | None = None  # The definition that its server gave, if it has an override.
    name: str = field(init=False)  # Its name or URI, without a prefix.
    upstream_name: str = field(init=False)  # The one that its server knows.
    read_only: bool = field(init=False)
    task_only: bool = field(init=False)  # In 2025-11-25.
    # For each view that a tool names, the URI that callers see. The catalog keeps it up to date.
    views: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        self.name = str(self.definition[self.kind.key])
        self.upstream_name = str((self.original or self.definition)[self.kind.key])
        self.override = self.settings.overrides.get(self.upstream_name) if self.original else None
        # A rule that restricts a renamed tool may name either id.
        self.ids = (self.id,) if self.name == self.upstream_name else (self.id, f"{self.server}:{self.upstream_name}")
        self.read_only = self.kind is not TOOL or self._hint("read_only", "readOnlyHint")
        self.for_model = self.kind is not TOOL or is_visible_to("model", self.definition)  # False if only for an app.
        self.views = {uri: uri for uri in view_uris(self.definition.get("_meta"))} if self.kind is TOOL else {}
        self.task_only = self.definition.get("execution", {}).get("taskSupport") == "required"

    @cached_property
    def tags(self) -> frozenset[str]:
        """The tags that the configuration gives its server. Roles match these, never the tags that it declares."""
        return frozenset(self.settings.tags)

    @cached_property
    def idempotent(self) -> bool:
        return self.read_only or self._hint("idempotent", "idempotentHint")

    def _hint(self, setting: str, annotation: str) -> bool:
        """The configuration overrides the server's annotation, and an exact name overrides a pattern.

        If neither says anything, the hint is false. So a tool counts as a write unless it is known to be read-only.
        """
        matching = [pattern for pattern in self.settings.hints if fnmatchcase(self.upstream_name, pattern)]
        matching.sort(key=lambda pattern: pattern != self.upstream_name)
        for pattern in matching:
            configured: bool | None = getattr(self.settings.hints[pattern], setting)
            if configured is not None:
                return configured
        return self.definition.get("annotations", {}).get(annotation) is True

    def declared(self, what: str) -> list[str]:
        """Return the `aliases` or `tags` that its server declares for it in `_meta`."""
        words = self.definition.get("_meta", {}).get(f"toolbus/{what}")
        return [word for word in words if isinstance(word, str)] if isinstance(words, list) else []

    @property
    def returns(self) -> str | None:
        """The shape of its result, for a tool that describes it without an output schema."""
        shape = self.definition.get("_meta", {}).get(RETURNS)
        return shape if isinstance(shape, str) else None

    def public_definition(self) -> JsonObject:
        """Return its definition as callers get it."""
        definition: JsonObject = self.definition | {self.kind.key: self.public_name}
        if self.task_only:  # Through the gateway, it takes an ordinary call.
            del definition["execution"]
        if self.kind is TOOL and self.settings.hints:
            hints = {"readOnlyHint": self.read_only, "idempotentHint": self.idempotent}
            definition["annotations"] = definition.get("annotations", {}) | hints
        if self.views:
            definition["_meta"] = with_view_uris(definition["_meta"], self.views.__getitem__)
        if self.returns:  # It would double the size of a large API's list. Search gives it on request.
            meta = {key: value for key, value in definition.pop("_meta").items() if key != RETURNS}
            definition |= {"_meta": meta} if meta else {}
        return definition

    @property
    def upstream_schema(self) -> JsonObject:
        """The input schema that its server gave. A call is checked against it once the fixed arguments are added."""
        schema: JsonObject = (self.original or self.definition)["inputSchema"]
        return schema

    @cached_property
    def lenient_schema(self) -> JsonObject:
        """The input schema, rewritten so that it refuses nothing that its dialect allows."""
        return lenient(self.upstream_schema)

    @cached_property
    def schema(self) -> BoundedSchema | None:
        """The input schema, or None if it does not compile. Only the server then checks the arguments."""
        try:
            return BoundedSchema(self.lenient_schema)
        except (ValueError, RecursionError) as error:
            self.drop_schema(error)
            return None

    def drop_schema(self, error: Exception) -> None:
        """Stop checking arguments, because the schema does not compile."""
        log.warning("the arguments of %s are not checked: %s", self.id, str(error).partition("\n")[0])
        self.schema = None

    @cached_property
    def argument_names(self) -> frozenset[str]:
        """The arguments that its input schema declares by name."""
        declared = self.lenient_schema.get("properties")
        return frozenset(declared if isinstance(declared, dict) else ())

    @cached_property
    def header_params(self) -> HeaderParams:
        try:
            return header_params_of(self.definition["inputSchema"])
        except ValueError:
            return {}

    @cached_property
    def template(self) -> UriTemplate:
        return UriTemplate(self.upstream_name)


@dataclass(frozen=True)
class ListedSkill:
    id: str  # `server:name`.
    server: str
    upstream_uri: str
    definition: JsonObject  # As callers get it.


def entry_of(request: Request) -> Entry:
    """Return a gateway request's target with its full type. It is set from the `resolve` slot onwards."""
    return request.target  # type: ignore[return-value]  # `cast` would add a function call to each use.
