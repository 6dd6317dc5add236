"""The pipeline: the named slots that every call passes through, and what plugins put in them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from toolbus.catalog.catalog import VisibilityFilter
from toolbus.catalog.entry import Entry, ListedSkill
from toolbus.gateway.middleware.custom import guard_custom
from toolbus.protocol.endpoint import Caller, Handler, Middleware, RequestContext, chain
from toolbus.protocol.json import JsonObject

Visibility = Callable[[Caller], VisibilityFilter | None]
RenderEntry = Callable[[Entry, RequestContext], JsonObject]
RenderSkill = Callable[[ListedSkill, RequestContext], JsonObject]
RankFallbacks = Callable[[list[str]], list[str]]
_Hook = TypeVar("_Hook")


class Slot(Enum):
    """A place for middleware. A call passes the slots from top to bottom, and its result passes them in reverse."""

    TRACE = auto()
    """Starts the call's span."""
    AUDIT = auto()
    """Sets `request.record`, and logs the call before its reply leaves."""
    RESOLVE = auto()
    """Sets `request.target`. A fallback's request enters the pipeline here."""
    OVERRIDE = auto()
    """Adds a tool's fixed and default arguments."""
    CONVERT = auto()
    """Converts loosely typed arguments, so that all later slots see what the server will get."""
    AUTHORIZE = auto()
    """Refuses a caller whose roles do not allow the target."""
    IDEMPOTENCY = auto()
    """Stores the reply to a call that has an idempotency key, and replays it."""
    RATE_LIMIT = auto()
    """Applies a caller's own rate limits. Invalid calls count too."""
    VALIDATE = auto()
    """Checks the arguments against the tool's input schema."""
    QUOTA = auto()
    """Applies quotas and shared rate limits. Only valid calls count."""
    APPROVE = auto()
    """Holds a call until a person approves it."""
    CUSTOM = auto()
    """Users' own middleware."""
    RESULT = auto()
    """Changes a server's result or error, for example to mask secrets.

    Results pass it before `CUSTOM` and `IDEMPOTENCY`, so what it removes reaches neither users' middleware nor a
    stored reply. A fallback's result passes it twice: once for the fallback, and once for the original tool.
    """
    FALLBACK = auto()
    """Tries equivalent tools when the target cannot answer."""
    BILL = auto()
    """Charges for a call to a priced server."""
    AUDIT_INTENT = auto()
    """Logs that a write is about to be sent."""
    LIST = auto()
    """The only slot for `tools/list` and the other list methods. Their requests have no target and no record."""


_CALL_SLOTS = [slot for slot in Slot if slot is not Slot.LIST]
_FIRST_INNER_SLOT = _CALL_SLOTS.index(Slot.RESOLVE)
OUTER_SLOTS = _CALL_SLOTS[:_FIRST_INNER_SLOT]  # A call passes these once.
INNER_SLOTS = _CALL_SLOTS[_FIRST_INNER_SLOT:]  # A call passes these again for each fallback that it tries.


@dataclass(frozen=True)
class Contribution:
    """What one plugin adds to the pipeline. Each hook may come from at most one contribution."""

    middleware: Mapping[Slot, Middleware | None] = field(default_factory=dict)
    """`None` adds nothing. Within one slot, the middleware of an earlier contribution runs first."""
    allows_relaying: bool = False
    """Its middleware clears `request.is_relayed` before it reads a result, so other results can stay unparsed."""
    visibility: Visibility | None = None
    """Returns the filter for the entries that a caller may see, or None if it may see all of them."""
    render_entry: RenderEntry | None = None
    """Returns an entry's definition as it appears in a list."""
    render_skill: RenderSkill | None = None
    """Returns a skill as it appears in `skills/list`."""
    rank_fallbacks: RankFallbacks | None = None
    """Sorts the ids of equivalent tools, so that the most promising one comes first."""
    extensions: Mapping[str, JsonObject] = field(default_factory=dict)
    """The settings of each MCP extension that the gateway declares in `capabilities.extensions`, by identifier."""


class Pipeline:
    """All the contributions for one configuration, merged."""

    def __init__(self, contributions: Iterable[Contribution]) -> None:
        self.contributions = tuple(contributions)
        self.extensions = {name: value for each in self.contributions for name, value in each.extensions.items()}
        self.visibility: Visibility = _single_hook(
            "visibility", [each.visibility for each in self.contributions], lambda caller: None
        )
        self.render_entry: RenderEntry = _single_hook(
            "render_entry",
            [each.render_entry for each in self.contributions],
            lambda entry, ctx: entry.public_definition(),
        )
        self.render_skill: RenderSkill = _single_hook(
            "render_skill", [each.render_skill for each in self.contributions], lambda skill, ctx: skill.definition
        )
        self.rank_fallbacks: RankFallbacks = _single_hook(
            "rank_fallbacks", [each.rank_fallbacks for each in self.contributions], lambda ids: ids
        )

    def chain(self, slots: Iterable[Slot], last: Handler) -> Handler:
        """Return a handler that runs the middleware of these slots, and then `last`."""
        return chain([middleware for slot in slots for middleware in self._middleware_in(slot)], last)

    def has(self, slot: Slot) -> bool:
        return bool(self._middleware_in(slot))

    def _middleware_in(self, slot: Slot) -> list[Middleware]:
        candidates = (each.middleware.get(slot) for each in self.contributions)
        found = [middleware for middleware in candidates if middleware is not None]
        if slot is Slot.CUSTOM:
            return [guard_custom(middleware) for middleware in found]
        return found


def _single_hook(name: str, candidates: list[_Hook | None], default: _Hook) -> _Hook:
    hooks = [hook for hook in candidates if hook is not None]
    if len(hooks) > 1:
        raise ValueError(f"Only one contribution may set `{name}`, but {len(hooks)} do.")
    return hooks[0] if hooks else default
