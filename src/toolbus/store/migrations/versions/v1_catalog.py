"""The catalog, and replies kept for idempotency keys."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v1", None


def upgrade() -> None:
    op.create_table(
        "offers",
        sa.Column("server", sa.String, primary_key=True),
        sa.Column("fingerprint", sa.String, nullable=False),
        sa.Column("offer", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "replies",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("call", sa.String, nullable=False),
        sa.Column("reply", sa.LargeBinary),
        sa.Column("at", sa.Float, nullable=False, index=True),
    )
