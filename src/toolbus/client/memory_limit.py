"""Refusing an upstream's message before it is parsed, if it is too large or would take too much memory."""

from toolbus.protocol.json import MAX_MESSAGE
from toolbus.protocol.memory_cost import would_exceed
from toolbus.server.memory_budget import process_budget

ALWAYS_CHEAP = 2**12  # Bytes of a message that cannot take much memory, whatever it holds.
TOO_LARGE = f"sent a message of over {MAX_MESSAGE // 2**20} MiB"


def too_costly(data: bytes) -> str | None:
    """What to say of the server, if its message must not be parsed."""
    budget = process_budget()
    if not would_exceed(data, budget):
        return None
    return (
        f"sent a message that would take over {budget // 2**20} MiB of memory to handle. "
        "Ask it for less, or raise `http.memory`"
    )
