"""The causes of failed calls, and the questions that each caller was shown."""

import sqlalchemy as sa
from alembic import op

revision = "v13"
down_revision = "v12"


def upgrade() -> None:
    op.create_table(
        "causes",
        sa.Column("trace", sa.String, primary_key=True),
        sa.Column("at", sa.BigInteger, primary_key=True),
        sa.Column("account", sa.String, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
        sa.Index("ix_causes_account", "account", "at"),
        sa.Index("ix_causes_at", "at"),
    )
    op.create_table(
        "shown_questions",
        sa.Column("run", sa.String, primary_key=True),
        sa.Column("caller", sa.String, primary_key=True),
        sa.Column("questions", sa.LargeBinary, nullable=False),
    )
