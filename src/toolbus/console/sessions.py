"""Signing in. A browser never keeps a real token: it keeps a session, which is that token sealed with a lifetime.

So any node of a cluster can open a session, and it is good only for as long as the token inside it is.
"""

import asyncio
import base64
import secrets
import time
from hashlib import sha256
from typing import TYPE_CHECKING

from toolbus.app.node import Node
from toolbus.policy.tokens import digest
from toolbus.protocol.endpoint import Caller

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

SESSION_LIFETIME, LINK_LIFETIME = 12 * 3600, 15 * 60
MOST_REMEMBERED = 10_000
_PREFIX = "console_"


class _Expiring(dict[bytes, float]):
    """Digests of secrets, each with the time at which it can be forgotten."""

    def add(self, secret: str, lifetime: float) -> None:
        while self and (len(self) >= MOST_REMEMBERED or next(iter(self.values())) < time.time()):
            del self[next(iter(self))]
        self[digest(secret)] = time.time() + lifetime


class Sessions:
    def __init__(self, node: Node) -> None:
        self._node, self._codes, self._ended = node, _Expiring(), _Expiring()
        self._cipher: Fernet | None = None

    async def _seal(self) -> "Fernet":
        if self._cipher is None:
            from cryptography.fernet import Fernet

            secret = await asyncio.to_thread(self._node.state.secret, "console.key")
            self._cipher = Fernet(base64.urlsafe_b64encode(sha256(secret.encode()).digest()))
        return self._cipher

    def new_code(self) -> str:
        self._codes.add(code := secrets.token_urlsafe(24), LINK_LIFETIME)
        return code

    async def for_code(self, code: str) -> str | None:
        """An owner's session, which ends with this process."""
        is_good = self._codes.pop(digest(code), 0) > time.time()
        return await self.for_token(self._node.governance.run_token) if is_good else None

    async def for_token(self, token: str) -> str | None:
        """A session is no token here, so none can prolong itself."""
        if not await self._node.governance.verify(token):
            return None
        return _PREFIX + (await self._seal()).encrypt(token.encode()).decode()

    async def verify(self, bearer: str) -> Caller | None:
        """Who holds a session, or a token."""
        if bearer.startswith(_PREFIX) and (opened := await self._open(bearer)):
            token, id = opened
            return None if digest(id) in self._ended else await self._node.governance.verify(token)
        return await self._node.governance.verify(bearer)

    async def end(self, session: str) -> None:
        if opened := await self._open(session):
            self._ended.add(opened[1], SESSION_LIFETIME)

    async def _open(self, session: str) -> tuple[str, str] | None:
        """Its token, and an id that is the same however its base64 is spelled."""
        from cryptography.fernet import InvalidToken

        sealed = session.removeprefix(_PREFIX)
        try:
            token = (await self._seal()).decrypt(sealed, SESSION_LIFETIME)
        except (InvalidToken, ValueError):
            return None
        return token.decode(), base64.urlsafe_b64decode(sealed).hex()
