"""The keys of the configuration that concern logs, traces and metrics."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class LogSettings:
    level: Literal["debug", "info", "warning", "error"] | None = None
    """`info` while serving. `TOOLBUS_LOG_LEVEL` comes first."""
    file: str | None = None
    """A file that gets every line too, as JSON. It is rotated, and only its owner can read it."""


@dataclass(frozen=True)
class OtelSettings:
    endpoint: str
    """A collector's OTLP/HTTP address, such as `http://localhost:4318`."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """Sent to the collector. Write a key as `${NAME}`."""

    def __post_init__(self) -> None:
        if not self.endpoint.startswith(("http://", "https://")):
            raise ValueError("endpoint must start with http:// or https://, as in http://localhost:4318.")


@dataclass(frozen=True)
class TelemetrySettings:
    log: LogSettings = field(default_factory=LogSettings)
    otel: OtelSettings | None = None
    """Where spans are sent. Left out, `OTEL_EXPORTER_OTLP_ENDPOINT` says; with neither, none are made."""
    monitors: tuple[str, ...] = ()
    """The roles that may read `/metrics` and the details of `/health`, as the owner may."""
