"""Agents' runs, and what they have taught."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v5", "v4"


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("agent", sa.String, nullable=False),
        sa.Column("caller", sa.String, nullable=False),
        sa.Column("title", sa.String, nullable=False),
        sa.Column("trace", sa.String, nullable=False),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("executor", sa.String, nullable=False),
        sa.Column("started", sa.Float, nullable=False, index=True),
        sa.Column("seen", sa.Float, nullable=False),
        sa.Column("task", sa.LargeBinary, nullable=False),
        sa.Column("outcome", sa.LargeBinary),
        sa.Index("ix_runs_caller", "caller", "started"),
    )
    op.create_table(
        "run_records",
        sa.Column("run", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("facts", sa.LargeBinary, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Index("ix_run_records_revision", "run", "revision"),
    )
    op.create_table(
        "lessons",
        sa.Column("caller", sa.String, primary_key=True),
        sa.Column("at", sa.Float, primary_key=True),
        sa.Column("lesson", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "reputations",
        sa.Column("tool", sa.String, primary_key=True),
        sa.Column("calls", sa.Integer, nullable=False),
        sa.Column("failures", sa.Float, nullable=False),
        sa.Column("seconds", sa.Float, nullable=False),
        sa.Column("at", sa.Float, nullable=False),
    )
