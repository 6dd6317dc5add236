"""The commands that run agents and manage their runs."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from toolbus._util.runtime import on_stop_signal
from toolbus.agents.chat.messages import read_attachment
from toolbus.agents.llm.models import REFERENCE, VARIABLES
from toolbus.cli import run_progress
from toolbus.cli.connection import HERE, GlobalOptions, JsonFlag, Operate, connect, operate, run_with_stdout_reserved
from toolbus.cli.output import fail, note, say, show_json, summary, table
from toolbus.protocol.json import JsonObject, decode
from toolbus.text.settings_loader import read_text

RunId = Annotated[str, Parameter(help="The run's id.")]
NewId = Annotated[str | None, Parameter(help="An id for the run. Default: a random one.")]
Inputs = Annotated[tuple[str, ...], Parameter(name=["--input", "-i"], help="An input, as key=value.")]
Continue = Annotated[str | None, Parameter(name="--continue", help="Continue the conversation of this run.")]
Attach = Annotated[tuple[Path, ...], Parameter(help="A text file, an image or a PDF for the model to read.")]
Review = Annotated[bool, Parameter(help="Show the plan, and wait for approval before running it.")]
Reason = Annotated[str, Parameter(help="A reason, which is stored with the run.")]


def run(
    file: Annotated[str, Parameter(help="The agent's YAML or JSON file. With --continue, it may be left out.")],
    /,
    *request: Annotated[str, Parameter(help="What you want done.")],
    input: Inputs = (),
    continue_: Continue = None,
    attach: Attach = (),
    id: NewId = None,
    review: Review = False,
    json: JsonFlag = False,
    where: GlobalOptions = HERE,
) -> None:
    path = Path(file).absolute()
    has_file = not continue_ or is_agent_file(file)
    given: JsonObject = {"words": input, "id": id, "review": review}
    given |= {"file": str(path), "request": " ".join(request)} if has_file else {"request": " ".join([file, *request])}
    _start(where, json, model_environ(Path(file) if has_file else None), continue_, attach, given)


def ask(
    *request: Annotated[str, Parameter(help="What you want done.")],
    continue_: Continue = None,
    attach: Attach = (),
    id: NewId = None,
    review: Review = False,
    json: JsonFlag = False,
    where: GlobalOptions = HERE,
) -> None:
    if not request:
        fail("Say what you want done, as in: toolbus ask 'what changed in this repository today?'")
    _start(where, json, model_environ(), continue_, attach, {"request": " ".join(request), "id": id, "review": review})


def is_agent_file(word: str) -> bool:
    """A word that is neither a request nor a configured agent's name."""
    has_suffix = word.lower().endswith((".yaml", ".yml", ".json"))
    return has_suffix and (" " not in word or os.path.isfile(word))


def _start(
    where: GlobalOptions,
    json: bool,
    environ: dict[str, str],
    conversation: str | None,
    attach: tuple[Path, ...],
    given: JsonObject,
) -> None:
    name = "start_file"
    if conversation or attach:
        name = "chat"
        attachments = [asdict(read_attachment(file)) for file in attach]
        given = given | {"conversation": conversation, "attachments": attachments, "stream": False}
    _follow(where, json, environ, lambda operations: operations(name, environ=environ, **given))


def resume(
    id: RunId,
    /,
    *,
    approve: Annotated[bool, Parameter(help="Let the waiting plan or step run.")] = False,
    edit: Annotated[str | None, Parameter(help="Approve, but with these steps or arguments, as JSON.")] = None,
    reject: Annotated[bool, Parameter(help="Reject the waiting plan or step.")] = False,
    done: Annotated[bool, Parameter(help="The interrupted call took effect. Do not repeat it.")] = False,
    retry: Annotated[bool, Parameter(help="The interrupted call did not take effect. Repeat it.")] = False,
    answer: Annotated[str | None, Parameter(help="Your answer to the model's question.")] = None,
    result: Annotated[str | None, Parameter(help="With --done: the call's result, for the steps that use it.")] = None,
    step: Annotated[str | None, Parameter(help="The step to decide. Default: the one that you last looked at.")] = None,
    shown: Annotated[
        str | None, Parameter(help="Decide only the question with this fingerprint, which a waiting run prints.")
    ] = None,
    budget: Annotated[
        tuple[str, ...], Parameter(help="Raise a limit of the run: steps=500, tokens=2000000, time=1h or cost=2.5.")
    ] = (),
    reason: Reason = "",
    json: JsonFlag = False,
    where: GlobalOptions = HERE,
) -> None:
    flags = {"approve": approve, "edit": edit is not None, "reject": reject, "done": done, "retry": retry}
    flags["answer"] = answer is not None
    verdicts = [name for name, given in flags.items() if given]
    if len(verdicts) > 1:
        fail(f"Give only one of --{' and --'.join(verdicts)}.")
    try:
        value = (answer or result) if edit is None else decode(edit.encode())
    except ValueError as error:
        fail(f"--edit is not valid JSON: {error}.")
    if not all("=" in word for word in budget):
        fail("Say which limit to raise, as in: --budget steps=500, --budget tokens=2000000 or --budget time=1h")
    limits = dict(word.split("=", 1) for word in budget)
    environ = model_environ()

    async def begin(operations: Operate) -> Any:
        stale = (approve or edit) and (await operations("run", id=id, peek=True))["state"] in ("stopped", "failed")
        if stale or not verdicts:  # An approval applies only to something that the user has been shown.
            return await operations("resume", id=id, environ=environ, budget=limits)
        decision = {"verdict": verdicts[0], "step": step, "shown": shown, "reason": reason, "value": value}
        return await operations("decide", id=id, environ=environ, budget=limits, **decision)

    # Whoever repeats this command may not have read its output. So the run's next question does not count as shown.
    _follow(where, json, environ, begin, peek=bool(verdicts))


