"""`redact:` hides well-known key formats and personal data in what servers send."""

import asyncio
import re
import string
from collections.abc import Callable, Iterable

from toolbus.client.masking import HIDDEN, Masker
from toolbus.client.secret_values import KEY_ALPHABET, KEY_FORMATS, PASSWORD_IN_ADDRESS, SHORTEST_KEY, after_escape
from toolbus.protocol.json import JsonObject, packed_length

_LARGEST_ON_THE_LOOP = 2**16  # Bytes of a result.
_LEAST_STRETCH = 256  # Characters. In a text with very many candidates, a search for each would be slower.
_LOOKAHEAD = 2  # Characters after a match that a pattern may look at.
# Every boundary is ASCII, because Chinese text has no spaces between words.
_START = rf"(?:(?<![A-Za-z0-9])|{after_escape()})"
_END = r"(?![A-Za-z0-9])"
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(?:[A-Za-z0-9+/=\s\\:,.]|-(?!-))*+(-----END [A-Z ]{1,40}-----)?"
)
_EMAIL = re.compile(
    rf"(?:(?<![\w.%+\\-])|{after_escape()})[\w.%+-]{{1,64}}+@(?:[A-Za-z0-9-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}",
    re.ASCII,
)
_CARD = re.compile(
    rf"{_START}(?<![0-9][.-])(?:[3-6]\d{{14,15}}|2[2-7]\d{{14}}|62\d{{15,17}}"
    rf"|[2-6]\d{{3}}([ -])(?:\d{{4}}\1\d{{4}}\1\d{{4}}|\d{{6}}\1\d{{5}})|62\d\d(?: \d{{4}}){{3}} \d{{3}}){_END}(?!-\w)",
    re.ASCII,
)
_IBAN = re.compile(rf"{_START}[A-Z]{{2}}\d\d(?:[A-Z0-9]{{11,30}}|(?: [A-Z0-9]{{4}}){{2,7}}(?: \d{{1,3}})?){_END}", re.A)
_CHINESE_ID = re.compile(rf"{_START}[1-8]\d{{5}}(?:19|20)\d\d[01]\d[0-3]\d{{4}}[\dXx]{_END}", re.ASCII)


def _is_card(text: str) -> bool:
    """The Luhn checksum."""
    digits = [int(each) for each in reversed(text) if each.isdigit()]
    doubled = [sum(divmod(2 * digit, 10)) for digit in digits[1::2]]
    return (sum(digits[::2]) + sum(doubled)) % 10 == 0


def _is_iban(text: str) -> bool:
    compact = text.replace(" ", "")
    number = "".join(str(int(each, 36)) for each in compact[4:] + compact[:4])
    return int(number) % 97 == 1


def _is_chinese_id(text: str) -> bool:
    """The checksum of ISO 7064, MOD 11-2."""
    digits = [10 if each in "Xx" else int(each) for each in reversed(text)]
    return sum(digit * 2**position for position, digit in enumerate(digits)) % 11 == 1


class _Format:
    """A search for `pattern` is slow, so it covers only the stretches of a text that could hold a match.

    Those are found in the text's outline, which has `a` for each character of the `alphabet`, `@` for itself if it is
    in the alphabet, and a space for any other. Every match must have only characters of the alphabet, and `shape`
    in its outline. If there is a `hint`, every match must start with it.
    """

    def __init__(
        self,
        pattern: re.Pattern[str],
        alphabet: str,
        shape: bytes,
        *,
        hint: str = "",
        is_valid: Callable[[str], bool] = bool,
        least_stretch: int = _LEAST_STRETCH,
    ) -> None:
        self._pattern = pattern
        self._shape = shape
        self._hint = re.compile(hint) if hint else None
        self._is_valid = is_valid
        self._least_stretch = least_stretch
        self._table = bytearray(b" " * 256)
        for character in alphabet:
            self._table[ord(character)] = ord("@" if character == "@" else "a")

    def hide(self, text: str) -> str:
        if len(text) < len(self._shape):
            return text
        outline = text.encode("ascii", "replace").translate(self._table)  # It has one byte for each character.
        parts = []
        copied = 0
        end = 0
        while (inside := outline.find(self._shape, end)) >= 0:
            start = outline.rfind(b" ", end, inside) + 1
            end = outline.find(b" ", inside + self._least_stretch)
            if end < 0:
                end = len(text)
            for found in self._matches(text, start, end):
                if self._is_valid(found[0]):
                    parts.append(text[copied : found.start()])
                    copied = found.end()
        return HIDDEN.join([*parts, text[copied:]]) if parts else text

    def _matches(self, text: str, start: int, end: int) -> Iterable[re.Match[str]]:
        if self._hint:
            hint = self._hint.search(text, start, end)
            if hint is None:
                return ()
            start = hint.start()
        return self._pattern.finditer(text, start, end + _LOOKAHEAD)


_KEY = _Format(KEY_FORMATS, KEY_ALPHABET, b"a" * SHORTEST_KEY)


def _hide_keys(text: str) -> str:
    if "-----BEGIN " in text:
        text = _PRIVATE_KEY.sub(HIDDEN, text)
    if "://" in text:
        text = PASSWORD_IN_ADDRESS.sub(rf"\1{HIDDEN}", text)
    return _KEY.hide(text)


_RULES: dict[str, Callable[[str], str]] = {
    "secrets": _hide_keys,
    "email": _Format(_EMAIL, string.ascii_letters + string.digits + "_.%+-@", b"a@aaaa", least_stretch=0).hide,
    "iban": _Format(
        _IBAN,
        string.ascii_uppercase + string.digits + " ",
        b"a" * 14,
        hint="[A-Z][A-Z][0-9]{2}[A-Z0-9 ]{10}",
        is_valid=_is_iban,
    ).hide,
    "cn_id": _Format(_CHINESE_ID, string.digits + "Xx", b"a" * 18, hint="[1-8][0-9]{16}", is_valid=_is_chinese_id).hide,
    "card": _Format(_CARD, string.digits + " -", b"a" * 15, hint="[2-6][0-9]{3}[0-9 -]{11}", is_valid=_is_card).hide,
}


def _is_large(result: JsonObject) -> bool:
    try:
        return packed_length(result) > _LARGEST_ON_THE_LOOP
    except RecursionError:
        return True


class Redactor(Masker):
    def __init__(self, kinds: Iterable[str]) -> None:
        chosen = set(kinds)
        self._rules = [rule for kind, rule in _RULES.items() if kind in chosen]

    def text(self, text: str) -> str:
        for rule in self._rules:
            text = rule(text)
        return text

    async def result(self, result: JsonObject) -> JsonObject:
        """A large result is searched on a thread, so that other calls go on meanwhile."""
        masked: JsonObject = await asyncio.to_thread(self.value, result) if _is_large(result) else self.value(result)
        return masked

    def binary(self, data: bytes) -> bytes:
        """Only text is searched. A match by chance would damage an image."""
        try:
            return self.text(data.decode()).encode()
        except UnicodeDecodeError:
            return data
