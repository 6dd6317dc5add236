"""The tables that remember how tools have changed."""

from sqlalchemy import Column, Float, Integer, LargeBinary, String, Table

from toolbus.store.tables import metadata

# A row for each server, so that finding that nothing has changed costs one digest however many tools it has.
tool_lists = Table(
    "tool_lists",
    metadata,
    Column("server", String, primary_key=True),
    Column("digest", String, nullable=False),
    Column("seen", LargeBinary, nullable=False),  # Its latest definitions, by name.
    Column("accepted", LargeBinary, nullable=False),  # For each tool whose change waits, the definition before it.
    Column("waiting", LargeBinary, nullable=False),  # Those changes, graded.
)

tool_changes = Table(
    "tool_changes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("server", String, nullable=False, index=True),
    Column("tool", LargeBinary, nullable=False),  # A server may put a NUL in a name, which PostgreSQL's text refuses.
    Column("at", Float, nullable=False),
    Column("change", LargeBinary, nullable=False),
)
