"""The commands that write the configuration file."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from toolbus.app import config
from toolbus.app.state import home
from toolbus.cli.reaching import HERE, Where
from toolbus.cli.showing import confirm, note, say


def init(
    source: Annotated[
        Path | None, Parameter(help="A client's file to import. Default: offer those that exist.")
    ] = None,
    /,
    *,
    where: Where = HERE,
) -> None:
    target = Path(where.config or "toolbus.yaml").absolute()
    was_there = target.exists()
    found = [] if source else [(client, file) for client, file in config.client_files() if file != target]
    chosen: list[Path | None] = [
        file for client, file in found if sys.stdin.isatty() and confirm(f"Import {client}'s {file}?")
    ]
    for file in chosen or [source]:
        say("\n".join(config.import_file(file, target)))
    if found and not sys.stdin.isatty():
        note("\n  ".join(["To import a client's servers:", *(f"toolbus init {file}" for _, file in found)]))
    if not was_there:
        config.trust(config.load(target), home())
    say("Next: toolbus tools, then toolbus serve")
