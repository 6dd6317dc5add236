"""Every table, as the migrations leave it."""

import sqlalchemy as sa
from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, Index, Integer, LargeBinary, String, Table

metadata = sa.MetaData()

# Each server's last listing, so that a restarted gateway can list the server without starting it.
offers = Table(
    "offers",
    metadata,
    Column("server", String, primary_key=True),
    Column("fingerprint", String, nullable=False),  # Of the settings that affect its listing.
    Column("offer", LargeBinary, nullable=False),
)

# Calls that carried an idempotency key. A row with no reply is a call that began and is not known to have ended.
replies = Table(
    "replies",
    metadata,
    Column("key", String, primary_key=True),
    Column("call", String, nullable=False),
    Column("reply", LargeBinary),
    Column("at", Float, nullable=False, index=True),
)

# One row for each server. Comparing its digest shows that nothing has changed, however many tools it has.
tool_lists = Table(
    "tool_lists",
    metadata,
    Column("server", String, primary_key=True),
    Column("digest", String, nullable=False),
    Column("seen", LargeBinary, nullable=False),  # Its latest definitions, by name.
    Column(
        "accepted", LargeBinary, nullable=False
    ),  # For each tool whose change is not yet accepted, the definition before it.
    Column("waiting", LargeBinary, nullable=False),  # Those changes, each with its severity.
)

tool_changes = Table(
    "tool_changes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("server", String, nullable=False, index=True),
    Column("tool", LargeBinary, nullable=False),  # A server may put a NUL in a name, which PostgreSQL's text refuses.
    Column("at", Float, nullable=False),
    Column("change", LargeBinary, nullable=False),
)

# Sign-ins to upstream servers.
logins = Table(
    "logins",
    metadata,
    Column("key", String, primary_key=True),
    Column("server", String, nullable=False),
    Column("caller", String, nullable=False),
    Column("sealed", LargeBinary, nullable=False),
    Column("expires", Float),
)

# Single values: the audit's hash key, a mark that changes whenever the tokens do, and a cluster's shared values.
marks = Table(
    "policy_marks",
    metadata,
    Column("name", String, primary_key=True),
    Column("value", String, nullable=False),
)

