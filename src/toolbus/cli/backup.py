"""`toolbus backup` and `toolbus restore`."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from toolbus.app.state import State
from toolbus.cli.connection import HERE, GlobalOptions
from toolbus.cli.output import note, say
from toolbus.protocol.errors import UsageError

Target = Annotated[Path, Parameter(help="The file to write. It holds secrets, so only you can read it.")]
Source = Annotated[Path, Parameter(help="A backup. Or an earlier state folder, which is then moved into place.")]
OldDatabase = Annotated[
    str | None, Parameter(help="The PostgreSQL database that was backed up. What was revoked there stays revoked.")
]


def _state(where: GlobalOptions) -> State:
    if where.url:
        raise UsageError("Run this on the gateway's own machine, where -c names its file.")
    return State.of(where.file)


def backup(file: Target, /, *, where: GlobalOptions = HERE) -> None:
    from toolbus.app.backup import back_up

    state = _state(where)
    for line in back_up(where.load(), state, file.expanduser()):
        note(line)
    say(f"The state is saved in {file}. It holds tokens and keys, so keep it private.")
    if os.environ.get("TOOLBUS_LOGIN_KEY"):
        note("TOOLBUS_LOGIN_KEY is not in the backup. You will need it to use the sign-ins and secrets.")


def restore(file: Source, /, *, old_database: OldDatabase = None, where: GlobalOptions = HERE) -> None:
    from toolbus.app import restore as restoring

    state = _state(where)
    restored = restoring.restore(where.load(), state, file.expanduser(), old_database)
    say(f"The state is restored to {state.folder}.")
    if restored.kept:
        say(f"The state that was there is kept in {restored.kept}. Delete it when you no longer need it.")
        if (restored.kept / "users").exists():
            say("Users' files are now the restored ones. What users saved later is only in that folder.")
    for line in restored.notes:
        note(line)
