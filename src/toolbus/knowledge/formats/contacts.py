"""vCard 2.1, 3.0 and 4.0: a section for each contact."""

import quopri
import re
from collections.abc import Iterator

from toolbus.knowledge.formats.content_lines import PROPERTY, parameter, unescape, unfold
from toolbus.knowledge.formats.decoding import decode, decode_declared, doubts, doubts_declared, plain_bytes
from toolbus.knowledge.formats.sections import Gap, Section, Unreadable

_LABELS = {
    "FN": "Name",
    "N": "Family and given name",
    "TEL": "Phone",
    "ADR": "Address",
    "LABEL": "Address",
    "ORG": "Organization",
    "BDAY": "Birthday",
    "X-ABLABEL": "Label",
}
_NOT_TEXT = ("VERSION", "PRODID", "REV", "UID", "PHOTO", "LOGO", "SOUND", "KEY", "X-ABUID", "X-MS-CARDPICTURE")
_TYPE = re.compile(r"\b(?:home|work|cell|fax|pager)\b")
# In quoted-printable, a line that ends in = continues on the next.
_CONTINUED = re.compile(rb"(?im)^[^:\n]{0,200}QUOTED-PRINTABLE[^:\n]{0,200}:(?:.*=\n(?!END:VCARD))+")


def cards(data: bytes) -> Iterator[Section | Gap]:
    data = unfold(_CONTINUED.sub(lambda lines: lines[0].replace(b"=\n", b""), plain_bytes(data)))
    text = decode(data)
    if "BEGIN:VCARD" not in text.upper():
        raise Unreadable("It is not a list of contacts: it has no BEGIN:VCARD line.")
    names: dict[str, str] = {}
    lines: list[str] = []
    uncertain = list(doubts(data))
    for found in PROPERTY.finditer(f"{text}\nEND:VCARD"):
        name = found[1].upper()
        if name in ("BEGIN", "END"):
            if lines:
                yield Section(names.get("FN") or names.get("N", ""), "\n".join([*lines, "\n"]))
            names = {}
            lines = []
        elif name not in _NOT_TEXT and (value := _value(name, found[2], found[3], uncertain)):
            names[name] = value
            label = _LABELS.get(name) or name.removeprefix("X-").title()
            types = ", ".join(_TYPE.findall(found[2].lower()))
            lines.append(f"{label} ({types}): {value}" if types else f"{label}: {value}")
    yield from dict.fromkeys(uncertain)


def _value(name: str, parameters: str, value: str, uncertain: list[Gap]) -> str:
    """Doubts about the value's encoding are added to `uncertain`."""
    if "QUOTED-PRINTABLE" in parameters.upper():
        data = quopri.decodestring(value.encode())
        charset = parameter(parameters, "CHARSET")
        value = decode_declared(data, charset)
        uncertain += doubts_declared(data, charset)
    if name in ("BDAY", "ANNIVERSARY"):
        return re.sub(r"^(\d{4})(\d\d)(\d\d)", r"\1-\2-\3", value.strip())
    parts = re.split(r"(?<!\\);", value) if name in ("N", "ADR", "ORG") else [value]
    return ", ".join(unescape(part).strip() for part in parts if part.strip()).replace("\r\n", "\n")
