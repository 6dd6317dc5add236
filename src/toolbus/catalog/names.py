"""The names that callers see. Each follows from its id alone, so it is the same after a restart and on every node."""

import hashlib
import re

_VALID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Such a server's name ends at the first "__", so no two of them can make the same wire name.
_PLAIN_SERVER = re.compile(r"(?!.*__)[A-Za-z0-9_-]{0,39}[A-Za-z0-9-]")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def wire_prefix(server: str) -> str:
    if _PLAIN_SERVER.fullmatch(server):
        return f"{server}__"
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', server)[:20].strip('-') or 's'}-{_digest(server)}__"


def wire_name(prefix: str, name: str) -> str:
    if _VALID.fullmatch(whole := prefix + name):
        return whole
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', whole)[:55]}_{_digest(name)}"


def uri_prefix(server: str) -> str:
    """What goes before a URI that two servers claim. It leaves a valid scheme, as in `notes+file:///a`."""
    if re.fullmatch(r"[a-z][a-z0-9-]*", server):
        return f"{server}+"
    return f"s{re.sub(r'[^a-z0-9]+', '', server.lower())}.{_digest(server)}+"
