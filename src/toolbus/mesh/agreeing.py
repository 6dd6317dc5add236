"""Values that every node of a bus must have alike: its id and its secrets. The first to be proposed stands."""

import os

import sqlalchemy as sa

from toolbus.store.database import Store
from toolbus.store.policy_tables import marks


def agree(store: Store, name: str, proposal: str) -> str:
    """This blocks."""

    def read(connection: sa.Connection) -> str | None:
        value: str | None = connection.scalar(sa.select(marks.c.value).where(marks.c.name == name))
        return value

    if (known := store.transact(read, writes=False)) is None:
        insert = store.insert(marks).values(name=name, value=proposal).on_conflict_do_nothing()
        store.transact(lambda connection: connection.execute(insert))
    return known or store.transact(read, writes=False) or proposal


def bus_id(store: Store) -> str:
    return agree(store, "bus", os.urandom(8).hex())


def secret_mark(name: str) -> str:
    return f"secret {name}"
