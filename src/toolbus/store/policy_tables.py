"""The tables of tokens, approvals, quotas and the audit."""

from sqlalchemy import JSON, BigInteger, Column, Float, Index, Integer, LargeBinary, String, Table, text

from toolbus.store.tables import metadata

# Single values: the audit's hash key, and a mark that changes whenever the tokens do.
marks = Table(
    "policy_marks",
    metadata,
    Column("name", String, primary_key=True),
    Column("value", String, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", String, primary_key=True),
    Column("digest", LargeBinary, nullable=False),
    Column("roles", JSON, nullable=False),
    Column("created", Float, nullable=False),
    Column("expires", Float),
)

approvals = Table(
    "approvals",
    metadata,
    Column("id", String, primary_key=True),
    Column("call", String, unique=True),  # A digest of caller, tool and arguments, for as long as a retry joins it.
    Column("caller", String, nullable=False),
    Column("via", JSON, nullable=False),
    Column("tool", String, nullable=False),
    Column("arguments", LargeBinary),  # Erased once the call can no longer run.
    Column("trace", String),
    Column("state", String, nullable=False),
    Column("created", Float, nullable=False, index=True),
    Column("expires", Float, nullable=False),
    Column("decided_by", String),
    Column("reason", String),
    Index("ix_approvals_state", "state", "expires"),
)

quotas = Table(
    "quotas",
    metadata,
    Column("key", String, primary_key=True),
    Column("ends", Float, nullable=False),
    Column("used", BigInteger, nullable=False),
)

# Most calls succeed, so the indexes by outcome hold only the others. A query must repeat this condition to use them.
# The migration alone says so: to say it here would load PostgreSQL's dialect at every start.
NOT_OK = text("outcome <> 'ok'")

audit = Table(
    "audit",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", BigInteger, nullable=False),  # Microseconds since 1970.
    Column("caller", String, nullable=False),
    Column("via", String),  # JSON.
    Column("method", String, nullable=False),
    Column("tool", String, nullable=False),
    Column("trace", String, nullable=False),
    Column("arguments", String, nullable=False),  # JSON.
    Column("outcome", String, nullable=False),
    Column("micros", BigInteger),
    Column("sent_to", String),  # The tool itself, or its fallback. Null if the call reached no server.
    Column("replayed", Integer),
    Column("approved_by", String),
    Index("ix_audit_at", "at"),
    Index("ix_audit_trace", "trace"),
    Index("ix_audit_caller", "caller", "at"),
    Index("ix_audit_tool", "tool", "at"),
    Index("ix_audit_caller_tool", "caller", "tool", "at"),
    Index("ix_audit_outcome", "outcome", "at"),
    Index("ix_audit_caller_outcome", "caller", "outcome", "at"),
    Index("ix_audit_tool_outcome", "tool", "outcome", "at"),
    sqlite_autoincrement=True,
)

# The tool calls that were sent to a server, by the tool that got them. These counts outlive the audit's rows.
usage = Table(
    "usage",
    metadata,
    Column("day", Integer, primary_key=True, autoincrement=False),  # Days since 1970, in UTC.
    Column("caller", String, primary_key=True),
    Column("tool", String, primary_key=True),
    Column("calls", BigInteger, nullable=False),
    Column("ok", BigInteger, nullable=False),
    Column("micros", BigInteger, nullable=False),
)

# How far each process's journal has been folded into the audit.
journals = Table(
    "journals",
    metadata,
    Column("name", String, primary_key=True),
    Column("segment", Integer, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("begun", LargeBinary, nullable=False),  # The lines of writes whose end has not been read yet.
)
