"""Tables for logins."""

revision, down_revision = "v4", "v3"


def upgrade() -> None:
    pass
