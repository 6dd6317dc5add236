"""A large message's JSON in pieces, so that it can be written as its reader takes it, and never exists as one copy."""

import os
from dataclasses import dataclass
from typing import Any

from toolbus.protocol.json import encode
from toolbus.protocol.unparsed import is_unparsed

PIECE = 2**18  # Characters of a text that are encoded at a time.
# Long texts are looked for only in containers this small and this near the top, which keeps the search short.
_MOST_MEMBERS = 20
_MOST_CONTAINERS = 50
_PLACEHOLDER = os.urandom(16).hex()
_ENCODED_PLACEHOLDER = encode(_PLACEHOLDER)


@dataclass(slots=True)
class TextPiece:
    """A part of a long text that has not been encoded yet."""

    text: str
    start: int

    def __len__(self) -> int:
        return min(PIECE, len(self.text) - self.start)

    def encoded(self) -> memoryview:
        return memoryview(encode(self.text[self.start : self.start + PIECE]))[1:-1]


Piece = bytes | memoryview | TextPiece


def pieces_of(message: Any) -> list[Piece]:
    """The pieces of `encode(message)`. A later change to the message does not affect them."""
    search = _Search()
    first, *others = encode(search.without_long_parts(message)).split(_ENCODED_PLACEHOLDER, len(search.found))
    pieces: list[Piece] = [first]
    for part, following in zip(search.found, others, strict=True):
        if type(part) is str:
            pieces += [b'"', *(TextPiece(part, start) for start in range(0, len(part), PIECE)), b'"']
        else:
            pieces.append(memoryview(part))
        pieces.append(following)
    return pieces


class _Search:
    def __init__(self) -> None:
        self.found: list[Any] = []
        self._containers = 0

    def without_long_parts(self, value: Any) -> Any:
        """A copy in which a placeholder stands for each long text or unparsed part."""
        if (type(value) is str or is_unparsed(value)) and len(value) > PIECE:
            self.found.append(value)
            return _PLACEHOLDER
        if type(value) not in (dict, list) or len(value) > _MOST_MEMBERS or self._containers == _MOST_CONTAINERS:
            return value
        self._containers += 1
        if type(value) is list:
            return [self.without_long_parts(each) for each in value]
        return {key: self.without_long_parts(each) for key, each in value.items()}
