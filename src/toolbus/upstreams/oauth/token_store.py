"""The values of one sign-in, or one user's own secrets, encrypted in the store."""

import hashlib
import time
from collections.abc import Callable

import sqlalchemy as sa

from toolbus.protocol.json import canonical
from toolbus.store.cipher import Cipher
from toolbus.store.database import Store
from toolbus.store.tables import logins

TOKENS = "tokens"  # The name of the value that holds them, as the SDK's `StoredTokens`.


class TokenStore:
    """`terms` is what else the secrets are tied to. Under other terms, such as another address, they are not found."""

    def __init__(self, store: Store, secret: Callable[[], str], server: str, caller: str, terms: object) -> None:
        self._store = store
        self._cipher = Cipher(secret)
        self.server = server
        self.caller = caller
        self._prefix = hashlib.sha256(canonical([server, caller, terms])).hexdigest()
        self.unreadable = False  # Whether the tokens, when last read, were encrypted with another key.

    async def get(self, name: str) -> str | None:
        key = f"{self._prefix}/{name}"
        current = logins.c.expires.is_(None) | (logins.c.expires > time.time())
        rows = await self._store.rows(sa.select(logins.c.sealed).where(logins.c.key == key, current))
        value = self._cipher.decrypt(key, rows[0].sealed) if rows else None
        if name == TOKENS:
            self.unreadable = bool(rows) and value is None
        return value

    async def swap(self, name: str, expected: str | None, value: str | None, ttl: float | None = None) -> bool:
        """Store `value`, or delete with None, if the stored value is `expected`. Return whether it was."""
        key = f"{self._prefix}/{name}"
        new = {"sealed": self._cipher.encrypt(key, value or ""), "expires": ttl and time.time() + ttl}

        def work(connection: sa.Connection) -> bool:
            connection.execute(logins.delete().where(logins.c.expires <= time.time()))
            sealed = connection.scalar(sa.select(logins.c.sealed).where(logins.c.key == key))
            if (sealed and self._cipher.decrypt(key, sealed)) != expected:
                return False
            if sealed is None:
                row = self._store.insert(logins).values(key=key, server=self.server, caller=self.caller, **new)
                return value is None or bool(connection.scalar(row.on_conflict_do_nothing().returning(logins.c.key)))
            change = logins.delete() if value is None else logins.update().values(new)
            return bool(connection.execute(change.where(logins.c.key == key, logins.c.sealed == sealed)).rowcount)

        return await self._store.write(work)

    async def put(self, name: str, value: str) -> None:
        key = f"{self._prefix}/{name}"
        row = {"key": key, "server": self.server, "caller": self.caller, "sealed": self._cipher.encrypt(key, value)}
        await self._store.execute(self._store.upsert(logins, **row))

    async def delete(self, name: str) -> None:
        await self._store.execute(logins.delete().where(logins.c.key == f"{self._prefix}/{name}"))

    async def names(self) -> list[str]:
        rows = await self._store.rows(sa.select(logins.c.key).where(logins.c.key.startswith(f"{self._prefix}/")))
        return [row.key.partition("/")[2] for row in rows]

    async def empty(self) -> None:
        """Delete all that this caller has for this server, under any terms."""
        await self._store.execute(logins.delete().where(logins.c.server == self.server, logins.c.caller == self.caller))
