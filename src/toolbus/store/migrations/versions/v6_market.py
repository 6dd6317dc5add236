"""A hosted registry's listings, and the accounts of priced calls."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "v6", "v5"


def upgrade() -> None:
    op.create_table(
        "market_publishers",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("publisher", sa.String, nullable=False),
    )
    op.create_table(
        "market_listings",
        sa.Column("id", sa.Integer, primary_key=True),
        *(sa.Column(name, sa.String, nullable=False) for name in ("name", "version", "publisher")),
        sa.Column("latest", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("published", "updated")),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("document", "checks", "tools")),
        sa.Index("ix_market_listings_version", "name", "version", unique=True),
    )
    op.create_table(
        "market_spending",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("month", "caller")),
        sa.Column("amount", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "market_holds",
        sa.Column("id", sa.String, primary_key=True),
        *(sa.Column(name, sa.String, nullable=False) for name in ("month", "caller")),
        sa.Column("price", sa.BigInteger, nullable=False),
    )
    keys = ("month", "caller", "publisher", "listing", "version", "tool")
    op.create_table(
        "market_charges",
        *(sa.Column(name, sa.String, primary_key=True) for name in keys),
        sa.Column("price", sa.BigInteger, primary_key=True),
        sa.Column("calls", sa.BigInteger, nullable=False),
    )
