"""Agents' runs, and what they have taught."""

from sqlalchemy import Column, Float, Index, Integer, LargeBinary, String, Table

from toolbus.store.tables import metadata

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
    Column("seen", Float, nullable=False),  # When its executor last showed that it was alive.
    Column("task", LargeBinary, nullable=False),  # All that another process needs to go on with it.
    Column("outcome", LargeBinary),
    Index("ix_runs_caller", "caller", "started"),
)

# A run's journal: its calls, model replies and decisions, each under a key that is the same at every attempt.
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

# A request that was fulfilled, and how.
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
