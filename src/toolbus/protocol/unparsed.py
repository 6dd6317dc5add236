"""Results whose large parts stay as the bytes that the server sent, because they are only passed on.

`encode` writes such a part as it is. It has been checked to be JSON, but no objects have been made for it.
"""

import re
from typing import Any

from toolbus.protocol.json import JsonObject, decode, encode

try:
    import msgspec

    _UNPARSED: Any = msgspec.Raw
except ImportError:
    _UNPARSED = None

_START_OF_OBJECT_OR_ARRAY = re.compile(rb"\s*[{\[]")


def is_unparsed(value: Any) -> bool:
    return type(value) is _UNPARSED


def is_object(part: Any) -> bool:
    """Whether an unparsed part is a JSON object."""
    return memoryview(part)[0] == ord("{")


def starts_object_or_array(data: bytes) -> bool:
    return _START_OF_OBJECT_OR_ARRAY.match(data) is not None


def parsed(result: JsonObject) -> JsonObject:
    """The result with real values in all its parts."""
    return {name: decode(encode(part)) if is_unparsed(part) else part for name, part in result.items()}
