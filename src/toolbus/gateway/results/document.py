"""A stored result as JSON text. Only the parts that a page needs are parsed, so a page of a large result is cheap."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import msgspec
from msgspec import Raw

from toolbus.protocol.errors import ToolError, did_you_mean
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.protocol.results import Result
from toolbus.protocol.unparsed import starts_object_or_array

Parts = list[Raw] | dict[str, Raw]
_split = msgspec.json.Decoder(Parts).decode


def is_paged(block: JsonObject) -> bool:
    """Whether a model reads a content block as text. Images, audio and files cannot be cut into pages."""
    return block.get("type") == "resource_link" or isinstance(block.get("resource", block).get("text"), str)


def _text_of(block: JsonObject) -> str:
    if block.get("type") == "resource_link":
        return encode(block).decode()
    return str(block.get("resource", block)["text"])


@dataclass(frozen=True)
class Document:
    data: bytes  # JSON: the structured content, or else the text if that is JSON, or else the text as a string.
    text: bytes | None = None  # JSON: the text as a string, if `data` is structured content that differs from it.

    @property
    def size(self) -> int:
        return len(self.data) + len(self.text or b"")

    @classmethod
    def of_result(cls, result: JsonObject, limit: int) -> Self | None:
        """Return None if the text and the structured content each fit the limit. A model gets only one of them."""
        text = "\n".join(_text_of(block) for block in Result(result).content if is_paged(block))
        utf8 = text.encode(errors="replace")
        structured = b"" if result.get("structuredContent") is None else encode(result["structuredContent"])
        if max(len(utf8), len(structured)) <= limit:
            return None
        compact = _compact_json(utf8)
        if not structured or _only_wraps(result["structuredContent"], text):
            return cls(compact or encode(text))
        return cls(structured, encode(text) if text and compact != structured else None)


def _only_wraps(structured: Any, text: str) -> bool:
    """A tool that returns a string, such as a JSON file, often repeats it as `{"result": text}`."""
    return isinstance(structured, dict) and list(structured.values()) == [text]


def _compact_json(text: bytes) -> bytes | None:
    """Return a JSON array or object without its white space, or None for any other text."""
    with suppress(ValueError, RecursionError):
        if starts_object_or_array(text):
            return msgspec.json.format(text, indent=-1)
    return None


def parts_of(value: Raw) -> Parts | None:
    """Return an array's items or an object's members, not yet parsed. Return None for any other value."""
    return _split(value) if memoryview(value)[0] in b"[{" else None


def parsed(value: Raw) -> Any:
    return decode(bytes(value))


def child_path(path: str, key: str | int) -> str:
    """Paths are JSON Pointers (RFC 6901)."""
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"


def value_at(root: Raw, path: str) -> Raw:
    value = root
    for step in path.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        parts = parts_of(value)
        if isinstance(parts, dict) and key in parts:
            value = parts[key]
        elif isinstance(parts, list) and key.isdecimal() and int(key) < len(parts):
            value = parts[int(key)]
        else:
            hint = did_you_mean(key, islice(parts, 1000)) if isinstance(parts, dict) else ""
            raise ToolError(f"The result has no {key!r} in the path {path!r}. A path looks like /rows/0/name.{hint}")
    return value
