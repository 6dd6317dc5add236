"""How a call ended."""

from enum import StrEnum


class Outcome(StrEnum):
    """The values are stored in the audit and in runs, and they label metrics. Do not change them."""

    OK = "ok"
    ERROR = "error"  # The tool reported a failure, or its result was refused.
    FAILED = "failed"  # An internal error, or a breach of the protocol.
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"  # The server could not be reached.
    UNKNOWN = "unknown"  # The call was sent, and no answer came.
    DENIED = "denied"
    NOT_FOUND = "not_found"
    INVALID = "invalid"
    LIMITED = "limited"
    WAITING = "waiting"  # It waits for a person's approval.


OK = Outcome.OK  # For the path of every call: an enum's member is slow to look up.
# The call was refused, and making it again at once would not help.
REFUSALS = frozenset({Outcome.DENIED, Outcome.NOT_FOUND, Outcome.INVALID, Outcome.LIMITED})
# These tell a caller that the tool did not run. `CallRecord.corrected` keeps that true for writes.
NOT_RUN = REFUSALS | {Outcome.UNAVAILABLE, Outcome.WAITING}
