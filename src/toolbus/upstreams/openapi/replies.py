"""An API's reply as a tool's result. It is never checked against the specification, which APIs often break."""

import base64
import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.client import responses

import msgspec

from toolbus.client.memory_limit import too_costly
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.protocol.results import MORE_PAGES, error_result, text_result
from toolbus.protocol.unparsed import starts_object_or_array

MAX_REPLY = 32 * 2**20
_MAX_ERROR_TEXT = 20_000
_TEXT_TYPES = re.compile(r"text/.*|.*[/+-](json|xml|yaml|ndjson|javascript)")
_ESCAPE = re.compile(rb"\\[u/]")  # A model reads these less well than the characters that they stand for.
_ERROR_HEADERS = re.compile(r"location|retry-after")
_RESULT_HEADERS = re.compile(r"(content-|operation-)?location|etag|allow|last-modified|content-type")
_PAGE_HEADERS = re.compile(r"link|x-total(-count|-pages)?|x-next-(page|cursor)")


@dataclass
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes  # Reading stops soon after a limit, so the body is not whole if it is longer than that.

    @property
    def status_line(self) -> str:
        return f"HTTP {self.status} {responses.get(self.status, '')}".rstrip()

    @property
    def _content_type(self) -> Message:
        message = Message()
        message["content-type"] = self.headers.get("content-type", "application/octet-stream")
        return message

    @property
    def _has_next_page(self) -> bool:
        is_linked = re.search(r'rel="?next', self.headers.get("link", ""))
        return bool(is_linked or self.headers.get("x-next-page") or self.headers.get("x-next-cursor"))

    def _header_lines(self, names: re.Pattern[str]) -> list[str]:
        return [f"{name}: {value}" for name, value in self.headers.items() if names.fullmatch(name.lower())]

    def _text(self, errors: str) -> str:
        try:
            return self.body.decode(self._content_type.get_content_charset("utf-8-sig"), errors)
        except LookupError:  # The API names a character set that does not exist.
            return self.body.decode(errors=errors)

    def _as_utf8(self, text: str) -> bytes:
        """`text` is the body's. Most bodies need not be encoded again."""
        is_utf8 = self._content_type.get_content_charset("utf-8") == "utf-8"
        return self.body.removeprefix(BOM_UTF8) if is_utf8 else text.encode()

    def as_error_text(self) -> str:
        text = self._text("replace").strip()
        if len(text) > _MAX_ERROR_TEXT:
            text = f"{text[:_MAX_ERROR_TEXT]}\n(The rest of its {len(text):,} characters is left out.)"
        return "\n".join([self.status_line, *self._header_lines(_ERROR_HEADERS), text]).rstrip()

    def as_result(self, uri: str, is_relayed: bool) -> JsonObject:
        """`uri` names the reply if it is a file. `is_relayed` is as in `Request`."""
        if len(self.body) > MAX_REPLY:
            problem = f"The request succeeded, but its reply is over {MAX_REPLY >> 20} MB and is not delivered"
            return error_result(f"{self.status_line}\n{problem}. Ask for less.")
        if not self.body or self.status >= 300:
            return text_result("\n".join([self.status_line, *self._header_lines(_RESULT_HEADERS)]))
        result = self._content(uri, is_relayed)
        if self._has_next_page:
            note = "\n".join(["There are more pages.", *self._header_lines(_PAGE_HEADERS)])
            result["content"].append({"type": "text", "text": note})
            result["_meta"] = {MORE_PAGES: True}
        return result

    def _content(self, uri: str, is_relayed: bool) -> JsonObject:
        media_type = self._content_type.get_content_type()
        kind = media_type.partition("/")[0]
        if kind in ("image", "audio") and not media_type.endswith("+xml"):
            return {"content": [{"type": kind, "data": base64.b64encode(self.body).decode(), "mimeType": media_type}]}
        with suppress(UnicodeDecodeError):
            text = self._text("strict")
            if _TEXT_TYPES.fullmatch(media_type) or "\0" not in text:
                is_json = media_type.endswith("json")
                result = _json_result(self._as_utf8(text), is_relayed) if is_json else None
                return result or text_result(text)
        file = {"uri": uri, "mimeType": media_type, "blob": base64.b64encode(self.body).decode()}
        return {"content": [{"type": "resource", "resource": file}]}


def _json_result(data: bytes, is_relayed: bool) -> JsonObject | None:
    """Return None unless the data is a JSON object or array."""
    if not starts_object_or_array(data) or too_costly(data):
        return None
    with suppress(ValueError, RecursionError):
        if is_relayed and not _ESCAPE.search(data):
            compact = msgspec.json.format(data, indent=-1)
            return text_result(compact.decode()) | {"structuredContent": msgspec.Raw(compact)}
        value = decode(data)
        return text_result(encode(value).decode()) | {"structuredContent": value}
    return None
