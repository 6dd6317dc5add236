"""Mail: a section for each message, with its headers, its text and the names of its attachments."""

import re
from collections.abc import Iterator
from contextlib import suppress
from email import message_from_bytes
from email.headerregistry import HeaderRegistry, UnstructuredHeader
from email.message import EmailMessage
from email.policy import EmailPolicy
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from typing import Any

from toolbus.knowledge.formats.prose import Section, plain_bytes

_HEADERS = ("Subject", "From", "To", "Cc", "Date")
_SEPARATOR = re.compile(rb"^From \S+ .*\d\d:\d\d.*\n", re.MULTILINE)
# Mail that declares the first of each pair is commonly written in the second, which contains it.
_WIDER = {"gb2312": "gb18030", "gbk": "gb18030", "us-ascii": "utf-8", "iso-8859-1": "cp1252"}

_as_text = HeaderRegistry()  # We only show addresses, and parsing malformed ones is slow and can fail.
for _name in _HEADERS:
    _as_text.map_to_type(_name, UnstructuredHeader)  # type: ignore[arg-type]
_POLICY = EmailPolicy(header_factory=_as_text)


def mailbox(data: bytes) -> Iterator[Section]:
    for each in _SEPARATOR.split(plain_bytes(data)):
        if each.strip():
            yield from message(re.sub(rb"(?m)^>(>*From )", rb"\1", each))


def message(data: bytes) -> list[Section]:
    mail = message_from_bytes(plain_bytes(data).lstrip(), EmailMessage, policy=_POLICY)
    headers = {name: str(value).strip() for name in _HEADERS if (value := mail[name])}
    with suppress(KeyError, ValueError, OverflowError):
        headers["Date"] = parsedate_to_datetime(headers["Date"]).isoformat(" ")
    if attached := [name for part in mail.walk() if (name := part.get_filename())]:
        headers["Attachments"] = ", ".join(attached)
    # A message that was forwarded as an attachment is part of what this one says.
    letters = [mail, *(part.get_payload(0) for part in mail.walk() if part.get_content_type() == "message/rfc822")]
    blocks = ["\n".join(f"{name}: {value}" for name, value in headers.items()), *map(_body, letters)]
    return [Section(headers.get("Subject", ""), "".join(f"{block}\n\n" for block in blocks if block))]


def _body(mail: Any) -> str:
    texts = (_text(part) for kind in ("plain", "html") if (part := mail.get_body([kind])) is not None)
    return next(filter(None, texts), "")


def _text(part: Any) -> str:
    data, charset = part.get_payload(decode=True), part.get_content_charset("utf-8")
    try:
        text: str = data.decode(_WIDER.get(charset, charset), "replace")
    except LookupError:  # Such as "unknown-8bit".
        text = data.decode(errors="replace")
    if part.get_content_subtype() == "html":
        (page := _Page()).feed(text)
        page.close()
        text = "\n".join(filter(None, map(str.strip, "".join(page.pieces).split("\n"))))
    return "\n".join(text.splitlines()).strip()


class _Page(HTMLParser):
    """Gathers the text that a reader of some HTML would see."""

    _BLOCKS = re.compile("p|div|br|li|t[rdh]|h[1-6]|blockquote")

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._unseen = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.handle_endtag(tag)
        self._unseen = tag in ("script", "style", "title")

    def handle_endtag(self, tag: str) -> None:
        self._unseen = False
        if self._BLOCKS.fullmatch(tag):
            self.pieces.append("\n")

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self.pieces.append(re.sub(r"\s+", " ", data))
