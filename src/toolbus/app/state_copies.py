"""Tells how a copy of a state, such as a backup, is related to the state that it is about to replace.

A token that one of them lacks may have been revoked there, or may have been made later in the other. To tell which,
each copy gets an id, which the store records. A store that has a copy's id is the newer one. With the id of a backup,
the store also records a digest of that backup. A state that still has such a digest is an older one.
"""

import secrets
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

import sqlalchemy as sa

from toolbus.store.database import Store, StoreError
from toolbus.store.tables import approvals, audit, grants, logins, marks, spent, tokens

COPY_ID = "copy.id"  # The file in a copy of the state folder that has its id.
COPY_ROW = "copy/"
ACCESS_TABLES = (tokens, grants, logins, spent, approvals)
TOKEN_FILES = ("owner.token", "client.token")


def record_copy(store: Store) -> str:
    """Return the id for a copy of this store that is about to be made."""
    id = secrets.token_hex(8)
    record_digest(store, id, "")
    return id


def record_digest(store: Store, id: str, digest: str) -> None:
    upsert = store.upsert(marks, name=COPY_ROW + id, value=digest)
    with suppress(StoreError):  # A store on a full disk can still be copied. A restore then says what it cannot know.
        store.transact(lambda connection: connection.execute(upsert))


def digest_of(store: Store, folder: Path) -> str:
    """Return a digest that changes with each call in the audit, and with each change to anyone's access."""
    digest = sha256()
    queries = [table.select().order_by(*table.primary_key) for table in ACCESS_TABLES]
    last_call = sa.select(audit.c.at, audit.c.trace).order_by(audit.c.id.desc()).limit(1)

    def add_rows(connection: sa.Connection) -> None:
        for query in (*queries, last_call):
            for row in connection.execute(query):
                digest.update(ascii(tuple(row)).encode())

    store.transact(add_rows, writes=False)
    for name in TOKEN_FILES:
        with suppress(FileNotFoundError):
            digest.update((folder / name).read_bytes())
    return digest.hexdigest()


def is_newer_than(store: Store, copy: Path) -> bool:
    file = copy / COPY_ID
    return file.exists() and file.read_text(errors="replace") in _digests_by_id(store)


def has_diverged_from(store: Store, folder: Path, copy: Path) -> bool:
    """Whether a state that is not the newer one and the copy were once the same, and both have been used since."""
    with closing(Store(copy / "store.db")) as copied_store:
        earlier = _digests_by_id(copied_store)
    is_related = not earlier.keys().isdisjoint(_digests_by_id(store))
    return is_related and digest_of(store, folder) not in earlier.values()


def _digests_by_id(store: Store) -> dict[str, str]:
    query = sa.select(marks).where(marks.c.name.startswith(COPY_ROW))
    rows = store.transact(lambda connection: connection.execute(query).all(), writes=False)
    return {row.name.removeprefix(COPY_ROW): row.value for row in rows}
