"""The catalog's tables. Other parts keep theirs beside this file, on the same `metadata`."""

from sqlalchemy import Column, Float, LargeBinary, MetaData, String, Table

metadata = MetaData()

# What each server offered when it last ran, so that a restarted bus lists it without starting it.
offers = Table(
    "offers",
    metadata,
    Column("server", String, primary_key=True),
    Column("fingerprint", String, nullable=False),  # Of the settings that decide what it offers.
    Column("offer", LargeBinary, nullable=False),
)

# Calls that carried an idempotency key. A row with no reply is a call that began and is not known to have ended.
replies = Table(
    "replies",
    metadata,
    Column("key", String, primary_key=True),
    Column("call", String, nullable=False),
    Column("reply", LargeBinary),
    Column("at", Float, nullable=False, index=True),
)
