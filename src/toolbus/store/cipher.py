"""Encrypts values for the store."""

import hashlib
import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE = 12


class Cipher:
    """A value is tied to the key of its row, so that it cannot be decrypted once it is copied to another row."""

    def __init__(self, secret: Callable[[], str]) -> None:
        self._secret = secret

    @cached_property
    def _aes(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(hashlib.sha256(self._secret().encode()).digest())

    def encrypt(self, row_key: str, value: str) -> bytes:
        nonce = os.urandom(_NONCE)
        return nonce + self._aes.encrypt(nonce, value.encode(), row_key.encode())

    def decrypt(self, row_key: str, sealed: bytes) -> str | None:
        """Return None if it was encrypted with another secret, or for another row."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._aes.decrypt(sealed[:_NONCE], sealed[_NONCE:], row_key.encode()).decode()
        except InvalidTag:
            return None
