"""Tables for policy."""

revision, down_revision = "v2", "v1"


def upgrade() -> None:
    pass
