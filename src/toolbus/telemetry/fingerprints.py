"""Keyed hashes for logs. They show that two values are equal, but nobody can read or guess a value from them."""

import os
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from hashlib import sha256
from importlib.util import find_spec
from itertools import islice
from typing import Any

from toolbus.protocol.json import JsonObject, encode

MOST_NAMES = 50
LONGEST_NAME = 100
_LARGE = 2**19  # Bytes from which the quicker hash is worth its import.
_HARMLESS_HEADERS = frozenset(
    b"accept content-length content-type host mcp-method mcp-protocol-version origin traceparent user-agent".split()
)


class Fingerprints:
    """Without a `key`, the hashes can be compared only within this process."""

    def __init__(self, key: bytes | None = None) -> None:
        key = key or os.urandom(32)
        self._gmac_key = sha256(b"large values\0" + key).digest()
        # A prefix key is safe here: the digest is truncated, which prevents length extension.
        self._keyed = sha256(sha256(key).digest())

    def of(self, data: bytes) -> str:
        hash = self._keyed.copy()
        hash.update(data)
        return hash.hexdigest()[:16]

    def of_large(self, data: bytes) -> str:
        """Ten times as quick as `of`, but with another result, and it needs the `cryptography` package.

        GMAC shortens the value. Its nonce can be fixed, because its tag is hashed and never shown.
        """
        return self.of(self._gmac(data))

    @cached_property
    def _gmac(self) -> Callable[[bytes], bytes]:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        cipher = AESGCM(self._gmac_key)
        return lambda data: cipher.encrypt(bytes(12), b"", data)

    def arguments(self, arguments: Mapping[str, Any]) -> JsonObject:
        """Return each argument's name, with `hash:size` in place of its value."""
        return {name[:LONGEST_NAME]: self._described(value) for name, value in islice(arguments.items(), MOST_NAMES)}

    def _described(self, value: Any) -> str:
        is_long_text = type(value) is str and len(value) >= _LARGE
        data = value.encode("utf-8", "surrogatepass") if is_long_text else encode(value)
        hash = self.of_large if len(data) >= _LARGE and _has_cryptography() else self.of
        return f"{hash(data)}:{len(data)}"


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
