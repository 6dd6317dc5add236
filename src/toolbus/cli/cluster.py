"""`toolbus worker` and `toolbus cluster`."""

import asyncio
from datetime import datetime
from typing import Annotated, Any

from cyclopts import App, Parameter, validators

from toolbus.app.state import State
from toolbus.cli.reaching import HERE, JsonFlag, Where, operate
from toolbus.cli.showing import note, say, show_json, table
from toolbus.protocol.errors import UsageError
from toolbus.server.running import on_stop_signal, run
from toolbus.telemetry import logs

cluster = App(name="cluster")
Concurrency = Annotated[
    int,
    Parameter(
        help="Runs that each worker takes at once. The last worker to start sets it for all.",
        validator=validators.Number(gte=1, lte=128),
    ),
]


def worker(*, concurrency: Concurrency = 32, where: Where = HERE) -> None:
    from toolbus.app.node import Node

    logs.configure()
    config = where.load()

    async def main() -> None:
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        async with Node(config) as node:
            node.observing.start_logging(node.config)
            await node.cluster.work(concurrency, stop)

    run(main())


def _show(rows: list[Any], columns: str, json: bool, nothing: str) -> None:
    if json:
        show_json(rows)
    elif rows:
        table(columns.upper().split(), [[row[column] for column in columns.split()] for row in rows])
    else:
        note(nothing)


@cluster.command
def nodes(*, json: JsonFlag = False, where: Where = HERE) -> None:
    """List the nodes and workers that are alive."""
    found = operate(where, "nodes")
    for each in [] if json else found:
        each["started"] = datetime.fromtimestamp(each["started"]).isoformat(timespec="seconds")
    _show(found, "kind id url host pid version started", json, "No node is running.")


@cluster.command
def registered(*, json: JsonFlag = False, where: Where = HERE) -> None:
    """List the servers that have registered themselves."""
    _show(operate(where, "registered"), "name url holder state tools problem", json, "No server is registered.")


@cluster.command
def peers(*, json: JsonFlag = False, where: Where = HERE) -> None:
    """List the buses whose tools this one imports."""
    _show(operate(where, "peers"), "name url state tools duplicates problem", json, "No server has `peer: true`.")


@cluster.command
def move(*, json: JsonFlag = False, where: Where = HERE) -> None:
    """Copy this file's SQLite store and its secrets to the empty database in `cluster.database`."""
    from toolbus.app.cluster.sharing import move_store

    settings = where.load().settings.cluster
    if not (settings and settings.database):
        raise UsageError("Say where to move the store: add `cluster: {database: postgresql://...}` to the file.")
    counts = move_store(State.of(where.file), settings.database)
    if json:
        return show_json(counts)
    table(["TABLE", "ROWS"], [[name, count] for name, count in counts.items() if count])
    say("\nThe store is in PostgreSQL. The SQLite file is kept, and is no longer used.")
