"""Sign-ins to upstream servers."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v4", "v3"


def upgrade() -> None:
    op.create_table(
        "logins",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("server", sa.String, nullable=False),
        sa.Column("caller", sa.String, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
        sa.Column("expires", sa.Float),
    )
