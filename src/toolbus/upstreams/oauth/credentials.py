"""One caller's sign-in to one server, as a connection's `Credentials`. A valid token is kept in memory."""

import asyncio
import math
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from typing import TYPE_CHECKING

from toolbus.client.http import NeedsCredentials
from toolbus.protocol.endpoint import OWNER
from toolbus.protocol.errors import Unavailable, UsageError
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.store.database import Store, StoreError
from toolbus.upstreams.oauth import Failed
from toolbus.upstreams.oauth.settings import LoginSettings
from toolbus.upstreams.oauth.token_store import TOKENS, TokenStore

if TYPE_CHECKING:
    from toolbus.upstreams.oauth.flows import Flows

_REREAD = 10.0  # Seconds after which another process's sign-in or sign-out is noticed.
_MARGIN = 30.0  # Seconds before a token expires, from which the SDK would refresh it.
_REFUSAL = "refusal"  # The name under which the last 401 or 403 is stored.
_REFUSAL_KEPT = 24 * 3600


class OAuthCredentials:
    def __init__(
        self, store: Store, secret: Callable[[], str], server: str, caller: str, url: str, settings: LoginSettings
    ) -> None:
        self._url = url
        self.settings = settings
        self._unattended = settings.grant == "client_credentials"
        terms = asdict(settings) | {"url": url, "redirect_uri": None, "client_secret": None}
        self._token_store = TokenStore(store, secret, server, caller, terms)
        self._headers: dict[str, str] = {}
        self._good_until = 0.0
        self._reread_at = 0.0
        self._reading = asyncio.Lock()
        self._loaded: Flows | None = None

    async def _flows(self) -> "Flows":
        if self._loaded is None:
            flows = await asyncio.to_thread(import_module, "toolbus.upstreams.oauth.flows")
            self._loaded = self._loaded or flows.Flows(self._url, self.settings, self._token_store)
        return self._loaded

    async def _stored(self) -> JsonObject | None:
        stored = await self._token_store.get(TOKENS)
        tokens: JsonObject | None = decode(stored.encode())["tokens"] if stored else None
        return tokens

    async def state(self) -> str | None:
        """`signed in` or `signed out`. None if nothing shows that the server asks for a sign-in."""
        if await self._stored():
            return "signed in"
        return "signed out" if await self._token_store.get(_REFUSAL) else None

    def current_headers(self) -> dict[str, str] | None:
        now = time.time()
        is_current = now < self._reread_at or (self._reading.locked() and now < self._good_until)
        return self._headers if is_current else None

    async def headers(self) -> dict[str, str]:
        if self.current_headers() is not None:
            return self._headers
        async with self._reading:
            if time.time() >= self._reread_at:
                try:
                    await self._read()
                except StoreError:  # The token in memory may still work, and most servers need none.
                    self._reread_at = time.time() + _REREAD
        return self._headers

    async def _read(self) -> None:
        tokens = await self._stored()
        if _expiry(tokens) < time.time() + _MARGIN or (self._unattended and not tokens):
            await self._renew()
            tokens = await self._stored()
        self._headers = {"Authorization": f"Bearer {tokens['access_token']}"} if tokens else {}
        self._good_until = _expiry(tokens)
        self._reread_at = min(time.time() + _REREAD, self._good_until - _MARGIN)

    async def renew(self, sent: Mapping[str, str], status: int, challenge: str) -> bool:
        if status == 403 and "insufficient_scope" not in challenge:
            return False
        self._reread_at = 0
        used = sent.get("Authorization")
        held = (await self.headers()).get("Authorization")
        if held and held != used:
            return True
        if not held:
            await self._remember(status, challenge)
            raise self._needs_person(f"answered HTTP {status}", ", or give it credentials in `headers`")
        await self._renew(held.removeprefix("Bearer "), (status, challenge))
        self._reread_at = 0
        return True

    async def _renew(self, rejected: str | None = None, refusal: tuple[int, str] | None = None) -> None:
        try:
            await (await self._flows()).token(rejected, refusal)
        except Failed as error:
            if not error.needs_person:
                raise Unavailable(f"could not be signed in to: {error}") from None
            if refusal:
                await self._remember(*refusal)
            raise self._needs_person(f"needs a new sign-in ({error})") from None

    async def _remember(self, status: int, challenge: str) -> None:
        """The next sign-in, in whichever process, must ask for the scopes that the server wanted."""
        with suppress(StoreError):
            earlier = await self._token_store.get(_REFUSAL)
            refusal = encode([status, challenge]).decode()
            if earlier != refusal:
                await self._token_store.swap(_REFUSAL, earlier, refusal, _REFUSAL_KEPT)

    def _needs_person(self, cause: str, otherwise: str = "") -> Unavailable:
        who = f" as {self._token_store.caller}" if self.settings.per_caller else ""
        command = f"toolbus login {shlex.quote(self._token_store.server)}"
        if self._token_store.caller != OWNER.name:  # They are on another machine, without the gateway's file.
            command += " -c GATEWAY_URL --header 'Authorization: Bearer YOUR_TOKEN'"
        said = f"{cause}. Sign in{who} with `{command}`{otherwise}"
        if self._token_store.unreadable:
            said += ". Its stored sign-in was encrypted with another key: give every node the same TOOLBUS_LOGIN_KEY"
        return NeedsCredentials(said)

    async def begin(self, redirect_uri: str) -> str | None:
        """The address at which a person signs in. None if no person is needed, and it is done."""
        refusal = await self._token_store.get(_REFUSAL)
        with self._failing():
            flows = await self._flows()
            if not self._unattended:
                return await flows.begin(redirect_uri, decode(refusal.encode()) if refusal else None)
            await flows.token()
        return None

    async def finish(self, address: str) -> None:
        """Take the address to which the browser was sent back."""
        with self._failing():
            await (await self._flows()).finish(address)
        await self._token_store.swap(_REFUSAL, await self._token_store.get(_REFUSAL), None)
        self._reread_at = 0

    async def end(self) -> bool:
        """Delete the sign-in. Return whether the authorization server revoked the tokens too."""
        revoked = False
        with suppress(Failed):
            revoked = bool(await self._stored()) and await (await self._flows()).revoke()
        await self._token_store.empty()
        self._headers = {}
        self._reread_at = 0
        return revoked

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except Failed as error:
            raise UsageError(f"Could not sign in to {self._token_store.server!r}: {error}.") from None


def _expiry(tokens: JsonObject | None) -> float:
    return (tokens or {}).get("expires_at") or math.inf
