"""Tokens, approvals, quotas and the audit."""

import secrets

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v2", "v1"


def upgrade() -> None:
    marks = op.create_table(
        "policy_marks",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("value", sa.String, nullable=False),
    )
    op.bulk_insert(marks, [{"name": name, "value": secrets.token_hex(32)} for name in ("audit", "tokens")])
    op.create_table(
        "tokens",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("roles", sa.JSON, nullable=False),
        sa.Column("created", sa.Float, nullable=False),
        sa.Column("expires", sa.Float),
    )
    op.create_table(
        "approvals",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("call", sa.String, unique=True),
        sa.Column("caller", sa.String, nullable=False),
        sa.Column("via", sa.JSON, nullable=False),
        sa.Column("tool", sa.String, nullable=False),
        sa.Column("arguments", sa.LargeBinary),
        sa.Column("trace", sa.String),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("created", sa.Float, nullable=False, index=True),
        sa.Column("expires", sa.Float, nullable=False),
        sa.Column("decided_by", sa.String),
        sa.Column("reason", sa.String),
        sa.Index("ix_approvals_state", "state", "expires"),
    )
    op.create_table(
        "quotas",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("ends", sa.Float, nullable=False),
        sa.Column("used", sa.BigInteger, nullable=False),
    )
    _audit()


def _audit() -> None:
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("at", sa.BigInteger, nullable=False, index=True),
        sa.Column("caller", sa.String, nullable=False),
        sa.Column("via", sa.String),
        sa.Column("method", sa.String, nullable=False),
        sa.Column("tool", sa.String, nullable=False),
        sa.Column("trace", sa.String, nullable=False, index=True),
        sa.Column("arguments", sa.String, nullable=False),
        sa.Column("outcome", sa.String, nullable=False),
        sa.Column("micros", sa.BigInteger),
        sa.Column("sent_to", sa.String),
        sa.Column("replayed", sa.Integer),
        sa.Column("approved_by", sa.String),
        sqlite_autoincrement=True,
    )
    for name in ("caller", "tool", "caller_tool", "outcome", "caller_outcome", "tool_outcome"):
        only = sa.text("outcome <> 'ok'") if "outcome" in name else None
        op.create_index(f"ix_audit_{name}", "audit", [*name.split("_"), "at"], sqlite_where=only, postgresql_where=only)
    op.create_table(
        "usage",
        sa.Column("day", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("caller", sa.String, primary_key=True),
        sa.Column("tool", sa.String, primary_key=True),
        sa.Column("calls", sa.BigInteger, nullable=False),
        sa.Column("ok", sa.BigInteger, nullable=False),
        sa.Column("micros", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "journals",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("segment", sa.Integer, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("begun", sa.LargeBinary, nullable=False),
    )
