"""Keeps a restore from giving back access that was taken away after the backup was made."""

from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from toolbus.app.state import read_secret
from toolbus.app.state_copies import ACCESS_TABLES, COPY_ROW, TOKEN_FILES
from toolbus.auth.tokens import HOLDER_ROW
from toolbus.cluster.shared_values import secret_mark
from toolbus.protocol.errors import UsageError
from toolbus.store.database import Store
from toolbus.store.snapshot import copy_rows
from toolbus.store.tables import marks, tokens
from toolbus.text.saving import save

_ACCESS_SECRETS = (*TOKEN_FILES, "console.key", "sign_in.key")
_LOGIN_KEY = "login.key"


def keep_access(newer: Store, newer_folder: Path | None, copy: Path) -> None:
    """Give a copy the access that a newer state has. A cluster has no `newer_folder`: its secrets are in its store."""
    is_about_access = marks.c.name.startswith(HOLDER_ROW) | marks.c.name.startswith(COPY_ROW)
    old_secrets = marks.c.name.in_(map(secret_mark, _ACCESS_SECRETS))

    def work(reading: sa.Connection, writing: sa.Connection) -> None:
        for table in ACCESS_TABLES:
            copy_rows(reading, writing, table)
        writing.execute(marks.delete().where(is_about_access | old_secrets))
        rows = reading.execute(sa.select(marks).where(is_about_access)).mappings()
        writing.execute(marks.insert(), [dict(row) for row in rows])

    with closing(Store(copy / "store.db")) as store:
        store.transact(lambda writing: newer.transact(lambda reading: work(reading, writing), writes=False))

    # The copy's own key for sign-ins and secrets stays, because losing that key is a reason to restore.
    names = _ACCESS_SECRETS if (copy / _LOGIN_KEY).exists() else (*_ACCESS_SECRETS, _LOGIN_KEY)
    for name in names:
        try:
            secret = _secret(newer, newer_folder, name)
        except UsageError:  # The file is damaged, so the copy's is needed.
            continue
        if secret is None:  # A secret is revoked by deleting its file.
            (copy / name).unlink(missing_ok=True)
        else:
            save(copy / name, secret.encode(), private=True)


def _secret(store: Store, folder: Path | None, name: str) -> str | None:
    if folder:
        return read_secret(folder / name) if (folder / name).exists() else None
    query = sa.select(marks.c.value).where(marks.c.name == secret_mark(name))
    value: str | None = store.transact(lambda connection: connection.scalar(query), writes=False)
    return value


def token_names(folder: Path) -> set[str]:
    """Opening the store also checks it, and migrates an older one."""
    with closing(Store(folder / "store.db", must_exist=True)) as store:
        return store.transact(lambda connection: set(connection.scalars(sa.select(tokens.c.name))), writes=False)
