"""Puts this gateway into a client's own file, and takes it out again."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

from toolbus._util.state_home import home
from toolbus.config.clients import CLIENTS, Client, Entry, user_files, written_for
from toolbus.config.editor import Draft
from toolbus.config.text_edits import json_with, toml_with, yaml_with
from toolbus.protocol.errors import UsageError, did_you_mean
from toolbus.text.locking import exclusively
from toolbus.text.saving import save
from toolbus.upstreams.providers.remote import check_address

ENTRY_NAME = "toolbus"
_THIS_PROGRAM = (sys.executable, "-m", "toolbus")


def client_named(name: str) -> Client:
    """Find a client by its short name or its title, in any case and with or without hyphens."""

    def simple(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for key, client in CLIENTS.items():
        if simple(name) in (simple(key), simple(client.title)):
            return client
    hint = did_you_mean(name.lower(), CLIENTS)
    raise UsageError(f"There is no client {name!r}.{hint} The clients are {', '.join(CLIENTS)}.")


def file_of(client: Client) -> Path | None:
    """The user's own file that holds, or would hold, the entry. None if the client keeps no file."""
    files = user_files(client)
    if client.installs_in_first_file:
        return files[0]
    return next(filter(os.path.isfile, files), files[0] if files else None)


def remote_entry(
    client: Client, url: str, view: str | None, headers: dict[str, str], program: Sequence[str] = _THIS_PROGRAM
) -> Entry:
    """The entry for a running gateway. `program` is how toolbus is started on the client's machine."""
    try:
        check_address(url)
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"--url: {error}.") from None
    path = parts.path.rstrip("/") or "/mcp"
    if view:
        path = f"{path.removesuffix('/mcp')}/mcp/{quote(view, safe='')}"
    url = parts._replace(path=path).geturl()
    if client.url_extras is None:  # The client takes only commands, so toolbus relays to the address.
        options = [word for name, value in headers.items() for word in ("--header", f"{name}: {value}")]
        return serve_over_stdio(["-c", url, *options], program)
    return {"url": url, "headers": headers} if headers else {"url": url}


def serve_over_stdio(options: list[str], program: Sequence[str] = _THIS_PROGRAM) -> Entry:
    return {"command": program[0], "args": [*program[1:], "serve", "--stdio", *options]}


def local_entry(options: list[str]) -> Entry:
    """The entry for a gateway that the client starts on this machine. It uses the same state as this process."""
    entry = serve_over_stdio(options)
    return entry | {"env": {"TOOLBUS_HOME": str(home())}} if os.environ.get("TOOLBUS_HOME") else entry


def file_name_of(client: Client) -> str | None:
    return Path(client.user_files[0]).name if client.user_files else None


def snippet(client: Client, entry: Entry) -> str:
    """The text of a client's file that has only this entry."""
    syntax = Path(file_name_of(client) or "").suffix
    insert = {".toml": toml_with, ".yaml": yaml_with}.get(syntax, json_with)
    return insert("", [client.root], {ENTRY_NAME: written_for(client, ENTRY_NAME, entry)}).rstrip()


def install(client: Client, path: Path, entry: Entry) -> Path | None:
    """Add or replace the gateway's entry. Return the backup, if the file was there and has changed."""
    with exclusively(path):
        draft = Draft(path, client=client)
        before = draft.servers.get(ENTRY_NAME)
        if ENTRY_NAME in draft.servers:
            draft.remove(ENTRY_NAME)
        draft.add(ENTRY_NAME, entry)
        return None if draft.servers[ENTRY_NAME] == before else _save_with_backup(draft)


def uninstall(client: Client, path: Path) -> Path | None:
    """Remove the gateway's entry. Return the backup, or None if there was no entry."""
    if not path.exists():
        return None
    with exclusively(path):
        draft = Draft(path, client=client)
        if ENTRY_NAME not in draft.servers:
            return None
        draft.remove(ENTRY_NAME)
        return _save_with_backup(draft)


def _save_with_backup(draft: Draft) -> Path | None:
    path = draft.path
    if not path.exists():
        draft.save()
        return None
    endings = itertools.chain([".bak"], (f".{number}.bak" for number in itertools.count(2)))
    candidates = (path.with_name(path.name + ending) for ending in endings)
    backup = next(each for each in candidates if not os.path.lexists(each))
    try:
        save(backup, path.read_bytes(), private=True)
    except OSError as error:
        raise UsageError(f"Cannot write the backup {backup}: {error.strerror}. {path} is unchanged.") from None
    try:
        draft.save()
    except UsageError:
        backup.unlink()
        raise
    return backup
