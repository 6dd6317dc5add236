"""Keyed hashes for logs. They show that two values are equal, but nobody can read or guess a value from them."""

import os
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib.util import find_spec
from itertools import islice
from typing import Any

from toolbus.protocol.json import JsonObject, encode

MOST_NAMES = 50
LONGEST_NAME = 100
_HARMLESS_HEADERS = frozenset(
    b"accept content-length content-type host mcp-method mcp-protocol-version origin traceparent user-agent".split()
)


class Fingerprints:
    """Without a `key`, the hashes can be compared only within this process.

    A value of `large` bytes or more gets a hash that is ten times as quick, and that imports `cryptography`.
    """

    def __init__(self, key: bytes | None = None, *, large: int) -> None:
        key = key or os.urandom(32)
        self._large = large
        self._gmac_key = sha256(b"large values\0" + key).digest()
        # A prefix key is safe here: the digest is truncated, which prevents length extension.
        self._keyed = sha256(sha256(key).digest())

    def of(self, data: bytes) -> str:
        hash = self._keyed.copy()
        hash.update(data if len(data) < self._large else self._shortened(data))
        return hash.hexdigest()[:16]

    def _shortened(self, data: bytes) -> bytes:
        """Return the value's GMAC. The nonce can be fixed, because the result is hashed and never shown."""
        return self._gmac(data) if _has_cryptography() else data

    @cached_property
    def _gmac(self) -> Callable[[bytes], bytes]:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return partial(AESGCM(self._gmac_key).encrypt, bytes(12), b"")

    def arguments(self, arguments: Mapping[str, Any], keep: Callable[[bytes], bool] | None = None) -> JsonObject:
        """Return each argument's name, with `hash:size` in place of its value unless `keep` accepts its bytes."""
        described: JsonObject = {}
        for name in arguments if len(arguments) <= MOST_NAMES else islice(arguments, MOST_NAMES):
            value = arguments[name]
            try:
                data = value.encode("utf-8", "surrogatepass") if type(value) is str else encode(value)
            except (RecursionError, TypeError):  # It cannot be sent either, and that failure must still be recorded.
                value = None
                data = b""
            described[name[:LONGEST_NAME]] = value if keep and keep(data) else f"{self.of(data)}:{len(data)}"
        return described


@cache
def _has_cryptography() -> bool:
    """The portable profile does not."""
    return find_spec("cryptography") is not None


def redacted(headers: Mapping[bytes, bytes]) -> JsonObject:
    """Return the headers, with each value hidden unless that header is known to hold no secret."""
    shown = ((name, value if name in _HARMLESS_HEADERS else b"***") for name, value in headers.items())
    return {
        name[:LONGEST_NAME].decode("latin-1"): value[:LONGEST_NAME].decode("latin-1")
        for name, value in islice(shown, MOST_NAMES)
    }
