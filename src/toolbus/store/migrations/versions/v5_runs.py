"""Tables for runs."""

revision, down_revision = "v5", "v4"


def upgrade() -> None:
    pass
