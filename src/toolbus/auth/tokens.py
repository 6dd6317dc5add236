"""Named bearer tokens. The store has only their digests, and each process checks them from memory."""

import asyncio
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from math import inf
from typing import Any

import sqlalchemy as sa

from toolbus._util.task_set import spawn
from toolbus._util.times import moment
from toolbus.protocol.endpoint import HOLDER_CLAIM, Caller
from toolbus.protocol.errors import DENIED, McpError, UsageError, did_you_mean
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revocation import Credential
from toolbus.store.database import Store
from toolbus.store.outages import Outage
from toolbus.store.tables import logins, marks, tokens

PREFIX = "toolbus_"
_REFRESH_AFTER = 0.4  # Seconds after which the tokens are read from the store again, in the background.
_STALE_AFTER = 0.9  # Seconds after which they are not trusted until they have been read again.
_STORE_TIMEOUT = 5
_WATCH_INTERVAL = 0.5
_NAME = re.compile(r"\w[\w.@+-]{0,99}")  # No colon: callers from an issuer or a peer have one.
# The claim that names a caller's token. A run keeps it, and a peer's callers have it too.
_TOKEN_CLAIM = "toolbus/token"
_VERSION_ROW = marks.c.name == "tokens"  # The value in this row changes whenever a token does.
HOLDER_ROW = "holder/"  # With a token's name after it, the row that has the id of the person who holds that name.


def digest(token: str) -> bytes:
    return sha256(token.encode()).digest()


def _mark_changed(connection: sa.Connection) -> None:
    connection.execute(marks.update().where(_VERSION_ROW).values(value=secrets.token_hex(16)))


@dataclass(frozen=True)
class _Token:
    caller: Caller
    expires: float


