"""The table of sign-ins to upstream servers."""

from sqlalchemy import Column, Float, LargeBinary, String, Table

from toolbus.store.tables import metadata

logins = Table(
    "logins",
    metadata,
    Column("key", String, primary_key=True),
    Column("server", String, nullable=False),
    Column("caller", String, nullable=False),
    Column("sealed", LargeBinary, nullable=False),
    Column("expires", Float),
)