# Users' consents to OAuth clients. `auth/sign_in/grants.py` describes the columns.
grants = Table(
    "sign_in_grants",
    metadata,
    Column("id", String, primary_key=True),
    Column("holder", String, nullable=False, index=True),
    Column("client", String, nullable=False),
    Column("token", LargeBinary, nullable=False),
    Column("identity", JSON),
    Column("generation", Integer, nullable=False),
    Column("rotated", Float, nullable=False),
    Column("expires", Float, nullable=False, index=True),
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
    Column("call", String, unique=True),  # A digest of caller, tool and arguments, while a retry can reuse it.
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
# Only the migration declares that condition, because declaring it here would load PostgreSQL's dialect at every start.
NOT_OK = sa.text("outcome <> 'ok'")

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
    Column("count", BigInteger, nullable=False, server_default="1"),  # Repeated refusals share a row.
    Column("peer", String),  # The peer that named the caller. The row counts against that peer's share.
    Index("ix_audit_peer", "peer", "at"),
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

# Why calls failed. A row belongs to the audit's row with the same trace and time.
causes = Table(
    "causes",
    metadata,
    Column("trace", String, primary_key=True),
    Column("at", BigInteger, primary_key=True),
    Column("account", String, nullable=False),  # Whose share it uses.
    Column("sealed", LargeBinary, nullable=False),
    Index("ix_causes_account", "account", "at"),
    Index("ix_causes_at", "at"),
)

# How many audit rows each caller or peer has. Triggers on `audit` keep it up to date.
audit_shares = Table(
    "audit_shares",
    metadata,
    Column("holder", String, primary_key=True),
    Column("held", BigInteger, nullable=False),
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

# How far each process's spool has been ingested into the audit log.
journals = Table(
    "journals",
    metadata,
    Column("name", String, primary_key=True),
    Column("segment", Integer, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("begun", LargeBinary, nullable=False),  # The lines of writes whose end has not been read yet.
)

runs = Table(
    "runs",
    metadata,
    Column("id", String, primary_key=True),
    Column("agent", String, nullable=False),
    Column("caller", String, nullable=False),
    Column("title", String, nullable=False),  # The start of its request.
    Column("trace", String, nullable=False),
    Column("state", String, nullable=False, index=True),
    Column("attempt", Integer, nullable=False),  # Only the latest attempt may write.
    Column("executor", String, nullable=False),
    Column("started", Float, nullable=False, index=True),
    Column("seen", Float, nullable=False),  # The time of its executor's last heartbeat.
    Column("task", LargeBinary, nullable=False),  # Everything that another process needs to continue it.
    Column("outcome", LargeBinary),
    Column("conversation", String),  # The id of its conversation's first run.
    Column("turn", Integer, nullable=False, server_default="1"),
    Index("ix_runs_caller", "caller", "started"),
    Index("ix_runs_conversation", "conversation", "turn", unique=True),
)

# A run's step log: its calls, model replies and decisions, each under a key that is the same at every attempt.
run_records = Table(
    "run_records",
    metadata,
    Column("run", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("revision", Integer, nullable=False),
    Column("facts", LargeBinary, nullable=False),  # Small, for whoever watches the run.
    Column("body", LargeBinary, nullable=False),  # Arguments and result.
    Index("ix_run_records_revision", "run", "revision"),
)

# The questions of a run that a caller was last shown.
shown_questions = Table(
    "shown_questions",
    metadata,
    Column("run", String, primary_key=True),
    Column("caller", String, primary_key=True),
    Column("questions", LargeBinary, nullable=False),
)

# Past requests that an agent completed, and how it did so.
lessons = Table(
    "lessons",
    metadata,
    Column("caller", String, primary_key=True),
    Column("at", Float, primary_key=True),
    Column("lesson", LargeBinary, nullable=False),
)

# Moving averages of how each tool has behaved in runs.
reputations = Table(
    "reputations",
    metadata,
    Column("tool", String, primary_key=True),
    Column("calls", Integer, nullable=False),
    Column("failures", Float, nullable=False),
    Column("seconds", Float, nullable=False),
    Column("at", Float, nullable=False),
)

# The market's amounts are millionths, and its times microseconds since 1970.
publishers = Table(
    "market_publishers",
    metadata,
    Column("name", String, primary_key=True),  # A listing's, in lower case.
    Column("publisher", String, nullable=False),
)

listings = Table(
    "market_listings",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String, nullable=False),
    Column("version", String, nullable=False),
    Column("publisher", String, nullable=False),
    Column("latest", Boolean, nullable=False),
    Column("published", BigInteger, nullable=False),
    Column("updated", BigInteger, nullable=False),
    Column("document", LargeBinary, nullable=False),
    Column("checks", LargeBinary, nullable=False),
    Column("tools", LargeBinary, nullable=False),
    Index("ix_market_listings_version", "name", "version", unique=True),
)

# What counts against a budget: a month's charges, and its holds.
spending = Table(
    "market_spending",
    metadata,
    Column("month", String, primary_key=True),
    Column("caller", String, primary_key=True),
    Column("amount", BigInteger, nullable=False),
)

# Amounts reserved for priced calls that are not known to have ended.
holds = Table(
    "market_holds",
    metadata,
    Column("id", String, primary_key=True),
    Column("month", String, nullable=False),
    Column("caller", String, nullable=False),
    Column("price", BigInteger, nullable=False),
)

charges = Table(
    "market_charges",
    metadata,
    *(
        Column(name, String, primary_key=True)
        for name in ("month", "caller", "publisher", "listing", "version", "tool")
    ),
    Column("price", BigInteger, primary_key=True),
    Column("calls", BigInteger, nullable=False),
)

# The console's links that were used, and its sessions that were ended, until they would have expired anyway.
spent = Table(
    "console_spent",
    metadata,
    Column("id", String, primary_key=True),
    Column("expires", Float, nullable=False, index=True),
)

# Calls that go on after their request was answered with a task.
tasks = Table(
    "tasks",
    metadata,
    Column("id", String, primary_key=True),
    Column("caller", String, nullable=False),
    Column("account", String, nullable=False, index=True),  # Whose share it uses.
    Column("process", String, index=True),  # The process that runs it. Null once it has ended.
    Column("heartbeat", Float, nullable=False, index=True),  # On the database's clock.
    Column("size", Integer, nullable=False),
    Column("inbox", LargeBinary),  # Answers and a cancellation that another process has received for it.
    Column("restart_params", LargeBinary),  # The call, while it is safe to make it again.
    Column("state", LargeBinary, nullable=False),  # The result of `tasks/get`.
)

# Results that were over `max_result`. The large columns come last, so that reading the others is quick.
results = Table(
    "results",
    metadata,
    Column("handle", String, primary_key=True),
    Column("user", String, nullable=False),  # Who may read it.
    Column("account", String, nullable=False),  # Whose share it uses.
    Column("size", BigInteger, nullable=False),
    Column("expires", Float, nullable=False, index=True),
    Column("page_size", Integer, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Column("text", LargeBinary),
    Index("ix_results_account", "account", "expires", "size"),
)

# Scripts that wait for an approval.
paused_scripts = Table(
    "paused_scripts",
    metadata,
    Column("id", String, primary_key=True),  # A hash of its caller and its text.
    Column("account", String, nullable=False, index=True),
    Column("size", BigInteger, nullable=False),  # 0 once it has gone on.
    Column("expires", Float, nullable=False, index=True),
    Column("progress", LargeBinary, nullable=False),
    Column("snapshot", LargeBinary),
)
