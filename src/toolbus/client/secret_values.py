"""Finds the secrets among the variables, arguments, headers and addresses that a server is given."""

import base64
import os
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

# Keys with a well-known prefix, each as the prefix and the rest. A prefix has a fixed length and starts with a letter.
_KEYS = (
    ("A[KS]IA", r"[A-Z0-9]{16}(?![A-Za-z0-9])"),  # AWS
    ("LTAI", r"[A-Za-z0-9]{12,30}"),  # Alibaba Cloud
    ("AKID", r"[A-Za-z0-9]{32}"),  # Tencent Cloud
    ("gh[pousr]_", r"[A-Za-z0-9]{36,}"),
    ("github_pat_", r"\w{22,}"),
    ("glpat-", r"[\w-]{20,}"),
    ("sk-", r"(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{32,}"),  # Model providers
    ("sk_", r"(?:live|test)_[A-Za-z0-9]{16,}"),  # Stripe
    ("rk_", r"(?:live|test)_[A-Za-z0-9]{16,}"),
    ("xox[abeprs]-", r"[A-Za-z0-9-]{10,}"),  # Slack
    ("AIza", r"[\w-]{35}"),  # Google
    ("hf_", r"[A-Za-z0-9]{34,}"),
    ("npm_", r"[A-Za-z0-9]{34,}"),
    ("pypi-AgE", r"[\w-]{50,}"),
    ("eyJ", r"(?<![_-]eyJ)[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{16,}"),  # A JWT
)
# These end in a letter or a digit, but are no part of the word that follows them.
_ESCAPES = (
    *(r"\\[bfnrtv0]", r"\\x[0-9A-Fa-f]{2}", r"\\[0-3][0-7]{2}", r"\\u[0-9A-Fa-f]{4}", r"\\U[0-9A-Fa-f]{8}"),  # In code.
    r"[%=][0-9A-Fa-f]{2}",  # In an address, or in a mail.
    *(r"\[[mK]", r"[\[;]\d[mK]", r"[\[;]\d\dm", r"[\[;]\d\d\dm"),  # A terminal's colours.
)


def after_escape(prefix: str = "") -> str:
    """Return lookbehinds that match after an escape which is followed by `prefix`."""
    return "|".join(f"(?<={escape}{prefix})" for escape in _ESCAPES)


# The boundary is ASCII, because Chinese text has no spaces between words. It is checked after the prefix, because a
# search is many times faster for a pattern that starts with a letter.
KEY_FORMATS = re.compile(
    "|".join(rf"{prefix}(?:(?<![A-Za-z0-9]{prefix})|{after_escape(prefix)})(?:{rest})" for prefix, rest in _KEYS),
    re.ASCII,
)
# `redact` searches only where a key could be, so these two must hold for every format above.
KEY_ALPHABET = string.ascii_letters + string.digits + "_.-"
SHORTEST_KEY = 15
PASSWORD_IN_ADDRESS = re.compile(r"(://[^/:@\s]{0,200}+:)([^/@\s]{1,500}+)(?=@)")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r".*(token|secret|password|passwd|passphrase)s?|(api|access|secret|private)?keys?"
    r"|pass|pwd|pat|auth|authorization|bearer|credentials?|cookies?|webhook|sig|signature"
)
# A name that ends in one of these is about a secret, and is not the secret itself.
_ABOUT_A_SECRET = re.compile(
    r"file|path|dir|folder|mode|type|method|provider|name|user|username|email|id|prefix|host|domain|scopes?|region"
    r"|limit|ttl|timeout|enabled"
)
_SWITCHES = frozenset({"", "true", "false", "yes", "no", "on", "off", "none", "null", "auto", "0", "1"})
_SCHEME = re.compile(r"(bearer|basic|token|bot|apikey) +(\S+)", re.IGNORECASE)
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)[/\\].*|/.*\.[a-z]{2,6}|/([a-z._-]+/)+[\w.-]*|[\w./-]+\.(json|pem|key|ya?ml)")
# `name=value` in a query, a cookie or a connection string, `"name": "value"` in JSON, and `Name: value` as a header.
_INNER_PAIRS = (
    re.compile(r"(?<![\w-])([\w-]+)=([^&;\s]+)"),
    re.compile(r'"([\w-]+)"\s*:\s*"([^"]+)"'),
    re.compile(r"^([\w-]+):(?!//) *(.+)"),
)


class Secret(NamedTuple):
    name: str  # Empty for the password in an address.
    value: str
    is_certain: bool = False  # A user stored it as a secret, so it is hidden even if it looks like a word.


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if words in ([], ["pwd"]) or _ABOUT_A_SECRET.fullmatch(words[-1]):
        return False
    return any(_SECRET_WORD.fullmatch(word) for word in words)


def find_secrets(named: Mapping[str, str], words: Sequence[str] = ()) -> list[Secret]:
    """`named` holds variables or headers. `words` holds arguments or addresses."""
    flags = [(flag, value) for flag, value in pairwise(words) if flag.startswith("-") and "=" not in flag]
    pairs = [*named.items(), *(pair for pair in flags if not pair[1].startswith("-")), *(("", word) for word in words)]
    return list(dict.fromkeys(_secrets_in(pairs)))


def _secrets_in(pairs: Iterable[tuple[str, str]]) -> Iterator[Secret]:
    for name, value in pairs:
        yield from _whole_value(name, value.strip())
        yield from (Secret(name, key) for key in KEY_FORMATS.findall(value))
        for _, password in PASSWORD_IN_ADDRESS.findall(value):
            yield Secret("", password)
            yield Secret("", unquote(password))
        for pattern in _INNER_PAIRS:
            for inner_name, inner_value in pattern.findall(value):
                yield from _whole_value(inner_name, inner_value)


def _whole_value(name: str, value: str) -> Iterator[Secret]:
    if not is_secret_name(name) or value.lower() in _SWITCHES or "${" in value:
        return
    is_path = _PATH.fullmatch(value) or (os.path.isabs(value) and os.path.exists(value))
    is_address = "://" in value and "webhook" not in name.lower()  # A webhook's whole address is its secret.
    if is_path or is_address:
        return
    scheme = _SCHEME.fullmatch(value)
    yield Secret(name, scheme[2] if scheme else value)
    if scheme and scheme[1].lower() == "basic":
        with suppress(ValueError):
            yield Secret("", base64.b64decode(scheme[2]).decode().partition(":")[2])
