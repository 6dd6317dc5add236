"""Replaces secrets in everything that a server sends: results, errors, notifications and input requests."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from urllib.parse import quote, quote_plus

from toolbus.client.secret_values import Secret
from toolbus.protocol.endpoint import BackChannel, Handler, Request, RequestContext
from toolbus.protocol.errors import INTERNAL, REFUSAL, McpError, ToolError
from toolbus.protocol.json import JsonObject, encode

HIDDEN = "[hidden]"
_SHORTEST_BASE64 = 8  # A shorter piece of base64 could appear by chance.
_SHORTEST_KEY_LINE = 40


class Masker(ABC):
    """A subclass says what to hide in a text. This class applies that to JSON values and to whole calls."""

    @abstractmethod
    def text(self, text: str) -> str: ...

    def binary(self, data: bytes) -> bytes:
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def value(self, value: Any) -> Any:
        """Return a masked copy of a JSON value."""
        try:
            return self._walk(value)
        except RecursionError:
            message = "The server's message is withheld, because it is nested too deeply to check for secrets."
            raise McpError(INTERNAL, message, {REFUSAL: True}) from None

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self._walk(each) for each in value]
        if not isinstance(value, dict):
            return value
        masked: JsonObject = {}
        for key, each in value.items():
            masked_key = self._walk(key)
            while masked_key in masked:  # Two masked keys must not become one.
                masked_key = f"{masked_key} {len(masked)}"
            masked[masked_key] = self._member(value, key, each)
        return masked

    def _member(self, parent: JsonObject, key: str, value: Any) -> Any:
        is_base64 = (key == "blob" and "uri" in parent) or (key == "data" and "mimeType" in parent)
        if not (is_base64 and isinstance(value, str)):
            return self._walk(value)
        try:
            data = base64.b64decode(value, validate=True)
        except ValueError:
            return self.text(value)
        return base64.b64encode(self.binary(data)).decode()

    def error(self, error: Exception) -> None:
        """Mask an error in place, so that it keeps its class."""
        if isinstance(error, McpError):
            error.message = self.text(error.message)
            error.data = self.value(error.data)
        error.args = (self.text(str(error)),)

    async def call(self, handler: Handler, request: Request, ctx: RequestContext) -> JsonObject:
        """Run a handler, and mask all that it sends to the caller."""
        request.is_relayed = False
        inner = replace(ctx, channel=_MaskedChannel(ctx.channel, self))
        try:
            result = await handler(request, inner)
        except (McpError, ToolError) as error:
            self.error(error)
            raise
        finally:
            ctx.progressed = inner.progressed
        return await self.result(result)

    async def result(self, result: JsonObject) -> JsonObject:
        masked: JsonObject = self.value(result)
        return masked


class _MaskedChannel(BackChannel):
    def __init__(self, channel: BackChannel, masker: Masker) -> None:
        self._channel = channel
        self._masker = masker

    def notify(self, method: str, params: JsonObject) -> None:
        try:
            masked = self._masker.value(params)
        except McpError as error:
            masked = {"level": "warning", "data": error.message}
            method = "notifications/message"
        if "progressToken" in params:  # This is the caller's own value.
            masked = masked | {"progressToken": params["progressToken"]}
        self._channel.notify(method, masked)

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        return await self._channel.ask({key: self._masker.value(each) for key, each in questions.items()})


class SecretMasker(Masker):
    """Hides known values, also when they are JSON-escaped, URL-encoded or in base64.

    A password such as `postgres` is also an ordinary word. It is hidden only after its name, or in an address.
    """

    def __init__(self, secrets: Iterable[Secret]) -> None:
        spellings: set[str] = set()
        self._words: dict[Secret, re.Pattern[str]] = {}
        for secret in secrets:
            if not _is_ordinary(secret):
                spellings |= _spellings(secret.value)
            elif secret.value:
                self._words[secret] = _after_its_name(secret)
        self._spellings = sorted(spellings, key=len, reverse=True)  # One secret may contain another.
        searched = [*self._spellings, *(secret.value for secret in self._words)]
        self._in_json = [encode(each)[1:-1] for each in searched]

    @property
    def is_empty(self) -> bool:
        return not self._in_json

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, HIDDEN)
        for secret, pattern in self._words.items():
            if secret.value in text:
                text = pattern.sub(rf"\1{HIDDEN}", text)
        return text

    def value(self, value: Any) -> Any:
        # Almost no message has a secret in it, and searching its JSON is much quicker than copying it.
        data = encode(value)
        return super().value(value) if any(each in data for each in self._in_json) else value

    def _member(self, parent: JsonObject, key: str, value: Any) -> Any:
        if isinstance(value, str) and Secret(key, value) in self._words:
            return HIDDEN
        return super()._member(parent, key, value)


def _is_ordinary(secret: Secret) -> bool:
    """Whether the value could well appear in a text that has nothing to do with the secret."""
    if secret.is_certain:
        return len(secret.value) < 4
    return len(secret.value) < 6 or bool(re.fullmatch(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[0-9]{1,9}", secret.value))


def _after_its_name(secret: Secret) -> re.Pattern[str]:
    value = re.escape(secret.value)
    if not secret.name:
        return re.compile(rf"(:){value}(?=@)")
    before = rf"""{re.escape(secret.name)}[\\"':=, ]{{1,10}}(?:Bearer )?"""
    return re.compile(rf"({before}){value}(?![A-Za-z0-9])", re.IGNORECASE)


def _spellings(value: str) -> set[str]:
    data = value.encode(errors="surrogateescape")
    escaped = {json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
    escaped |= {json.dumps(each)[1:-1] for each in escaped}  # JSON inside JSON.
    escaped |= {each.replace("/", "\\/") for each in escaped}  # As PHP writes it.
    escaped |= {re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", each) for each in escaped}  # As Go does.
    quoted = {quote(data), quote(data, safe=""), quote(data, safe="!*'()"), quote_plus(data)}
    quoted |= {re.sub("%..", lambda found: found[0].lower(), each) for each in quoted}
    lines = {line for line in value.splitlines() if len(line) >= _SHORTEST_KEY_LINE}
    return {value} | escaped | quoted | lines | _base64_spellings(data)


def _base64_spellings(data: bytes) -> set[str]:
    """Inside longer data, a value can start at three offsets. Only the characters that it alone decides are kept."""
    found = set()
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + data).decode()
        start = (offset * 8 + 5) // 6
        end = (offset + len(data)) * 8 // 6
        found.add(encoded[start:end])
    found |= {each.replace("+", "-").replace("/", "_") for each in found}
    return {each for each in found if len(each) >= _SHORTEST_BASE64}
