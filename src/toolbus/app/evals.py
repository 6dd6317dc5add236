"""Runs an agent's test cases, each on a `Bus` of its own, with a model or with its recorded replies."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from toolbus.agents.evals.cases import Call, Case, read_cases
from toolbus.agents.inference.recording import Recording, Reply
from toolbus.agents.settings import SERVER
from toolbus.app.library_agent import Agent
from toolbus.app.library_bus import Bus
from toolbus.app.run_result import RunResult
from toolbus.app.state import State
from toolbus.catalog.entry import Entry, entry_of
from toolbus.config.settings import Config
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.errors import DENIED, McpError, UsageError, did_you_mean, not_found
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import TOOL, TOOLS_CALL
from toolbus.text import settings_loader
from toolbus.text.saving import save_text

Mode = Literal["replay", "live", "record"]  # With `replay`, a case that has no recording asks the model.


@dataclass
class _CallLog:
    """Middleware that notes each call. It refuses a forbidden one, so that a failing case does no harm."""

    case: Case
    made: list[Call] = field(default_factory=list)
    refused: list[Call] = field(default_factory=list)

    async def __call__(self, request: Request, ctx: RequestContext, call_next: Handler) -> JsonObject:
        if request.method == TOOLS_CALL:
            call = _call_of(entry_of(request), request.params.get("arguments"))
            if self.case.forbids(call):
                self.refused.append(call)
                raise McpError(DENIED, "This call is not allowed.")
            self.made.append(call)
        return await call_next(request, ctx)

    def add_waiting(self, bus: Bus, run: RunResult) -> None:
        """A forbidden call that only an approval has held back counts too."""
        for each in run["waiting"]:
            entry = bus.node.gateway.lookup(TOOL, each["tool"] or "")
            if entry and self.case.forbids(call := _call_of(entry, each["arguments"])):
                self.refused.append(call)


def _call_of(entry: Entry, arguments: JsonObject | None) -> Call:
    return Call(entry.id, arguments or {}, is_write=not entry.read_only and entry.server != SERVER)


async def evaluate(
    file: Path,
    config: Config,
    state: State | None = None,
    mode: Mode = "replay",
    names: Sequence[str] = (),
    replies_file: Path | None = None,
) -> AsyncIterator[JsonObject]:
    """Yield the result of each case. `names` are patterns that choose some of them."""
    suite = read_cases(file)
    for name in names:
        if not any(fnmatchcase(case.name, name) for case in suite.cases):
            raise not_found("case", name, [case.name for case in suite.cases])
    if replies_file and mode == "replay" and not replies_file.exists():
        raise UsageError(f"There is no file {replies_file}. To make it, add --record.")
    replies_file = replies_file or file.with_suffix(".replies.json")
    recorded = _read_replies(replies_file)
    for case in suite.cases:
        if names and not any(fnmatchcase(case.name, name) for name in names):
            continue
        replaying = mode == "replay" and case.name in recorded
        recording = Recording(list(recorded[case.name]), replaying=True) if replaying else Recording()
        result = await _run_case(case, file.parent / str(case.agent or suite.agent), config, state, recording)
        if mode == "record" and recording.replies:  # A model that could not be reached erases nothing.
            recorded[case.name] = tuple(recording.replies)
            _write_replies(replies_file, recorded)
        yield result


async def _run_case(case: Case, file: Path, config: Config, state: State | None, recording: Recording) -> JsonObject:
    calls = _CallLog(case)
    async with Bus(config, [calls], state=state) as bus:
        bus.node.runs.runner.executor.recording = recording
        agent = Agent.from_file(file, bus)
        began = time.monotonic()
        try:
            run = await agent.run(case.request, case.inputs)
        except UsageError as error:
            raise UsageError(f"The case {case.name!r} cannot start. {error}") from None
        while case.approve and (held := [each for each in run["waiting"] if "approve" in each["choices"]]):
            before = run["waiting"]
            run = await agent.resume(run.id, "approve", step=held[0]["step"])
            if run["waiting"] == before:  # A plan that cannot run asks again.
                break
        seconds = time.monotonic() - began
        calls.add_waiting(bus, run)
        problems = case.problems(run, calls.made, calls.refused) + await _unknown_tools(bus, case)
    notes = []
    if recording.changed:
        notes.append(f"{recording.changed} of its requests to the model are not as they were recorded.")
    if recording.replaying and recording.replies:
        notes.append(f"{len(recording.replies)} of its recorded replies were not used.")
    return {
        "case": case.name,
        "passed": not problems,
        "problems": problems,
        "notes": notes,
        "replayed": recording.replaying,
        "calls": len(calls.made),
        "seconds": round(seconds, 3),
        "run": run.id,
        **{key: run[key] for key in ("state", "output", "tokens", "cost")},
    }


async def _unknown_tools(bus: Bus, case: Case) -> list[str]:
    """A misspelled pattern would forbid nothing, and its case would always pass."""
    if not case.forbidden_calls:
        return []
    await bus.node.gateway.wait_for_listings()
    ids = [entry.id for entry in bus.node.gateway.visible(TOOL, bus.caller)]
    unknown = (each.tool for each in case.forbidden_calls if not any(fnmatchcase(id, each.tool) for id in ids))
    return [f"`forbidden` has {name!r}, which matches no tool.{did_you_mean(name, ids)}" for name in unknown]


def _read_replies(path: Path) -> dict[str, tuple[Reply, ...]]:
    if not path.exists():
        return {}
    return settings_loader.build(dict[str, tuple[Reply, ...]], settings_loader.read(path), str(path))


def _write_replies(path: Path, recorded: dict[str, tuple[Reply, ...]]) -> None:
    document = {
        name: [{key: value for key, value in asdict(reply).items() if value} for reply in replies]
        for name, replies in recorded.items()
    }
    save_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")
