"""Graphs of steps, whether a person wrote them or a model: checked before anything runs, then run side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from time import time
from typing import Any

from toolbus.bus.validate import strangers
from toolbus.catalog.entry import Entry
from toolbus.orchestration import templates
from toolbus.orchestration.journal import Record
from toolbus.orchestration.run import Paused, Run, RunFailed, StepFailed
from toolbus.orchestration.settings import Step, steps_from
from toolbus.orchestration.templates import TemplateError, mentions, render, templates_of
from toolbus.protocol.errors import UsageError, did_you_mean
from toolbus.protocol.results import Result
from toolbus.protocol.schema import unknown_arguments
from toolbus.protocol.wire import Json, decode

# Given a step's key and its failed tries, if any: arguments to try, or None.
Advisor = Callable[[str, Entry, list[Record]], Awaitable[Json | None]]


@dataclass
class Graph:
    steps: Sequence[Step]
    in_order: bool = False  # Whether a step without `needs` follows the one before it.
    plain: bool = False  # Whether a model wrote its templates.
    prefix: str = ""  # Of its keys in the journal.
    reads: dict[str, list[str]] = field(init=False)
    needs: dict[str, list[str]] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = {step.id: list(mentions(templates_of(step), "steps", self.plain)) for step in self.steps}
        self.needs = {}
        for index, step in enumerate(self.steps):
            before = [self.steps[index - 1].id] if self.in_order and index else []
            self.needs[step.id] = list(
                dict.fromkeys([*(before if step.needs is None else step.needs), *self.reads[step.id]])
            )

    def problems(self, tools: dict[str, Entry] | None = None) -> list[str]:
        """What is wrong with its shape and, given the tools, with its calls."""
        ids = [step.id for step in self.steps]
        found = [f"Two steps have the id {id!r}." for id in self.needs if ids.count(id) > 1]
        for step in self.steps:
            found += [f"Step {step.id!r}: {problem}" for problem in self._problems(step, tools)]
        try:
            TopologicalSorter(self.needs).prepare()
        except CycleError as error:
            found.append(f"These steps need each other: {' -> '.join(error.args[1])}.")
        return found

    def _problems(self, step: Step, tools: dict[str, Entry] | None) -> Iterator[str]:
        try:
            templates.check_step(step, self.plain)
        except TemplateError as error:
            yield str(error)
        for id in self.needs[step.id]:
            if id not in self.needs:
                yield f"there is no step {id!r}.{did_you_mean(id, self.needs)}"
        if tools is not None and step.tool not in tools:
            yield f"there is no tool {step.tool[:200]!r}.{did_you_mean(step.tool, tools)}"
        elif tools is not None and (schema := tools[step.tool].schema):
            closed = schema.source.get("additionalProperties") is False and "patternProperties" not in schema.source
            yield from unknown_arguments(
                schema.source, step.arguments if closed else strangers(schema.source, step.arguments)
            )
            # A template's value is not known yet, so the road judges it when it is.
            later = [key for key, value in step.arguments.items() if templates.varies(value, self.plain)]
            for problem in schema.problems(step.arguments):
                if (
                    not later
                    or problem.endswith("required property")
                    or _place(problem) in step.arguments.keys() - later
                ):
                    yield problem


def _place(problem: str) -> str:
    return problem.partition(":")[0].partition(".")[0]


async def together(jobs: Iterable[Awaitable[Any]]) -> None:
    """Let every job end, since one may be a write, and then raise what matters most."""
    errors = [each for each in await asyncio.gather(*jobs, return_exceptions=True) if isinstance(each, BaseException)]
    # A person's word comes before a failure, lest another plan repeat a write that is in doubt.
    errors.sort(key=lambda error: (isinstance(error, StepFailed), isinstance(error, Paused)))
    if errors and isinstance(errors[0], StepFailed):
        raise StepFailed(str(errors[0]), *(key for each in errors if isinstance(each, RunFailed) for key in each.retry))
    if errors:
        raise errors[0]


def view(record: Record) -> Json:
    """What templates see of a call."""
    if record.state != "done":
        return _absent(record.text)
    result = Result(record.result)
    data, text = result.data, record.text
    if data is None:
        with suppress(ValueError):
            data = decode(text.encode())
    return {"ok": True, "skipped": False, "error": None, "text": text, "data": data, "content": result.content}


def _absent(error: str | None = None) -> Json:
    return {"ok": False, "skipped": True, "error": error}


class Walk:
    """One pass through a graph. An `advisor` corrects failed calls and, if it `fills`, gives their first arguments."""

    def __init__(self, run: Run, graph: Graph, advisor: Advisor | None = None, fills: bool = False) -> None:
        self._run, self._graph, self._advisor, self._fills = run, graph, advisor, fills
        self.views: Json = {}
        self._ended = {step.id: asyncio.Event() for step in graph.steps}
        self._halted = False

    async def all(self) -> Json:
        """Run every step, and return what templates see of each."""
        journal, prefix = self._run.journal, self._graph.prefix
        records = [
            journal.open(
                prefix + step.id,
                "step" if step.for_each is None else "group",
                tool=step.tool,
                needs=[prefix + id for id in self._graph.needs[step.id]],
            )
            for step in self._graph.steps
        ]
        try:
            await together(map(self._when_ready, self._graph.steps, records))
        except StepFailed as error:
            dropped = [journal.change(each, state="dropped").key for each in records if each.state == "pending"]
            raise StepFailed(str(error), *error.retry, *dropped) from None
        return self.views

    async def _when_ready(self, step: Step, record: Record) -> None:
        try:
            for id in self._graph.needs[step.id]:
                await self._ended[id].wait()
            ready = all(id in self.views for id in self._graph.needs[step.id])
            if ready and record.state != "dropped" and not (self._halted and record.state == "pending"):
                self.views[step.id] = await self._step(step, record)
        except Exception as error:
            self._halted |= not isinstance(error, Paused)
            raise
        finally:
            self._ended[step.id].set()

    async def _step(self, step: Step, record: Record) -> Json:
        run, plain = self._run, self._graph.plain
        read = {id: self.views[id] for id in self._graph.reads[step.id]}
        scope = {"request": run.request, "inputs": run.inputs, "steps": read}
        when, items, arguments = templates_of(step)
        try:
            if when is not None and not templates.holds(when, scope, plain):
                return self._skip(record, f"Its condition is false: {step.when}")
            if items is None:
                calls = render(arguments, scope, plain)
            elif isinstance(items := render(items, scope, plain), list):
                calls = [render(arguments, scope | {"item": item, "index": n}, plain) for n, item in enumerate(items)]
            else:
                raise TemplateError(f"for_each needs a list, and got {templates.as_text(items)[:100]!r}.")
        except TemplateError as error:
            if absent := [id for id, each in read.items() if each["skipped"]]:
                return self._skip(record, f"It uses the result of {absent[0]!r}, which was skipped.")
            return self._settle(step, [run.fail(record, "invalid", str(error))])
        return await (self._call(step, record, calls) if items is None else self._each(step, record, calls))

    def _skip(self, record: Record, reason: str) -> Json:
        self._run.journal.change(record, state="skipped", summary=reason)
        self._run.skip(record.key, reason)
        return _absent()

    async def _each(self, step: Step, group: Record, calls: list[Json]) -> Json:
        journal, views = self._run.journal, [_absent()] * len(calls)
        waiting = iter(enumerate(calls))

        async def work() -> None:
            for index, arguments in waiting:
                record = journal.open(f"{group.key}[{index}]", "step", tool=step.tool, needs=group.needs)
                try:
                    views[index] = await self._call(step, record, arguments)
                except RunFailed:
                    list(waiting)  # The other workers take no more.
                    journal.change(group, state="failed")
                    raise
                except Paused:
                    journal.change(group, state="ready")
                    raise

        journal.change(group, state="running", started=group.started or time())
        await together(work() for _ in range(self._run.how.concurrency if step.parallel else 1))
        journal.change(group, state="done", ended=group.ended or time(), summary=f"{len(calls)} items")
        done = [each for each in views if each["ok"]]
        whole = {"text": "\n".join(each["text"] for each in done), "data": [each["data"] for each in done]}
        return whole | {"ok": len(done) == len(views), "skipped": False, "error": None, "items": views}

    async def _call(self, step: Step, record: Record, arguments: Json) -> Json:
        """A call, then the model's corrections, then the tool's fallbacks."""
        run, entry, tries = self._run, self._run.tools[step.tool], list[Record]()

        async def attempt(tool: str, arguments: Json) -> None:
            key = f"{record.key}~{len(tries) + 1}" if tries else record.key
            this = run.journal.open(key, "step", tool=tool, needs=[each.key for each in tries[-1:]])
            unseen = run.how.review and not entry.read_only and bool(tries or self._fills)  # Not in the reviewed plan.
            tries.append(await run.call(this, arguments, approve=step.approve or unseen, expendable=self._skips(step)))

        if self._fills and self._advisor:
            if (filled := await self._advisor(record.key, entry, [])) is None:
                return self._settle(step, [run.fail(record, "invalid", f"The model gave no arguments for {entry.id}.")])
            arguments = filled | arguments
        await attempt(entry.id, arguments)
        while self._advisor and tries[-1].outcome in ("error", "invalid") and len(tries) <= run.how.corrections:
            better = await self._advisor(record.key, entry, tries)
            if better is None or any(better == each.arguments for each in tries):
                break
            run.journal.decide(tries[-1].key, "correct", tries[-1].summary)
            await attempt(entry.id, better)
        arguments = tries[-1].arguments
        for id, fallback in run.fallbacks.get(entry.id, {}).items() if tries[-1].outcome == "error" else ():
            if entry.read_only and tries[-1].state == "failed":
                run.journal.decide(tries[-1].key, "fallback", f"{tries[-1].tool} failed, so {id} was tried.")
                await attempt(id, fallback.arguments(arguments))
        return self._settle(step, tries)

    def _skips(self, step: Step) -> bool:
        return (step.on_error or self._run.on_error) == "skip_on_error"

    def _settle(self, step: Step, tries: list[Record]) -> Json:
        first, last = tries[0], tries[-1]
        if last.state != "done":
            if not self._skips(step):
                raise StepFailed(last.complaint, *(each.key for each in tries), *self._advice(first.key))
            self._run.skip(first.key, last.summary)
        return view(last)

    def _advice(self, key: str) -> list[str]:
        return [each for each in self._run.journal.records if each.startswith(f"{key}/")]


def checked(run: Run, written: Any, *, filled: bool = False, **how: Any) -> Graph:
    """Steps as a graph over the run's tools, or a `UsageError`. If they will be `filled`, arguments are not judged."""
    steps = [replace(step, tool=each.id) if (each := run.tool(step.tool)) else step for step in steps_from(written)]
    graph = Graph(steps, **how)
    problems = graph.problems(None if filled else run.tools)
    if graph.plain:  # A person's inputs may be optional.
        used = mentions([templates_of(step) for step in steps], "inputs", plain=True)
        problems += [f"There is no input {name!r}." for name in used if name not in run.inputs]
    if problems := problems or [f"There is no tool {step.tool!r}." for step in steps if step.tool not in run.tools]:
        raise UsageError(" ".join(problems[:10]))
    return graph


async def reviewed(run: Run, key: str, written: list[Json], make: Callable[[Any], Graph]) -> Graph:
    """The graph of some steps, once a person has approved or edited them, if the agent asks for that."""
    record = run.journal.open(key, "plan", state="pending" if run.how.review else "ready", arguments=written)
    if record.state == "pending":
        run.wait(record, "plan", "The plan waits for review.")
    if record.state == "waiting":
        raise Paused
    try:
        graph = make(record.arguments)
    except UsageError as error:
        run.wait(record, "plan", f"The plan cannot run as it is. {error}")
    run.journal.change(record, state="done", question=None, summary=f"{len(graph.steps)} steps")
    return graph
