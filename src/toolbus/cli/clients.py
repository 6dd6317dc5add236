"""`toolbus install` and `toolbus uninstall`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from toolbus.cli.connection import HERE, GlobalOptions
from toolbus.cli.output import note, say
from toolbus.config import client_install
from toolbus.config.clients import CLIENTS, Client, Entry
from toolbus.protocol.errors import UsageError

ClientName = Annotated[str, Parameter(help=f"One of {', '.join(CLIENTS)}.")]
File = Annotated[
    Path | None, Parameter(help="The client's file to edit, such as a project's. Default: the user's own.")
]
Url = Annotated[
    str | None,
    Parameter(help="The address of a running gateway. Default: the client starts toolbus itself, over stdio."),
]


def install(
    client: ClientName,
    /,
    *,
    url: Url = None,
    view: Annotated[str | None, Parameter(help="Give the client this view instead of every tool.")] = None,
    file: File = None,
    where: GlobalOptions = HERE,
) -> None:
    chosen = client_install.client_named(client)
    address = url or where.url
    entry = client_install.remote_entry(chosen, address, view, where.headers) if address else _local_entry(view, where)
    path = _file(chosen, file)
    if path is None:
        note(f"{chosen.title} keeps its servers in no file. Import this JSON in its MCP settings:")
        say(client_install.snippet(chosen, entry))
        return
    backup = client_install.install(chosen, path, entry)
    say(f"toolbus is in {path}. Restart {chosen.title} to use it.")
    if backup:
        say(f"The file as it was is in {backup}.")
    if address and not where.header:
        note("The entry has no token. If the gateway needs one, add --header 'Authorization: Bearer TOKEN'.")


def uninstall(client: ClientName, /, *, file: File = None, where: GlobalOptions = HERE) -> None:
    chosen = client_install.client_named(client)
    path = _file(chosen, file)
    if path is None:
        raise UsageError(f"{chosen.title} keeps its servers in no file. Remove toolbus in its MCP settings.")
    if backup := client_install.uninstall(chosen, path):
        say(f"toolbus is removed from {path}. The file as it was is in {backup}.")
    else:
        say(f"toolbus is not in {path}. Nothing was changed.")


def _file(client: Client, named: Path | None) -> Path | None:
    return named.expanduser().absolute() if named else client_install.file_of(client)


def _local_entry(view: str | None, where: GlobalOptions) -> Entry:
    config = where.load()  # The entry names the file with -c, so this is the last time that trust is asked for.
    if view:
        config.settings.require_view(view)
    options = ["--view", view] if view else []
    if where.file:
        options += ["-c", str(where.file)]
    return client_install.local_entry(options)
