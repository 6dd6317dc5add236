"""Tables for market."""

revision, down_revision = "v6", "v5"


def upgrade() -> None:
    pass
