"""Recognizing a message that is nearly all text, as one with an image or a file is. It can be read more quickly."""

_MOST_STRUCTURE = 4000  # Bytes outside the strings.
_MOST_STRINGS = 100


def structure_around_text(data: bytes) -> bytes | None:
    """The bytes outside a message's strings. None if there are many of those or many strings, or a quote is escaped."""
    structure = b""
    position = 0
    for _ in range(_MOST_STRINGS):
        opening = data.find(b'"', position)
        end = len(data) if opening < 0 else opening
        if len(structure) + end - position > _MOST_STRUCTURE:
            return None
        structure += data[position:end]
        if opening < 0:
            return structure
        closing = data.find(b'"', opening + 1)
        if closing < 0 or data[closing - 1] == ord("\\"):
            return None
        position = closing + 1
    return None
