"""Turns bytes into text, whichever encoding and line ends they were saved with."""

import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import islice

import chardet

from toolbus.knowledge.formats.sections import Gap, Unreadable

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_USUAL = (*_UNICODE, "gb18030", "cp1252")
_EAST_ASIAN = ("big5", "cp932", "cp949", "euc-jp", "iso-2022-jp")
_LATIN = ("cp1250", "cp1254", "cp1257", "iso-8859-2", "cp850", "mac-roman")
# These have whole words beyond ASCII. In a text with no such word, the Italian "è" would be taken for a Russian word.
_ALPHABETS = ("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874")
_WHOLE_WORD = re.compile(rb"[\x80-\xff]{3}")
_USUAL_BONUS = 0.04  # Added to the score of a usual encoding, because a few characters fit almost any.
_WEIGHTS = {"mac-roman": 0.5}  # It is rare, and chardet takes the apostrophe of Windows for its letter "í".
_PAGE_CHARSET = re.compile(rb"""(?is)\s*<.{0,2000}?\b(?:charset|encoding)=["']?([\w-]+)""")
_MAX_WORDS = 20_000
_WORD_BEYOND_ASCII = re.compile(rb"[ A-Za-z]{0,6}+(?:[\x80-\xff]++[\s -~]{0,6}+)++")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")  # In a terminal's saved output, it would join the next word.
_JIS_ESCAPE = b"\x1b$B"  # ISO-2022-JP has no byte beyond ASCII.
# Text that declares the first of each pair is commonly written in the second, which contains it.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "iso-8859-1": "cp1252", "shift_jis": "cp932", "euc-kr": "cp949"}


def decode(data: bytes) -> str:
    """Use the likeliest encoding. A byte that is not valid in it becomes U+FFFD."""
    data = _COLOUR.sub(b"", data)
    encoding, _ = _encoding_of(data)
    return data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")


def doubts(data: bytes) -> Iterator[Gap]:
    """Say so if `decode` may give a wrong character. Any guess may be wrong, however well it fits."""
    if data.isascii():
        return
    data = _COLOUR.sub(b"", data)
    encoding, is_guess = _encoding_of(data)
    if is_guess:
        yield Gap(f"Its encoding was guessed to be {encoding}, so letters may be wrong. Save the file as UTF-8.")
    elif data.decode(encoding, "replace") != data.decode(encoding, "ignore"):
        yield Gap(f"Some bytes are not valid in {encoding}, and are shown as \ufffd. Save the file as UTF-8.")


def _encoding_of(data: bytes) -> tuple[str, bool]:
    """Return the encoding, and whether it is a guess."""
    sample = _sample(data)
    candidates = _USUAL + _EAST_ASIAN + _LATIN + (_ALPHABETS if _WHOLE_WORD.search(sample) else ())
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, include_encodings=candidates, no_match_encoding="utf-8"
    )
    scores = {name: each["confidence"] * _WEIGHTS.get(name, 1) for each in guesses if (name := each["encoding"])}
    if not scores:
        raise Unreadable("It holds binary data, not text.")
    best = max(scores, key=lambda name: scores[name] + (_USUAL_BONUS if name in _USUAL else 0))
    if best in _UNICODE:
        return best, False
    if declared := _page_charset(data):
        return declared, False
    return best, True


def _page_charset(data: bytes) -> str | None:
    """Return the charset that an HTML or XML page declares, if the page can be read in it."""
    declared = _PAGE_CHARSET.match(data)
    charset = declared[1].decode().lower() if declared else None
    if charset and (_as_declared(data, charset) or "").lstrip().startswith("<"):
        return _SUPERSETS.get(charset, charset)
    return None


def _sample(data: bytes) -> bytes:
    """Keep each word beyond ASCII once. Among much ASCII, chardet takes a few Chinese names for accented letters."""
    if b"\0" in data or _JIS_ESCAPE in data or data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return data
    words = dict.fromkeys(word[0] for word in islice(_WORD_BEYOND_ASCII.finditer(data), _MAX_WORDS))
    return b" ".join(words)


def decode_declared(data: bytes, charset: str | None) -> str:
    """Decode a part of a mail or a contact, whose charset may be missing, unknown or wrong."""
    text = _as_declared(data, charset)
    return decode(data) if text is None else text


def doubts_declared(data: bytes, charset: str | None) -> Iterator[Gap]:
    if _as_declared(data, charset) is None:
        yield from doubts(data)


def _as_declared(data: bytes, charset: str | None) -> str | None:
    charset = (charset or "ascii").lower()
    try:
        return data.decode(_SUPERSETS.get(charset, charset))
    except (LookupError, ValueError):
        return None


def plain_bytes(data: bytes) -> bytes:
    """For formats that are parsed as bytes: one kind of line end, and neither UTF-16 nor a byte-order mark."""
    return re.sub(rb"\r\n?", b"\n", data) if json.detect_encoding(data) == "utf-8" else decode(data).encode()
