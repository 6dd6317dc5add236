"""What passes between a script and the code that runs it: calls, writes and the result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from toolbus.catalog.entry import Entry
from toolbus.gateway.scripts.values import parsed
from toolbus.protocol.json import JsonObject, as_text

CALL_TOOL = "call_tool"
MAX_CODE = 100_000  # Characters.
_LISTS_NAMED = 3


@dataclass(frozen=True)
class ScriptCall:
    number: int  # From 1, in the order in which the script made its calls. It stays the same after a pause.
    tool: str  # `CallTool` gets the id, whichever name the script used.
    arguments: JsonObject


class CallMustWait(Exception):
    """Raised by a `CallTool` for a call that has not run, and can be made again later. The script then pauses."""


# Returns the tool with this name, or raises `McpError` or `ToolError` if the script may not call it.
FindTool = Callable[[str], Awaitable[Entry]]
# Returns an MCP result. The script can catch an error result, a `ToolError` or an `McpError`.
# Any other exception but `CallMustWait` ends the script, and `ScriptRunner.run` raises it.
CallTool = Callable[[ScriptCall], Awaitable[JsonObject]]


@dataclass
class Write:
    """A call of a tool that is not read-only."""

    tool: str
    arguments: str  # The start of their JSON.
    status: str = "outcome unknown"  # Or `done`, or `failed`.


@dataclass
class Progress:
    """What a script has done so far. With a snapshot, it is all that is needed to go on after a pause."""

    trace: str | None = None  # The traceparent of its calls, if its `CallTool` keeps it here.
    calls: int = 0
    printed: str = ""
    writes: dict[int, Write] = field(default_factory=dict)  # By the call's number.
    unanswered: dict[int, ScriptCall] = field(default_factory=dict)  # By the interpreter's id for the call.
    unread_pages: dict[str, str] = field(default_factory=dict)  # What an API said of its next page, by call.
    snapshot: bytes | None = None  # The interpreter's state. It is not signed, so no caller may ever supply it.

    def describe_writes(self) -> str:
        if not self.writes:
            return "No writes were made."
        lines = [f"- {write.tool} {write.arguments}: {write.status}" for write in self.writes.values()]
        return "\n".join([f"Writes that were sent, and are not undone ({len(lines)}):", *lines])


@dataclass(frozen=True)
class ScriptResult:
    progress: Progress
    returned: Any = None  # The last expression, as `script_data` gives it.
    error: str | None = None  # Why the script failed.
    waits_for: tuple[str, ...] = ()  # If it is paused: the message of each `CallMustWait`.

    @property
    def value(self) -> Any:
        """The last expression, as JSON data."""
        return parsed(self.returned)

    @property
    def notes(self) -> list[str]:
        """What a model must know although the script has succeeded."""
        unread = list(self.progress.unread_pages.items())
        notes = [f"The script did not read all of {call}. {note}" for call, note in unread[:_LISTS_NAMED]]
        if len(unread) > _LISTS_NAMED:
            notes.append(f"The same is true of {len(unread) - _LISTS_NAMED} more calls.")
        return notes

    @property
    def text(self) -> str:
        """What a model should read, apart from the `notes`."""
        printed = self.progress.printed.rstrip("\n")
        if self.error or self.waits_for:
            reason = self.error or "\n".join(self.waits_for)
            parts = [reason, self.progress.describe_writes(), printed and f"It printed:\n{printed}"]
        elif self.returned is None:
            parts = [printed or "The script has finished. Its last line gave no value, and it printed nothing."]
        else:
            parts = [printed, as_text(self.returned)]
        if self.progress.unanswered and not (self.error or self.waits_for):
            tools = ", ".join(dict.fromkeys(call.tool for call in self.progress.unanswered.values()))
            parts += [f"Calls that were not awaited have been cancelled: {tools}.", self.progress.describe_writes()]
        return "\n".join(part for part in parts if part)
