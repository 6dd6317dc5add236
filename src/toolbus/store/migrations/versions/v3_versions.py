"""Tables for versions."""

revision, down_revision = "v3", "v2"


def upgrade() -> None:
    pass
