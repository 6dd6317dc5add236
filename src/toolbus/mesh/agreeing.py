"""Values that every node of a bus must have alike: its id and its secrets. The first to be proposed stands."""

import os

import sqlalchemy as sa

from toolbus.store.database import Store
from toolbus.store.policy_tables import marks


def agree(store: Store, name: str, proposal: str) -> str:
    """This blocks."""
    read = sa.select(marks.c.value).where(marks.c.name == name)
    if (known := store.transact(lambda connection: connection.scalar(read), writes=False)) is None:
        insert = store.insert(marks).values(name=name, value=proposal)
        claim = insert.on_conflict_do_update(index_elements=["name"], set_={"name": name}).returning(marks.c.value)
        known = store.transact(lambda connection: connection.scalar(claim))
    return str(known)


def bus_id(store: Store) -> str:
    return agree(store, "bus", os.urandom(8).hex())


def secret_mark(name: str) -> str:
    return f"secret {name}"
