"""Mail: a section for each message, with its headers and text, then the sections of its attachments."""

import mimetypes
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from email import message_from_bytes
from email.headerregistry import HeaderRegistry, UnstructuredHeader
from email.message import EmailMessage
from email.policy import EmailPolicy
from email.utils import parsedate_to_datetime
from typing import Any

from toolbus.knowledge.formats import read
from toolbus.knowledge.formats.decoding import decode, decode_declared, doubts, doubts_declared, plain_bytes
from toolbus.knowledge.formats.html import visible_text
from toolbus.knowledge.formats.sections import Gap, Section, Unreadable

MAX_HEADER = 8000

_HEADERS = ("Subject", "From", "To", "Cc", "Date")
# The line that starts a message. It has a sender and a time, except that Thunderbird writes neither.
_SEPARATOR = re.compile(rb"^From (?:\S+ .{0,100}\d\d:\d\d.{0,100}\n|-? ?\n(?=[\w-]+:))", re.MULTILINE)
_NOT_ALL_ALIKE = re.compile(rb"(?i)charset|filename|\0")  # A part may have an encoding of its own.
_GB2312_WORD = re.compile(r"(?i)=\?(?:gb2312|gbk)\?")


class _Headers(HeaderRegistry):
    """Keeps address headers as text. Parsing a malformed address, or any very long header, is slow and can fail."""

    def __init__(self) -> None:
        super().__init__()
        self.registry.update({name.lower(): UnstructuredHeader for name in _HEADERS})

    def __call__(self, name: str, value: Any) -> Any:
        value = _GB2312_WORD.sub("=?gb18030?", value[:MAX_HEADER])
        if not value.isascii():  # Raw bytes in a header have no declared charset.
            value = decode(value.encode(errors="surrogateescape"))
        return super().__call__(name, value)


_POLICY = EmailPolicy(header_factory=_Headers())


def mailbox(data: bytes) -> Iterator[Section | Gap]:
    before, *messages = _SEPARATOR.split(plain_bytes(data))
    if before.strip():
        raise Unreadable("It is not a mailbox: it does not start with a `From ` line. Name a single message .eml.")
    for each in messages:
        try:
            yield from message(re.sub(rb"(?m)^>(>*From )", rb"\1", each))
        except Exception:  # Anyone can send mail, so one malformed message must not stop the others from being indexed.
            yield Section("", each.decode(errors="replace"))


def message(data: bytes) -> Iterator[Section | Gap]:
    data = plain_bytes(data).lstrip()
    uncertain: list[Gap] = []
    if not data.isascii() and not _NOT_ALL_ALIKE.search(data):
        uncertain += doubts(data)
        data = decode(data).encode()  # A short subject is decoded more surely together with the text.
    mail = message_from_bytes(data, EmailMessage, policy=_POLICY)
    headers = {name: str(value).strip() for name in _HEADERS if (value := mail[name])}
    with suppress(KeyError, ValueError, OverflowError):
        headers["Date"] = parsedate_to_datetime(headers["Date"]).isoformat(" ")
    parts = list(_parts(mail))
    names = [name for part in parts if (name := part.get_filename())]
    if names:
        headers["Attachments"] = ", ".join(names)
    heading = "\n".join(f"{name}: {value}" for name, value in headers.items())
    blocks = [heading, *(_text(part) for part in parts if _is_body(part))]
    subject = headers.get("Subject", "")
    yield Section(subject, "".join(f"{block}\n\n" for block in blocks if block))
    for part in parts:
        is_decoration = part.get_content_maintype() == "image" and not part.is_attachment() and part["Content-ID"]
        if _is_body(part):
            uncertain += doubts_declared(part.get_payload(decode=True), part.get_content_charset())
        elif not is_decoration:
            yield from _attachment(part, subject)
    for _, value in (header for part in (mail, *parts) for header in part.raw_items()):
        uncertain += doubts(value.encode(errors="surrogateescape"))
    for doubt in dict.fromkeys(uncertain):
        yield Gap(f"The message {subject!r}: {doubt.reason}")


def _parts(part: Any) -> Iterator[Any]:
    """Yield the parts of one message. Of several forms of the same text, only the first that has any is given."""
    if part.get_content_maintype() != "multipart" or not part.is_multipart():
        yield part
        return
    has_text = False
    for child in part.iter_parts():
        leaves = list(_parts(child))
        yield from (leaf for leaf in leaves if not (has_text and _is_body(leaf)))
        if part.get_content_subtype() == "alternative":
            has_text = has_text or any(_text(leaf) for leaf in leaves if _is_body(leaf))


def _is_body(part: Any) -> bool:
    is_text = part.get_content_type() in ("text/plain", "text/html") or part.get_content_maintype() == "multipart"
    return is_text and not part.get_filename()


def _text(part: Any) -> str:
    text = decode_declared(part.get_payload(decode=True), part.get_content_charset())
    return visible_text(text) if part.get_content_subtype() == "html" else "\n".join(text.splitlines()).strip()


def _attachment(part: Any, subject: str) -> Iterator[Section | Gap]:
    ending = ".eml" if part.is_multipart() else mimetypes.guess_extension(part.get_content_type())
    ending = {"text/calendar": ".ics", "application/octet-stream": ""}.get(part.get_content_type(), ending)
    name = part.get_filename() or f"unnamed{ending or ''}"
    for item in read("message.eml" if part.is_multipart() else name, _content(part)):
        if isinstance(item, Gap):
            yield Gap(f"The attachment {name} of {subject!r}: {item.reason}")
        else:
            title = " > ".join(filter(None, (subject, name, item.title)))
            location = ", ".join(filter(None, (f"attachment {name}", item.location)))
            yield item._replace(title=title, line=None, location=location)


def _content(part: Any) -> bytes:
    if part.is_multipart():  # A forwarded message, which the parser has already taken apart.
        unchanged = _POLICY.clone(refold_source="none")
        data = b"\n".join(each.as_bytes(policy=unchanged) for each in part.get_payload())
        is_base64 = str(part["Content-Transfer-Encoding"]).lower() == "base64"  # It is forbidden, but common.
        return b64decode(data) if is_base64 else data
    content: bytes = part.get_payload(decode=True)
    charset = part.get_content_charset()
    if charset and part.get_content_maintype() == "text":
        with suppress(LookupError, ValueError):
            return content.decode(charset).encode()
    return content
