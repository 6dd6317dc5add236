"""The console's links that were used, and its sessions that were ended."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v7", "v6"


def upgrade() -> None:
    op.create_table(
        "console_spent",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("expires", sa.Float, nullable=False, index=True),
    )
