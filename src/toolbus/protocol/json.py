"""JSON as it crosses the wire: msgspec where it is installed, the standard library elsewhere.

A number keeps its value whatever its size: one that a float would change is read as a `Decimal`.
"""

import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

from toolbus.protocol.long_text import structure_around_text

JsonObject = dict[str, Any]

MAX_MESSAGE = 64 * 2**20
_LONG_MESSAGE = 2**16
_FLOAT = re.compile(rb"[0-9][.eE]")
_SHORT_FLOAT = 16  # A float keeps every digit of a number with fewer characters than this.
_LONGEST_INT = 4000  # Python refuses to convert many more digits than this.
# This takes everything up to half a surrogate pair. Escapes are consumed in order, so that an escaped
# backslash before "ud83d" is not taken for one.
_UP_TO_HALF_PAIR = re.compile(
    rb"(?:[^\\]++|\\ud[89ab]..\\ud[c-f]..|\\u[^d]|\\ud[0-7]|\\[^u])*+(\\ud[89a-f]..)?", re.IGNORECASE
)
_SCALARS = frozenset({str, int, float, Decimal, bool, type(None)})
_KEYS = frozenset({str})
_MARK = os.urandom(16).hex()
_SURROGATE = re.compile("[\ud800-\udfff]")


def _exact(text: str) -> float | Decimal:
    """A number with a fraction or an exponent: a float if that keeps its value, or else a `Decimal`."""
    number = float(text)
    if len(text) < _SHORT_FLOAT and "e" not in text and "E" not in text:
        return number
    written = repr(number)
    return number if written == text else _float_if_equal(number, written, text)


def _float_if_equal(number: float, written: str, text: str) -> float | Decimal:
    """`written` is how `number` would be sent on, and `text` is how it came."""
    try:
        exact = Decimal(text)
    except ArithmeticError:
        raise ValueError("a number's exponent is out of range") from None
    return number if Decimal(written) == exact else exact


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _integer(text: str) -> int | Decimal:
    return int(text) if len(text) < _LONGEST_INT else Decimal(text)


def _standard_decode(data: bytes, lenient: bool = False) -> Any:
    # JavaScript servers cut strings inside an emoji. The half left over becomes U+FFFD.
    without_halves = bytearray()
    end = 0
    for found in _UP_TO_HALF_PAIR.finditer(data):
        if found[1]:
            without_halves += data[end : found.start(1)] + rb"\ufffd"
            end = found.end()
    text = (without_halves + data[end:] if end else data).decode("utf-8-sig", "replace")
    return json.loads(
        text, parse_float=_exact, parse_int=_integer, parse_constant=(lambda _: None) if lenient else _refuse
    )


def _marked(number: Any) -> str:
    """`json` cannot write a `Decimal`, so it is written as a string with marks, by which its quotes are removed."""
    if not isinstance(number, Decimal):
        raise TypeError(f"{type(number).__name__} is not JSON")
    return f"{_MARK}{number}{_MARK}"


def _standard_encode(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_marked, allow_nan=False)
    text = text.replace(f'"{_MARK}', "").replace(f'{_MARK}"', "")
    return _SURROGATE.sub("\ufffd", text).encode()


_decode: Callable[[bytes], Any]
_encode: Callable[[Any], bytes]
_pack: Callable[[Any], bytes]
try:
    import msgspec.json
    import msgspec.msgpack

    _pack = msgspec.msgpack.Encoder().encode
    _rounded = msgspec.json.Decoder(float).decode
    _encode = msgspec.json.Encoder(decimal_format="number").encode

    def exact_float(text: str) -> float | Decimal:
        """Like `_exact`. msgspec reads and writes a float several times faster than Python does."""
        try:
            number = _rounded(text)
        except ValueError:  # It is too large for a float.
            return _exact(text)
        written = _encode(number).decode()
        return number if written == text else _float_if_equal(number, written, text)

    _decode = msgspec.json.Decoder(float_hook=exact_float).decode
except ImportError:
    _decode = _standard_decode
    _encode = _standard_encode
    _pack = _standard_encode


def _decode_long(data: bytes) -> Any:
    """jiter reads a long text up to four times as fast as msgspec. It would round floats, so it is given none."""
    structure = structure_around_text(data)
    if structure is None or _FLOAT.search(structure):
        return _decode(data)
    try:
        from jiter import from_json
    except ImportError:
        return _decode(data)
    return from_json(bytes(data), allow_inf_nan=False, cache_mode=False)


def decode(data: bytes, lenient: bool = False) -> Any:
    """Parse JSON, or raise `ValueError`. If lenient, the NaN and Infinity that Python writes are read as null."""
    try:
        try:
            return _decode(data) if len(data) < _LONG_MESSAGE else _decode_long(data)
        except ValueError:
            return _standard_decode(data, lenient)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def encode(value: Any) -> bytes:
    """Compact JSON on one line."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _standard_encode(value)
    except RecursionError:
        return _on_a_fresh_stack(_encode, value)


def packed_length(value: Any) -> int:
    """At least the number of values and characters in a value.

    It is measured as MessagePack, which copies a text where JSON has to examine each character.
    """
    try:
        return len(_pack(value))
    except (OverflowError, UnicodeEncodeError, RecursionError):
        return len(encode(value))


def deep_copy(value: Any) -> Any:
    """A copy of a value as JSON has it. Numbers are not parsed again, which would be slow for long ones."""
    try:
        return _copy(value)
    except RecursionError:
        return decode(encode(value))


def _copy(value: Any) -> Any:
    if type(value) is list:
        return [each if type(each) in _SCALARS else _copy(each) for each in value]
    if type(value) is dict and _KEYS.issuperset(map(type, value)):
        return {key: each if type(each) in _SCALARS else _copy(each) for key, each in value.items()}
    return decode(encode(value))


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def _on_a_fresh_stack(write: Callable[[Any], bytes], value: Any) -> bytes:
    """Nesting counts against the stack, so what could just be read may be too deep to write from further down."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(write, value).result()


def canonical(value: Any) -> bytes:
    """The same bytes for equal values, whatever the order of their keys."""
    try:
        return _sorted_encode(value)
    except RecursionError:
        return _on_a_fresh_stack(_sorted_encode, value)


def _sorted_encode(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=lambda number: {"": str(number)}).encode()
