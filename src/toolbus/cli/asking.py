"""The terminal as a call's way back: progress and logs go to stderr, and a server's questions to the person."""

import asyncio
import sys
from typing import Any

from toolbus.cli.showing import confirm, inert, note
from toolbus.protocol.endpoint import Channel, Context
from toolbus.protocol.revisions import LOG, PROGRESS
from toolbus.protocol.wire import Json, decode


def terminal_context() -> Context:
    can_ask: Json = {"elicitation": {"form": {}, "url": {}}} if sys.stdin and sys.stdin.isatty() else {}
    return Context(channel=_Terminal(), capabilities=can_ask, progress_token=0, log_level="info")


class _Terminal(Channel):
    def notify(self, method: str, params: Json) -> None:
        if method == PROGRESS:
            share = f"{params.get('progress')}/{params['total']}" if params.get("total") else ""
            note(f"... {share} {params.get('message') or ('' if share else params.get('progress'))}".replace("  ", " "))
        elif method == LOG:
            note(f"{params.get('level')}: {params.get('data')}")

    async def ask(self, questions: dict[str, Json]) -> dict[str, Json]:
        return {key: await asyncio.to_thread(_elicit, each.get("params") or {}) for key, each in questions.items()}


def _elicit(params: Json) -> Json:
    note(f"The server asks: {params.get('message')} {params.get('url', '')}")
    fields = (params.get("requestedSchema") or {}).get("properties") or {}
    if not confirm("Answer it?" if fields else "Accept?"):
        return {"action": "decline"}
    answers = {name: _field(name, schema) for name, schema in fields.items()}
    return {"action": "accept", "content": {name: value for name, value in answers.items() if value is not None}}


def _field(name: str, schema: Json) -> Any:
    if schema.get("type") == "boolean":
        return confirm(f"  {schema.get('title', name)}?")
    hint = schema.get("enum") or schema.get("description") or schema.get("type")
    print(inert(f"  {schema.get('title', name)} ({hint}): "), end="", file=sys.stderr, flush=True)
    if not (typed := sys.stdin.readline().strip()):
        return schema.get("default")
    try:
        return typed if schema.get("type") == "string" else decode(typed.encode())
    except ValueError:
        return typed