class ApiTokens:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tokens: dict[bytes | str, _Token] = {}  # By digest, and by name.
        self._credentials: dict[bytes, Credential] = {}  # By digest.
        self._version: str | None = None
        self._read_at = -inf
        self._reading: asyncio.Task[None] | None = None

    async def verify(self, key: bytes | str) -> Caller | None:
        """Return the caller for a token's digest or name, or None if there is no such valid token.

        Raises `McpError` if the store cannot confirm that the token is still valid.
        """
        now = time.monotonic()
        if key not in self._tokens:  # Another process may have just made it.
            await self._read_since(now)
        elif now - self._read_at > _STALE_AFTER:
            await self._read_since(now - _STALE_AFTER)
        elif now - self._read_at > _REFRESH_AFTER:
            self._start_reading()
        token = self._tokens.get(key)
        if token is None or token.expires <= time.time():
            return None
        return token.caller

    async def require(self, caller: Caller) -> None:
        """Raise unless the caller's token, or a new one with the same name and roles, is still valid.

        This is for work that lasts longer than the request that carried the token.
        """
        name = caller.claims.get(_TOKEN_CLAIM)
        if not isinstance(name, str):
            return
        current = await self.verify(name)
        if current is None or not set(caller.roles) <= set(current.roles):
            raise McpError(DENIED, f"The token of {name} has expired or was revoked.")

    async def watch(self) -> None:
        """Notice expiry, and revocation by another process, while anything has a revocation callback."""
        while True:
            await asyncio.sleep(_WATCH_INTERVAL)
            if not any(credential.is_watched for credential in self._credentials.values()):
                continue
            with suppress(McpError):  # An unreachable store revokes nothing. Requests report the outage.
                await self._read_since(time.monotonic() - _REFRESH_AFTER)
            self._revoke_ended()

    def _revoke_ended(self) -> None:
        now = time.time()
        for key in list(self._credentials):
            token = self._tokens.get(key)
            if token is None or token.expires <= now:
                self._credentials.pop(key).revoke()

    async def _read_since(self, since: float) -> None:
        try:
            while self._read_at < since:
                await asyncio.wait_for(asyncio.shield(self._start_reading()), _STORE_TIMEOUT)
        except TimeoutError:
            raise Outage("The store does not answer.") from None

    def _start_reading(self) -> asyncio.Task[None]:
        if self._reading is None or self._reading.done():
            self._reading = spawn(self._read())
        return self._reading

    async def _read(self) -> None:
        began = time.monotonic()
        [(version,)] = await self._store.rows(sa.select(marks.c.value).where(_VERSION_ROW))
        if version != self._version:
            rows = await self._store.rows(sa.select(tokens))
            holder_rows = await self._store.rows(sa.select(marks).where(marks.c.name.startswith(HOLDER_ROW)))
            holders = {row.name.removeprefix(HOLDER_ROW): row.value for row in holder_rows}
            self._tokens = {}
            for row in rows:
                credential = self._credentials.setdefault(row.digest, Credential(row.name))
                claims = {_TOKEN_CLAIM: row.name, HOLDER_CLAIM: holders.get(row.name)}
                caller = Caller(row.name, tuple(row.roles), claims=claims, issued_by=credential)
                token = _Token(caller, row.expires or inf)
                self._tokens[row.digest] = token
                self._tokens[row.name] = token
            self._revoke_ended()
        self._version = version
        self._read_at = began

    async def create(
        self, name: str, roles: Sequence[str], lifetime: float | None = None, same_user: bool = False
    ) -> str:
        """Unless it is for the `same_user`, the token gets nothing that an earlier token of this name had."""
        if not _NAME.fullmatch(name):
            raise UsageError(f"{name[:100]!r} cannot name a token. Use up to 100 letters, digits and . @ + - _")
        if name.casefold() in ("owner", "client", "oidc"):  # A peer named `oidc` could name its callers as JWTs do.
            raise UsageError(f"The name {name!r} belongs to built-in callers. Choose another.")
        token = PREFIX + secrets.token_urlsafe(32)
        now = time.time()
        expires = None if lifetime is None else now + lifetime
        row = {"name": name, "digest": digest(token), "roles": list(roles), "created": now, "expires": expires}
        insert = self._store.insert(tokens).values(row)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=row, where=tokens.c.expires < now)
        if not await self._change(upsert, [] if same_user else self._start_afresh(name)):
            raise UsageError(f"There is already a token named {name!r}. Revoke it first, or choose another name.")
        return token

    def _start_afresh(self, name: str) -> list[Any]:
        """Return the statements that give a name a new holder, and delete its secrets and sign-ins."""
        new_holder = self._store.upsert(marks, name=HOLDER_ROW + name, value=secrets.token_hex(8))
        # A peer's callers are named `peer:name`. LIKE would ignore case in SQLite.
        is_behind_it = sa.func.substr(logins.c.caller, 1, len(name) + 1) == f"{name}:"
        return [new_holder, logins.delete().where((logins.c.caller == name) | is_behind_it)]

    async def admit(self, name: str, roles: Sequence[str], lifetime: float) -> bytes:
        """Record a user who signed in at an OpenID provider, and return the digest that stands for them.

        They get a token that nobody holds, so that they are listed, revoked and checked as every other user is.
        """
        now = time.time()
        terms = {"roles": list(roles), "expires": now + lifetime}
        insert = self._store.insert(tokens).values(name=name, digest=secrets.token_bytes(32), created=now, **terms)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=terms)

        def work(connection: sa.Connection) -> bytes:
            _mark_changed(connection)
            return bytes(connection.execute(upsert.returning(tokens.c.digest)).scalar_one())

        key = await self._store.write(work)
        await self._read_since(time.monotonic())
        return key

    async def remove(self, name: str) -> bool:
        """Return whether there was such a token."""
        return await self._change(tokens.delete().where(tokens.c.name == name))

    async def revoke(self, name: str) -> None:
        if not await self.remove(name):
            known = [each["name"] for each in await self.all()]
            raise UsageError(f"There is no token named {name[:100]!r}.{did_you_mean(name, known)}")
        await self._read_since(time.monotonic())

    async def _change(self, statement: Any, afterwards: Sequence[Any] = ()) -> bool:
        """Return whether the statement changed a token. Only then do the other statements run."""

        def work(connection: sa.Connection) -> bool:
            _mark_changed(connection)
            if connection.execute(statement.returning(tokens.c.name)).first() is None:
                return False
            for each in afterwards:
                connection.execute(each)
            return True

        return await self._store.write(work)

    async def all(self) -> list[JsonObject]:
        query = sa.select(tokens).order_by(tokens.c.name)
        return [
            {"name": row.name, "roles": row.roles, "created": moment(row.created), "expires": moment(row.expires)}
            for row in await self._store.rows(query)
        ]
