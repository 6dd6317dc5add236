"""The tables of a hosted registry, and of priced calls. Amounts are millionths, and times microseconds since 1970."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, String, Table

from toolbus.store.tables import metadata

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

# The priced calls that have not ended, as far as anyone knows.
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
