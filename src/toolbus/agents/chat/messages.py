"""What a message has besides its request: its conversation, and the files that are attached to it."""

import base64
import mimetypes
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import JsonObject
from toolbus.text.settings_loader import read_text

MESSAGE = "toolbus/message"  # In a call's `_meta`: its conversation and its attachments.
MAX_ATTACHMENTS = 20
MAX_ATTACHED = 20 * 2**20  # Bytes in one message.
MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_KINDS = "Attach text, or a PDF, PNG, JPEG, GIF or WebP file."
_TOO_LARGE = f"A message may have up to {MAX_ATTACHMENTS} attachments, with {MAX_ATTACHED >> 20} MB in all."


@dataclass(frozen=True)
class Attachment:
    """Either `text`, or `data` in base64 with its `media_type`."""

    name: str
    text: str | None = None
    data: str | None = None
    media_type: str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.name) <= 255:
            raise ValueError("an attachment's name must have 1 to 255 characters.")
        if (self.text is None) == (self.data is None):
            raise ValueError("an attachment needs either `text`, or `data` in base64 with its `media_type`.")
        if self.data is not None and self.media_type not in MEDIA_TYPES:
            raise ValueError(f"a model cannot read {self.name}. {_KINDS}")

    @property
    def size(self) -> int:
        return len(self.text or "") + len(self.data or "") * 3 // 4

    @property
    def block(self) -> JsonObject:
        """As MCP content."""
        content = {"text": self.text} if self.data is None else {"blob": self.data, "mimeType": self.media_type}
        return {"type": "resource", "resource": {"uri": self.name, **content}}


@dataclass(frozen=True)
class Message:
    conversation: str | None = None  # The id of any of its runs.
    attachments: tuple[Attachment, ...] = ()
    chat: bool = False  # Whether it is listed as a conversation from the start, and its answer is streamed.

    def __post_init__(self) -> None:
        if len(self.attachments) > MAX_ATTACHMENTS or sum(each.size for each in self.attachments) > MAX_ATTACHED:
            raise UsageError(_TOO_LARGE)


def read_attachment(file: str | PathLike[str]) -> Attachment:
    path = Path(file).expanduser()
    if not path.is_file():
        raise UsageError(f"Cannot attach {path}: there is no such file. Check the path.")
    if path.stat().st_size > MAX_ATTACHED:
        raise UsageError(f"Cannot attach {path}. {_TOO_LARGE}")
    media_type = "image/webp" if path.suffix.lower() == ".webp" else mimetypes.guess_type(path)[0]
    try:
        if media_type in MEDIA_TYPES:
            return Attachment(path.name, data=base64.b64encode(path.read_bytes()).decode(), media_type=media_type)
        text = read_text(path)
    except (OSError, UsageError) as error:
        raise UsageError(f"{error} {_KINDS}") from None
    if "\0" in text:
        raise UsageError(f"A model cannot read {path}. {_KINDS}")
    return Attachment(path.name, text.replace("\r\n", "\n"))
