"""Shows a run on the terminal: its progress, the decisions that it needs, and how it ended."""

import shlex

from toolbus.cli.connection import GlobalOptions, Operate
from toolbus.cli.output import can_ask, exactly, note, say, show_output, summary, table
from toolbus.cli.prompts import line_for
from toolbus.protocol.errors import McpError, UsageError
from toolbus.protocol.json import JsonObject, as_text, decode, encode

_ANSWERS = {"approve": "yes", "edit": "edit", "reject": "no", "done": "done", "retry": "retry"}  # Or the first letter.


async def follow(operations: Operate, id: str, environ: dict[str, str]) -> None:
    """Show each step as it begins and ends, and ask the user for decisions, until the run ends or has to wait."""
    revision = 0
    shown: dict[str, str] = {}
    note(f"run {id}")
    while True:
        run = await operations("run", id=id, since=revision, wait=0.1, peek=True)
        revision = run["revision"]
        for step in run["steps"]:
            why = "" if step["state"] == "done" else summary(step["summary"], 200)
            line = f"  {step['state']:8} {step['id']}  {step['tool'] or step['kind']}  {_took(step)} {why}".rstrip()
            if step["kind"] != "plan" and step["state"] not in ("pending", "ready") and line != shown.get(step["id"]):
                shown[step["id"]] = line
                note(line)
        if run["state"] == "running":
            continue
        asking = [each for each in run["waiting"] if each["question"] != "approval"]
        if not (asking and can_ask()):
            return
        decision = await ask_for_decision(asking[0])
        if not decision:
            return
        try:
            question = {"step": asking[0]["step"], "shown": asking[0].get("shown")}
            await operations("decide", id=id, environ=environ, **question, **decision)
        except (UsageError, McpError) as error:
            note(f"error: {error}")


async def ask_for_decision(asked: JsonObject) -> JsonObject | None:
    """Ask the user for a decision. An answer that is not one of the choices leaves the run waiting."""
    _show_question(asked)
    if asked["question"] == "answer":
        answer = await line_for("Your answer")
        return {"verdict": "answer", "value": answer} if answer else None
    verdicts = {_ANSWERS[each]: each for each in asked["choices"]}
    typed = await line_for(" / ".join(f"[{word[0]}]{word[1:]}" for word in verdicts))
    verdict = next((each for word, each in verdicts.items() if typed.lower() in (word, word[0])), None)
    if verdict == "edit":
        try:
            return {
                "verdict": verdict,
                "value": decode((await line_for("The replacement, as JSON on one line")).encode()),
            }
        except ValueError as error:
            note(f"That is not valid JSON: {error}.")
            return await ask_for_decision(asked)
    if verdict is None:
        return None
    reason = await line_for("Why (optional)") if verdict == "reject" else ""
    return {"verdict": verdict, "reason": reason}


def _show_question(asked: JsonObject) -> None:
    note(f"{asked['step']}: {asked['why']}")
    if asked["question"] == "answer":
        return
    for each in asked["arguments"] if asked["question"] == "plan" else [asked["arguments"]]:
        note(exactly(f"  {asked['tool'] or ''} {encode(each).decode()}"))


def _took(timed: JsonObject) -> str:
    return f"{timed['ended'] - timed['started']:.2f}s" if timed["started"] and timed["ended"] else ""


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.6f}".rstrip("0").rstrip(".")


def show_answer(run: JsonObject) -> None:
    if run["state"] == "done" and (text := as_text(run["output"])) not in ("", "\n"):
        show_output(text)


def show_ending(run: JsonObject, where: GlobalOptions) -> None:
    for each in run["skipped"]:
        note(f"skipped {each['step']}: {each['reason']}")
    if run["error"]:
        note(f"error: {run['error']}")
    calls = sum(step["kind"] == "step" and step["started"] is not None for step in run["steps"])
    tokens = [sum(step["tokens"][side] for step in run["steps"]) for side in (0, 1)]
    spent = f", {tokens[0]:,} tokens in and {tokens[1]:,} out" if any(tokens) else ""
    if run["cost"]:
        spent += f", {dollars(run['cost'])}"
    took = _took(run)
    after = f" after {took}" if took else ""
    note(f"{run['state']}{after}: {calls} tool call{'s' * (calls != 1)}{spent}")
    command = where.command("resume", run["id"])
    for asked in run["waiting"]:
        _show_question(asked)
        which = f" --step {shlex.quote(asked['step'])}"  # So that the same command, run again, answers nothing else.
        if asked.get("shown"):
            which += f" --shown {asked['shown']}"
        choices = "" if asked["question"] == "approval" else f"{which} --{' | --'.join(asked['choices'])}"
        note(f"To go on: {command}{choices.replace('--edit', '--edit JSON').replace('--answer', '--answer TEXT')}")
    if run["state"] in ("stopped", "failed"):
        flags = "".join(f" --budget {kind}={limit}" for kind, limit in run.get("suggested_budget", {}).items())
        note(f"To go on: {command}{flags}")


def show_run(run: JsonObject, where: GlobalOptions) -> None:
    say(f"{run['id']}: {run['agent']}, {run['state']}, for {run['caller']}, trace {run['trace']}")
    if run["request"]:
        say(f"request: {run['request']}")
    say()
    steps = []
    for each in run["steps"]:
        what = each["id"], each["tool"] or each["kind"], each["state"], ", ".join(each["needs"])
        steps.append((*what, _took(each), sum(each["tokens"]) or "", summary(each["summary"], 60)))
    table(["STEP", "TOOL", "STATE", "NEEDS", "TOOK", "TOKENS", "RESULT"], steps)
    if made := run["decisions"]:
        decisions = [(each["decision"], each["step"], each["by"] or "the agent", each["reason"]) for each in made]
        say()
        table(["DECISION", "ABOUT", "BY", "REASON"], decisions)
    say()
    show_answer(run)
    show_ending(run, where)
