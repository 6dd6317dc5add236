"""How much memory a JSON message will take, estimated from its bytes before it is parsed.

Length alone says little: the three bytes of `{},` become 72, and one emoji makes a whole string four times as large.
"""

import re
from sys import getsizeof
from typing import Any

from toolbus.protocol.long_text import structure_around_text

# About what CPython allocates for each of these characters, where it stands outside a string.
_BYTES_FOR = {b"{": 64, b"[": 88, b",": 40, b":": 72}
_BYTES_FOR_STRING = 32
_BYTES_FOR_DECIMAL = 80  # What a `Decimal` takes beyond a float.
# With every digit as 0 and without signs and points, a number that may become a `Decimal` holds one of these patterns.
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789E", b"000000000e")
_DECIMAL_PATTERNS = (b"0" * 16, b"e000")
_COPIES = 2  # The message as it came, and as it is written for the next hop.
LEAST_COST_OF_BYTE = 1 + _COPIES
MOST_COST_OF_BYTE = 64
_MOST_COST_OF_TEXT = 4 + _COPIES
_MOST_COST_AROUND_TEXT = 2**20
_FEW_VALUES = 100
_CHUNK = 2**18
_ESCAPED_EMOJI = re.compile(rb"\\u[dD][89abAB]")
_EMOJI_STARTS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")


class Cost:
    """Feed it a message in chunks of any size, and then read `total`."""

    def __init__(self) -> None:
        self.length = 0
        self.structure = 0  # Bytes of the objects, lists and values, without their text.
        self._character_size = 1
        self._in_string = False
        self._in_escape = False
        self._tail = b""

    @property
    def parsed(self) -> int:
        """Bytes of the parsed message alone."""
        return self.length * self._character_size + self.structure

    @property
    def total(self) -> int:
        """Bytes of the parsed message and of its copies."""
        return self.parsed + self.length * _COPIES

    @classmethod
    def of_parsed(cls, data: bytes, message: Any) -> "Cost":
        """For a message that is mostly text, measuring its few values is much quicker than examining its bytes."""
        cost = cls()
        values = [message]
        size = 0
        for value in values:
            size += getsizeof(value)
            if type(value) is dict or type(value) is list:
                if len(values) + len(value) > _FEW_VALUES:
                    cost.feed(data)
                    return cost
                values += value
                if type(value) is dict:
                    values += value.values()
        cost.length = len(data)
        cost.structure = max(0, size - len(data))
        return cost

    def feed(self, chunk: bytes) -> None:
        if not chunk:
            return
        self.length += len(chunk)
        self._note_wide_characters(chunk)
        chunk = self._without_escaped_quotes(chunk)
        if self._in_string and b'"' not in chunk:
            return
        pieces = chunk.split(b'"')
        outside = b"".join(pieces[self._in_string :: 2])
        quotes = len(pieces) - 1
        self._in_string ^= quotes % 2 == 1
        self.structure += quotes * _BYTES_FOR_STRING // 2
        self.structure += sum(outside.count(character) * size for character, size in _BYTES_FOR.items())
        numbers = outside.translate(_DIGITS_AS_ZERO, delete=b".+-")
        self.structure += sum(map(numbers.count, _DECIMAL_PATTERNS)) * _BYTES_FOR_DECIMAL

    def _without_escaped_quotes(self, chunk: bytes) -> bytes:
        if self._in_escape:
            chunk = chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._in_escape = chunk.endswith(b"\\")
        return chunk

    def _note_wide_characters(self, chunk: bytes) -> None:
        if b"\\" in self._tail:  # An escape may be split between two chunks.
            chunk = self._tail + chunk
        self._tail = chunk[-3:]
        if not chunk.isascii():
            has_emoji = any(start in chunk for start in _EMOJI_STARTS)
            self._character_size = max(self._character_size, 4 if has_emoji else 2)
        if b"\\" in chunk and b"\\u" in chunk:
            self._character_size = max(self._character_size, 4 if _ESCAPED_EMOJI.search(chunk) else 2)


def would_exceed(data: bytes, limit: int) -> bool:
    """Whether handling a message would take more than `limit` bytes. A short one is not examined."""
    if len(data) * MOST_COST_OF_BYTE <= limit:
        return False
    if len(data) * _MOST_COST_OF_TEXT + _MOST_COST_AROUND_TEXT <= limit and structure_around_text(data) is not None:
        return False
    cost = Cost()
    for start in range(0, len(data), _CHUNK):
        cost.feed(data[start : start + _CHUNK])
        if cost.total > limit:
            return True
    return False
