"""A run as Python programs get it."""

from typing import Any

from toolbus.app.library_bus import Bus
from toolbus.protocol.endpoint import RequestContext
from toolbus.protocol.errors import UsageError


class RunResult(dict[str, Any]):
    """A run as the `run` operation gives it, with shortcuts to its most used keys."""

    @property
    def id(self) -> str:
        return str(self["id"])

    @property
    def state(self) -> str:
        """`done`, `waiting`, `failed`, `stopped` or `cancelled`."""
        return str(self["state"])

    @property
    def output(self) -> Any:
        """Its answer. If it has none, this raises an error that says why."""
        if self.state != "done":
            raise UsageError(f"The run {self.id} is {self.state}. {self['error'] or ''}".strip())
        return self["output"]


async def result_of(bus: Bus, id: str, peek: bool = False) -> RunResult:
    runs = bus.node.runs
    await runs.runner.finish(id)
    return RunResult(await runs.run(RequestContext(bus.caller), id, peek=peek))
