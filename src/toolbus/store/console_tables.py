"""The console's links that were used, and its sessions that were ended, until they would have expired anyway."""

from sqlalchemy import Column, Float, String, Table

from toolbus.store.tables import metadata

spent = Table(
    "console_spent",
    metadata,
    Column("id", String, primary_key=True),
    Column("expires", Float, nullable=False, index=True),
)
