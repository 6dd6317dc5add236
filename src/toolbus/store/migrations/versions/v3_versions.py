"""Each server's tools as last seen, and their changes."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v3", "v2"


def upgrade() -> None:
    op.create_table(
        "tool_lists",
        sa.Column("server", sa.String, primary_key=True),
        sa.Column("digest", sa.String, nullable=False),
        sa.Column("seen", sa.LargeBinary, nullable=False),
        sa.Column("accepted", sa.LargeBinary, nullable=False),
        sa.Column("waiting", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "tool_changes",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("server", sa.String, nullable=False, index=True),
        sa.Column("tool", sa.LargeBinary, nullable=False),
        sa.Column("at", sa.Float, nullable=False),
        sa.Column("change", sa.LargeBinary, nullable=False),
    )