def model_environ(file: Path | None = None) -> dict[str, str]:
    """Collect the model's environment variables, which a node that is already running may not have."""
    more = REFERENCE.findall(read_text(file)) if file else []
    return {name: os.environ[name] for name in (*VARIABLES, *more) if name in os.environ}


def _follow(
    where: GlobalOptions,
    json: bool,
    environ: dict[str, str],
    begin: Callable[[Operate], Awaitable[Any]],
    peek: bool = False,
) -> None:
    async def following() -> Any:
        async with connect(where) as operations:
            id = (await begin(operations))["id"]
            watcher = asyncio.create_task(run_progress.follow(operations, id, environ))
            on_stop_signal(watcher.cancel)
            with suppress(asyncio.CancelledError):
                await watcher
            if watcher.cancelled():
                return await operations("interrupt", id=id)
            return await operations("run", id=id, peek=peek)

    run = run_with_stdout_reserved(following())
    if json:
        show_json(run)
    else:
        run_progress.show_answer(run)
    run_progress.show_ending(run, where)
    if run["state"] != "done":
        sys.exit(1)


def runs(
    id: Annotated[str | None, Parameter(help="Show this run, with its steps and decisions.")] = None,
    /,
    *,
    step: Annotated[str | None, Parameter(help="Print this step's whole arguments and result, as JSON.")] = None,
    state: Annotated[str | None, Parameter(help="Only runs in this state, such as waiting.")] = None,
    n: Annotated[int, Parameter(name=["-n", "--limit"], help="How many to list.")] = 20,
    json: JsonFlag = False,
    where: GlobalOptions = HERE,
) -> None:
    if id and step:
        return show_json(operate(where, "run_step", id=id, step=step))
    found = operate(where, "run", id=id) if id else operate(where, "runs", limit=n, state=state)
    if json:
        show_json(found)
    elif id:
        run_progress.show_run(found, where)
    elif found:
        table(["RUN", "AGENT", "STATE", "CALLER", "STARTED", "REQUEST"], map(_row, found))
        if len(found) == n:
            note(f"These are the latest {n}. For more, raise --limit.")
    else:
        note("There are no runs. Start one with: toolbus run AGENT.yaml")


def _row(run: Any) -> list[str]:
    started = f"{datetime.fromtimestamp(run['started']):%Y-%m-%d %H:%M:%S}"
    return [run["id"], run["agent"], run["state"], run["caller"], started, summary(run["request"], 60)]


def cancel(id: RunId, /, *, reason: Reason = "", json: JsonFlag = False, where: GlobalOptions = HERE) -> None:
    run = operate(where, "cancel", id=id, reason=reason)
    if json:
        show_json(run)
    else:
        note(f"The run {id} is cancelled.")


def learned(
    *,
    reset: Annotated[bool, Parameter(help="Delete everything that was learned from past runs.")] = False,
    json: JsonFlag = False,
    where: GlobalOptions = HERE,
) -> None:
    if reset:
        operate(where, "forget")
        return note("Everything that was learned from past runs is deleted.")
    found = operate(where, "learned")
    if json:
        return show_json(found)
    if not any(found.values()):
        return note("Nothing yet. toolbus learns from runs which tools suit which requests, and which are reliable.")
    tools = [
        (each["id"], each["calls"], f"{each['failing']:.0%}", f"{each['seconds']:.2f}s") for each in found["tools"]
    ]
    table(["TOOL", "CALLS", "FAILING", "TAKES"], tools)
    say()
    table(["TOOL", "THEN", "TIMES"], [(each["tool"], each["then"], each["times"]) for each in found["follows"]])
    say()
    requests = [each for each in found["requests"] if each["request"]]
    table(["REQUEST", "TOOLS"], [(summary(each["request"], 60), ", ".join(each["tools"])) for each in requests])
